"""An embedding bag whose backward updates the table in place.

torch.compile lets backward change only inputs that need no gradient. So the table needs none, and autograd comes here
for the sake of an empty `anchor`.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.op import Op, op
from ..._runtime.torch_internals import assert_on_device, is_in_backward, version_of
from ..._runtime.training_internals import at_end_of_backward, is_replicated_by_ddp
from ..common.autograd import or_empty
from .ops import UPSTREAM_SCHEMA, bag_gradients, bag_sizes, locate, pool, save_bags, saved_bags, weight_gradients
from .pending_lookups import REPEATED, arrive, identity, is_traced, note_if_compiled, note_lookup, note_step
from .spec import BAGS_SCHEMA, Bags, Pooled, Update

_STALE = (
    "the table has changed since this lookup. With fuse_optimizer, look a table up once for each backward: "
    "join the lookups into one call, and split its result"
)
_RESIZED = "the table's shape has changed since this lookup: resize it after backward, and call fuse_optimizer again"


def check_optimizer(table: Tensor, state: Tensor | None, lr: Tensor) -> None:
    """A step indexes the state by the table's rows, and all three may be replaced at any time."""
    for name, buffer, shape in (("lr", lr, ()), ("adagrad_sum", state, table.shape[:1])):
        if buffer is None:
            continue
        if buffer.dtype not in (torch.float32, torch.float64) or buffer.device != table.device:
            raise RuntimeError(
                f"{name} is {buffer.dtype} on {buffer.device}, and must have 32 bits or more on the table's "
                "device: call fuse_optimizer again after casting or assigning"
            )
        if buffer.shape != shape and not (name == "lr" and buffer.numel() == 1):
            raise RuntimeError(
                f"{name} has shape {tuple(buffer.shape)}, and this table needs {tuple(shape)}: "
                "call fuse_optimizer again after resizing or assigning"
            )


def _before_lookup(table: Tensor, updates: Tensor, state: Tensor | None, *_: Any) -> None:
    if is_in_backward():
        raise RuntimeError(
            "an activation checkpoint, or torch.compile's activation_memory_budget, repeats this lookup in backward, "
            "when fuse_optimizer may have changed the table already: move the lookup out of the checkpoint, or out "
            "of the function that is compiled with a budget"
        )
    if is_replicated_by_ddp(table, state):
        raise RuntimeError(
            "DistributedDataParallel replicates this table or its adagrad_sum, but with fuse_optimizer each rank "
            "steps with its own gradient: use sparse=True and an optimizer, or, for a table of each rank's own, "
            "have DDP ignore this module's parameters and buffers"
        )
    note_if_compiled(table, updates, state)


class _LookupOp(Op):
    """Checks each call with its arguments, also where the body's steps are replayed."""

    def _run(self, *args: Any) -> Any:
        _before_lookup(*args)
        return super()._run(*args)


@partial(
    _LookupOp,
    "_embedding_bag_to_update",
    f"(Tensor table, Tensor updates, Tensor? state, Tensor lr, float eps, Tensor anchor, {BAGS_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    "embedding_bag",
    strided=["table"],
    sizes=bag_sizes,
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
    "embedding_bag",
    strided=["table", "grad_output"],
    sizes=bag_sizes,
    check=note_step,
)
def _update(
    passes: ModuleType,
    table: Tensor,
    updates: Tensor,
    state: Tensor | None,
    lr: Tensor,
    eps: float,
    seen: Tensor,
    of_weights: bool,
    grad_output: Tensor,
    counts: Tensor,
    winners: Tensor,
    *fields: Any,
) -> Tensor:
    """Returns the per-sample weights' gradient, which must be taken before the table changes.

    `seen` is the count of `updates` at the lookup. It is empty in a graph that was traced with two lookups of a table.
    """
    if seen.numel() == 0:
        raise RuntimeError(REPEATED)
    if table.shape[1:] != grad_output.shape[1:]:
        raise RuntimeError(_RESIZED)
    check_optimizer(table, state, lr)
    # The replay of a CUDA graph runs no Python, so only the device can count.
    assert_on_device(updates == seen, f"torch_fused_losses: {_STALE}")
    updates.add_(1)
    bags = Bags(*fields)
    gradients = locate(passes, grad_output, counts, winners, len(table), bags)
    weights = None
    if of_weights and bags.weights is not None:
        weights = passes.weight_gradients(grad_output, table, gradients.lookups, bags.weights.dtype)
    passes.update_table(gradients, table, Update(lr, state, eps))
    return or_empty(table, weights)[0]


@_update.register_fake
def _(table: Tensor, *arguments: Any) -> Tensor:
    of_weights, bags = arguments[5], Bags(*arguments[9:])
    return bags.weights.new_empty(bags.lookups) if of_weights and bags.weights is not None else table.new_empty(0)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    # Not saved for backward, since a hook on saved tensors may hand back copies.
    ctx.optimizer, ctx.version, ctx.table_shape = inputs[:5], version_of(inputs[0]), inputs[0].shape
    save_bags(ctx, inputs[6:], output[1:])
    note_lookup(ctx, *inputs[:3])


def _step(ctx: Any, grad_output: Tensor) -> Tensor:
    """Returns the per-sample weights' gradient."""
    table, (bags, counts, winners, seen) = ctx.optimizer[0], saved_bags(ctx)
    rest = grad_output, counts, winners, *bags
    if table.shape != ctx.table_shape:
        raise RuntimeError(_RESIZED)
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, where only the device's count can tell a change
        return _update(*ctx.optimizer, seen, ctx.learns_weights, *rest)
    backward = arrive(ctx)
    if backward.repeated and is_traced(table):
        # A compiled function may never run its backward, so the error must wait for that.
        return _update(*ctx.optimizer, seen.new_empty(0), ctx.learns_weights, *rest)
    if version_of(table) != ctx.version:
        raise RuntimeError(_STALE)
    if not backward.repeated:
        return _update(*ctx.optimizer, seen, ctx.learns_weights, *rest)
    # The other lookup may yet get no gradient. Until that is known, no table changes.
    if identity(table) in backward.reached:
        raise RuntimeError(REPEATED)
    backward.reached.add(identity(table))
    at_end_of_backward(partial(torch.no_grad()(_update.__call__), *ctx.optimizer, seen, False, *rest))
    return weight_gradients(grad_output, counts, winners, table, bags) if ctx.learns_weights else table.new_empty(0)


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    return *[None] * 6, *bag_gradients(ctx, _step(ctx, grad_output))


embedding_bag_to_update.register_autograd(_differentiate, _setup)
