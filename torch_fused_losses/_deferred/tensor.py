"""The tensor that stands for logits that have not been computed.

Almost every use of it passes `__torch_function__`. The others are a custom `autograd.Function`, which takes the tensor
as it is, and C++ code. So it also has a place in the autograd graph, and a `__torch_dispatch__`.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch
from torch.utils.hooks import RemovableHandle

from .._chains.divergence import NOT_A_PAIR
from .._chains.findings import Obstacle
from .._chains.operations import IN_PLACE, METADATA
from .._runtime.torch_internals import keeps_graph
from .calls import functions_named
from .chain import Chain
from .history import Node, one_thread
from .internals import (
    as_plain_tensors,
    is_deepspeed_hook,
    is_fsdp_hook,
    only_copied_by_ddp,
    tensor_without_values,
    tree_leaves,
    tree_map_only,
)
from .matmul import Matmul, is_plain
from .rules import RULES, apply_rule

_PROPERTIES = """
    requires_grad grad_fn is_leaf retains_grad output_nr _base _is_view is_inference layout get_device
    is_cuda is_cpu is_meta is_mps is_xpu is_xla is_sparse is_nested is_quantized is_floating_point is_complex
    __len__ ndimension nelement element_size itemsize nbytes
""".split()
_FACTORIES = functions_named(name for name in METADATA if name.startswith("new_"))
_DESCRIBING = functions_named({*METADATA, *_PROPERTIES} - set(_FACTORIES.values()))
_TAKING_A_DTYPE = functions_named(["to", "type_as"])
_READING_THE_GRADIENT = functions_named(["grad"])
_ASKING_FOR_THE_GRADIENT = functions_named(["register_hook", "retain_grad"])

_BYPASSED = (
    "the loss was computed without these logits, so they get no gradient of their own: ask for it before the loss, "
    "with retain_grad or register_hook, or call unfuse"
)
_DIVIDED_TWICE = (
    "DeepSpeed divides the gradient of each output by gradient_accumulation_steps, and a fused model's logits cannot "
    "follow that if it also returns their loss or another form of them: call engine.backward(loss), or call unfuse"
)

# While this is set, a backward within a backward finds gradients that the outer one will bring to the operands again.
_is_inner_backward = ContextVar("is_inner_backward", default=False)


_REROUTED = Obstacle(
    "they have passed through a module's backward hook or a custom `autograd.Function`",
    "Apply it to the hidden states or to the loss",
)


def _needed_by(what: str) -> Obstacle:
    return Obstacle(f"{what} needs them", "Use a pattern that fuses, or take it out of the training steps")


def _refuse_hook(_: Any) -> None:
    raise RuntimeError("no gradient passes the grad_fn of a fused model's logits: hook the tensor, or call unfuse")


class _Link(torch.autograd.Function):
    """Ties a deferred tensor to the operands of its node."""

    @staticmethod
    def forward(ctx: Any, changed: Tensor | None, node: Node, *operands: Tensor) -> Tensor:
        """It returns a new tensor, or the one that the node has `changed` in place."""
        assert node.chain is not None
        ctx.node, ctx.operand_count = node, len(operands)
        ctx.register_hook = ctx.register_prehook = _refuse_hook
        ctx.set_materialize_grads(False)
        if changed is None:
            return tensor_without_values(DeferredLogits, node.chain.like, node.conditions.device)
        ctx.mark_dirty(changed)
        return changed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        node, ctx.node = ctx.node, ctx.node if keeps_graph() else None  # or a loss would keep the logits alive
        if gradient is None:
            return None, None, *[None] * ctx.operand_count
        if node is None:
            raise RuntimeError("backward passes a fused model's logits a second time: use retain_graph=True at first")
        token = _is_inner_backward.set(True)
        try:
            return None, None, *node.operand_gradients(gradient, _needed_by("a gradient that is sent to them"))
        finally:
            _is_inner_backward.reset(token)


class _Unwrap(torch.autograd.Function):
    """The values of a deferred tensor that some other `autograd.Function` has returned, with that history."""

    @staticmethod
    def forward(ctx: Any, deferred: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class DeferredLogits(Tensor):
    """Logits, or a function of them, whose values are computed only if something needs them."""

    _node: Node
    _link: Any  # its `grad_fn`. If that has become another, a custom `autograd.Function` has returned it
    _unwrapped: Tensor | None

    @classmethod
    @torch.compiler.disable  # a compiled function that is given deferred logits breaks its graph at each use
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        deferred = [each for each in tree_leaves((args, kwargs)) if isinstance(each, DeferredLogits)]
        if not deferred:  # it hides in a container of another kind, and `__torch_dispatch__` would lose its gradient
            raise TypeError(f"{_name(function)} got a fused model's logits in a container: pass a list or a tuple")
        if function in _DESCRIBING and _starts_deferred(args) and not _has_real_tensor(deferred[0]):
            with as_plain_tensors():
                return function(*args, **kwargs)
        if function is Tensor.register_hook and any(map(is_deepspeed_hook, args)):
            return _note_deepspeed_hook(*args)
        with one_thread:
            are_deferred = all([_chain_of(each) is not None for each in deferred])
            if are_deferred and (result := _without_values(function, args, kwargs, deferred)) is not None:
                return result
        with as_plain_tensors():
            if function in _READING_THE_GRADIENT and deferred[0].retains_grad:  # as `backward(inputs=...)` sets it
                raise RuntimeError(_BYPASSED)
        asked = tree_leaves(_asked_for_gradients(function, args, kwargs))
        if any(isinstance(each, DeferredLogits) and each._node.family.bypassed for each in asked):
            raise RuntimeError(_BYPASSED)
        for each in asked:
            while isinstance(each, DeferredLogits) and each._node.displaced_hooks:
                each._node.displaced_hooks.pop(0)(_real(each, _needed_by(_name(function))))
        return _with_values(function, args, kwargs, deferred)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Autograd has seen this call already, with the deferred tensor, so only the values are wanted."""

        def values(deferred: DeferredLogits) -> Tensor:
            with enable_reentrant_dispatch():
                return deferred._node.realize(_needed_by(f"`{op}`"))

        args, kwargs = tree_map_only(DeferredLogits, values, (args, kwargs or {}))
        return op(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Stored logits are a plain tensor."""
        return _real(self, _needed_by("pickling")).__reduce_ex__(protocol)


def _starts_deferred(args: Sequence[Any]) -> bool:
    return isinstance(next(iter(args), None), DeferredLogits)


def _name(function: Any) -> str:
    is_property = getattr(function, "__name__", None) in ("__get__", "__set__")
    return f"`{getattr(function.__self__ if is_property else function, '__name__', function)}`"


def _asked_for_gradients(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function in _ASKING_FOR_THE_GRADIENT:
        return None if any(map(is_fsdp_hook, args)) else args
    if function is torch.autograd.grad:
        _, inputs = args
        return inputs
    return kwargs.get("inputs") if function in (Tensor.backward, torch.autograd.backward) else None


def _tensor_for(node: Node, changed: DeferredLogits | None = None) -> DeferredLogits:
    with as_plain_tensors():
        tensor = _Link.apply(changed, node, *node.operands)
        tensor._node, tensor._link, tensor._unwrapped = node, tensor.grad_fn, None
    node.family.tensors[id(tensor)] = tensor
    return tensor


def defer(matmul: Matmul) -> Tensor:
    return _tensor_for(Node(Chain.of(matmul), matmul.compute, (), matmul.operands))


def note_loss(tensor: Tensor) -> None:
    """A loss has been taken of what these logits stand for, somewhere else."""
    if isinstance(tensor, DeferredLogits):
        tensor._node.family.bypassed |= tensor.requires_grad


def _chain_of(tensor: DeferredLogits) -> Chain | None:
    """None once it has values, or a history that is not ours."""
    with as_plain_tensors():
        grad_fn = tensor.grad_fn
    if grad_fn is tensor._link:
        return tensor._node.chain
    if tensor._node.chain is not None and only_copied_by_ddp(grad_fn):
        tensor._node, tensor._link = tensor._node.with_gradient(), grad_fn
        return tensor._node.chain
    return None


def _has_real_tensor(tensor: DeferredLogits) -> bool:
    """Whether a real tensor stands for it, with the same history."""
    with as_plain_tensors():
        return tensor._node.chain is None and tensor.grad_fn is tensor._link


def _empty_like(tensor: DeferredLogits) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _real(tensor: DeferredLogits, obstacle: Obstacle, trains_another: bool = False) -> Tensor:
    if _chain_of(tensor) is None:
        obstacle = _REROUTED
    real = tensor._node.realize(obstacle, trains_another)
    with as_plain_tensors(), torch.enable_grad():
        if tensor.grad_fn is not tensor._link:
            tensor._link, tensor._unwrapped = tensor.grad_fn, _Unwrap.apply(tensor, real)
    return real if tensor._unwrapped is None else tensor._unwrapped


def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError(
        "a fused model's logits came to require a gradient in place, and were then passed to a custom "
        "autograd.Function: pass it logits.clone(), or call unfuse"
    )


def _with_values(function: Any, args: Sequence[Any], kwargs: dict[str, Any], deferred: list[DeferredLogits]) -> Any:
    is_kl_div = RULES.get(function) == "kl_div"
    obstacle = NOT_A_PAIR if is_kl_div else _needed_by(_name(function))
    # Only the teacher may be fused. If the student is too, the warning is its own.
    plain = [each for each in args if is_plain(each)] if is_kl_div and torch.is_grad_enabled() else []
    reals = {id(tensor): _real(tensor, obstacle, any(each.requires_grad for each in plain)) for tensor in deferred}
    args, kwargs = tree_map_only(DeferredLogits, lambda tensor: reals[id(tensor)], (args, kwargs))
    result = function(*args, **kwargs)
    for tensor in deferred:
        with as_plain_tensors():
            if reals[id(tensor)].requires_grad and not tensor.requires_grad:
                tensor.requires_grad_().register_hook(_refuse_gradient)
        if result is reals[id(tensor)] and tensor._node.family.bypassed:
            return tensor  # which refuses a hook, where the real one would take it and miss the loss's gradient
    return result


def _without_values(function: Any, args: Sequence[Any], kwargs: dict[str, Any], deferred: list[DeferredLogits]) -> Any:
    """The call's result, or None if it needs the real logits."""
    if function is Tensor.register_hook and any(map(is_fsdp_hook, args)):
        return _note_fsdp_hook(*args)
    if function in (_FACTORIES if _starts_deferred(args) else _TAKING_A_DTYPE):
        args, kwargs = tree_map_only(DeferredLogits, _empty_like, (args, kwargs))
        return function(*args, **kwargs)
    if function not in RULES:
        return None
    result = apply_rule(function, *tree_map_only(DeferredLogits, lambda tensor: tensor._node, (args, kwargs)))
    if not isinstance(result, Node):
        return result
    if result is deferred[0]._node:
        return deferred[0]
    return _tensor_for(result, deferred[0] if RULES[function] in IN_PLACE else None)


def _note_fsdp_hook(tensor: DeferredLogits, hook: Callable[..., Any]) -> Any:
    assert tensor._node.chain is not None
    for term in tensor._node.chain.logits.terms:
        term.matmul.fsdp_hooks.append(hook)
    with as_plain_tensors():
        return tensor.register_hook(hook)


def _note_deepspeed_hook(tensor: DeferredLogits, hook: Callable[[Tensor], Tensor]) -> Any:
    """Fused or not, each gradient of the logits goes on to their operands, so the hook acts there."""
    is_deferred, family = _chain_of(tensor) is not None, tensor._node.family
    if is_deferred:
        return _hook_operands(tensor._node, hook, may_scale=len(family.tensors) == 1 and not family.bypassed)
    if family.bypassed:  # the real logits will miss the gradient of their loss
        _hook_operands(tensor._node, hook, may_scale=False)
    return _real(tensor, _needed_by("DeepSpeed")).register_hook(hook)


def _hook_operands(node: Node, hook: Callable[[Tensor], Tensor], may_scale: bool) -> RemovableHandle:
    """The hook may scale their gradients only if all of these are known to come by way of `node`.

    Whoever asks for the logits' own gradient must see it scaled, so the hook then moves to the real logits.
    """
    registered: OrderedDict[int, Any] = OrderedDict()
    handle = RemovableHandle(registered)
    registered[handle.id] = hook

    def relay(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not registered or _is_inner_backward.get():
            return None
        # The factor is usually 1, and finding it on the host spares a copy of the weight's gradient.
        factor = hook(torch.ones((), dtype=torch.float64, device="cpu")).item()
        if factor == 1:
            return None
        if not may_scale:
            raise RuntimeError(_DIVIDED_TWICE)
        return gradient * factor

    def move_to(real: Tensor) -> None:
        for each in relays:
            each.remove()
        real.register_hook(lambda gradient: hook(gradient) if registered else None)

    relays = [operand.register_hook(relay) for operand in node.operands]
    node.displaced_hooks.append(move_to)
    return handle
