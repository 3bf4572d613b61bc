"""An embedding bag whose backward updates the table in place.

torch.compile lets backward change only inputs that need no gradient. So the table needs none, and autograd comes here
for the sake of an empty `anchor`.
"""

from types import ModuleType
from typing import Any

from torch import Tensor

from .._bags import BAGS_SCHEMA, Bags, Pooled, Update
from .._torch_internals import assert_on_device, is_in_backward, version_of
from .definition import op
from .embedding_bag import (
    UPSTREAM_SCHEMA,
    bag_gradients,
    bag_sizes,
    locate,
    pool,
    save_bags,
    saved_bags,
)
from .shared import or_empty

_STALE = (
    "the table has changed since this lookup. With fuse_optimizer, look a table up once for each backward: "
    "join the lookups into one call, and split its result"
)


def _refuse_recomputation() -> None:
    if is_in_backward():
        raise RuntimeError(
            "with fuse_optimizer, backward may have changed the table already: move the lookup out of the checkpoint"
        )


@op(
    "_embedding_bag_to_update",
    f"(Tensor table, Tensor updates, Tensor? state, Tensor lr, float eps, Tensor anchor, {BAGS_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    "bags",
    strided=["table"],
    sizes=bag_sizes,
    check=_refuse_recomputation,
)
def embedding_bag_to_update(passes: ModuleType, table: Tensor, updates: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """A `Pooled`, and how many `updates` the table has had so far."""
    return *pool(passes, table, Bags(*arguments[4:])), updates.clone()


@embedding_bag_to_update.register_fake
def _(table: Tensor, updates: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return *Pooled.empty(table, Bags(*arguments[4:])), updates.clone()


@op(
    "_embedding_bag_update_",
    "(Tensor(a!) table, Tensor(b!) updates, Tensor(c!)? state, Tensor lr, float eps, Tensor seen, bool of_weights, "
    f"{UPSTREAM_SCHEMA}, {BAGS_SCHEMA}) -> Tensor",
    "bags",
    strided=["table", "upstream"],
    sizes=bag_sizes,
)
def _update(
    passes: ModuleType, table: Tensor, updates: Tensor, state: Tensor | None, lr: Tensor, eps: float, seen: Tensor,
    of_weights: bool, upstream: Tensor, counts: Tensor, winners: Tensor, *fields: Any,
) -> Tensor:  # fmt: skip
    """Returns the per-sample weights' gradient, which must be taken before the table changes."""
    # The replay of a CUDA graph runs no Python, so only the device can count.
    assert_on_device(updates == seen, f"torch_fused_losses: {_STALE}")
    updates.add_(1)
    bags = Bags(*fields)
    gradients = locate(passes, upstream, counts, winners, len(table), bags)
    weights = None
    if of_weights and bags.weights is not None:
        weights = passes.weight_gradients(upstream, table, gradients.lookups, bags.weights.dtype)
    passes.update_table(gradients, table, Update(lr, state, eps))
    return or_empty(table, weights)[0]


@_update.register_fake
def _(table: Tensor, *arguments: Any) -> Tensor:
    of_weights, bags = arguments[5], Bags(*arguments[9:])
    return bags.weights.new_empty(bags.lookups) if of_weights and bags.weights is not None else table.new_empty(0)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    # Not saved for backward, since a hook on saved tensors may hand back copies.
    ctx.optimizer, ctx.version = inputs[:5], version_of(inputs[0])
    save_bags(ctx, inputs[6:], output[1:])


def _differentiate(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(ctx.needs_input_grad)
    if version_of(ctx.optimizer[0]) != ctx.version:
        raise RuntimeError(_STALE)
    bags, counts, winners, seen = saved_bags(ctx)
    of_weights = _update(*ctx.optimizer, seen, ctx.learns_weights, upstream, counts, winners, *bags)
    return *[None] * 6, *bag_gradients(ctx, of_weights)


embedding_bag_to_update.register_autograd(_differentiate, _setup)
