"""How a program goes through its rows, in forward and in backward.

Both take a sum over each row and then write it. They differ in three functions: `read` loads a tile, `add` takes it
into the rows' (max, total), and `write` stores the result.
"""

import triton
import triton.language as tl

from ...common.kernels.constants import MAX, SUM_EXP
from ...common.kernels.rows import row_body, row_ends
from ...common.kernels.splits import merge_maxima, merge_sums
from ...common.kernels.tiles import exp, shift_for

# The kernels' arguments that a new batch or sequence length changes. No kernel is compiled for their values.
CHANGING = ("run", "length", "lowest", "highest")


def outer_strides(*operands: str) -> list[str]:
    return [f"{operand}{d}" for operand in operands for d in range(3)]


@triton.jit
def place_rows(size1, size2, run, ROWS: tl.constexpr, RUN_UNIT: tl.constexpr):
    """A program's index in each row dimension, and which of its rows exist."""
    blocks = tl.cdiv(run, ROWS)
    outer = tl.program_id(0) // blocks
    index = (tl.program_id(0) % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return (outer // size2 // size1, outer // size2 % size1, outer % size2, index), index < run // RUN_UNIT * RUN_UNIT


@triton.jit
def row_offsets(place, stride0, stride1, stride2, stride3, RUN_UNIT: tl.constexpr, KEY_UNIT: tl.constexpr):
    UNIT: tl.constexpr = max(RUN_UNIT, KEY_UNIT)
    index0, index1, index2, index3 = place
    outer = index0.to(tl.int64) * stride0 + index1.to(tl.int64) * stride1 + index2.to(tl.int64) * stride2
    return outer // UNIT * UNIT + index3 * (stride3 // KEY_UNIT * KEY_UNIT)


@triton.jit
def offsets_in(rows, stride, tile, ALIGNED: tl.constexpr):
    offset, lanes, _ = tile
    start = rows + offset.to(tl.int64) * stride
    if ALIGNED:
        start = start // 8 * 8
    return start[:, None] + lanes.to(tl.int64) * stride


@triton.jit
def lane_of(key, offset, length):
    return tl.minimum(tl.maximum(key - offset, 0), length).to(tl.int32)


@triton.jit
def within(tile, band, UNIT: tl.constexpr):
    """The tile's elements that lie in their query's band, widened to whole vectors of `UNIT`."""
    offset, lanes, inside = tile
    query, lowest, highest, length = band
    if lowest is not None:
        inside = inside & (lanes >= (lane_of(query + lowest, offset, length) // UNIT * UNIT)[:, None])
    if highest is not None:
        inside = inside & (lanes < (tl.cdiv(lane_of(query + highest + 1, offset, length), UNIT) * UNIT)[:, None])
    return inside


@triton.jit
def numbered_tile(lead, body, present, number, COLUMNS: tl.constexpr):
    """(offset, lanes, exists), for the columns `offset + lanes`."""
    lanes = tl.arange(0, COLUMNS)[None, :]
    return lead + number * COLUMNS, lanes, (lanes < (body - number * COLUMNS)[:, None]) & present[:, None]


@triton.jit
def regrouped(values, state, LAYOUT: tl.constexpr):
    """A tile with one row for each entry of `state`. Where that has several for a row, each is one thread's share."""
    maxima, _ = state
    ROWS: tl.constexpr = values.shape[0]
    SHARES: tl.constexpr = maxima.shape[0] // ROWS
    if SHARES > 1:
        VECTOR: tl.constexpr = 1 if LAYOUT == "strided" else 8
        TURNS: tl.constexpr = values.shape[1] // (SHARES * VECTOR)
        values = tl.permute(tl.reshape(values, (ROWS, TURNS, SHARES, VECTOR)), (0, 2, 1, 3))
        values = tl.reshape(values, (ROWS * SHARES, TURNS * VECTOR))
    return values


@triton.jit
def joined(shares, ROWS: tl.constexpr):
    maxima, totals = shares
    SHARES: tl.constexpr = maxima.shape[0] // ROWS
    maxima, totals = tl.reshape(maxima, (ROWS, SHARES)), tl.reshape(totals, (ROWS, SHARES))
    row_max = tl.max(maxima, 1)
    return row_max, tl.sum(totals * exp(maxima - shift_for(row_max)[:, None]), 1)


@triton.jit
def partials_of(partials, ROWS: tl.constexpr):
    """A program's place in the `Partial` table, and the strides of its fields and splits."""
    stride = tl.num_programs(0) * ROWS
    return partials + tl.program_id(0) * ROWS + tl.arange(0, ROWS), stride * tl.num_programs(1), stride


@triton.jit
def merged_state(partials, present, ROWS: tl.constexpr):
    mine, field, stride = partials_of(partials, ROWS)
    splits = tl.num_programs(1)
    SPLITS: tl.constexpr = max(1, 256 // ROWS)
    row_max = merge_maxima(mine, field, stride, splits, present, SPLITS)
    return row_max, merge_sums(mine, field, stride, splits, present, shift_for(row_max), False, False, False, SPLITS)[0]


@triton.jit
def walk(
    read,
    add,
    write,
    sources,
    targets,
    partials,
    rows,
    present,
    length,
    start,
    LOG: tl.constexpr,
    PASS: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARES: tl.constexpr,
):
    """Grid: (row blocks, splits). The splits of a row take turns at its tiles, and `start` is the max before any tile.

    A "held" pass has one tile. A "streamed" one sums its tiles from the last to the first, which it holds, and then
    reads the others again while the cache may still have them. If its rows are split, a "partial" pass summed them.
    Each of a row's `SHARES` threads keeps sums of its own, so that the loop has no barrier.
    """
    EVICTION: tl.constexpr = "evict_first" if PASS == "streamed" else ""  # for what is not needed again
    split, splits = 0 if PASS == "held" else tl.program_id(1), tl.num_programs(1)
    _, lead, body = row_body(rows, length, LAYOUT)
    zeros = tl.zeros((rows.shape[0] * SHARES,), tl.float32)
    state = (zeros + start, zeros)
    if PASS != "held":
        later = tl.cdiv(tl.cdiv(length, COLUMNS) - split, splits) - 1
        for step in range(tl.where(splits > 1 if PASS == "partial" else splits == 1, later, 0)):
            other = numbered_tile(lead, body, present, split + (later - step) * splits, COLUMNS)
            state = add(state, read(sources, other, LAYOUT, "evict_last"), LOG, LAYOUT)
    tile = numbered_tile(lead, body, present, split, COLUMNS)
    values = read(sources, tile, LAYOUT, EVICTION)
    if PASS != "held":
        state = add(state, values, LOG, LAYOUT)
    if SHARES > 1:  # joining one share, Triton 3.6 would give each thread a whole row of the tile
        state = joined(state, rows.shape[0])
    if LAYOUT == "ragged":
        columns, exist = row_ends(lead, body, length)
        ends = (0 * lead, columns, exist & present[:, None] & (split == 0))
        end_values = read(sources, ends, "strided", "")
        state = add(state, end_values, LOG, "strided")
    if PASS == "held":
        state = add(state, values, LOG, LAYOUT)  # last, so that `write` can reuse its exponentials
    elif PASS == "streamed":
        if splits > 1:
            state = merged_state(partials, present, rows.shape[0])

    if PASS == "partial":
        mine, field, stride = partials_of(partials, rows.shape[0])
        row_max, total = state
        tl.store(mine + MAX * field + split * stride, row_max)
        tl.store(mine + SUM_EXP * field + split * stride, total)
    else:
        write(targets, tile, values, state, LOG, LAYOUT, EVICTION)
        if LAYOUT == "ragged":
            # Several threads may read one element of so small a tile, and one of them may be about to overwrite it.
            tl.debug_barrier()
            write(targets, ends, end_values, state, LOG, "strided", "")
        if PASS == "streamed":
            for step in range(later):
                other = numbered_tile(lead, body, present, split + (step + 1) * splits, COLUMNS)
                write(targets, other, read(sources, other, LAYOUT, EVICTION), state, LOG, LAYOUT, EVICTION)
