"""When a backward takes a fused optimizer's step, and what it checks first. One table and a collection share this."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._runtime.op import Op
from ..._runtime.torch_internals import is_in_backward, versions_of
from ..._runtime.training_internals import at_end_of_backward, is_replicated_by_ddp
from .pending_lookups import REPEATED, arrive, identity, is_traced, note_if_compiled, note_lookup
from .spec import STALE, STATES, Rule

RESIZED = "the table's shape has changed since this lookup: resize it after backward, and call fuse_optimizer again"


def _check_buffer(name: str, buffer: Tensor | None, table: Tensor, shape: Sequence[int]) -> None:
    if buffer is None:
        raise RuntimeError(f"{name} is None: call fuse_optimizer again to start it anew")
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


def check_scalars(table: Tensor, lr: Tensor, updates: Tensor) -> None:
    _check_buffer("lr", lr, table, ())
    if updates.dtype != torch.int64 or updates.dim() != 0 or updates.device != table.device:
        raise RuntimeError(
            f"step is {updates.dtype} of shape {tuple(updates.shape)} on {updates.device}, and must be a 0-d int64 "
            "tensor on the table's device: call fuse_optimizer again after assigning"
        )


def check_states(table: Tensor, states: Sequence[Tensor | None], rule: Rule) -> None:
    """A step indexes them by the table's rows, and each of them may be replaced at any time."""
    for name, state in zip(STATES[rule.kind], states, strict=False):
        _check_buffer(name, state, table, rule.state_shape(table))


def before_lookup(tables: Sequence[Tensor], states: Sequence[Tensor], updates: Tensor, rule: Rule) -> None:
    if is_in_backward():
        raise RuntimeError(
            "an activation checkpoint, or torch.compile's activation_memory_budget, repeats this lookup in backward, "
            "when fuse_optimizer may have changed the table already: move the lookup out of the checkpoint, or out "
            "of the function that is compiled with a budget"
        )
    if is_replicated_by_ddp(tables, states):
        raise RuntimeError(
            f"DistributedDataParallel replicates {' or its '.join(['this table', *STATES[rule.kind]])}, but with "
            "fuse_optimizer each rank steps with its own gradient: train it with an optimizer, or, for a table of "
            "each rank's own, have DDP ignore this module's parameters and buffers"
        )
    note_if_compiled(tables[0], updates, states[0] if states else None)


def await_step(ctx: Any, tables: Sequence[Tensor], states: Sequence[Tensor], updates: Tensor) -> None:
    """For a lookup's `setup`. The first table stands for all, which one op updates together."""
    ctx.versions, ctx.shapes = versions_of(tables), [table.shape for table in tables]
    note_lookup(ctx, tables[0], updates, states[0] if states else None)


def check_single(seen: Tensor) -> None:
    """For the op that takes the step, in a graph that may have been traced with two lookups of a table."""
    if seen.numel() == 0:
        raise RuntimeError(REPEATED)


def take_step(
    ctx: Any, tables: Sequence[Tensor], update: Op[Any, Tensor], step: Any, weight_gradients: Callable[[], Any]
) -> Tensor | None:
    """Returns the per-sample weights' gradient. `step` is the argument of `update`, which returns that too."""
    if [table.shape for table in tables] != ctx.shapes:
        raise RuntimeError(RESIZED)
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, where only the device's count can tell a change
        return update(step)
    backward, table = arrive(ctx), tables[0]
    if backward.repeated and is_traced(table):
        # A compiled function may never run its backward, so the error must wait for that.
        return update(step._replace(seen=step.seen.new_empty(0)))
    if versions_of(tables) != ctx.versions:
        raise RuntimeError(STALE)
    if not backward.repeated:
        return update(step)
    # The other lookup may yet get no gradient. Until that is known, no table changes.
    if identity(table) in backward.reached:
        raise RuntimeError(REPEATED)
    backward.reached.add(identity(table))
    at_end_of_backward(partial(torch.no_grad()(update.__call__), step._replace(needs_grad_weights=False)))
    return weight_gradients() if step.needs_grad_weights else None
