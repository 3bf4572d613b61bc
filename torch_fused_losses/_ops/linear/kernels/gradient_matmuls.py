"""From a block of logit gradients to those of the head's input, weight and bias."""

import triton
import triton.language as tl

from .matmul import TILE, live_rows, matmul_tile, tile_position, write_tile
from .plans import EPILOGUE_STEPS
from .scaling import scaled

EPILOGUE = tl.constexpr(EPILOGUE_STEPS)


@triton.jit
def count_splits(row_tiles, column_tiles, steps, capacity):
    """Into how many parts to cut the inner dimension so that the tiles fill whole waves.

    Decided here because only the device knows how many tokens are live.
    """
    splits = 1 + tl.arange(0, 32)
    waves = tl.cdiv(row_tiles * column_tiles * splits, tl.num_programs(0))
    cost = waves * (tl.cdiv(steps, splits) + EPILOGUE)
    return 1 + tl.argmin(tl.where(splits * row_tiles * TILE <= capacity, cost, 2**31 - 1), 0)


@triton.jit(do_not_specialize=["first", "sum_row", "sum_capacity", "block_classes"])
def input_gradient(
    gradient,
    linear_weight,
    sums,
    count,
    split_count,
    first,
    capacity,
    sum_row,
    sum_capacity,
    first_class,
    block_classes,
    widest_block,
    width,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Write `gradient @ linear_weight` to the fp32 `sums`, split below split from `sum_row` on. Later blocks add."""
    row_tiles, column_tiles = tl.cdiv(live_rows(count, first, capacity), TILE), tl.cdiv(width, COLUMNS)
    splits = count_splits(row_tiles, column_tiles, tl.cdiv(widest_block, DEPTH), sum_capacity)
    tl.store(split_count, splits, tl.program_id(0) == 0)
    steps = tl.cdiv(tl.cdiv(block_classes, DEPTH), splits)
    tiles = row_tiles * column_tiles
    # A loop for each way to write: Triton 3.6 cannot flatten one that chooses.
    for ADD in tl.static_range(2):
        if (first_class > 0) == ADD:
            for tile in tl.range(tl.program_id(0), tiles * splits, tl.num_programs(0), flatten=True):
                split = tile // tiles
                row_tile, column_tile = tile_position(tile % tiles, row_tiles, column_tiles, GROUP)
                row, column, start = row_tile * TILE, column_tile * COLUMNS, split * steps * DEPTH
                total = matmul_tile(
                    gradient,
                    linear_weight,
                    row,
                    column,
                    start,
                    first_class + start,
                    steps,
                    False,
                    PRECISION == "fp8",  # 8-bit tensor cores need both operands along the inner dimension
                    COLUMNS,
                    DEPTH,
                    PRECISION,
                )
                write_tile(sums, sum_row + split * row_tiles * TILE + row, column, total, PIECES, ADD)


@triton.jit(
    do_not_specialize=["first", "hidden_row", "block_classes", "top_classes"],
    do_not_specialize_on_alignment=["scale"],
)
def weight_gradient(
    gradient,
    hidden,
    top,
    bottom,
    scale,
    count,
    first,
    hidden_row,
    capacity,
    block_classes,
    top_classes,
    width,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Write `gradient.T @ hidden` to `bottom`. Grid: (programs, splits of the tokens), split below split.

    Chunks after the first add. With a `top`, which holds the first `top_classes` rows, both are fp32. Without, the
    first chunk is multiplied by `scale`.
    """
    all_steps = tl.cdiv(live_rows(count, first, capacity), DEPTH)
    share, split = tl.cdiv(all_steps, tl.num_programs(1)), tl.program_id(1)
    start, steps = split * share * DEPTH, tl.maximum(tl.minimum(all_steps - split * share, share), 0)
    row_tiles, column_tiles = tl.cdiv(block_classes, TILE), tl.cdiv(width, COLUMNS)
    tiles = tl.where((steps > 0) | (first == 0), row_tiles * column_tiles, 0)
    factor = tl.load(scale) if top is None else None
    for ADD in tl.static_range(2):  # as in `input_gradient`
        if (first > 0) == ADD:
            for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
                row_tile, column_tile = tile_position(tile, row_tiles, column_tiles, GROUP)
                row, column = row_tile * TILE, column_tile * COLUMNS
                total = matmul_tile(
                    gradient,
                    hidden,
                    row,
                    column,
                    start,
                    hidden_row + start,
                    steps,
                    True,
                    PRECISION == "tf32",
                    COLUMNS,
                    DEPTH,
                    PRECISION,
                )
                out, out_row = bottom, split * row_tiles * TILE + row - top_classes
                if top is None:
                    total = total if ADD else scaled(total, factor)
                elif row < top_classes:
                    out, out_row = top, row
                write_tile(out, out_row, column, total, PIECES, ADD)


@triton.jit(do_not_specialize=["first", "block_classes"])
def bias_gradient(
    gradient, factors, sums, count, first, capacity, stride, block_classes, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Add the columns of `gradient`, each row times its factor, to the fp32 `sums`. Grid: (column blocks, splits)."""
    rows, split = live_rows(count, first, capacity), tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for top in range(split * ROWS, rows, tl.num_programs(1) * ROWS):
        local = top + tl.arange(0, ROWS)[:, None]
        # The stride is padded to whole blocks; what lies past the last class is read and never stored.
        at = gradient + local.to(tl.int64) * stride + columns[None, :]
        tile = tl.load(at, local < rows, other=0.0).to(tl.float32)
        if factors is not None:
            tile *= tl.load(factors + first + local, local < rows, other=0.0)
        total += tile
    tl.atomic_add(sums + split * block_classes + columns, tl.sum(total, 0), columns < block_classes, sem="relaxed")
