"""Forward: the sum, mean or maximum of each bag's rows.

The lookups are also cut into pieces of a fixed length. One kernel pools the pieces that lie within a single bag, so
that the other, which walks through each bag, takes a long one in strides.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...._runtime.lengths import new_rows
from ...common.kernels.plans import cdiv
from ..spec import Bags, Pooled
from . import plans
from .directory import Features, feature_of
from .tiles import element, load_aligned, place, search

PIECE = tl.constexpr(plans.PIECE)
NOWHERE = tl.constexpr(2**31 - 1)
BAD_INDEX = tl.constexpr(-1)  # stands for the position of an index out of range, and so comes before all others


@triton.jit
def empty_pool(rows, columns, MAX: tl.constexpr):
    """The running values, the lookups that gave the maxima, how many lookups counted, and the first of those."""
    winners, count = tl.zeros_like(rows + columns), tl.zeros_like(rows)
    return tl.full(winners.shape, -float("inf") if MAX else 0.0, tl.float32), winners, count, count + NOWHERE


@triton.jit
def plus(a, b):
    """A debug build checks other 32-bit sums for overflow, which is too slow for a loop."""
    return tl.add(a, b, sanitize_overflow=False)


@triton.jit
def merge(pool, later, MAX: tl.constexpr):
    """A NaN never wins here, and a tie goes to the earlier lookup."""
    values, winners, count, first = pool
    later_values, later_winners, later_count, later_first = later
    if MAX:
        wins = later_values > values
        values, winners = tl.where(wins, later_values, values), tl.where(wins, later_winners, winners)
    else:
        values += later_values
    return values, winners, plus(count, later_count), tl.minimum(first, later_first)


@triton.jit
def read_lookup(
    table, ids, weights, layout, position, present, columns, inside, MAX: tl.constexpr, ALIGN: tl.constexpr
):
    """One lookup for each row of the tile, as a pool."""
    table_rows, row_stride, stride, padding = layout
    row = tl.load(ids + position, present, other=0).to(tl.int64)
    valid = row.to(tl.uint64, bitcast=True) < tl.cast(table_rows, tl.uint64)
    counts = present & valid & (row != padding)
    at = table + element(row, columns, row_stride, stride, ALIGN)
    values = tl.load(at, counts & inside, other=-float("inf") if MAX else 0.0).to(tl.float32)
    if weights is not None:
        values *= tl.load(weights + position, counts, other=0.0).to(tl.float32)
    first = tl.where(counts, position, tl.where(present & ~valid, BAD_INDEX, NOWHERE))
    return values, position, counts.to(tl.int32), first


@triton.jit
def add_lookups(
    pool,
    table,
    ids,
    weights,
    layout,
    start,
    end,
    columns,
    inside,
    MAX: tl.constexpr,
    ALIGN: tl.constexpr,
    STEPS: tl.constexpr,
):
    for step in range(0, tl.max(end - start), STEPS):
        for i in tl.static_range(STEPS):
            position = plus(plus(start, step), i)
            lookup = read_lookup(table, ids, weights, layout, position, position < end, columns, inside, MAX, ALIGN)
            pool = merge(pool, lookup, MAX)
    return pool


@triton.jit
def add_pieces(
    pool,
    values,
    winners,
    facts,
    width,
    start,
    end,
    columns,
    inside,
    MAX: tl.constexpr,
    ALIGN: tl.constexpr,
    STEPS: tl.constexpr,
):
    for step in range(0, tl.max(end - start), STEPS):
        for i in tl.static_range(STEPS):
            piece = plus(plus(start, step), i)
            at, present = element(piece, columns, width, 1, ALIGN), piece < end
            later = (
                tl.load(values + at, present & inside, other=-float("inf") if MAX else 0.0),
                tl.load(winners + at, present & inside, other=0) if MAX else 0,
                tl.load(facts + piece + piece, present, other=0),
                tl.load(facts + piece + piece + 1, present, other=NOWHERE),
            )
            pool = merge(pool, later, MAX)
    return pool


@triton.jit
def bag_end(offsets, marks, lookups, bag, present):
    marked = bag + 1 < marks
    return tl.where(marked, tl.load(offsets + bag + 1, present & marked, other=0).to(tl.int64), lookups)


@triton.jit
def own_table(first_table, features, starts, feature, columns, ALIGN: tl.constexpr):
    """A feature's table and its layout, which of these columns it has, and whether it has any."""
    rows, widths, _, slots, _, _ = features
    width = load_aligned(widths + feature, ALIGN).to(tl.int32)
    table = first_table + load_aligned(starts + tl.load(slots + feature), ALIGN)
    return table, (tl.load(rows + feature), width, 1, -1), columns < width, tl.min(columns) < width


@triton.jit(do_not_specialize=["lookups", "marks", "bags", "table_rows", "padding"])
def pool_pieces(
    table,
    ids,
    offsets,
    weights,
    piece_values,
    piece_winners,
    piece_facts,
    lookups,
    marks,
    bags,
    table_rows,
    width,
    row_stride,
    stride,
    padding,
    features,
    starts,
    MAX: tl.constexpr,
    ALIGN: tl.constexpr,
    STRIPES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
):
    piece, columns, inside = place(width, ALIGN, STRIPES, ROWS, COLUMNS)
    start = piece * PIECE
    bag = search(offsets, marks, start)
    whole = (bag < bags) & (start + PIECE <= tl.minimum(bag_end(offsets, marks, lookups, bag, True), lookups))
    layout = table_rows, row_stride, stride, padding
    if features is not None:
        feature, _ = feature_of(features, bag, bags)
        table, layout, inside, has_columns = own_table(table, features, starts, feature, columns, ALIGN)
        whole &= has_columns
    values, winners, count, first = add_lookups(
        empty_pool(piece, columns, MAX),
        table,
        ids,
        weights,
        layout,
        start,
        tl.where(whole, start + PIECE, start),
        columns,
        inside,
        MAX,
        ALIGN,
        STEPS,
    )
    at = element(piece, columns, width, 1, ALIGN)
    tl.store(piece_values + at, values, whole & inside)
    if MAX:
        tl.store(piece_winners + at, winners, whole & inside)
    tl.store(piece_facts + 2 * piece, count, whole)
    tl.store(piece_facts + 2 * piece + 1, first, whole)


# Triton keeps a device assert only in a debug build.
@triton.jit(do_not_specialize=["lookups", "marks", "bags", "table_rows", "padding"], debug=True)
def pool_bags(
    table,
    ids,
    offsets,
    weights,
    piece_values,
    piece_winners,
    piece_facts,
    out,
    counts,
    out_winners,
    out_width,
    lookups,
    marks,
    bags,
    table_rows,
    width,
    row_stride,
    stride,
    padding,
    features,
    starts,
    MAX: tl.constexpr,
    ALIGN: tl.constexpr,
    STRIPES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
):
    bag, columns, inside = place(width, ALIGN, STRIPES, ROWS, COLUMNS)
    present, layout = bag < bags, (table_rows, row_stride, stride, padding)
    if features is not None:
        feature, sample = feature_of(features, bag, bags)
        table, layout, inside, has_columns = own_table(table, features, starts, feature, columns, ALIGN)
        present &= has_columns
    start, end = tl.load(offsets + bag, present, other=0).to(tl.int64), bag_end(offsets, marks, lookups, bag, present)
    ordered = tl.where(bag == 0, start == 0, start >= 0) & (start <= end) & (end <= lookups)
    start, end = tl.where(present & ordered, start, 0).to(tl.int32), tl.where(present & ordered, end, 0).to(tl.int32)

    # The lookups before the first whole piece and the pieces, then in a second round the lookups after them.
    first_piece, last_piece = tl.cdiv(start, PIECE), end // PIECE
    is_long, pool = first_piece < last_piece, empty_pool(bag, columns, MAX)
    stop = tl.where(is_long, first_piece * PIECE, end)
    for _ in range(1 + tl.max(is_long.to(tl.int32))):
        pool = add_lookups(pool, table, ids, weights, layout, start, stop, columns, inside, MAX, ALIGN, STEPS)
        pool = add_pieces(
            pool,
            piece_values,
            piece_winners,
            piece_facts,
            width,
            first_piece,
            last_piece,
            columns,
            inside,
            MAX,
            ALIGN,
            STEPS,
        )
        start, stop, first_piece = tl.where(is_long, last_piece * PIECE, end), end, last_piece
    values, winners, count, first = pool
    if features is None:
        tl.device_assert(ordered, "torch_fused_losses: offsets must start at 0, never decrease, and end within input")
        tl.device_assert(first != BAD_INDEX, "torch_fused_losses: an index is not a row of the table")
        at = element(bag, columns, width, 1, ALIGN)
    else:
        tl.device_assert(ordered, "torch_fused_losses: lengths must not be negative, or sum to more than len(values)")
        tl.device_assert(first != BAD_INDEX, "torch_fused_losses: an id is not a row of its feature's table")
        at = element(sample, columns, out_width, 1, ALIGN) + load_aligned(features[2] + feature, ALIGN)
        count = tl.where(tl.load(features[4] + feature) != 0, count, 1)
    if MAX:
        # As in PyTorch, a NaN wins if it comes first. An empty bag reads zeros here.
        found = (first != BAD_INDEX) & (first != NOWHERE)
        earliest = read_lookup(table, ids, None, layout, first, found, columns, inside, False, ALIGN)[0]
        wins = (earliest != earliest) | (values == -float("inf"))
        values = tl.where(wins, earliest, values)
        tl.store(out_winners + at, tl.where(wins, first, winners), present & inside)
    if counts is not None:
        values /= tl.maximum(count, 1).to(tl.float32)
        tl.store(counts + bag, count, present)
    # The NaN is for builds that drop asserts.
    tl.store(out + at, tl.where(ordered & (first != BAD_INDEX), values, float("nan")), present & inside)


def forward(table: Tensor, bags: Bags, out: Pooled) -> None:
    pool(table, bags, out, table.shape[1], plans.alignment(table))


def pool(
    table: Tensor,
    bags: Bags,
    out: Pooled,
    width: int,
    align: int,
    features: Features | None = None,
    starts: Tensor | None = None,
) -> None:
    """With `features`, `table` is the first of a collection, whose slots have these `starts` and at most this width."""
    is_max, pieces = bags.pooling == "max", cdiv(bags.lookups, plans.PIECE)
    if features is None:
        tiling, options = plans.walk_tiling_for(width, table.itemsize, align, loads_more=is_max), {}
    else:  # which Inductor never sees, so it may have the asserts without a check of each 32-bit sum
        tiling, options = plans.collection_pool_tiling(width, table.itemsize, align), {"sanitize_overflow": False}
    shared = dict(
        table=table,
        ids=bags.ids,
        offsets=bags.offsets,
        weights=bags.weights,
        piece_values=new_rows(table, pieces * width, dtype=torch.float32),
        piece_winners=new_rows(table, pieces * width, dtype=torch.int32) if is_max else None,
        piece_facts=new_rows(table, 2 * pieces, dtype=torch.int32),
        lookups=bags.lookups,
        marks=bags.offsets.shape[0],
        bags=bags.size,
        table_rows=table.shape[0],
        width=width,
        row_stride=table.stride(0),
        stride=table.stride(1),
        padding=bags.padding,
        features=None if features is None else tuple(features),
        starts=starts,
        MAX=is_max,
        **tiling.arguments(),
        **options,
    )
    launch(pool_pieces, tiling.programs(pieces, width), **shared)
    launch(
        pool_bags,
        tiling.programs(bags.size, width),
        **shared,
        out=out.values,
        counts=out.counts if bags.pooling == "mean" else None,
        out_winners=out.winners if is_max else None,
        out_width=None if features is None else out.values.shape[1],
    )
