"""The logits of K ids a token, as dot products with rows of the weight."""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.plans import cdiv, id_tiling
from ...common.kernels.tiles import load_ids
from ...common.loss import Loss
from ..spec import Head


@triton.jit
def gathered_dots(
    source,
    linear_weight,
    linear_bias,
    index,
    out,
    source_row_stride,
    source_stride,
    weight_row_stride,
    weight_stride,
    width,
    ids_per_token,
    classes,
    ignore_index,
    IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Grid: (tokens, blocks of ids). A masked id reads nothing."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.program_id(1) * IDS + tl.arange(0, IDS)
    at, present = token * ids_per_token + slot, slot < ids_per_token
    column, _ = load_ids(index, at, present, ignore_index, classes)
    weight_rows = linear_weight + column.to(tl.int64)[:, None] * weight_row_stride
    products = tl.zeros((IDS, COLUMNS), tl.float32)
    for first in range(0, tl.where(tl.max(column) >= 0, width, 0), COLUMNS):
        columns = (first + tl.arange(0, COLUMNS)).to(tl.int64)
        x = tl.load(source + token * source_row_stride + columns * source_stride, columns < width, other=0.0)
        w = tl.load(
            weight_rows + columns[None, :] * weight_stride, (column >= 0)[:, None] & (columns < width), other=0.0
        )
        products += x.to(tl.float32)[None, :] * w.to(tl.float32)
    raw = tl.sum(products, 1)
    if linear_bias is not None:
        raw += tl.load(linear_bias + column, column >= 0, other=0.0).to(tl.float32)
    tl.store(out + at, raw, present)


def gathered_logits(head: Head, loss: Loss, workspace_bytes: int, out: Tensor) -> None:
    (tokens, ids_per_token), width = out.shape, head.input.shape[1]
    _, ids = id_tiling(ids_per_token)
    launch(
        gathered_dots,
        (tokens, cdiv(ids_per_token, ids)),
        source=head.input,
        linear_weight=head.linear_weight,
        linear_bias=head.linear_bias,
        index=loss.target,
        out=out,
        source_row_stride=head.input.stride(0),
        source_stride=head.input.stride(1),
        weight_row_stride=head.linear_weight.stride(0),
        weight_stride=head.linear_weight.stride(1),
        width=width,
        ids_per_token=ids_per_token,
        classes=loss.classes,
        ignore_index=loss.ignore_index,
        IDS=ids,
        COLUMNS=256,
        num_warps=cdiv(ids, 4),
    )
