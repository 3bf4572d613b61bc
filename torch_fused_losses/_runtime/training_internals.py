"""The private parts of autograd and of data parallelism that tell how a table is being trained.

The tests of `fuse_optimizer`'s misuses, and of DTensors that change before backward, pin each.
"""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

current_backward: Callable[[], int] = torch._C._current_graph_task_id  # a number for each call of `backward`
current_node: Callable[[], Any] = torch._C._current_autograd_node

_replicated_parameters: WeakKeyDictionary[DistributedDataParallel, set[int]] = WeakKeyDictionary()


def will_run(node: Any) -> bool:
    """Whether the current backward passes through this node."""
    return node is current_node() or torch._C._will_engine_execute_node(node)


def at_end_of_backward(callback: Callable[[], Any]) -> None:
    """It is dropped if backward raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_compiled(node: Any) -> bool:
    return hasattr(node._forward_cls, "_aot_id")


class CompiledCall(NamedTuple):
    node: Any  # in the autograd graph
    inputs: Sequence[Any]  # with tensor subclasses as the caller passed them


def compiled_call() -> CompiledCall | None:
    """The compiled graph whose forward is calling. Only the Python stack holds it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            if isinstance(node := frame.f_locals["ctx"], BackwardCFunction):
                return CompiledCall(node, frame.f_locals[frame.f_code.co_varnames[1]]) if is_compiled(node) else None
        frame = frame.f_back
    return None


def may_have_saved(node: Any, tensor: Tensor) -> bool:
    """What a hook has packed cannot be looked at, so it may be anything."""
    return any(saved.unpack_hook is not None or saved.data is tensor for saved in node._raw_saved_tensors)


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_replica(module: torch.nn.Module) -> bool:
    """Whether `DataParallel` made it for one call."""
    return getattr(module, "_is_replica", False)


def is_replicated_by_ddp(parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> bool:
    """Whether the DDP whose forward is running keeps any of them equal on several ranks."""
    ddp = DistributedDataParallel._active_ddp_module
    if ddp is None or ddp.process_group.size() == 1:
        return False
    if ddp not in _replicated_parameters:
        _replicated_parameters[ddp] = set(map(id, ddp._module_parameters))
    if not _replicated_parameters[ddp].isdisjoint(map(id, parameters)):
        return True
    return ddp.will_sync_module_buffers() and not set(map(id, buffers)).isdisjoint(map(id, ddp.modules_buffers))
