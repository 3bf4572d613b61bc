"""The lookups that await a fused optimizer's step, and the misuses that show only in the autograd graph.

Each lookup is noted under the autograd node that will take its step: its own, or that of the compiled graph around it.
The replay of a CUDA graph notes nothing, but the same misuse has then raised in the runs before the capture.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..._runtime.torch_internals import version_of
from ..._runtime.training_internals import (
    compiled_call,
    current_backward,
    current_node,
    is_compiled,
    may_have_saved,
    saved_tensor_hooks,
    will_run,
)

REPEATED = (
    "this backward passes through two lookups of one table. With fuse_optimizer, look a table up once for each "
    "backward: join the lookups into one call, and split its result"
)
_SCALED = (
    "this loss comes from a table with fuse_optimizer, which would step with the scaled gradient: train without "
    "GradScaler, in bfloat16 or float32, or use sparse=True and an optimizer"
)
_COPIED = (
    "a hook on saved tensors, such as save_on_cpu, gave a compiled backward copies of the tensors that fuse_optimizer "
    "updates, so its step is lost: look the table up outside the hook or outside the compiled function"
)


class _Lookup(NamedTuple):
    table: Tensor
    updates: Tensor
    state: Tensor | None


class Backward(NamedTuple):
    """What is known of one call of `backward`. Tables go by their `identity`."""

    number: int
    repeated: set[int]  # tables with several lookups on its way
    reached: set[int]  # tables whose step it has put off to its end


_awaiting: WeakKeyDictionary[Any, list[_Lookup]] = WeakKeyDictionary()
_latest = Backward(-1, set(), set())


def is_traced(table: Tensor) -> bool:
    return type(table) not in (Tensor, torch.nn.Parameter)


def identity(table: Tensor) -> int:
    """By address where there is one, since two parameters may share their memory."""
    return id(table) if is_traced(table) else table.data_ptr() or id(table)


def note_lookup(node: Any, table: Tensor, updates: Tensor, state: Tensor | None) -> None:
    _awaiting.setdefault(node, []).append(_Lookup(table, updates, state))
    _watch_grad_scalers()


def note_if_compiled(table: Tensor, updates: Tensor, state: Tensor | None) -> None:
    """A compiled graph calls the op below autograd, so the op has no node of its own."""
    if (call := compiled_call()) is None:
        return
    if (node := call.node) not in _awaiting:
        node.register_prehook(_before_compiled_backward)
        if saved_tensor_hooks() is not None:
            node.steps = 0  # counted by `note_step`
    note_lookup(node, table, updates, state)


def note_step() -> None:
    """Count it, if its node is one whose steps `_refuse_lost_steps` checks."""
    if hasattr(node := current_node(), "steps") and is_compiled(node):
        node.steps += 1


def _refuse_lost_steps(written: list[list[tuple[Tensor, int]]], *_: Any) -> None:
    """A compiled backward gets the table as a saved tensor. Only afterwards does it show if that was a copy."""
    taken = sum(all(version_of(tensor) != before for tensor, before in tensors) for tensors in written)
    if taken < current_node().steps:
        raise RuntimeError(_COPIED)


def _takes_step(node: Any, lookup: _Lookup) -> bool:
    """A compiled graph may detach a lookup's result. Its backward then has no use for the table's count."""
    return not is_compiled(node) or may_have_saved(node, lookup.updates)


def _repeated_tables() -> set[int]:
    by_table: dict[int, dict[Any, _Lookup]] = defaultdict(dict)
    for reference in _awaiting.keyrefs():  # a copy, which another thread cannot change
        if (node := reference()) is not None and will_run(node):
            for lookup in _awaiting.get(node, ()):
                by_table[identity(lookup.table)][node] = lookup
    return {
        table
        for table, lookups in by_table.items()
        if len(lookups) > 1 and sum(_takes_step(node, lookup) for node, lookup in lookups.items()) > 1
    }


def arrive(node: Any) -> Backward:
    """Backward has come to this node. The first to arrive looks ahead for all, before any table has changed."""
    global _latest
    backward = _latest
    if backward.number != current_backward():
        backward = _latest = Backward(current_backward(), _repeated_tables(), set())
    _awaiting.pop(node, None)
    return backward


def _before_compiled_backward(_: Any) -> None:
    if torch.compiler.is_compiling():  # compiled autograd runs no nodes
        return
    node = current_node()
    lookups = _awaiting.get(node, [])
    repeated = arrive(node).repeated
    if repeated and any(identity(each.table) in repeated and _takes_step(node, each) for each in lookups):
        raise RuntimeError(REPEATED)
    if hasattr(node, "steps"):
        written = [[(t, version_of(t)) for t in (each.table, each.state) if t is not None] for each in lookups]
        node.register_hook(partial(_refuse_lost_steps, written))


def _leads_to_step(roots: Iterable[Any]) -> bool:
    waiting = [root for root in roots if root is not None]
    visited = set(waiting)
    while waiting:
        node = waiting.pop()
        if isinstance(node, torch.autograd.function.FunctionCtx):
            if any(_takes_step(node, lookup) for lookup in _awaiting.get(node, ())):
                return True
        following = {each for each, _ in node.next_functions if each is not None} - visited
        visited |= following
        waiting += following
    return False


def _refusing_steps(scale: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable  # as PyTorch's own method is
    @wraps(scale)
    def checked(self: torch.amp.GradScaler, outputs: Any) -> Any:
        if self.is_enabled() and _awaiting:
            losses = outputs if isinstance(outputs, list | tuple) else [outputs]
            if _leads_to_step(getattr(loss, "grad_fn", None) for loss in losses):
                raise RuntimeError(_SCALED)
        return scale(self, outputs)

    return checked


@cache
def _watch_grad_scalers() -> None:
    """In backward a scaled loss looks like any other product, and `GradScaler` has no hooks. So wrap its `scale`."""
    kinds: list[Any] = [torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()]
    for kind in kinds:
        if "scale" in vars(kind):
            kind.scale = _refusing_steps(kind.scale)
