"""A collection whose backward updates its tables in place, as `../update_ops.py` does for one."""

from typing import Any, NamedTuple

from torch import Tensor

from ...._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ...._runtime.op import Op
from ..pending_lookups import note_step
from ..spec import Update
from ..steps import await_step, before_lookup, check_scalars, check_single, take_step
from .ops import check_width, fake_pool, like_weights, pool, weight_gradients
from .passes import PASSES, Passes
from .spec import Counter, Jagged, LookupArgs, LookupResults, UpdateArgs, Upstream, WeightGradientArgs
from .table_lists import find_tables, sizes


def _look_up(passes: Passes, args: LookupArgs) -> LookupResults:
    counter = Counter(args.optimizer.updates, args.optimizer.updates.new_empty(()))
    return LookupResults(pool(passes, args.tables, args.found, args.jagged, counter), counter.seen)


collection_to_update = Op(
    "_embedding_bag_collection_to_update",
    PASSES,
    _look_up,
    sizes=sizes,
    before=lambda args: before_lookup(args.tables, args.states, args.optimizer.updates, args.optimizer.rule),
    settle=lambda args: find_tables(args, args.states, args.optimizer.rule),
)


@collection_to_update.register_fake
def _(args: LookupArgs) -> LookupResults:
    return LookupResults(fake_pool(args.tables, args.features, args.jagged), args.optimizer.updates.clone())


def _step(passes: Passes, args: UpdateArgs) -> Tensor:
    """Returns the per-sample weights' gradient, which must be taken before the tables change."""
    tables, jagged, upstream, found = args.tables, args.jagged, args.upstream, check_width(args.found, args.upstream)
    check_scalars(tables[0], args.lr, args.updates)
    check_single(args.seen)
    if args.needs_grad_weights:
        grad_weights = passes.weight_gradients(tables, found, jagged, upstream)
    else:
        grad_weights = args.lr.new_empty(0)
    step = Update(args.lr, args.updates, args.rule)
    passes.update_tables(tables, args.states, found, jagged, upstream, step, args.seen)
    return grad_weights


_update = Op(
    "_embedding_bag_collection_update_",
    PASSES,
    _step,
    sizes=sizes,
    before=lambda _: note_step(),
    settle=lambda args: find_tables(args, args.states, args.rule, writes=True),
)
_update.register_fake(lambda args: like_weights(args.jagged) if args.needs_grad_weights else args.lr.new_empty(0))


class _Saved(NamedTuple):
    features: str
    jagged: Jagged
    counts: Tensor
    offsets: Tensor
    seen: Tensor


def _setup(ctx: Any, args: LookupArgs, out: LookupResults) -> None:
    # Not saved for backward, since a hook on saved tensors may hand back copies.
    ctx.fused = args.tables, args.states, args.optimizer
    save_for_backward(ctx, _Saved(args.features, args.jagged, out.pooled.counts, out.pooled.offsets, out.seen))
    await_step(ctx, args.tables, args.states, args.optimizer.updates)


def _differentiate(ctx: Any, grads: LookupResults, needs: Needs) -> GradientsByName:
    features, jagged, counts, offsets, seen = load_saved(ctx)
    (tables, states, (updates, lr, rule)), upstream = ctx.fused, Upstream(grads.pooled.values, counts, offsets)
    step = UpdateArgs(tables, states, updates, lr, rule, seen, needs["weights"], features, jagged, upstream)

    def without_step() -> Tensor:
        return weight_gradients(WeightGradientArgs(tables, features, jagged, upstream))

    return {"weights": take_step(ctx, tables, _update, step, without_step)}


collection_to_update.register_autograd(_setup, _differentiate, differentiable=lambda args, out: [out.pooled.values])
