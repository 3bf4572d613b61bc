"""Centring the weight and the hidden states, and rounding them to e4m3 in the layouts that the matmuls need.

A matrix is all live if it comes with no `count`. Otherwise it is the chunk from position `first` on.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.plans import cdiv
from ...common.kernels.tiles import argmax_key
from ...common.spec import TILE_ROWS
from ...linear.kernels.head import padded_matrix
from ...linear.kernels.matmul import TILE, live_rows
from .. import recipe
from .tiles import power_of_two, quarter_rows, store_transposed

_ROW_TOP, _LEAST_PEAK = tl.constexpr(recipe.ROW_TOP), tl.constexpr(recipe.LEAST_PEAK)
_SUMMED_PARTS = 32


@triton.jit
def load_rows(matrix, row_stride, stride, rows, columns, height, width):
    at = matrix + rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * stride
    return tl.load(at, (rows < height)[:, None] & (columns < width)[None, :], other=0.0).to(tl.float32)


@triton.jit
def by_column(vector, columns, width):
    return tl.load(vector + columns, columns < width, other=0.0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["first"])
def measure_rows(
    matrix,
    count,
    centres,
    units,
    other_centres,
    scales,
    dots,
    first,
    height,
    row_stride,
    stride,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Each centred row's scale, once its columns are multiplied by `units`, and its product with `other_centres`."""
    live_count = height if count is None else live_rows(count, first, height)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    peaks = tl.full((ROWS, COLUMNS), _LEAST_PEAK, tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for column in range(0, tl.where(tl.program_id(0) * ROWS < live_count, width, 0), COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        centred = load_rows(matrix, row_stride, stride, rows, columns, live_count, width)
        centred -= by_column(centres, columns, width)
        peaks = tl.maximum(peaks, argmax_key(tl.abs(centred * by_column(units, columns, width))))
        if dots is not None:
            products += centred * by_column(other_centres, columns, width)
    tl.store(scales + rows, power_of_two(tl.max(peaks, 1)) * (1.0 / _ROW_TOP), rows < height)
    if dots is not None:
        tl.store(dots + rows, tl.sum(products, 1), rows < height)


@triton.jit
def scaled_quarter(source, centre, unit, divisors, top, columns, QUARTER: tl.constexpr):
    matrix, row_stride, stride, live_count, width = source
    rows = quarter_rows(top, QUARTER)
    factor = tl.div_rn(1.0, tl.load(divisors + rows, rows < live_count, other=float("inf")))[:, None]
    values = (load_rows(matrix, row_stride, stride, rows, columns, live_count, width) - centre) * unit
    return tl.where(factor == 0.0, 0.0, values * factor)


@triton.jit(do_not_specialize=["first"])
def round_rows(
    matrix,
    count,
    centres,
    units,
    divisors,
    out,
    first,
    height,
    row_stride,
    stride,
    width,
    out_stride,
    TRANSPOSED: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write whole tiles of `(matrix - centres) * units / divisors`. Grid: (row tiles * column blocks,).

    A row that is not live, or whose divisor is infinite, becomes zero whatever it holds.
    """
    live_count = height if count is None else live_rows(count, first, height)
    top = tl.program_id(0) // tl.cdiv(width, COLUMNS) * TILE
    columns = tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    if count is None or top < live_count:
        centre, unit = by_column(centres, columns, width), by_column(units, columns, width)
        source, inside = (matrix, row_stride, stride, live_count, width), columns < width
        quarters = [scaled_quarter(source, centre, unit, divisors, top, columns, each) for each in (0, 1, 2, 3)]
        if TRANSPOSED:
            store_transposed(out, out_stride, top, columns, quarters, inside[:, None], False)
        else:
            for quarter in tl.static_range(4):
                at = out + quarter_rows(top, quarter).to(tl.int64)[:, None] * out_stride + columns[None, :]
                tl.store(at, quarters[quarter], inside[None, :])


@triton.jit(do_not_specialize=["first"])
def sum_rows(matrix, count, weights, out, first, height, row_stride, stride, width, COLUMNS: tl.constexpr):
    """`weights @ matrix`, in parts. Grid: (column blocks, parts)."""
    live_count = height if count is None else live_rows(count, first, height)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((TILE, COLUMNS), tl.float32)
    for top in range(tl.program_id(1) * TILE, live_count, tl.num_programs(1) * TILE):
        rows = top + tl.arange(0, TILE)
        weight = tl.load(weights + rows, rows < live_count, other=0.0)[:, None]
        total += weight * load_rows(matrix, row_stride, stride, rows, columns, live_count, width)
    tl.store(out + tl.program_id(1) * width + columns, tl.sum(total, 0), columns < width)


class Operand:
    """The launches on one matrix, whose columns have these `centres`."""

    def __init__(self, matrix: Tensor, centres: Tensor, count: Tensor | None = None, first: int = 0) -> None:
        (self.height, self.width), self.centres = matrix.shape, centres
        self._matrix: dict[str, Any] = dict(
            matrix=matrix,
            count=count,
            first=first,
            height=self.height,
            row_stride=matrix.stride(0),
            stride=matrix.stride(1),
            width=self.width,
        )

    def _floats(self, *shape: int) -> Tensor:
        return self.centres.new_empty(shape, dtype=torch.float32)

    def measure(self, units: Tensor, other_centres: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        scales, dots = self._floats(self.height), None if other_centres is None else self._floats(self.height)
        launch(
            measure_rows,
            (cdiv(self.height, 8),),
            **self._matrix,
            centres=self.centres,
            units=units,
            other_centres=other_centres,
            scales=scales,
            dots=dots,
            ROWS=8,
            COLUMNS=512,
        )
        return scales, dots

    def rounded(self, units: Tensor, divisors: Tensor, rows: int, transposed: bool = False) -> Tensor:
        """With so many `rows`, which are whole tiles."""
        shape = (self.width, rows) if transposed else (rows, self.width)
        result = padded_matrix(self.centres, *shape, torch.float8_e4m3fn)
        out = result.view(torch.int32) if transposed else result
        launch(
            round_rows,
            (rows // TILE_ROWS * cdiv(self.width, 128),),
            **self._matrix,
            centres=self.centres,
            units=units,
            divisors=divisors,
            out=out,
            out_stride=out.stride(0),
            TRANSPOSED=transposed,
            COLUMNS=128,
            num_warps=8,
        )
        return result

    def weighted_sum(self, weights: Tensor) -> Tensor:
        parts = self._floats(_SUMMED_PARTS, self.width)
        grid = cdiv(self.width, 64), _SUMMED_PARTS
        launch(sum_rows, grid, **self._matrix, weights=weights, out=parts, COLUMNS=64, num_warps=8)
        return parts.sum(0)
