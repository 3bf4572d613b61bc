"""The ops on either side of a sharded loss's collective. They have no gradient: `function.py` joins them."""

import math

from torch import Tensor

from ..._runtime.op import op
from ..common.spec import Forward, ShardStats, Wanted, argmax_buffer, or_empty
from ..cross_entropy import passes as on_logits
from ..linear import passes as on_head
from ..linear.spec import SavedLogits
from .passes import PASSES, Passes
from .spec import GradSavedLogitsArgs, LinearShardStats, LinearShardStatsArgs, MergeArgs, Merged, ShardStatsArgs


def _empty_stats(args: ShardStatsArgs) -> ShardStats:
    return ShardStats.empty(args.logits, math.prod(args.logits.shape[:-1]), args.loss, args.entropy or args.argmax)


@op("_shard_stats", on_logits.PASSES, sizes=lambda args: [args.loss.classes])
def shard_stats(passes: on_logits.Passes, args: ShardStatsArgs) -> ShardStats:
    out = _empty_stats(args)
    passes.shard_stats(args.logits, args.loss, args.entropy, args.argmax, out)
    return out


shard_stats.register_fake(_empty_stats)


def _empty_linear_stats(args: LinearShardStatsArgs) -> LinearShardStats:
    input = args.head.input
    saved_logits = SavedLogits.empty(input, args.loss.classes) if args.saves_logits else None
    stats = ShardStats.empty(input, input.shape[0], args.loss, args.entropy or args.argmax)
    return LinearShardStats(stats, saved_logits)


@op(
    "_linear_shard_stats",
    on_head.PASSES,
    sizes=lambda args: [args.loss.classes],
    flops=lambda args: args.head.flops(Wanted(), with_logits=True),
)
def linear_shard_stats(passes: on_head.Passes, args: LinearShardStatsArgs) -> LinearShardStats:
    out = _empty_linear_stats(args)
    passes.shard_stats(
        args.head, args.loss, args.entropy, args.argmax, args.workspace_bytes, out.stats, out.saved_logits
    )
    return out


linear_shard_stats.register_fake(_empty_linear_stats)


@op("_merge", PASSES)
def merge(passes: Passes, args: MergeArgs) -> Merged:
    argmax = argmax_buffer(args.partials, args.target_logits.shape[0], args.argmax)
    forward = passes.merge(args.partials, args.target_logits, args.loss, args.entropy, argmax, args.strays)
    return Merged(forward, or_empty(argmax, args.partials))


@merge.register_fake
def _(args: MergeArgs) -> Merged:
    like, tokens = args.partials, args.target_logits.shape[0]
    argmax = argmax_buffer(like, tokens, args.argmax)
    return Merged(Forward.empty(like, tokens, args.loss.reduction), or_empty(argmax, like))


def _empty_grad_logits(args: GradSavedLogitsArgs) -> Tensor:
    return args.saved_logits.values.new_empty(args.saved_logits.values.shape)


@op("_grad_saved_logits", on_head.PASSES, sizes=lambda args: [args.loss.classes])
def grad_saved_logits(passes: on_head.Passes, args: GradSavedLogitsArgs) -> Tensor:
    """Out of place, so that backward can run again."""
    out = _empty_grad_logits(args)
    passes.grad_saved_logits(args.head, args.loss, args.coefficients, args.saved_logits, out)
    return out


grad_saved_logits.register_fake(_empty_grad_logits)
