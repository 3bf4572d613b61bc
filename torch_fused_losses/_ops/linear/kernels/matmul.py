"""What the matmul kernels share: operands, the order of tiles, and the main loop."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...._runtime.chips import Chip
from ...common.kernels.tiles import as_operand
from ...common.spec import TILE_ROWS

TILE = tl.constexpr(TILE_ROWS)


def operand(matrix: Tensor, block_rows: int, block_columns: int, chip: Chip) -> Any:
    """A matrix as the kernels take it: a tensor descriptor where one is possible, else a pointer and its layout."""
    row_bytes = matrix.stride(0) * matrix.itemsize
    if chip.has_tma and matrix.stride(1) == 1 and row_bytes > 0 and (row_bytes | matrix.data_ptr()) % 16 == 0:
        return TensorDescriptor.from_tensor(matrix, [block_rows, block_columns])
    return (matrix, *matrix.shape, *matrix.stride())


def precision(dtype: torch.dtype) -> str:
    """How float32 is multiplied. Six bf16 products are as accurate as IEEE float32, and run on tensor cores."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"


@triton.jit
def addresses(matrix, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    base, height, width, row_stride, column_stride = matrix
    rows = (row + tl.arange(0, ROWS))[:, None]
    columns = (column + tl.arange(0, COLUMNS))[None, :]
    at = base + rows.to(tl.int64) * row_stride + columns.to(tl.int64) * column_stride
    return at, (rows < height) & (columns < width)


@triton.jit
def load_tile(matrix, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Zero outside the matrix."""
    if isinstance(matrix, tl.tensor_descriptor):
        tile = matrix.load([row, column])
    else:
        at, inside = addresses(matrix, row, column, ROWS, COLUMNS)
        tile = tl.load(at, inside, other=0.0)
    return tile


@triton.jit
def halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def write_tile(matrix, row, column, tile, PIECES: tl.constexpr, ADD: tl.constexpr):
    """Store a tile, or add it to what is there, in one, two or four pieces that share one staging buffer.

    Adding does not wait for the old values. It is repeatable, because a launch adds to each element once.
    """
    if isinstance(matrix, tl.tensor_descriptor):
        tile = tile.to(matrix.dtype)
    else:
        tile = tile.to(matrix[0].dtype.element_ty)
    if PIECES > 1:
        parts = halves(tile)
    else:
        parts = (tile,)
    if PIECES == 4:
        parts = halves(parts[0]) + halves(parts[1])
    for i in tl.static_range(PIECES):
        part = parts[i]
        left = column + i * part.shape[1]
        if not isinstance(matrix, tl.tensor_descriptor):
            at, inside = addresses(matrix, row, left, part.shape[0], part.shape[1])
            if ADD and part.dtype != tl.float32:  # not every chip has such an atomic
                tl.store(at, tl.load(at, inside).to(tl.float32) + part.to(tl.float32), inside)
            elif ADD:
                tl.atomic_add(at, part, inside, sem="relaxed")
            else:
                tl.store(at, part, inside)
        elif ADD:
            matrix.atomic_add([row, left], part)
        else:
            matrix.store([row, left], part)


@triton.jit
def tile_position(tile, row_tiles, column_tiles, GROUP: tl.constexpr):
    """Walk down `GROUP` row tiles before moving right, so that concurrent programs share their operands."""
    top = tile // (GROUP * column_tiles) * GROUP
    height = tl.minimum(row_tiles - top, GROUP)
    within = tile % (GROUP * column_tiles)
    return top + within % height, within // height


@triton.jit
def matmul_tile(
    left,
    right,
    row,
    column,
    left_start,
    right_start,
    steps,
    LEFT_T: tl.constexpr,
    RIGHT_T: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One fp32 tile of `left @ right`, over `steps` slices of the inner dimension. `_T` operands are transposed.

    Hopper is fast at TF32 only if the second operand lies along the inner dimension and needs no rounding. So `left`
    must be stored rounded, and goes second. If it is transposed, `right` must be so too, and be stored rounded.
    """
    SWAPPED: tl.constexpr = PRECISION == "tf32" and not LEFT_T
    total = tl.zeros((COLUMNS, TILE) if SWAPPED else (TILE, COLUMNS), tl.float32)
    for step in range(steps):
        if LEFT_T:
            a = load_tile(left, left_start + step * DEPTH, row, DEPTH, TILE).T
        else:
            a = load_tile(left, row, left_start + step * DEPTH, TILE, DEPTH)
        if RIGHT_T:
            b = load_tile(right, column, right_start + step * DEPTH, COLUMNS, DEPTH).T
        else:
            b = load_tile(right, right_start + step * DEPTH, column, DEPTH, COLUMNS)
        if a.dtype != tl.float32:
            total = tl.dot(a, b, total)
        elif SWAPPED:
            total = tl.dot(as_operand(b.T, PRECISION), a.T, total, input_precision=PRECISION)
        elif PRECISION == "tf32":
            total = tl.dot(as_operand(a, PRECISION), b, total, input_precision=PRECISION)
        else:
            # Summing each slice apart keeps a long matmul's error low; a plain `+` would be folded into the dot.
            total = tl.fma(tl.dot(a, b, input_precision=PRECISION), 1.0, total)
    return total.T if SWAPPED else total


@triton.jit
def live_rows(count, first, capacity):
    """How many of the `capacity` positions from `first` on hold live tokens."""
    return tl.minimum(tl.maximum(tl.load(count) - first, 0), capacity)
