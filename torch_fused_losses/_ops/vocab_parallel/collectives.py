"""The collectives that join the shards, and check that their ranks agree."""

import zlib
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_internals import assert_on_device, start_all_reduce, wait_for
from ..common.dtypes import as_integers
from ..common.loss import Loss
from ..common.spec import Partial, ShardStats
from .shards import Shard

_PRIME = 65521  # remainders of it can be summed over 32768 ranks in an int32
_COMPARED_FEATURES = 8  # of the hidden states. Another batch differs in all of them
_AGREEMENT = 2**-6  # far above what rounding leaves between ranks, and far below what two batches do


def _checksum(ids: Tensor) -> Tensor:
    """Weighted by position, so that their order counts."""
    return (ids * torch.arange(1, ids.shape[0] + 1, device=ids.device)).sum(0, keepdim=True) % _PRIME


def _options_checksum(loss: Loss, others: Sequence[float | None]) -> int:
    numbers = [None if isinstance(value, Tensor) else value for value in loss.transform]
    options = *numbers, loss.ignore_index, loss.label_smoothing, loss.z_loss, loss.reduction, *others
    return zlib.crc32(repr(options).encode()) % _PRIME


def _sketch(values: Tensor, live: Tensor | None = None) -> Tensor:
    """Each column's projection on a fixed, noise-like direction, above the size against which it is judged."""
    columns = (values if live is None else values.where(live, 0)).float().nan_to_num(0, 0, 0)
    direction = torch.arange(columns.shape[0], device=columns.device, dtype=torch.float32).square().cos()
    norms = torch.linalg.vector_norm(columns, dim=0)
    # A column that happens to be small still carries the rounding of its neighbours' size.
    return torch.stack([(columns * direction[:, None]).sum(0), norms + norms.mean()])


def _fingerprint(loss: Loss, hidden: Tensor | None) -> Tensor | None:
    """A sketch of the floats that all ranks must share. A checksum would take their last bits for a difference."""
    sketches = [
        _sketch(values.reshape(-1, 1))
        for values in (loss.class_weight, loss.transform.logit_scale)
        if values is not None
    ]
    by_token = [
        values[:, None] for values in (loss.sample_weight, loss.transform.inverse_temperature) if values is not None
    ]
    by_token += [] if hidden is None else [hidden[:, :_COMPARED_FEATURES]]
    live = None
    if by_token and loss.ids is not None:  # an ignored token may hold anything
        live = loss.ids.long() != loss.ignore_index
        live = live.any(1, keepdim=True) if live.dim() == 2 else live[:, None]
    sketches += [_sketch(values, live) for values in by_token]
    return torch.cat(sketches, 1) if sketches else None


def _check_fingerprints(by_rank: Tensor) -> None:
    assert_on_device(
        ~((by_rank - by_rank[0]).abs() > _AGREEMENT * by_rank[0, 1]).any(),
        "torch_fused_losses: the ranks have different hidden states, weights or scales, but vocabulary shards share "
        "one batch. A weight that FSDP has not gathered looks like a shard: call the loss inside its module's forward",
    )


def _add_bits(
    parts: Sequence[Tensor], shard: Shard, loss: Loss, other_options: Sequence[float | None] = ()
) -> list[Tensor]:
    """Sum integer tensors over the ranks in one collective, which also checks that the ranks agree on the request."""
    if shard.group is None:
        return list(parts)
    # These add up to the square of the vocabulary's size if the shards cover it once.
    coverage = ((shard.start + shard.classes) ** 2 - shard.start**2) % _PRIME
    targets = parts[0].new_zeros(1) if loss.ids is None else _checksum(loss.ids.flatten()).to(parts[0].dtype)
    targets = targets + _options_checksum(loss, other_options)
    pieces = [*(part.flatten() for part in parts), torch.full_like(targets, coverage), own_slot(targets, shard)[:, 0]]
    # Read no piece after this. Inductor computes them within the buffer, which torch 2.11 then sums in place.
    total = wait_for(start_all_reduce(torch.cat(pieces), shard.group))
    *sums, all_coverage, all_targets = total.split([piece.shape[0] for piece in pieces])
    assert_on_device(
        all_coverage % _PRIME == loss.classes**2 % _PRIME,
        "torch_fused_losses: the shards overlap or leave a gap; unequal ones need vocab_start and vocab_size",
    )
    assert_on_device(
        (all_targets == all_targets[0]).all(),
        "torch_fused_losses: the ranks have different targets or options, but a group that shards the vocabulary "
        "shares one batch",
    )
    return [flat.view(part.shape) for flat, part in zip(sums, parts, strict=True)]


def exchange(
    stats: ShardStats,
    owned: Sequence[Tensor],
    shard: Shard,
    loss: Loss,
    hidden: Tensor | None,
    entropy: bool,
    argmax: bool,
) -> list[Tensor]:
    """The `Partial` table with a split for each rank, and the whole of each tensor in `owned`.

    An element of those is zero on all ranks but one, and so is each of the table. Summing their bits is then an exact
    gather, which leaves every rank the same numbers and sends a target's logit once and not once a rank.
    It raises unless the ranks agree on the `loss`, and on any `hidden` states.
    """
    fingerprint = None if shard.ranks == 1 else _fingerprint(loss, hidden)
    if fingerprint is not None:
        owned = [*owned, own_slot(fingerprint.to(stats.partials.dtype), shard)]
    fields, every = as_integers(stats.partials), range(len(stats.partials))
    sent = [field for field in every if (entropy or field != Partial.MOMENT) and (argmax or field != Partial.ARGMAX)]
    if argmax or len(sent) < len(every):
        fields = torch.stack([fields[f] + shard.start if f == Partial.ARGMAX else fields[f] for f in sent])
    bits = [as_integers(tensor) if tensor.is_floating_point() else tensor.to(fields.dtype) for tensor in owned]
    table, *bits = _add_bits([own_slot(fields, shard, 1), *bits], shard, loss)
    if len(sent) < len(every):
        table = torch.stack([table[sent.index(f)] if f in sent else torch.zeros_like(table[0]) for f in every])
    pairs = zip((table, *bits), (stats.partials, *owned), strict=True)
    results = [summed.view(like.dtype) if like.is_floating_point() else summed for summed, like in pairs]
    if fingerprint is not None:
        _check_fingerprints(results.pop())
    return results


def whole_of(
    owned: Tensor,
    shard: Shard,
    loss: Loss,
    hidden: Tensor | None,
    teacher: tuple[Loss, Tensor] | None = None,
    other_options: Sequence[float | None] = (),
) -> Tensor:
    """`exchange` for one tensor of floats, and no statistics. The ranks must also agree on the last two arguments."""
    models = [] if shard.ranks == 1 else [(loss, hidden)] if teacher is None else [(loss, hidden), teacher]
    sketches = [sketch for model in models if (sketch := _fingerprint(*model)) is not None]
    parts = [owned, own_slot(torch.cat(sketches, 1).to(owned.dtype), shard)] if sketches else [owned]
    summed = _add_bits([*map(as_integers, parts)], shard, loss, other_options)
    whole, *fingerprints = (bits.view(owned.dtype) for bits in summed)
    if fingerprints:
        _check_fingerprints(*fingerprints)
    return whole


def own_slot(tensor: Tensor, shard: Shard, dim: int = 0) -> Tensor:
    """With a new dimension over the ranks, zero but for this one."""
    padding = [0, 0] * (tensor.dim() - dim) + [shard.rank, shard.ranks - 1 - shard.rank]
    return F.pad(tensor.unsqueeze(dim), padding)


def sum_over_ranks(tensor: Tensor, shard: Shard) -> Callable[[], Tensor]:
    """Starts the sum, and returns a function that waits for it."""
    assert shard.group is not None
    started = start_all_reduce(tensor, shard.group)
    return lambda: wait_for(started)
