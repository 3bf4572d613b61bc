"""Every use that deferred logits make of a private part of PyTorch or of another library. Their tests pin each."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping
from torch.nn import Module
from torch.utils import _pytree

from .._runtime.torch_internals import version_of
from .._runtime.training_internals import saved_tensor_hooks

_PLAIN_VALUES = frozenset((int, float, bool, str, slice, type(None), type(...), torch.dtype, Tensor))


def tree_leaves(tree: Any) -> list[Any]:
    """PyTorch's own takes ten times as long on a call's usual arguments, and each step of a chain asks."""
    kind = type(tree)
    if kind in (tuple, list, dict):
        return [leaf for branch in (tree.values() if kind is dict else tree) for leaf in tree_leaves(branch)]
    return [tree] if kind in _PLAIN_VALUES or isinstance(tree, Tensor) else _pytree.tree_leaves(tree)


def tree_map_only(kinds: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """As quick as `tree_leaves`."""
    kind = type(tree)
    if kind in (tuple, list):
        return kind([tree_map_only(kinds, function, branch) for branch in tree])
    if kind is dict:
        return {key: tree_map_only(kinds, function, branch) for key, branch in tree.items()}
    if isinstance(tree, kinds):
        return function(tree)
    return tree if kind in _PLAIN_VALUES else _pytree.tree_map_only(kinds, function, tree)


def tensor_without_values(kind: Any, like: Tensor, device: torch.device) -> Any:
    tensor = Tensor._make_wrapper_subclass(
        kind, like.shape, strides=like.stride(), storage_offset=like.storage_offset(), dtype=like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # or C++ code that takes its address would crash
    return tensor


def as_plain_tensors() -> AbstractContextManager[Any]:
    """Meanwhile, a subclass's `__torch_function__` is not asked."""
    return torch._C.DisableTorchFunctionSubclass()


def writes_to(tensor: Tensor) -> int:
    """How often it has been changed in place. A tensor of inference mode does not count."""
    return 0 if tensor.is_inference() else version_of(tensor)


def child_named(parent: Module, name: str) -> Module | None:
    return parent._modules.get(name)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    taken = []
    while (hooks := saved_tensor_hooks()) is not None:
        taken.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(taken):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def is_fsdp_hook(hook: Any) -> bool:
    """FSDP puts one on each output, only to learn when backward comes."""
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.fsdp.")


def is_deepspeed_hook(hook: Any) -> bool:
    """Its engine puts one on each output, to learn when backward comes and to multiply the gradient by a number."""
    is_deepspeeds = str(getattr(hook, "__module__", None)).startswith("deepspeed.")
    return is_deepspeeds and getattr(hook, "__qualname__", "").startswith("OutputBackwardHookManager.")


def fsdp_unit_of(module: Module) -> Any:
    """The innermost module around this one that `fully_shard` was called on, or None."""
    units = [unit for unit in _module_state_mapping if hasattr(unit, "unshard") and module in unit.modules()]
    return min(units, key=lambda unit: len([*unit.modules()]), default=None)


def only_copied_by_ddp(grad_fn: Any) -> bool:
    """To find unused parameters, DDP passes each output through an identity. Only a static graph needs its backward."""
    return grad_fn.name() == "_DDPSinkBackward" and not getattr(grad_fn.ddp_weakref(), "static_graph", False)


def manager_of(weight: Tensor) -> str | None:
    """What takes this weight away after its module's call, in a way that we cannot undo."""
    if hasattr(weight, "ds_id"):
        return "DeepSpeed's ZeRO-3"
    is_flattened = hasattr(weight, "_fsdp_flattened") or hasattr(weight._base, "_is_flat_param")
    return "FullyShardedDataParallel" if is_flattened else None


def has_zero_3_replaced_linear() -> bool:
    """It puts a function of its own in the place of `F.linear`, for the rest of the process."""
    return str(getattr(torch.nn.functional.linear, "__module__", None)).startswith("deepspeed.")


def is_quantized_alone(weight: Tensor) -> bool:
    """Whether torchao's matmul with this weight is that of its dequantized values, and leaves the input as it is."""
    kind = type(weight)
    is_known = kind.__module__.startswith("torchao.") and kind.__name__ in ("Int8Tensor", "Float8Tensor", "NF4Tensor")
    return is_known and getattr(weight, "act_quant_kwargs", None) is None


def register_deep_copy(kind: type, copier: Callable[[Any, dict[int, Any]], Any]) -> None:
    """In place of `__deepcopy__`, which a wrapper that forwards attributes, as PEFT's do, would take for its own."""
    vars(copy)["_deepcopy_dispatch"][kind] = copier
