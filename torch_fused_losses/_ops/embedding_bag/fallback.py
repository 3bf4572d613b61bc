"""The embedding bag's passes in PyTorch, whose own op here only reduces segments that are known to be sound."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_internals import assert_on_device
from ..common.dtypes import statistics_dtype
from .fallback_steps import step_rows
from .spec import NO_ROW, Bags, Lookups, Pooled, RowGradients, Update, key_dtype

_CHUNK_ELEMENTS = 2**24
_SUM, _MAX = 0, 2  # as `torch.embedding_bag` numbers its modes


def require(holds: Tensor, values: Tensor, message: str, first: int = 0) -> None:
    """`first` is the position of the first of the `values` among those that the caller gave."""
    if not holds.is_cpu:
        assert_on_device(holds.all(), f"torch_fused_losses: {message}")
    elif not holds.all():
        place = int((~holds).nonzero()[0])
        raise RuntimeError(f"{message}: got {int(values[place])} at position {first + place}")


def _bounds(bags: Bags) -> Tensor:
    """Where each bag starts, and the last one ends."""
    offsets = bags.offsets.long()
    bounds = offsets if bags.has_end else F.pad(offsets, (0, 1), value=bags.lookups if bags.size else 0)
    ordered = torch.cat([bounds[:1] == 0, bounds.diff() >= 0]) & (bounds <= bags.lookups)
    require(ordered, bounds, "offsets must start at 0, never decrease, and end within input")
    return bounds.clamp(0, bags.lookups).cummax(0).values


def _keys(table_rows: int, bags: Bags, bounds: Tensor) -> Tensor:
    ids, used = bags.ids.long(), torch.arange(bags.lookups, device=bounds.device) < bounds[-1]
    valid = (ids >= 0) & (ids < table_rows)
    require(valid | ~used, ids, f"an index is not one of the table's {table_rows} rows")
    return ids.where(used & valid & (ids != bags.padding), NO_ROW)


def _column_chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _CHUNK_ELEMENTS // max(rows, 1))
    return (slice(first, first + step) for first in range(0, width, step))


def _reduce(rows: Tensor, starts: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    """Of consecutive rows: the result, and which row gave each maximum."""
    values, _, _, winners = torch.embedding_bag(rows, torch.arange(len(rows), device=rows.device), starts, mode=mode)
    return values, winners


def forward(table: Tensor, bags: Bags, out: Pooled) -> None:
    bounds, wide = _bounds(bags), statistics_dtype(table)
    keys = _keys(len(table), bags, bounds)
    # The lookups that do not count become one more segment.
    order, starts = (keys == NO_ROW).argsort(stable=True), F.pad((keys != NO_ROW).cumsum(0), (1, 0))[bounds]
    picks, counts = keys[order].clamp(min=0), starts.diff()
    factors = None if bags.weights is None else bags.weights[order].to(wide)
    divisors = counts.clamp(min=1)[:, None] if bags.pooling == "mean" else 1
    if bags.pooling == "mean":
        out.counts.copy_(counts)
    if table.numel() == 0 or bags.lookups == 0:
        out.values.zero_()
        out.winners.zero_()
    elif table.dtype == wide and bags.pooling != "max":
        sums = F.embedding_bag(picks, table.detach(), starts, mode="sum", per_sample_weights=factors)
        torch.div(sums[:-1], divisors, out=out.values)
    else:
        for columns in _column_chunks(bags.lookups, table.shape[1]):
            rows = table[:, columns].index_select(0, picks).to(wide)
            rows = rows if factors is None else rows.mul_(factors[:, None])
            values, winners = _reduce(rows, starts, _MAX if bags.pooling == "max" else _SUM)
            out.values[:, columns] = values[:-1] / divisors
            if bags.pooling == "max":
                out.winners[:, columns] = order[winners[:-1]]


def locate(like: Tensor, table_rows: int, bags: Bags, counts: Tensor | None) -> Lookups:
    bounds, wide = _bounds(bags), statistics_dtype(like)
    keys = _keys(table_rows, bags, bounds)
    owners = torch.searchsorted(bounds, torch.arange(bags.lookups, device=like.device), side="right") - 1
    factors = None if bags.weights is None else bags.weights.to(wide).where(keys != NO_ROW, 0)
    if bags.pooling == "mean" and counts is not None:
        factors = F.pad(counts, (0, 1)).clamp(min=1).to(wide).reciprocal()[owners]
    # One past the last bag, where `_padded` has zeros.
    return Lookups(keys.to(key_dtype(table_rows)), owners.where(keys != NO_ROW, bags.size), factors)


def locate_winners(grad_output: Tensor, winners: Tensor, table_rows: int, bags: Bags) -> RowGradients:
    """Taking each maximum on its own saves only the kernels any work."""
    return RowGradients(grad_output, locate(grad_output, table_rows, bags, None), winners, False)


def _padded(grad_output: Tensor) -> Tensor:
    return F.pad(grad_output.to(statistics_dtype(grad_output)), (0, 0, 0, 1))


def entry_gradients(grad_output: Tensor, lookups: Lookups) -> Tensor:
    values = _padded(grad_output).index_select(0, lookups.owners)
    return (values if lookups.factors is None else values.mul_(lookups.factors[:, None])).to(grad_output.dtype)


def weight_gradients(grad_output: Tensor, table: Tensor, lookups: Lookups, dtype: torch.dtype) -> Tensor:
    padded, picks = _padded(grad_output), lookups.keys.long().clamp(min=0)
    total = padded.new_zeros(len(picks))
    for columns in _column_chunks(len(picks), table.shape[1] if len(table) else 0):
        total += (padded[lookups.owners, columns] * table[picks, columns]).sum(1)
    return total.where(lookups.keys != NO_ROW, 0).to(dtype)


def _row_sums(gradients: RowGradients, table_rows: int) -> tuple[Tensor, Tensor]:
    """Rows and their gradients. Only the device knows how many there are, so the last is repeated."""
    (keys, owners, factors), source = gradients.lookups, _padded(gradients.grad_output)
    rows, order = keys.long().clamp(min=0).sort(stable=True)  # a lookup that does not count adds zeros to row 0
    owners, run = owners[order], F.pad((rows.diff() != 0).cumsum(0), (1, 0))
    runs = torch.arange(min(len(rows), table_rows), device=rows.device)
    starts = torch.searchsorted(run, runs)
    if gradients.winners is None:
        factors = None if factors is None else factors[order]
        sums = F.embedding_bag(owners, source, starts, mode="sum", per_sample_weights=factors)
    else:
        winners, sums = F.pad(gradients.winners, (0, 0, 0, 1)), source.new_empty((len(runs), source.shape[1]))
        for columns in _column_chunks(len(rows), source.shape[1]):
            won = winners[owners, columns] == order[:, None]
            sums[:, columns] = _reduce(source[owners, columns].where(won, 0), starts, _SUM)[0]
    if gradients.by_frequency:
        sums /= _reduce((keys[order] != NO_ROW).to(sums.dtype)[:, None], starts, _SUM)[0].clamp(min=1)
    if rows.is_cpu:
        return rows[starts[: run[-1] + 1]], sums[: run[-1] + 1]
    runs = runs.minimum(run[-1])
    return rows[starts[runs]], sums[runs]


def write_gradient(gradients: RowGradients, zeros: Tensor) -> None:
    if zeros.numel() and len(gradients.lookups.keys):
        rows, sums = _row_sums(gradients, len(zeros))
        zeros.index_copy_(0, rows, sums.to(zeros.dtype))


def table_gradient(gradients: RowGradients, table_rows: int) -> Tensor:
    out = gradients.grad_output.new_zeros((table_rows, gradients.grad_output.shape[1]))
    write_gradient(gradients, out)
    return out


def update_table(gradients: RowGradients, table: Tensor, update: Update, first_key: int = 0) -> None:
    """`first_key` is that of row 0, in a collection."""
    if table.numel() and len(keys := gradients.lookups.keys):
        rows, sums = _row_sums(gradients, len(table))
        # Row 0 also stands for the lookups that do not count.
        step_rows(table, rows, sums, (rows != 0) | (keys == 0).any(), update, first_key)


def renorm(table: Tensor, keys: Tensor, max_norm: float, norm_type: float) -> None:
    if table.numel() == 0 or len(keys) == 0:
        return
    # A lookup that does not count repeats another's row, so that every write to a row has the same values.
    keys = keys.unique().long() if keys.is_cpu else keys.long()
    keys = keys.where(keys != NO_ROW, keys.max())
    rows = table[keys.clamp(min=0)].to(statistics_dtype(table))
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    shrinks = (norms > max_norm) & (keys != NO_ROW)[:, None]
    table.index_copy_(0, keys.clamp(min=0), (rows * (max_norm / (norms + 1e-7))).where(shrinks, rows).to(table.dtype))
