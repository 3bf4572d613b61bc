"""Shrinking the rows that are looked up to `max_norm`."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...._runtime.lengths import length_of
from ...common.kernels.plans import cdiv
from . import plans
from .lookups import NO_ROW
from .tiles import aligned, element


@triton.jit
def power(x, exponent):
    return tl.exp2(tl.log2(x) * exponent)


@triton.jit(do_not_specialize=["lookups"])
def shrink_rows(
    table,
    keys,
    lookups,
    width,
    row_stride,
    stride,
    max_norm,
    ORDER: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The keys are sorted, and only the first of equal ones acts. An `ORDER` of None is the infinite one."""
    position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    present = position < lookups
    row = tl.load(keys + position, present, other=NO_ROW)
    acts = present & (row != tl.load(keys + position - 1, present & (position > 0), other=NO_ROW))
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        at, mask = table + element(row, columns, row_stride, stride, ALIGN), acts & (columns < aligned(width, ALIGN))
        size = tl.abs(tl.load(at, mask, other=0.0).to(tl.float32))
        if ORDER is None:
            total = tl.maximum(total, size)
        else:
            total += size if ORDER == 1 else size * size if ORDER == 2 else power(size, ORDER)
    if ORDER is None:
        norm = tl.max(total, 1, keep_dims=True)
    else:
        norm = tl.sum(total, 1, keep_dims=True)
        norm = norm if ORDER == 1 else tl.sqrt_rn(norm) if ORDER == 2 else power(norm, 1 / ORDER)
    limit = tl.cast(max_norm, tl.float32)
    acts &= norm > limit
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        at, mask = table + element(row, columns, row_stride, stride, ALIGN), acts & (columns < aligned(width, ALIGN))
        tl.store(at, tl.load(at, mask, other=0.0).to(tl.float32) * tl.div_rn(limit, norm + 1e-7), mask)


def renorm(table: Tensor, keys: Tensor, max_norm: float, norm_type: float) -> None:
    tiling, count = plans.lookup_tiling(table), length_of(keys)
    launch(
        shrink_rows,
        (cdiv(count, tiling.rows),),
        table=table,
        keys=keys.sort().values,
        lookups=count,
        width=table.shape[1],
        row_stride=table.stride(0),
        stride=table.stride(1),
        max_norm=max_norm,
        ORDER=None if norm_type == math.inf else norm_type,
        ALIGN=tiling.align,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
    )
