"""A collection's passes: the kernels of one table, and three small ones that prepare their work."""

import math
import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.plans import cdiv, round_up
from ..kernels import lookups, pooling, runs
from ..kernels.directory import Features, Slots
from ..spec import STALE, Lookups, Pooled, RowGradients, Update
from . import spec
from .layout import layout_of
from .spec import Counter, Found, Jagged, PooledFeatures, Upstream

PLACE_BIAS = tl.constexpr(spec.PLACE_BIAS)
STALE_MESSAGE = tl.constexpr(f"torch_fused_losses: {STALE}")
_MOST_PLACES = 496  # every driver lets a kernel take 4 KiB of arguments
_PLACES_STEP = 16  # their count is rounded up to this, so that few variants are compiled
_BLOCK = 2048  # lengths


@triton.jit(debug=True)  # for the assert
def write_starts(starts, places, updates, seen, STEPS: tl.constexpr):
    """It also keeps the `Counter`, for which PyTorch's ops would cost the host four more launches."""
    if STEPS:
        count = tl.load(updates)
        tl.device_assert(count == tl.load(seen), STALE_MESSAGE)
        tl.store(updates, count + 1)
    elif updates is not None:
        tl.store(seen, tl.load(updates))
    for i in tl.static_range(len(places)):
        tl.store(starts + i, (places[i] - PLACE_BIAS) >> 4)


def _starts(like: Tensor, found: Found, counter: Counter | None = None, steps: bool = False) -> Tensor:
    """They travel as a kernel's arguments, since a CUDA graph keeps those, and no copy has to come from the host."""
    count = cdiv(found.places.bit_length(), 64)
    places = struct.unpack(f"<{count}q", found.places.to_bytes(8 * count, "little"))
    places += (spec.PLACE_BIAS,) * (round_up(count, _PLACES_STEP) - count)
    starts = like.new_empty(len(places), dtype=torch.int64)
    for first in range(0, len(places), _MOST_PLACES):
        updates, seen = counter if counter is not None and first == 0 else (None, None)
        part = dict(starts=starts[first:], places=places[first : first + _MOST_PLACES], updates=updates, seen=seen)
        launch(write_starts, (1,), **part, STEPS=steps and first == 0, num_warps=1)
    return starts


@triton.jit
def read_lengths(lengths, bags, lookups, BLOCK: tl.constexpr):
    """One that is negative or too long becomes just too long, so that pooling refuses it and no sum overflows."""
    bag = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    length = tl.load(lengths + bag, bag < bags, other=0).to(tl.int64)
    return bag, tl.where((length < 0) | (length > lookups), lookups + 1, length)


@triton.jit(do_not_specialize=["bags", "lookups"])
def sum_lengths(lengths, totals, bags, lookups, BLOCK: tl.constexpr):
    tl.store(totals + tl.program_id(0), tl.sum(read_lengths(lengths, bags, lookups, BLOCK)[1]))


@triton.jit(do_not_specialize=["bags", "lookups"])
def scan_lengths(lengths, totals, offsets, bags, lookups, BLOCK: tl.constexpr):
    earlier = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, tl.program_id(0), BLOCK):
        block = first + tl.arange(0, BLOCK)
        earlier += tl.load(totals + block, block < tl.program_id(0), other=0)
    bag, length = read_lengths(lengths, bags, lookups, BLOCK)
    tl.store(offsets + bag, tl.minimum(tl.sum(earlier) + tl.cumsum(length, 0) - length, lookups + 1), bag <= bags)


def _features(found: Found) -> Features:
    assert found.directory is not None
    rows, widths, columns, slots, means, _, _ = found.directory
    return Features(rows, widths, columns, slots, means, len(layout_of(found.layout).tables))


def forward(tables: list[Tensor], found: Found, jagged: Jagged, out: PooledFeatures, counter: Counter | None) -> None:
    bags = jagged.bags(out.offsets)
    blocks = cdiv(bags.size + 1, _BLOCK)
    totals = out.offsets.new_empty(blocks, dtype=torch.int64)
    shared = dict(lengths=jagged.lengths, totals=totals, bags=bags.size, lookups=bags.lookups, BLOCK=_BLOCK)
    launch(sum_lengths, (blocks,), **shared, num_warps=8)
    launch(scan_lengths, (blocks,), **shared, offsets=out.offsets, num_warps=8)
    pooled, width = Pooled(out.values, out.counts, winners=out.counts), layout_of(found.layout).widest
    pooling.pool(tables[0], bags, pooled, width, found.align, _features(found), _starts(totals, found, counter))


def _locate(found: Found, starts: Tensor, jagged: Jagged, upstream: Upstream) -> tuple[Lookups, Slots]:
    assert found.directory is not None
    layout, bags, grad_output = layout_of(found.layout), jagged.bags(upstream.offsets), upstream.grad_output
    row_stride, stride = grad_output.stride()
    unit = math.gcd(layout.align, row_stride)
    reach = (len(grad_output) * row_stride + layout.out_width * stride) // unit
    out = Lookups.empty(grad_output, layout.slots << layout.shift, bags, torch.int32 if reach < 2**31 else torch.int64)
    lookups.locate_into(out, 0, bags, upstream.counts, _features(found), (layout.shift, row_stride, stride, unit))
    widths = found.directory[5] if len(set(layout.widths)) > 1 else None
    align = math.gcd(found.align, unit)
    return out, Slots(starts, widths, layout.slots, layout.shift, layout.widest, align, unit, upstream.offsets[-1:])


def _sum_rows(
    found: Found, starts: Tensor, jagged: Jagged, upstream: Upstream, out: Tensor, step: Update | None
) -> None:
    located, slots = _locate(found, starts, jagged, upstream)
    entries = runs.sort_lookups(RowGradients(upstream.grad_output, located, None, False))
    runs.sum_levels(entries, jagged.bags(upstream.offsets).lookups, out, step, slots)


def table_gradients(found: Found, jagged: Jagged, upstream: Upstream) -> Tensor:
    assert found.directory is not None
    out = upstream.grad_output.new_empty(sum(layout_of(found.layout).sizes)).zero_()
    _sum_rows(found, found.directory[6], jagged, upstream, out, None)
    return out


def weight_gradients(tables: list[Tensor], found: Found, jagged: Jagged, upstream: Upstream) -> Tensor:
    assert jagged.weights is not None
    located, slots = _locate(found, _starts(tables[0], found), jagged, upstream)
    return lookups.weight_gradients(upstream.grad_output, tables[0], located, jagged.weights.dtype, slots)


def update_tables(
    tables: list[Tensor],
    states: list[Tensor],
    found: Found,
    jagged: Jagged,
    upstream: Upstream,
    step: Update,
    seen: Tensor,
) -> None:
    starts = _starts(tables[0], found, Counter(step.number, seen), steps=True)
    _sum_rows(found, starts, jagged, upstream, tables[0], Update(step.lr, step.number, step.rule, *states))
