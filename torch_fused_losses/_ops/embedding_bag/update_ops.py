"""An embedding bag whose backward updates the table in place.

torch.compile lets backward change only inputs that need no gradient, so the table must not require one. But autograd
runs an op's backward only if some input does. The op therefore also takes `anchor`, an empty parameter that requires a
gradient and has no other use.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from ..._runtime.torch_internals import assert_on_device, is_in_backward, version_of
from ..._runtime.training_internals import at_end_of_backward, is_replicated_by_ddp
from . import ops
from .ops import bag_sizes, locate, pool
from .passes import PASSES, Passes
from .pending_lookups import REPEATED, arrive, identity, is_traced, note_if_compiled, note_lookup, note_step
from .spec import BackwardArgs, Bags, GradPooled, LookupArgs, LookupResults, Pooled, Update, UpdateArgs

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


def _before_lookup(args: LookupArgs) -> None:
    table, updates, state = args.fused.table, args.fused.updates, args.fused.state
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
    if args.seen.numel() == 0:
        raise RuntimeError(REPEATED)
    if table.shape[1:] != grad_output.shape[1:]:
        raise RuntimeError(_RESIZED)
    check_optimizer(table, args.state, args.lr)
    # The replay of a CUDA graph runs no Python, so only the device can count.
    assert_on_device(args.updates == args.seen, f"torch_fused_losses: {_STALE}")
    args.updates.add_(1)
    gradients = locate(passes, args.upstream, len(table), args.bags)
    if args.needs_grad_weights and weights is not None:
        grad_weights = passes.weight_gradients(grad_output, table, gradients.lookups, weights.dtype)
    else:
        grad_weights = table.new_empty(0)
    passes.update_table(gradients, table, Update(args.lr, args.state, args.eps))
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
    fused = args.fused
    # Not saved for backward, since a hook on saved tensors may hand back copies.
    ctx.fused, ctx.version, ctx.table_shape = fused, version_of(fused.table), fused.table.shape
    save_for_backward(ctx, _Saved(args.bags, out.pooled.counts, out.pooled.winners, out.seen))
    note_lookup(ctx, fused.table, fused.updates, fused.state)


def _step(ctx: Any, grad_output: Tensor, needs_grad_weights: bool) -> Tensor | None:
    """Returns the per-sample weights' gradient."""
    saved: _Saved = load_saved(ctx)
    table, updates, state, lr, eps = ctx.fused
    upstream = GradPooled(grad_output, saved.counts, saved.winners)
    step = UpdateArgs(table, updates, state, lr, eps, saved.seen, needs_grad_weights, upstream, saved.bags)
    if table.shape != ctx.table_shape:
        raise RuntimeError(_RESIZED)
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, where only the device's count can tell a change
        return _update(step)
    backward = arrive(ctx)
    if backward.repeated and is_traced(table):
        # A compiled function may never run its backward, so the error must wait for that.
        return _update(step._replace(seen=saved.seen.new_empty(0)))
    if version_of(table) != ctx.version:
        raise RuntimeError(_STALE)
    if not backward.repeated:
        return _update(step)
    # The other lookup may yet get no gradient. Until that is known, no table changes.
    if identity(table) in backward.reached:
        raise RuntimeError(REPEATED)
    backward.reached.add(identity(table))
    at_end_of_backward(partial(torch.no_grad()(_update.__call__), step._replace(needs_grad_weights=False)))
    if not needs_grad_weights:
        return None
    return ops.backward(BackwardArgs(upstream, len(table), layout=None, table=table, bags=saved.bags)).weights


def _differentiate(ctx: Any, grads: LookupResults, needs: Needs) -> GradientsByName:
    return {"weights": _step(ctx, grads.pooled.values, needs["weights"])}


embedding_bag_to_update.register_autograd(_setup, _differentiate, differentiable=lambda args, out: [out.pooled.values])
