"""A loss or per-token statistics over a sharded vocabulary::

    each rank: statistics of its shard --> one all-reduce --> each rank: merge them into the whole loss

This is an autograd function and not an op, so that its collectives are nodes of a traced graph. Autograd must not
differentiate them itself: every rank holds the whole loss, and the gradients would be summed once for each.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.autograd import (
    GradientsByName,
    Needs,
    backward_by_name,
    load_saved,
    mark_differentiable,
    refuse_transforms,
    save_for_backward,
)
from ..._runtime.spec import Results, Spec, spec_of
from ..._runtime.torch_internals import release_saved_tensors
from ..common.autograd import SavedLoss
from ..common.loss import Loss
from ..common.objective import token_statistics
from ..common.spec import GradCoefficients, OptionGradients, ShardStats, Stats, Wanted
from ..cross_entropy import ops as cross_entropy
from ..cross_entropy.spec import Backward
from ..cross_entropy.spec import BackwardArgs as LogitBackwardArgs
from ..linear import backward_ops as linear
from ..linear.schedule import Schedule, choose_schedule
from ..linear.spec import BackwardArgs, BackwardResults, Head, HeadGradients, SavedLogits
from ..token_stats.backward_ops import StatsBackward, begin_backward
from ..token_stats.spec import Gathered, GradStats
from . import gathered_ids
from .collectives import exchange, sum_over_ranks
from .ops import grad_saved_logits, linear_shard_stats, merge, shard_stats
from .sequence_parallel import TokenShards
from .shards import IGNORED, Shard, local_loss
from .spec import GradSavedLogitsArgs, LinearShardStatsArgs, MergeArgs, ShardStatsArgs


@dataclass(frozen=True)
class Request:
    """It holds no tensor, so it travels as one argument."""

    shard: Shard
    statistics: bool = False  # return the per-token statistics and not the loss
    entropy: bool = False
    argmax: bool = False
    strays: bool = False  # a target out of range counts as the row's maximum, held constant
    backward: Backward = "allocate"
    workspace_bytes: int = 0
    token_shards: TokenShards | None = None


class _Args(NamedTuple):
    request: Request
    logits: Tensor | None  # or else a head and its schedule
    head: Head | None
    schedule: Schedule | None
    loss: Loss
    silent: Tensor | None


class Sharded(NamedTuple):
    """It has the loss's value or the statistics, as the `Request` says. The others are empty."""

    value: Tensor
    stats: Stats
    divisor: Tensor
    rows: Tensor
    argmax: Tensor


class _Saved(NamedTuple):
    common: SavedLoss
    request: Request
    gathered: Gathered | None
    logits: Tensor | None
    head: Head | None
    schedule: Schedule | None
    saved_logits: SavedLogits | None
    local_target: Tensor


_ARGUMENTS: Spec[_Args] = spec_of(_Args)
_RESULTS: Results[Sharded] = Results(Sharded)


def sharded(request: Request, source: Tensor | Head, loss: Loss, silent: Tensor | None = None) -> Sharded:
    """`source` is logits of two or three dimensions, or a head. The `loss` has one row dimension.

    Its target may hold K ids a token. Rows marked `silent` have their statistics, and no gradient whatever they hold.
    """
    if isinstance(source, Head):
        schedule = choose_schedule(source, loss, request.workspace_bytes, shard_classes=request.shard.classes)
        flat = _ARGUMENTS.flatten(_Args(request, None, source, schedule, loss, silent))
    else:
        flat = _ARGUMENTS.flatten(_Args(request, source, None, None, loss, silent))
    refuse_transforms(flat)
    return _RESULTS.unpack(_Sharded.apply(*flat))


def shaped_like(logits: Tensor, loss: Loss) -> Loss:
    return loss._replace(target=loss.target.view(*logits.shape[:-1], *loss.target.shape[1:]))


def _local_stats(args: _Args, head: Head | None, local: Loss) -> tuple[ShardStats, SavedLogits | None]:
    entropy, argmax, schedule = args.request.entropy, args.request.argmax, args.schedule
    if head is None or schedule is None:
        assert args.logits is not None
        return shard_stats(ShardStatsArgs(args.logits, entropy, argmax, shaped_like(args.logits, local))), None
    out = linear_shard_stats(
        LinearShardStatsArgs(head, schedule.workspace_bytes, schedule.saves_logits, entropy, argmax, local)
    )
    return out.stats, out.saved_logits if schedule.saves_logits else None


def _forward(ctx: Any, args: _Args) -> Sharded:
    request, head, loss = args.request, args.head, args.loss
    shard, entropy, argmax = request.shard, request.entropy, request.argmax
    hidden = None if head is None else head.input  # the exchange checks that the ranks agree on these
    if head is not None and request.token_shards is not None:
        head, hidden = head._replace(input=request.token_shards.gather(head.input, shard)), None

    local, raw_logits = local_loss(loss, shard), None
    if loss.ids is not None and loss.ids.dim() == 2:
        local, raw_logits = gathered_ids.pick_local_targets(args.logits, head, request.workspace_bytes, local)
    shard_statistics, saved_logits = _local_stats(args, head, local)

    if raw_logits is None:
        owned, gathered = [shard_statistics.target_logits], None
        partials, target_logits = exchange(shard_statistics, owned, shard, loss, hidden, entropy, argmax)
    else:
        partials, target_logits, loss, gathered = gathered_ids.join(
            shard_statistics, raw_logits, local, shard, loss, hidden, entropy, argmax
        )
        local = local_loss(loss, shard)
    (value, divisor, rows), best = merge(MergeArgs(partials, target_logits, request.strays, entropy, argmax, loss))

    local_target = local.target if args.silent is None else local.target.masked_fill(args.silent, IGNORED)
    common = SavedLoss(divisor, rows, loss)
    save_for_backward(
        ctx, _Saved(common, request, gathered, args.logits, head, args.schedule, saved_logits, local_target)
    )
    if request.statistics:
        stats = token_statistics(rows, None if gathered is None else gathered.gaps, entropy)
        return Sharded(rows.new_empty(0), stats, divisor, rows, best)
    return Sharded(value, Stats(*[rows.new_empty(0)] * len(Stats._fields)), divisor, rows, best)


def _begin_backward(saved: _Saved, grads: Sharded, needs_grad_scale: bool) -> StatsBackward:
    """The coefficients, with any K ids as this shard numbers them."""
    if not saved.request.statistics:
        return StatsBackward(saved.common.coefficients(grads.value))
    grad_output, gathered = GradStats(*grads.stats), saved.gathered
    if grad_output.log_prob is None and gathered is not None and saved.saved_logits is not None:
        # Saved logits lack the id that this rank left out, so its entry must be written all the same.
        grad_output = grad_output._replace(log_prob=torch.zeros_like(gathered.gaps))
    begun = begin_backward(saved.common, gathered, grad_output, needs_grad_scale)
    if (ids := begun.coefficients.ids) is None:
        return begun
    ids = (ids - saved.request.shard.start).masked_fill((saved.local_target == IGNORED)[:, None], IGNORED)
    return begun._replace(coefficients=begun.coefficients._replace(ids=ids))


def _with_grad_logits(saved: _Saved, coefficients: GradCoefficients, loss: Loss) -> _Saved:
    """Where the schedule holds the logits' gradient, that takes the place of the saved logits."""
    head, schedule, logits = saved.head, saved.schedule, saved.saved_logits
    if head is None or schedule is None or logits is None or not schedule.holds_grad_logits:
        return saved
    gradient = grad_saved_logits(GradSavedLogitsArgs(head, logits, coefficients, loss))
    return saved._replace(saved_logits=SavedLogits(gradient, None))


def _head_backward(saved: _Saved, wanted: Wanted, coefficients: GradCoefficients, loss: Loss) -> BackwardResults:
    head, schedule, saved_logits, request = saved.head, saved.schedule, saved.saved_logits, saved.request
    assert head is not None and schedule is not None

    def run(part: Wanted) -> BackwardResults:
        if not any(part):
            return BackwardResults(HeadGradients(), OptionGradients())
        return linear.backward(BackwardArgs(head, schedule.workspace_bytes, part, coefficients, loss, saved_logits))

    # Saved logits can be read twice, so the input's gradient travels while the weight's is computed.
    found = run(wanted if saved_logits is None else Wanted(wanted.grad_input))
    wait_for_sum = None
    if wanted.grad_input and found.head.input is not None:
        start = sum_over_ranks if request.token_shards is None else request.token_shards.sum_and_scatter
        wait_for_sum = start(found.head.input, request.shard)
    if saved_logits is not None:
        found = run(wanted._replace(grad_input=False))
    return found._replace(head=found.head._replace(input=None if wait_for_sum is None else wait_for_sum()))


def _differentiate(ctx: Any, grads: Sharded, needs: Needs) -> GradientsByName:
    saved: _Saved = load_saved(ctx)
    shard, wanted = saved.request.shard, Wanted.of(needs)
    local = local_loss(saved.common.loss, shard, saved.local_target)
    begun = _begin_backward(saved, grads, wanted.grad_scale)
    gradients: GradientsByName
    if saved.logits is None:
        release_saved_tensors(ctx)
        saved = _with_grad_logits(saved, begun.coefficients, local)
        head, (grad_target, grad_scale) = _head_backward(saved, wanted, begun.coefficients, local)
        gradients = head.by_name()
    else:
        wanted, local = wanted._replace(grad_input=needs["logits"]), shaped_like(saved.logits, local)
        args = LogitBackwardArgs(saved.logits, wanted, begun.coefficients, local)
        grad_logits, (grad_target, grad_scale) = cross_entropy.gradients(args, saved.request.backward)
        gradients = {"logits": grad_logits}
    if wanted.grad_scale and grad_scale is not None:
        grad_scale = begun.whole_grad_scale(sum_over_ranks(grad_scale, shard)())
    if wanted.grad_target and grad_target is not None:
        grad_target = grad_target.view(saved.common.loss.target.shape)
    return {**gradients, **saved.common.option_gradients(needs, grads.value, OptionGradients(grad_target, grad_scale))}


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *flat: Any) -> tuple[Any, ...]:
        args = _ARGUMENTS.unflatten(flat)
        out = _forward(ctx, args)
        packed, request = _RESULTS.pack(out, like=out.rows), args.request
        mark_differentiable(ctx, packed, out.stats.present(request.entropy) if request.statistics else [out.value])
        return packed

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
        return backward_by_name(_differentiate, _ARGUMENTS, _RESULTS, ctx, grad_outputs)
