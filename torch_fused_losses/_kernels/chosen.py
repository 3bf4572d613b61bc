"""K ids a token: their logits from the output layer, and their entries in the logits' gradient."""

import triton
import triton.language as tl
from torch import Tensor

from .._launch import Eagerly, Launch
from .._loss import Head, Pullback
from .plans import cdiv, covering_power_of_two
from .tiles import load_ids


@triton.jit
def chosen_products(
    source, head, bias, index, out,
    source_row_stride, source_stride, head_row_stride, head_stride, width, ids_per_token, classes, ignore_index,
    IDS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, blocks of ids). A masked id reads nothing."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.program_id(1) * IDS + tl.arange(0, IDS)
    at, present = token * ids_per_token + slot, slot < ids_per_token
    column, _ = load_ids(index, at, present, ignore_index, classes)
    head_rows = head + column.to(tl.int64)[:, None] * head_row_stride
    products = tl.zeros((IDS, COLUMNS), tl.float32)
    for first in range(0, tl.where(tl.max(column) >= 0, width, 0), COLUMNS):
        columns = (first + tl.arange(0, COLUMNS)).to(tl.int64)
        x = tl.load(source + token * source_row_stride + columns * source_stride, columns < width, other=0.0)
        w = tl.load(head_rows + columns[None, :] * head_stride, (column >= 0)[:, None] & (columns < width), other=0.0)
        products += x.to(tl.float32)[None, :] * w.to(tl.float32)
    raw = tl.sum(products, 1)
    if bias is not None:
        raw += tl.load(bias + column, column >= 0, other=0.0).to(tl.float32)
    tl.store(out + at, raw, present)


def logits(
    head: Head, index: Tensor, classes: int, ignore_index: int, workspace_bytes: int, out: Tensor, launch: Launch
) -> None:
    (tokens, ids_per_token), width = index.shape, head.input.shape[1]
    ids = covering_power_of_two(ids_per_token, 2, 8)
    launch(chosen_products)[(tokens, cdiv(ids_per_token, ids))](
        *head, index, out, *head.input.stride(), *head.weight.stride(), width, ids_per_token, classes, ignore_index,
        ids, 256, num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first", "rows", "inner", "block_classes"])
def store_entries(
    out, ids, entries, order, first, rows, inner, outer_stride, inner_stride, class_stride,
    ids_per_token, first_class, block_classes, BLOCK: tl.constexpr,
):  # fmt: skip
    """Repeated ids hold equal entries, so it does not matter which is stored last."""
    flat = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = flat // ids_per_token
    present, token = row < rows, first + row
    if order is not None:
        token = tl.load(order + token, present, other=0).to(tl.int64)
    at = token * ids_per_token + flat % ids_per_token
    column = tl.load(ids + at, present, other=-1) - first_class
    inside = (column >= 0) & (column < block_classes)
    place = row // inner * outer_stride + row % inner * inner_stride + column * class_stride
    tl.store(out + place, tl.load(entries + at, inside), inside)


def write_entries(
    pullback: Pullback, out: Tensor, block_classes: int, order: Tensor | None = None, first: int = 0,
    first_class: int = 0, launch: Launch = Eagerly,
) -> None:  # fmt: skip
    """Overwrite the chosen ids' entries in `out`, the gradient's block from position `first` and `first_class` on."""
    if pullback.ids is None or pullback.entries is None:
        return
    tokens, ids_per_token = pullback.ids.shape
    rows = tokens if order is None else min(len(out), tokens - first)
    block = 512
    launch(store_entries)[(cdiv(rows * ids_per_token, block),)](
        out, pullback.ids.contiguous(), pullback.entries.contiguous(), order, first, rows, out.shape[-2],
        *(0, *out.stride())[-3:], ids_per_token, first_class, block_classes, block,
    )  # fmt: skip
