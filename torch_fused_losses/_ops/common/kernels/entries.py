"""Storing the gradient's entries at K ids a token over those of the dense pass."""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ..spec import GradCoefficients
from .plans import cdiv, three_strides
from .tiles import as_operand


@triton.jit(do_not_specialize=["first", "rows", "inner", "block_classes"])
def store_entries(
    out,
    ids,
    entries,
    order,
    first,
    rows,
    inner,
    outer_stride,
    inner_stride,
    class_stride,
    ids_per_token,
    first_class,
    block_classes,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
):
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
    tl.store(out + place, as_operand(tl.load(entries + at, inside), PRECISION), inside)


def write_entries(
    coefficients: GradCoefficients,
    out: Tensor,
    block_classes: int,
    order: Tensor | None = None,
    first: int = 0,
    first_class: int = 0,
    precision: str | None = None,
) -> None:
    """Overwrite the gathered ids' entries in `out`, the gradient's block from position `first` and `first_class` on."""
    if coefficients.ids is None or coefficients.entries is None:
        return
    tokens, ids_per_token = coefficients.ids.shape
    rows = tokens if order is None else min(len(out), tokens - first)
    block, strides = 512, three_strides(out.stride())
    launch(
        store_entries,
        (cdiv(rows * ids_per_token, block),),
        out=out,
        ids=coefficients.ids,
        entries=coefficients.entries,
        order=order,
        first=first,
        rows=rows,
        inner=out.shape[-2],
        outer_stride=strides.outer,
        inner_stride=strides.inner,
        class_stride=strides.classes,
        ids_per_token=ids_per_token,
        first_class=first_class,
        block_classes=block_classes,
        PRECISION=precision,
        BLOCK=block,
    )
