"""An embedding bag whose backward updates the table in place.

torch.compile lets backward change only inputs that need no gradient, so the table must not require one. But autograd
runs an op's backward only if some input does. The op therefore also takes `anchor`, an empty parameter that requires a
gradient and has no other use.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from . import ops
from .fallback_steps import count_step
from .ops import bag_sizes, locate, pool
from .passes import PASSES, Passes
from .pending_lookups import note_step
from .spec import BackwardArgs, Bags, FusedTable, GradPooled, LookupArgs, LookupResults, Pooled, Update, UpdateArgs
from .steps import RESIZED, await_step, before_lookup, check_scalars, check_single, check_states, take_step


def check_optimizer(fused: FusedTable | UpdateArgs) -> None:
    check_scalars(fused.table, fused.lr, fused.updates)
    check_states(fused.table, (fused.state, fused.averages), fused.rule)


def _states(fused: FusedTable) -> list[Tensor]:
    return [state for state in (fused.state, fused.averages) if state is not None]


def _before_lookup(args: LookupArgs) -> None:
    before_lookup([args.fused.table], _states(args.fused), args.fused.updates, args.fused.rule)


@op("_embedding_bag_to_update", PASSES, sizes=bag_sizes, before=_before_lookup)
def embedding_bag_to_update(passes: Passes, args: LookupArgs) -> LookupResults:
    return LookupResults(pool(passes, args.fused.table, args.bags), args.fused.updates.clone())


@embedding_bag_to_update.register_fake
def _(args: LookupArgs) -> LookupResults:
    return LookupResults(Pooled.empty(args.fused.table, args.bags), args.fused.updates.clone())


@op("_embedding_bag_update_", PASSES, sizes=bag_sizes, before=lambda _: note_step())
def _update(passes: Passes, args: UpdateArgs) -> Tensor:
    """Returns the per-sample weights' gradient, which must be taken before the table changes."""
    table, grad_output, weights = args.table, args.upstream.grad_output, args.bags.weights
    if table.shape[1:] != grad_output.shape[1:]:
        raise RuntimeError(RESIZED)
    check_optimizer(args)
    check_single(args.seen)
    count_step(args.updates, args.seen)
    gradients = locate(passes, args.upstream, len(table), args.bags, args.rule.changes_idle_rows)
    if args.needs_grad_weights and weights is not None:
        grad_weights = passes.weight_gradients(grad_output, table, gradients.lookups, weights.dtype)
    else:
        grad_weights = table.new_empty(0)
    passes.update_table(gradients, table, Update(args.lr, args.updates, args.rule, args.state, args.averages))
    return grad_weights


@_update.register_fake
def _(args: UpdateArgs) -> Tensor:
    if args.needs_grad_weights and args.bags.weights is not None:
        return args.bags.weights.new_empty(args.bags.lookups)
    return args.table.new_empty(0)


class _Saved(NamedTuple):
    bags: Bags
    counts: Tensor
    winners: Tensor
    seen: Tensor


def _setup(ctx: Any, args: LookupArgs, out: LookupResults) -> None:
    fused = ctx.fused = args.fused  # not saved for backward, since a hook on saved tensors may hand back copies
    save_for_backward(ctx, _Saved(args.bags, out.pooled.counts, out.pooled.winners, out.seen))
    await_step(ctx, [fused.table], _states(fused), fused.updates)


def _differentiate(ctx: Any, grads: LookupResults, needs: Needs) -> GradientsByName:
    saved: _Saved = load_saved(ctx)
    table, updates, state, lr, rule, averages = ctx.fused
    upstream = GradPooled(grads.pooled.values, saved.counts, saved.winners)
    step = UpdateArgs(table, updates, state, lr, rule, averages, saved.seen, needs["weights"], upstream, saved.bags)

    def weight_gradients() -> Tensor | None:
        return ops.backward(BackwardArgs(upstream, len(table), layout=None, table=table, bags=saved.bags)).weights

    return {"weights": take_step(ctx, [table], _update, step, weight_gradients)}


embedding_bag_to_update.register_autograd(_setup, _differentiate, differentiable=lambda args, out: [out.pooled.values])
