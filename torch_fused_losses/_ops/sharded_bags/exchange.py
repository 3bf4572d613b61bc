"""Sending the ranks' batches to the rows that they name, and the pooled rows back.

    ids, lengths --to all--> keep what is held here --pool--> (ranks x batch, own columns) --a part to each--> result

Every buffer's shape follows from the batch size and `capacity`, so the host never waits. Each collective is an
all-to-all: partial sums are then added here, in float32 and in the same order at every call.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_internals import start_all_to_all, wait_for
from ..common.dtypes import statistics_dtype
from ..common.jagged import Batch, constants, runs_at, sources_of, starts_of
from .layout import Layout


class _AllToAll(torch.autograd.Function):
    """Backward sends the gradient the opposite way, times `factor`."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], factor: float, group: str) -> Tensor:
        ctx.sent, ctx.received, ctx.factor, ctx.group = sent, received, factor, group
        return wait_for(start_all_to_all(flat, sent, received, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        started = start_all_to_all((gradient * ctx.factor).contiguous(), ctx.received, ctx.sent, ctx.group)
        return wait_for(started), None, None, None, None


def to_capacity(vector: Tensor, layout: Layout) -> Tensor:
    """Cut or padded. The lengths are not compared, which would give each outcome a graph of its own."""
    return F.pad(vector, (0, layout.capacity))[: layout.capacity]


def gather_batches(own: Batch, is_sound: Tensor, layout: Layout, group: str) -> Batch:
    """Every rank's batch along a new first dimension. `own` has `capacity` values."""
    ranks, bags = layout.ranks, own.lengths.numel()
    wire = torch.int32 if max(layout.rows) <= 2**31 else torch.int64
    packet, each = torch.cat([own.lengths.flatten().to(wire), own.values.to(wire)]) * is_sound, [1] * ranks
    packets = wait_for(start_all_to_all(packet.repeat(ranks, 1), each, each, group))
    weights = None
    if own.weights is not None:
        # The tables' gradients are averaged over the ranks. A rank's weights are its own, so that is undone for them.
        copies = own.weights.where(is_sound, 0).repeat(ranks, 1)
        weights = _AllToAll.apply(copies, each, each, float(ranks), group)
    return Batch(packets[:, bags:], packets[:, :bags].unflatten(1, own.lengths.shape), weights)


def _only_held_rows(ids: Tensor, lengths: Tensor, features: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """The ids as rows of this rank's shards, an order that has the held ones first, and how many each bag has."""
    first, held = (F.pad(constants(each, ids), (0, 1))[features] for each in (layout.first_rows, layout.held_rows))
    rows = ids - first
    is_held = (rows >= 0) & (rows < held)
    before, places = F.pad(is_held.cumsum(0), (1, 0)), torch.arange(ids.shape[0], device=ids.device)
    targets = before[:-1].where(is_held, before[-1:] + places - before[:-1])
    counts = before[F.pad(lengths.flatten().cumsum(0), (1, 0))].diff().view(lengths.shape)
    return rows.to(ids.dtype), places.scatter(0, targets, places), counts


def _weights_of_means(held: Tensor, whole: Tensor, places: int, layout: Layout, dtype: torch.dtype) -> Tensor:
    """A rank's part of a mean is its sum over the whole bag's length. As a weight, that is applied before rounding."""
    divisors = F.pad((whole * constants(layout.means, whole)[:, None]).flatten(), (0, 1))
    return divisors.clamp(min=1).to(dtype).reciprocal()[runs_at(held.flatten(), places)]


def keep_own(gathered: Batch, layout: Layout, wide: torch.dtype) -> Batch:
    """What this rank pools, as one batch of `ranks` times the size, with `ranks * capacity` values."""
    if not layout.pooled:
        nothing = torch.zeros_like(gathered.lengths[:, 0]).view(1, -1)
        return Batch(gathered.values[0], nothing, None if gathered.weights is None else gathered.weights[0])
    pooled, ranks = constants(layout.pooled, gathered.values), layout.ranks
    sizes = gathered.lengths.sum(2)
    starts = starts_of(sizes) + layout.capacity * torch.arange(ranks, device=sizes.device)[:, None]
    # A run is one rank's ids of one feature.
    starts, sizes, lengths = (each.transpose(0, 1)[pooled] for each in (starts, sizes, gathered.lengths))
    runs = runs_at(sizes.flatten(), ranks * layout.capacity)
    sources = sources_of(starts.flatten(), sizes.flatten(), runs)
    values, lengths = gathered.values.flatten().index_select(0, sources), lengths.flatten(1)
    if layout.shared_columns:
        rows, order, held = _only_held_rows(values, lengths, runs // ranks, layout)
        if layout.splits_means:
            return Batch(rows[order], held, _weights_of_means(held, lengths, order.shape[0], layout, wide))
        values, lengths, sources = rows[order], held, sources[order]
    weights = None if gathered.weights is None else gathered.weights.flatten().index_select(0, sources)
    return Batch(values, lengths, weights)


def return_results(pooled: Tensor, batch: int, layout: Layout, group: str) -> Tensor:
    """This rank's `(batch, sum of all widths)` from each rank's `pooled`."""
    ranks, shared = layout.ranks, layout.shared_columns
    sent, received = [batch * layout.columns[layout.rank]] * ranks, [batch * each for each in layout.columns]
    flat = _AllToAll.apply(pooled[:, : layout.columns[layout.rank]].flatten(), sent, received, 1 / ranks, group)
    parts = [part.view(batch, each) for part, each in zip(flat.split(received), layout.columns, strict=True)]
    if shared:
        halves = [part.split([shared, part.shape[1] - shared], 1) for part in parts]
        total = torch.stack([partial for partial, _ in halves]).sum(0, dtype=statistics_dtype(pooled))
        parts = [total.to(pooled.dtype), *(whole for _, whole in halves)]
    arrived = torch.cat(parts, 1)
    if list(layout.arrivals) == sorted(layout.arrivals):
        return arrived
    starts, widths = constants(layout.arrivals, flat), constants(layout.widths, flat)
    return arrived.index_select(1, sources_of(starts, widths, runs_at(widths, arrived.shape[1])))
