"""A collection's passes in PyTorch: those of one table, for each in turn."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import fallback as one_table
from ..fallback_steps import count_step
from ..spec import Bags, Pooled, RowGradients, Update
from .layout import Layout, layout_of
from .spec import Counter, Found, Jagged, PooledFeatures, Upstream


class _Part(NamedTuple):
    """The lookups of one table."""

    table: int
    features: list[int]
    positions: Tensor  # in the call's ids
    bags: Bags


def _offsets(jagged: Jagged) -> Tensor:
    lengths, lookups = jagged.lengths.flatten().long(), len(jagged.ids)
    one_table.require(lengths >= 0, lengths, "lengths must not be negative")
    ends = lengths.clamp(0, lookups + 1).cumsum(0)  # which cannot overflow
    one_table.require(ends <= lookups, lengths, f"lengths must not sum to more than len(values), which is {lookups}")
    return F.pad(ends.clamp(max=lookups), (1, 0))


def _parts(layout: Layout, jagged: Jagged, offsets: Tensor) -> Iterator[_Part]:
    lengths, lookups = offsets.diff().view(jagged.lengths.shape), len(jagged.ids)
    bounds = F.pad(lengths.sum(1).cumsum(0), (1, 0))
    readers: dict[int, list[int]] = {}
    for feature, table in enumerate(layout.tables):
        readers.setdefault(table, []).append(feature)
    for table, features in readers.items():
        if offsets.is_cpu:
            positions = torch.cat([torch.arange(*bounds[f : f + 2].tolist(), device="cpu") for f in features])
        else:  # only the device knows the bounds, so the other tables' ids follow as padding
            every = torch.arange(lookups, device=offsets.device)
            outside = torch.stack([(every < bounds[f]) | (every >= bounds[f + 1]) for f in features]).all(0)
            positions = outside.argsort(stable=True)
        own_offsets = F.pad(torch.cat([lengths[f] for f in features]).cumsum(0), (1, 0))
        weights = None if jagged.weights is None else jagged.weights[positions]
        own = jagged._replace(ids=jagged.ids[positions], weights=weights)
        yield _Part(table, features, positions, own.bags(own_offsets))


def _columns(matrix: Tensor, layout: Layout, feature: int) -> Tensor:
    return matrix.narrow(1, layout.columns[feature], layout.widths[feature])


def _check_ids(layout: Layout, jagged: Jagged, offsets: Tensor) -> None:
    """On the CPU, where the error can say which feature it is."""
    bounds = offsets[:: jagged.lengths.shape[1] or 1].tolist()
    for feature, (table, start, end) in enumerate(zip(layout.tables, bounds, bounds[1:], strict=False)):
        ids, rows = jagged.ids[start:end].long(), layout.shapes[table][0]
        message = f"an id of feature {feature} is not one of its table's {rows} rows"
        one_table.require((ids >= 0) & (ids < rows), ids, message, first=start)


def forward(tables: list[Tensor], found: Found, jagged: Jagged, out: PooledFeatures, counter: Counter | None) -> None:
    layout, offsets = layout_of(found.layout), out.offsets.copy_(_offsets(jagged))
    if counter is not None:
        counter.seen.copy_(counter.updates)
    if offsets.is_cpu:
        _check_ids(layout, jagged, offsets)
    if any(layout.means):
        rows = zip(jagged.lengths, layout.means, strict=True)
        out.counts.copy_(torch.cat([lengths if is_mean else torch.ones_like(lengths) for lengths, is_mean in rows]))
    for table, features, _, bags in _parts(layout, jagged, offsets):
        for pooling in {"mean" if layout.means[feature] else "sum" for feature in features}:
            pooled = Pooled.empty(tables[table], bags := bags._replace(pooling=pooling))
            one_table.forward(tables[table], bags, pooled)
            for feature, values in zip(features, pooled.values.tensor_split(len(features)), strict=True):
                if layout.means[feature] == (pooling == "mean"):
                    _columns(out.values, layout, feature).copy_(values)


def _row_gradients(found: Found, jagged: Jagged, upstream: Upstream) -> Iterator[tuple[_Part, RowGradients]]:
    layout = layout_of(found.layout)
    for part in _parts(layout, jagged, upstream.offsets):
        if rows := layout.shapes[part.table][0]:
            grad_output = torch.cat([_columns(upstream.grad_output, layout, f) for f in part.features])
            counts = None
            if any(layout.means):
                counts = torch.cat([upstream.counts.view(jagged.lengths.shape)[f] for f in part.features])
            yield part, RowGradients(grad_output, one_table.locate(grad_output, rows, part.bags, counts), None, False)


def table_gradients(found: Found, jagged: Jagged, upstream: Upstream) -> Tensor:
    layout = layout_of(found.layout)
    out = upstream.grad_output.new_zeros(sum(layout.sizes))
    by_table = out.split(layout.sizes)
    for part, gradients in _row_gradients(found, jagged, upstream):
        one_table.write_gradient(gradients, by_table[part.table].view(layout.shapes[part.table]))
    return out


def weight_gradients(tables: list[Tensor], found: Found, jagged: Jagged, upstream: Upstream) -> Tensor:
    assert jagged.weights is not None
    out = torch.zeros_like(jagged.weights)
    for part, (grad_output, lookups, _, _) in _row_gradients(found, jagged, upstream):
        out[part.positions] += one_table.weight_gradients(grad_output, tables[part.table], lookups, out.dtype)
    return out


def update_tables(
    tables: list[Tensor],
    states: list[Tensor],
    found: Found,
    jagged: Jagged,
    upstream: Upstream,
    step: Update,
    seen: Tensor,
) -> None:
    layout = layout_of(found.layout)
    count_step(step.number, seen)
    for (table, *_), gradients in _row_gradients(found, jagged, upstream):
        update = Update(step.lr, step.number, step.rule, *states[table :: len(tables)])
        one_table.update_table(gradients, tables[table], update, layout.first_slots[table] << layout.shift)
