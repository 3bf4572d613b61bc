"""The matmuls whose epilogues undo the scales, and add back what was kept out of the 8 bits."""

import triton
import triton.language as tl

from ...linear.kernels.matmul import TILE, live_rows, matmul_tile, tile_position, write_tile
from ...linear.kernels.targets_apart import NO_KEY
from .operands import by_column
from .rescaling import FACTOR, SHARE, TOTAL


@triton.jit(do_not_specialize=["first"])
def fp8_weight_gradient(
    gradient,
    hidden,
    scales,
    units,
    centres,
    class_sums,
    soft_label,
    shared_hidden,
    out,
    count,
    first,
    capacity,
    classes,
    width,
    SPAN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Write a chunk's sum over its tokens, along which both operands lie. Chunks after the first add."""
    steps = tl.cdiv(live_rows(count, first, capacity), DEPTH)
    row_tiles, column_tiles = tl.cdiv(classes, TILE), tl.cdiv(width, COLUMNS)
    tiles = tl.where((steps > 0) | (first == 0), row_tiles * column_tiles, 0)
    for ADD in tl.static_range(2):  # as in `input_gradient`
        if (first > 0) == ADD:
            for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
                row_tile, column_tile = tile_position(tile, row_tiles, column_tiles, GROUP)
                row, column = row_tile * TILE, column_tile * COLUMNS
                total = matmul_tile(gradient, hidden, row, column, 0, 0, steps, False, True, COLUMNS, DEPTH, PRECISION)
                rows, columns = row + tl.arange(0, TILE), column + tl.arange(0, COLUMNS)
                total *= tl.load(scales + row // SPAN) * by_column(units, columns, width)
                total += tl.load(class_sums + rows)[:, None] * by_column(centres, columns, width)
                if soft_label is not None:
                    total -= tl.load(soft_label + rows)[:, None] * by_column(shared_hidden, columns, width)
                write_tile(out, row, column, total, PIECES, ADD)


@triton.jit(do_not_specialize=["first", "tokens"])
def finish_input_gradient(
    bf16_gradient,
    bf16_weight,
    sums,
    split_count,
    table,
    weight_scale,
    units,
    centres,
    smoothed_weight,
    linear_weight,
    keys,
    terms,
    order,
    count,
    out,
    first,
    capacity,
    tokens,
    sum_stride,
    weight_row_stride,
    weight_stride,
    bf16_classes,
    width,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Multiply the bfloat16 classes' gradient, add the rest, and write each row to its token. Ignored ones get zeros.

    Grid: (row tiles * column tiles,).
    """
    rows, column_tiles = live_rows(count, first, capacity), tl.cdiv(width, COLUMNS)
    row, column = tl.program_id(0) // column_tiles * TILE, tl.program_id(0) % column_tiles * COLUMNS
    steps = tl.where(row < rows, tl.cdiv(bf16_classes, DEPTH), 0)
    total = matmul_tile(bf16_gradient, bf16_weight, row, column, 0, 0, steps, False, False, COLUMNS, DEPTH, None)

    local, columns = row + tl.arange(0, TILE).to(tl.int64)[:, None], column + tl.arange(0, COLUMNS)
    live, present, inside = local < rows, first + local < tokens, (columns < width)[None, :]
    rounded = tl.zeros((TILE, COLUMNS), tl.float32)
    for split in range(tl.load(split_count)):
        at = sums + (split * tl.cdiv(rows, TILE) * TILE + local) * sum_stride + columns[None, :]
        rounded += tl.load(at, live & inside, other=0.0)
    rounded *= tl.load(weight_scale) * by_column(units, columns, width)
    rest = rounded * tl.load(table + FACTOR * capacity + local)
    rest += tl.load(table + TOTAL * capacity + local) * by_column(centres, columns, width)
    if smoothed_weight is not None:
        rest -= tl.load(table + SHARE * capacity + local) * by_column(smoothed_weight, columns, width)
    key = tl.load(keys + first + local, live, other=NO_KEY)
    at = linear_weight + key.to(tl.int64) * weight_row_stride + columns.to(tl.int64)[None, :] * weight_stride
    rest += tl.load(terms + first + local, live, other=0.0) * tl.load(at, (key != NO_KEY) & inside, other=0.0)
    token = tl.load(order + first + local, present, other=0).to(tl.int64)
    tl.store(out + token * width + columns[None, :], tl.where(live, total + rest, 0.0), present & inside)
