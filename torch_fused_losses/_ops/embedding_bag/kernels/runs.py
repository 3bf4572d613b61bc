"""Each row's gradient: the sum over its run of the sorted lookups.

The lookups are cut into equal slices, whatever the runs' lengths. A slice finishes the runs inside it, and leaves the
sums of its first and last run to the next level. Those are sorted too, so the same kernel takes them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...._runtime.lengths import length_of, new_rows
from ...common.kernels.plans import cdiv
from ..spec import RowGradients, Update
from . import optimizers, plans
from .directory import Slots, find_row, lies_beside, slot_arguments, start_of
from .lookups import NO_ROW
from .optimizers import bias_correction, round_at_random, step_noise
from .tiles import STRIPE_AXIS, aligned, element, place, search


@triton.jit
def prefetch(at):
    tl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [at.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def prefetch_indices(keys, order, owners, entry, last, STEPS: tl.constexpr):
    """A row is three loads away from its entry. This has the first two cached for the rounds after `entry`'s.

    Loading them early instead would have the loop carry them, which Triton 3.8 compiles differently each time.
    """
    soon = tl.minimum(entry + STEPS + tl.arange(0, STEPS)[None, None, :], last)
    later = tl.minimum(soon + STEPS, last)
    prefetch(keys + later)
    prefetch(order + later)
    prefetch(owners + tl.load(order + soon))


@triton.jit
def read_entry(
    source, order, owners, factors, frequencies, winners, layout, entry, counted, columns, inside, ALIGN: tl.constexpr
):
    width, row_stride, stride = layout
    row = entry
    if order is not None:
        lookup = tl.load(order + entry, counted, other=0).to(tl.int32)
        row = tl.load(owners + lookup, counted, other=0)
    at = source + element(row, columns, row_stride, stride, ALIGN)
    values = tl.load(at, counted & inside, other=0.0).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + lookup, counted, other=0.0)
    if frequencies is not None:
        values /= tl.load(frequencies + entry, counted, other=1).to(tl.float32)
    if winners is not None:
        won = tl.load(winners + element(row, columns, width, 1, ALIGN), counted & inside, other=0) == lookup
        values = tl.where(won, values, 0.0)
    return values


@triton.jit(do_not_specialize=["entries", "length", "seed", "used"])
def sum_runs(
    source,
    keys,
    order,
    owners,
    factors,
    frequencies,
    winners,
    edge_sums,
    edge_keys,
    out,
    lr,
    state,
    entries,
    length,
    width,
    row_stride,
    stride,
    out_row_stride,
    out_stride,
    eps,
    squares,
    averages,
    betas,
    number,
    decay,
    seed,
    slots,
    widths,
    used,
    ALIGN: tl.constexpr,
    STRIPES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
):
    """Write finished sums to the rows of `out` or, given `lr`, take a step against them. The top level has no edges.

    `state` has a number for each row, and `squares` and `averages` one for each element. With `slots`, each of these
    and `out` is the first of a collection's, and a key leads to its own table and width.
    """
    part, columns, inside = place(width, ALIGN, STRIPES, ROWS, COLUMNS)
    if used is None:
        first = part * length
    else:
        # Padding is sorted to the front. All slices share the rest, so that it costs no time here.
        slices, wanted = tl.cdiv(entries, length), tl.minimum(tl.maximum(tl.load(used), 1), entries)
        length = tl.cdiv(wanted, slices * STEPS) * STEPS
        first = entries - wanted + part * length
    last = tl.minimum(first + length, entries) - 1
    first_key = tl.load(keys + tl.minimum(first, last))
    if edge_sums is not None:
        first_sum = edge_sums + element(2 * part, columns, width, 1, ALIGN)
    if lr is not None:
        rate = tl.load(lr).to(tl.float32)
    if averages is not None:
        correction = bias_correction(betas, number)
    if seed is not None:
        noise = step_noise(seed, number)

    if widths is not None:
        if lies_beside(slots, widths, first_key, tl.load(keys + last), columns):
            length = 0

    total = tl.zeros((part + columns).shape, tl.float32)
    for step in range(0, length, STEPS):
        # All the loads come first, since none may be moved above a store.
        key, loaded = tl.load(keys + tl.minimum(first + step, last)), ()
        for i in tl.static_range(STEPS):
            entry = first + step + i
            following = tl.load(keys + tl.minimum(entry + 1, last))
            counted, ends = (entry <= last) & (key != NO_ROW), key != following
            if edge_sums is None:
                ends |= entry == last
                finishes = ends & counted
            else:
                finishes = ends & (key != first_key)
            row, own_width, own_stride, own, starts = key, width, out_row_stride, inside, (0, 0, 0)
            if slots is not None:
                slot, row, own_width = find_row(slots, widths, key, width, ALIGN)
                own_stride, own = own_width, columns < aligned(own_width, ALIGN)
                starts = (
                    start_of(slots, slot, 0, ALIGN),
                    0 if state is None and squares is None else start_of(slots, slot, 1, ALIGN if state is None else 1),
                    0 if averages is None else start_of(slots, slot, 2, ALIGN),
                )
            values = read_entry(
                source,
                order,
                owners,
                factors,
                frequencies,
                winners,
                (width, row_stride, stride),
                entry,
                counted,
                columns,
                own,
                ALIGN,
            )
            at = out + starts[0] + element(row, columns, own_stride, out_stride, ALIGN)
            old = 0.0 if lr is None else tl.load(at, finishes & own, other=0.0)
            old_state, old_average = 0.0, 0.0
            if state is not None:
                old_state = tl.load(state + starts[1] + row, finishes, other=0.0)
            if squares is not None:
                in_state = element(row, columns, own_width, 1, ALIGN)
                old_state = tl.load(squares + starts[1] + in_state, finishes & own, other=0.0).to(tl.float32)
            if averages is not None:
                old_average = tl.load(averages + starts[2] + in_state, finishes & own, other=0.0).to(tl.float32)
            found = row, own_width, own_stride, own, starts
            loaded += ((key, ends, finishes, values, old, old_state, old_average, found),)  # type: ignore[assignment]
            key = following

        if used is not None:  # one table's launches set no registers, and gain nothing from it
            prefetch_indices(keys, order, owners, first + step, last, STEPS)

        for i in tl.static_range(STEPS):
            key, ends, finishes, values, old, old_state, old_average, found = loaded[i]
            row, own_width, own_stride, own, starts = found
            total += values
            if edge_sums is not None:
                tl.store(first_sum, total, ends & ~finishes & inside)
            result = total
            if state is not None:
                new_state = tl.sum(tl.where(inside, total * total, 0.0), STRIPE_AXIS, keep_dims=True)
                new_state = old_state + tl.sum(new_state, 2, keep_dims=True) / own_width
                tl.store(state + starts[1] + row, new_state, finishes)
                result *= 1.0 / (tl.sqrt(new_state) + tl.cast(eps, tl.float32))
            if squares is not None:
                in_state = element(row, columns, own_width, 1, ALIGN)
                if averages is None:
                    new_state = old_state + total * total
                else:
                    new_state = old_state + (total * total - old_state) * betas[1]
                    result = old_average + (total - old_average) * betas[0]
                    tl.store(averages + starts[2] + in_state, result, finishes & own, eviction_policy="evict_first")
                    result *= correction
                tl.store(squares + starts[1] + in_state, new_state, finishes & own, eviction_policy="evict_first")
                result /= tl.sqrt(new_state) + tl.cast(eps, tl.float32)
            if decay is not None:
                result += old.to(tl.float32) * decay
            if lr is not None:
                result = old.to(tl.float32) - rate * result
            if seed is not None:
                result = round_at_random(result, out.dtype.element_ty, noise, key, columns)
            at = out + starts[0] + element(row, columns, own_stride, out_stride, ALIGN)
            tl.store(at, result, finishes & own, eviction_policy="evict_first")
            total = tl.where(ends, 0.0, total)

    if edge_sums is not None:
        present = first < entries if used is None else part < slices  # the next level reads every slice's edges
        last_key = tl.load(keys + last)
        tl.store(first_sum, 0.0, present & (first_key == last_key) & inside)
        tl.store(edge_sums + element(2 * part + 1, columns, width, 1, ALIGN), total, present & inside)
        tl.store(edge_keys + 2 * part, first_key, present)
        tl.store(edge_keys + 2 * part + 1, last_key, present)


@triton.jit(do_not_specialize=["lookups", "table_rows"])
def clear_other_rows(
    out, keys, lookups, table_rows, width, ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Write zeros to the rows that are not among the sorted keys."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    absent = (row < table_rows) & (tl.load(keys + search(keys, lookups, row)) != row)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        at = out + element(row[:, None], columns, width, 1, ALIGN)
        tl.store(at, 0.0, absent[:, None] & (columns < aligned(width, ALIGN)))


class _Entries(NamedTuple):
    """What one level sums. Above the first, each is a row of `source` as it stands."""

    source: Tensor
    keys: Tensor
    order: Tensor | None = None
    owners: Tensor | None = None
    factors: Tensor | None = None
    frequencies: Tensor | None = None
    winners: Tensor | None = None


def sort_lookups(gradients: RowGradients) -> _Entries:
    lookups = gradients.lookups
    keys, order = lookups.keys.sort(stable=True)
    frequencies = None
    if gradients.by_frequency:
        ends, starts = (torch.searchsorted(keys, keys, side=side, out_int32=True) for side in ("right", "left"))
        frequencies = ends - starts
    return _Entries(gradients.grad_output, keys, order, lookups.owners, lookups.factors, frequencies, gradients.winners)


def sum_levels(entries: _Entries, count: int, out: Tensor, update: Update | None, slots: Slots | None = None) -> None:
    step = optimizers.as_arguments(update, out)
    if slots is None:
        width, align, out_strides = out.shape[1], plans.alignment(entries.source, out), out.stride()
    else:
        width, align, out_strides = slots.width, slots.align, (slots.width, 1)
    whole_rows, loads_more = step["state"] is not None, entries.winners is not None or step["squares"] is not None
    tiling = plans.walk_tiling_for(width, entries.source.itemsize, align, whole_rows, loads_more)
    if slots is not None and not whole_rows:
        tiling = tiling._replace(registers=plans.RUN_REGISTERS)
    for most_slices in plans.levels(count, is_collection=slots is not None):
        length = plans.slice_length(count, most_slices)
        slices, edges = 1, None
        if most_slices > 1:
            slices = cdiv(count, length)
            sums = new_rows(out, 2 * slices, width, dtype=torch.float32)
            edges = _Entries(sums, new_rows(out, 2 * slices, dtype=torch.int64))
        launch(
            sum_runs,
            tiling.programs(slices, width),
            source=entries.source,
            keys=entries.keys,
            order=entries.order,
            owners=entries.owners,
            factors=entries.factors,
            frequencies=entries.frequencies,
            winners=entries.winners,
            edge_sums=None if edges is None else edges.source,
            edge_keys=None if edges is None else edges.keys,
            out=out,
            entries=count,
            length=length,
            width=width,
            row_stride=entries.source.stride(0) if slots is None or entries.owners is None else slots.unit,
            stride=entries.source.stride(1),
            out_row_stride=out_strides[0],
            out_stride=out_strides[1],
            **step,
            **slot_arguments(slots),
            used=None if slots is None or entries.owners is None else slots.used,
            **tiling.arguments(),
        )
        if edges is not None:
            entries, count = edges, length_of(edges.keys)


def clear_unused_rows(entries: _Entries, count: int, out: Tensor) -> None:
    tiling, table_rows = plans.clear_tiling(out), out.shape[0]
    launch(
        clear_other_rows,
        (cdiv(table_rows, tiling.rows),),
        out=out,
        keys=entries.keys,
        lookups=count,
        table_rows=table_rows,
        width=out.shape[1],
        ALIGN=tiling.align,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
    )


def table_gradient(gradients: RowGradients, table_rows: int) -> Tensor:
    entries = sort_lookups(gradients)  # first, so that the gradient can take the place of the sort's buffers
    out = gradients.grad_output.new_empty((table_rows, gradients.grad_output.shape[1]))
    count = length_of(gradients.lookups.keys)
    clear_unused_rows(entries, count, out)
    sum_levels(entries, count, out, None)
    return out


def update_table(gradients: RowGradients, table: Tensor, update: Update) -> None:
    sum_levels(sort_lookups(gradients), length_of(gradients.lookups.keys), table, update)
