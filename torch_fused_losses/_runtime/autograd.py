"""Autograd by name: saving a group for backward, and returning gradients without counting positions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .spec import Results, Spec, spec_of
from .torch_internals import is_differentiated_by_transform

Needs = dict[str, Any]  # by argument: whether it needs a gradient. A list of tensors has a list
GradientsByName = dict[str, Any]  # an argument that is left out gets none
Differentiate = Callable[[Any, Any, Needs], GradientsByName]  # takes `ctx`, the results' gradients and the `Needs`


def refuse_transforms(arguments: Sequence[Any]) -> None:
    """A custom op would drop a tangent in silence, and our backward cannot be differentiated as `torch.func` needs."""
    if is_differentiated_by_transform(arguments):
        raise RuntimeError(
            "torch_fused_losses has no forward-mode derivatives, and torch.func cannot differentiate it (grad, vjp, "
            "jvp and those built on them): use backward or torch.autograd.grad, or the unfused formula here"
        )


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "torch_fused_losses has no second derivatives: call backward without create_graph=True, "
            "or use the unfused formula here"
        )


def _kind(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def save_for_backward(ctx: Any, saved: tuple[Any, ...]) -> None:
    """Save a group. Its tensors go through autograd, which checks that they stay unchanged and runs hooks on them."""
    spec = spec_of(type(saved)).without_lists(saved)
    flat = spec.flatten(saved)
    tensors = [flat[position] for position in spec.tensor_positions]
    for position in spec.tensor_positions:
        flat[position] = None
    ctx.save_for_backward(*tensors)
    ctx.saved_spec, ctx.saved_others, ctx.saved_kinds = spec, flat, [*map(_kind, tensors)]


def load_saved(ctx: Any) -> Any:
    """The group that was saved. Call it once in a backward, as activation checkpointing requires.

    Kernels index each tensor by the others' sizes, and autograd does not check that these still fit.
    """
    _refuse_second_derivatives()
    flat = list(ctx.saved_others)
    for position, before, tensor in zip(
        ctx.saved_spec.tensor_positions, ctx.saved_kinds, ctx.saved_tensors, strict=True
    ):
        if before != (now := _kind(tensor)):
            was, has_become = (
                f"{dtype} of shape {tuple(shape)} on {device}" for shape, dtype, device in filter(None, (before, now))
            )
            raise RuntimeError(
                f"a tensor that torch_fused_losses saved for backward was {was}, and is now {has_become}: "
                "do not replace its .data before backward, and have saved-tensor hooks unpack what they packed"
            )
        flat[position] = tensor
    return ctx.saved_spec.unflatten(flat)


def _tensors_in(values: Sequence[Any]) -> Sequence[Any]:
    if list not in map(type, values):
        return values
    return [each for value in values for each in (value if isinstance(value, list) else [value])]


def mark_differentiable(ctx: Any, packed_results: Any, differentiable: Sequence[Tensor]) -> None:
    """All other results are constants. A result that gets no gradient arrives in backward as None, not as zeros."""
    results = _tensors_in(packed_results if isinstance(packed_results, tuple) else [packed_results])
    if len(results) > len(differentiable):
        with_gradient = set(map(id, differentiable))
        ctx.mark_non_differentiable(*[tensor for tensor in results if id(tensor) not in with_gradient])
    ctx.set_materialize_grads(False)


def _if_needed(gradient: Any, need: Any) -> Any:
    if isinstance(need, list):
        return [None] * len(need) if gradient is None else [*map(_if_needed, gradient, need)]
    return gradient if need else None


def backward_by_name(
    differentiate: Differentiate, arguments: Spec[Any], results: Results[Any], ctx: Any, grad_outputs: Sequence[Any]
) -> tuple[Any, ...]:
    """Run `differentiate`, and put its gradients in the order of the `arguments`. A misspelt name is a `KeyError`."""
    needs = dict(zip(arguments.names, ctx.needs_input_grad, strict=True))
    gradients: GradientsByName = dict.fromkeys(needs)
    if arguments.has_lists:
        gradients = {name: _if_needed(None, need) for name, need in needs.items()}
    if any([each is not None for each in (_tensors_in(grad_outputs) if results.has_lists else grad_outputs)]):
        for name, gradient in differentiate(ctx, results.unpack_gradients(grad_outputs), needs).items():
            gradients[name] = _if_needed(gradient, needs[name])
    return tuple(gradients.values())
