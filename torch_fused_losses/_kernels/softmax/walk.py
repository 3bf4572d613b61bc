"""How a program goes through its rows, in forward and in backward.

Both take a sum over each row and then write it. They differ in three functions: `read` loads a tile, `add` takes it
into the rows' (peak, total), and `write` stores the result.
"""

import triton
import triton.language as tl

from ..fields import PEAK, TOTAL
from ..rows import row_body, row_ends
from ..splits import merge_peaks, merge_sums
from ..tiles import shift_for

STAGES = tl.constexpr(1)
FIRST = tl.constexpr("evict_last")
SECOND = tl.constexpr("evict_first")
STORE = tl.constexpr("")


@triton.jit
def place_rows(size1, size2, run, ROWS: tl.constexpr, RUN_UNIT: tl.constexpr):
    """A program's index in each row dimension, and which of its rows exist."""
    blocks = tl.cdiv(run, ROWS)
    outer = tl.program_id(0) // blocks
    index = (tl.program_id(0) % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return (outer // size2 // size1, outer // size2 % size1, outer % size2, index), index < run // RUN_UNIT * RUN_UNIT


@triton.jit
def row_offsets(place, stride0, stride1, stride2, stride3):
    outer = place[0].to(tl.int64) * stride0 + place[1].to(tl.int64) * stride1 + place[2].to(tl.int64) * stride2
    return outer + place[3] * stride3


@triton.jit
def offsets_in(rows, stride, tile, ALIGNED: tl.constexpr):
    start = rows + tile[0].to(tl.int64) * stride
    if ALIGNED:
        start = start // 8 * 8
    return start[:, None] + tile[1].to(tl.int64) * stride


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
def numbered_tile(head, body, present, number, COLUMNS: tl.constexpr):
    """(offset, lanes, exists), for the columns `offset + lanes`."""
    lanes = tl.arange(0, COLUMNS)[None, :]
    return head + number * COLUMNS, lanes, (lanes < (body - number * COLUMNS)[:, None]) & present[:, None]


@triton.jit
def partials_of(partials, ROWS: tl.constexpr):
    """A program's place in the `Partial` table, and the strides of its fields and splits."""
    stride = tl.num_programs(0) * ROWS
    return partials + tl.program_id(0) * ROWS + tl.arange(0, ROWS), stride * tl.num_programs(1), stride


@triton.jit
def merged_state(partials, present):
    mine, field, stride = partials_of(partials, present.shape[0])
    splits = tl.num_programs(1)
    SPLITS: tl.constexpr = max(1, 256 // present.shape[0])
    peak = merge_peaks(mine, field, stride, splits, present, SPLITS)
    return peak, merge_sums(mine, field, stride, splits, present, shift_for(peak), False, False, False, SPLITS)[0]


@triton.jit
def walk(
    read, add, write, sources, targets, partials, rows, present, length, start,
    LOG: tl.constexpr, PASS: tl.constexpr, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (row blocks, splits). The splits of a row take turns at its tiles, and `start` is the peak of no tile.

    A "held" pass has one tile. A "streamed" one sums its tiles from the last to the first, which it holds, and then
    reads the others again while the cache may still have them. If its rows are split, a "partial" pass summed them.
    """
    split, splits = 0 if PASS == "held" else tl.program_id(1), tl.num_programs(1)
    _, head, body = row_body(rows, length, LAYOUT)
    state = (tl.zeros(rows.shape, tl.float32) + start, tl.zeros(rows.shape, tl.float32))
    if PASS != "held":
        later = tl.cdiv(tl.cdiv(length, COLUMNS) - split, splits) - 1
        for step in tl.range(tl.where(splits > 1 if PASS == "partial" else splits == 1, later, 0), num_stages=STAGES):
            other = numbered_tile(head, body, present, split + (later - step) * splits, COLUMNS)
            state = add(state, read(sources, other, LAYOUT, FIRST), LOG)
    tile = numbered_tile(head, body, present, split, COLUMNS)
    values = read(sources, tile, LAYOUT, "" if PASS == "held" else SECOND)
    if LAYOUT == "ragged":
        columns, exist = row_ends(head, body, length)
        ends = (0 * head, columns, exist & present[:, None] & (split == 0))
        end_values = read(sources, ends, "strided", "")
        state = add(state, end_values, LOG)
    if PASS != "streamed":
        state = add(state, values, LOG)
    elif splits == 1:
        state = add(state, values, LOG)
    else:
        state = merged_state(partials, present)

    if PASS == "partial":
        mine, field, stride = partials_of(partials, rows.shape[0])
        tl.store(mine + PEAK * field + split * stride, state[0])
        tl.store(mine + TOTAL * field + split * stride, state[1])
    else:
        write(targets, tile, values, state, LOG, LAYOUT)
        if LAYOUT == "ragged":
            # Several threads may read one element of so small a tile, and one of them may be about to overwrite it.
            tl.debug_barrier()
            write(targets, ends, end_values, state, LOG, "strided")
        if PASS == "streamed":
            for step in tl.range(later, num_stages=STAGES):
                other = numbered_tile(head, body, present, split + (step + 1) * splits, COLUMNS)
                write(targets, other, read(sources, other, LAYOUT, SECOND), state, LOG, LAYOUT)
