"""The divergence over a sharded vocabulary. Like a sharded loss, it is an autograd function around its collectives.

A KL divergence takes one exchange, by its chain rule. With `S` and `T` the models' probabilities of each whole shard::

    KL(t || s) = KL(T || S) + sum over the shards of T * KL(t within the shard || s within the shard)

The Jensen-Shannon divergence has no such rule. Its ranks exchange their norms first, and then their sums.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.autograd import (
    GradientsByName,
    Needs,
    backward_by_name,
    load_saved,
    refuse_transforms,
    save_for_backward,
)
from ..._runtime.op import op
from ..._runtime.spec import Results, Spec, spec_of
from ..common.objective import live_rows, shift_for
from ..common.spec import Wanted
from ..vocab_parallel.collectives import own_slot, sum_over_ranks, whole_of
from ..vocab_parallel.shards import Shard
from .ops import Reduction, SavedPair, sizes_of, zeroed_tables
from .passes import PASSES, Passes
from .spec import Norm, NormArgs, Pair, ShardArgs, Sum, Tables


@op("_divergence_norms", PASSES, sizes=sizes_of, flops=lambda args: 0)  # `_divergence_tables` counts these logits
def _shard_norms(passes: Passes, args: NormArgs) -> Tensor:
    norms = Tables.empty(args.pair.head.input).norms.zero_()
    passes.normalise(args.pair, args.workspace_bytes, norms)
    return norms


_shard_norms.register_fake(lambda args: Tables.empty(args.pair.head.input).norms)


@op("_divergence_tables", PASSES, sizes=sizes_of, flops=lambda args: args.pair.flops(Wanted()))
def _shard_tables(passes: Passes, args: ShardArgs) -> Tables:
    tables = zeroed_tables(args.pair)
    if args.norms is not None:
        tables.norms.copy_(args.norms)
    passes.forward(args.pair, args.workspace_bytes, tables, False, args.norms is not None)
    return tables


_shard_tables.register_fake(lambda args: Tables.empty(args.pair.head.input))


class _Merged(NamedTuple):
    shift: Tensor
    log_sum: Tensor
    log_masses: Tensor  # (ranks, N): the log of each shard's probability

    @staticmethod
    def of(shifts: Tensor, log_sums: Tensor) -> "_Merged":
        shift = shift_for(shifts.where(log_sums != -torch.inf, -torch.inf).amax(0))
        log_masses = shifts - shift + log_sums
        return _Merged(shift, log_sum := log_masses.logsumexp(0), log_masses - log_sum)


def _merge_norms(by_rank: Tensor) -> tuple[Tensor, _Merged, _Merged]:
    student = _Merged.of(by_rank[Norm.STUDENT_SHIFT], by_rank[Norm.STUDENT_LOG_SUM])
    teacher = _Merged.of(by_rank[Norm.TEACHER_SHIFT], by_rank[Norm.TEACHER_LOG_SUM])
    return torch.stack([student.shift, student.log_sum, teacher.shift, teacher.log_sum]), student, teacher


def _chained(by_rank: Tensor, beta: float) -> Tables:
    """From each shard's tables, one below the other, with each model normalised over that shard."""
    norms, student, teacher = _merge_norms(by_rank)
    sums = by_rank[len(Norm) :]
    weighing, other = (each.log_masses for each in ((teacher, student) if beta == 0 else (student, teacher)))
    mass, log_ratio = weighing.exp(), (weighing - other).masked_fill(weighing == other, 0)

    def mean_over_shards(within: Tensor) -> Tensor:
        """A shard that either model rules out has no distribution within it."""
        return (mass * (within.where(other != -torch.inf, 0) + log_ratio)).where(mass != 0, 0)

    surplus = torch.where(log_ratio > 0, mass * (-log_ratio).expm1(), -other.exp() * log_ratio.expm1())
    loss = (mean_over_shards(sums[Sum.LOSS]) + surplus).sum(0)
    pull = torch.zeros_like(loss) if beta == 0 else mean_over_shards(sums[Sum.PULL] / sums[Sum.MASS]).sum(0)
    return Tables(norms, torch.stack([loss, pull, torch.ones_like(loss), torch.zeros_like(loss)]))


class _Args(NamedTuple):
    pair: Pair
    divisor: Tensor | None
    workspace_bytes: int
    shard: Shard


class _Saved(NamedTuple):
    local: SavedPair
    shard: Shard


_ARGUMENTS: Spec[_Args] = spec_of(_Args)
_RESULTS: Results[Tensor] = Results(Tensor)


def _forward(ctx: Any, args: _Args) -> Tensor:
    pair, divisor, workspace_bytes, shard = args
    local = pair._replace(loss=pair.loss._replace(classes=shard.classes))

    def gathered(table: Tensor) -> Tensor:
        """As (fields, ranks, N)."""
        teacher, options = (pair.teacher.loss, pair.teacher.head.input), [pair.beta, pair.teacher_head.teacher_softcap]
        return whole_of(own_slot(table, shard, 1), shard, pair.loss, pair.head.input, teacher, options)

    if pair.is_jensen_shannon:
        # As long as a KL divergence's message, so that ranks which disagree on beta get an error and do not hang.
        mine = F.pad(_shard_norms(NormArgs(local, workspace_bytes)), (0, 0, 0, len(Sum)))
        norms, *_ = _merge_norms(gathered(mine))
        sums = sum_over_ranks(_shard_tables(ShardArgs(local, workspace_bytes, norms)).sums, shard)()
    else:
        norms, sums = _chained(gathered(torch.cat(_shard_tables(ShardArgs(local, workspace_bytes, None)))), pair.beta)
    tables = Tables(norms, sums.where(live_rows(pair.loss), 0))
    save_for_backward(ctx, _Saved(SavedPair(local, workspace_bytes, tables, divisor), shard))
    return Reduction.of(tables.sums, pair.loss, divisor).value()


def _differentiate(ctx: Any, grad_output: Tensor, needs: Needs) -> GradientsByName:
    saved: _Saved = load_saved(ctx)
    gradients = saved.local.gradients(needs, grad_output)
    if needs["input"]:
        gradients["input"] = sum_over_ranks(gradients["input"], saved.shard)()
    return gradients


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *flat: Any) -> Tensor:
        return _forward(ctx, _ARGUMENTS.unflatten(flat))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
        return backward_by_name(_differentiate, _ARGUMENTS, _RESULTS, ctx, grad_outputs)


def sharded_divergence(pair: Pair, divisor: Tensor | None, workspace_bytes: int, shard: Shard) -> Tensor:
    flat = _ARGUMENTS.flatten(_Args(pair, divisor, workspace_bytes, shard))
    refuse_transforms(flat)
    return _Sharded.apply(*flat)
