"""The passes of backward that take each lookup on its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...._runtime.lengths import length_of, new_rows
from ...common.kernels.plans import cdiv
from .. import spec as _bags
from ..spec import Bags, Lookups, RowGradients, key_dtype
from . import plans
from .directory import Features, Slots, feature_of, find_row, slot_arguments, start_of
from .tiles import aligned, element, place, search

NO_ROW = tl.constexpr(_bags.NO_ROW)
_BLOCK = 512


@triton.jit(do_not_specialize=["lookups", "marks", "bags", "table_rows", "padding"])
def locate_lookups(
    ids,
    offsets,
    weights,
    counts,
    keys,
    owners,
    factors,
    lookups,
    marks,
    bags,
    table_rows,
    padding,
    features,
    numbering,
    BLOCK: tl.constexpr,
):
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = position < lookups
    row, bag = tl.load(ids + position, present, other=0).to(tl.int64), search(offsets, marks, position)
    key, owner = row, bag
    if features is not None:
        rows, _, columns, slots, _, _ = features
        shift, row_stride, stride, unit = numbering
        feature, sample = feature_of(features, bag, bags)
        table_rows, key = tl.load(rows + feature), row + (tl.load(slots + feature) << shift)
        owner = (sample.to(tl.int64) * row_stride + tl.load(columns + feature) * stride) >> unit // 2
    counted = present & (bag < bags) & (row >= 0) & (row < table_rows) & (row != padding)
    tl.store(keys + position, tl.where(counted, key, NO_ROW), present)
    tl.store(owners + position, owner, present)
    if weights is not None:
        tl.store(factors + position, tl.load(weights + position, counted, other=0.0), present)
    if counts is not None:
        count = tl.maximum(tl.load(counts + bag, counted, other=1), 1)
        tl.store(factors + position, tl.div_rn(1.0, count.to(tl.float32)), present)


def locate(like: Tensor, table_rows: int, bags: Bags, counts: Tensor | None) -> Lookups:
    return locate_into(Lookups.empty(like, table_rows, bags), table_rows, bags, counts)


def locate_into(
    out: Lookups,
    table_rows: int,
    bags: Bags,
    counts: Tensor | None,
    features: Features | None = None,
    numbering: tuple[int, ...] | None = None,
) -> Lookups:
    """A collection's `numbering` is its slots' shift, the upstream gradient's strides, and the owners' unit."""
    launch(
        locate_lookups,
        (cdiv(bags.lookups, _BLOCK),),
        ids=bags.ids,
        offsets=bags.offsets,
        weights=bags.weights,
        counts=counts if bags.pooling == "mean" else None,
        keys=out.keys,
        owners=out.owners,
        factors=out.factors,
        lookups=bags.lookups,
        marks=bags.offsets.shape[0],
        bags=bags.size,
        table_rows=table_rows,
        padding=bags.padding,
        features=None if features is None else tuple(features),
        numbering=numbering,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit(do_not_specialize=["maxima", "lookups", "table_rows"])
def locate_maxima(ids, winners, keys, owners, places, maxima, lookups, table_rows, width, BLOCK: tl.constexpr):
    maximum = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = maximum < maxima
    position = tl.load(winners + maximum, present, other=-1)
    row = tl.load(ids + position, (position >= 0) & (position < lookups), other=NO_ROW).to(tl.int64)
    tl.store(keys + maximum, tl.where((row >= 0) & (row < table_rows), row, NO_ROW), present)
    tl.store(owners + maximum, maximum // width, present)
    tl.store(places + maximum, maximum, present)


def locate_winners(grad_output: Tensor, winners: Tensor, table_rows: int, bags: Bags) -> RowGradients:
    """Each maximum as a lookup of its own, which wins one column. Long bags have fewer of those to sort."""
    maxima, places = winners.numel(), torch.empty_like(winners)
    keys, owners = winners.new_empty(maxima, dtype=key_dtype(table_rows)), winners.new_empty(maxima)
    launch(
        locate_maxima,
        (cdiv(maxima, _BLOCK),),
        ids=bags.ids,
        winners=winners,
        keys=keys,
        owners=owners,
        places=places,
        maxima=maxima,
        lookups=bags.lookups,
        table_rows=table_rows,
        width=winners.shape[1],
        BLOCK=_BLOCK,
    )
    return RowGradients(grad_output, Lookups(keys, owners, None), places, False)


@triton.jit(do_not_specialize=["lookups"])
def lookup_dots(
    grad_output,
    table,
    keys,
    owners,
    out,
    lookups,
    width,
    grad_row_stride,
    grad_output_stride,
    row_stride,
    stride,
    slots,
    widths,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    present = position < lookups
    row = tl.load(keys + position, present, other=NO_ROW)[:, None]
    bag = tl.load(owners + position, present, other=0)[:, None]
    key, own_width = row, width
    if slots is not None:
        slot, row, own_width = find_row(slots, widths, key, width, ALIGN)
        table, row_stride = table + start_of(slots, slot, 0, ALIGN), own_width
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask = (key != NO_ROW) & (columns < aligned(own_width, ALIGN))
        left = tl.load(grad_output + element(bag, columns, grad_row_stride, grad_output_stride, ALIGN), mask, other=0.0)
        right = tl.load(table + element(row, columns, row_stride, stride, ALIGN), mask, other=0.0)
        total += left.to(tl.float32) * right.to(tl.float32)
    tl.store(out + position, tl.sum(total, 1), present)


def weight_gradients(
    grad_output: Tensor, table: Tensor, lookups: Lookups, dtype: torch.dtype, slots: Slots | None = None
) -> Tensor:
    """Those of the per-sample weights."""
    if slots is None:
        width, align, grad_row_stride = table.shape[1], plans.alignment(grad_output, table), grad_output.stride(0)
    else:
        width, align, grad_row_stride = slots.width, slots.align, slots.unit
    count = length_of(lookups.keys)
    tiling, out = plans.lookup_tiling_for(width, align), new_rows(table, count, dtype=dtype)
    launch(
        lookup_dots,
        (cdiv(count, tiling.rows),),
        grad_output=grad_output,
        table=table,
        keys=lookups.keys,
        owners=lookups.owners,
        out=out,
        lookups=count,
        width=width,
        grad_row_stride=grad_row_stride,
        grad_output_stride=grad_output.stride(1),
        row_stride=table.stride(0),
        stride=table.stride(1) if slots is None else 1,
        **slot_arguments(slots),
        ALIGN=tiling.align,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
    )
    return out


@triton.jit(do_not_specialize=["lookups"])
def lookup_gradients(
    grad_output,
    keys,
    owners,
    factors,
    out,
    lookups,
    width,
    row_stride,
    stride,
    ALIGN: tl.constexpr,
    STRIPES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    position, columns, inside = place(width, ALIGN, STRIPES, ROWS, COLUMNS)
    present = position < lookups
    counted = tl.load(keys + position, present, other=NO_ROW) != NO_ROW
    at = element(tl.load(owners + position, present, other=0), columns, row_stride, stride, ALIGN)
    values = tl.load(grad_output + at, counted & inside, other=0.0).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + position, present, other=0.0)
    tl.store(out + element(position, columns, width, 1, ALIGN), values, present & inside)


def entry_gradients(grad_output: Tensor, lookups: Lookups) -> Tensor:
    """What each lookup adds to its row's gradient."""
    count, width = length_of(lookups.keys), grad_output.shape[1]
    tiling, out = plans.lookup_tiling(grad_output), new_rows(grad_output, count, width)
    launch(
        lookup_gradients,
        tiling.programs(count, width),
        grad_output=grad_output,
        keys=lookups.keys,
        owners=lookups.owners,
        factors=lookups.factors,
        out=out,
        lookups=count,
        width=width,
        row_stride=grad_output.stride(0),
        stride=grad_output.stride(1),
        ALIGN=tiling.align,
        STRIPES=tiling.stripes,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
    )
    return out
