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


def save_for_backward(ctx: Any, saved: tuple[Any, ...]) -> None:
    """Save a group. Its tensors go through autograd, which checks that they stay unchanged and runs hooks on them."""
    spec = spec_of(type(saved)).without_lists(saved)
    flat, tensors, kinds = spec.flatten(saved), [], []
    for position in spec.tensor_positions:
        if (tensor := flat[position]) is not None:
            tensors.append(tensor)
            kinds.append((position, tensor.shape, tensor.dtype, tensor.device))
            flat[position] = None
    ctx.save_for_backward(*tensors)
    ctx.saved_spec, ctx.saved_others, ctx.saved_kinds = spec, flat, kinds


def load_saved(ctx: Any) -> Any:
    """The group that was saved. Call it once in a backward, as activation checkpointing requires.

    Kernels index each tensor by the others' sizes, and autograd does not check that these still fit.
    """
    _refuse_second_derivatives()
    flat = list(ctx.saved_others)
    for (position, shape, dtype, device), tensor in zip(ctx.saved_kinds, ctx.saved_tensors, strict=True):
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            raise RuntimeError(
                f"a tensor that torch_fused_losses saved for backward was {dtype} of shape {tuple(shape)} on {device}, "
                f"and is now {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}: "
                "do not replace its .data before backward, and have saved-tensor hooks unpack what they packed"
            )
        flat[position] = tensor
    return ctx.saved_spec.unflatten(flat)


def items_in(values: Sequence[Any]) -> Sequence[Any]:
    """Each list gives way to its items. No Python runs for each of those, since there may be hundreds."""
    if list not in map(type, values):
        return values
    items: list[Any] = []
    for value in values:
        items += value if isinstance(value, list) else [value]
    return items


def mark_differentiable(ctx: Any, packed_results: Any, differentiable: Sequence[Tensor]) -> None:
    """All other results are constants. A result that gets no gradient arrives in backward as None, not as zeros."""
    results = items_in(packed_results if isinstance(packed_results, tuple) else [packed_results])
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
    needs_by_position = ctx.needs_input_grad
    gradients = [None] * len(needs_by_position)
    for position in arguments.list_positions:
        gradients[position] = _if_needed(None, needs_by_position[position])
    for grad_output in items_in(grad_outputs) if results.has_lists else grad_outputs:
        if grad_output is not None:
            break
    else:
        return tuple(gradients)
    needs = dict(zip(arguments.names, needs_by_position, strict=True))
    for name, gradient in differentiate(ctx, results.unpack_gradients(grad_outputs), needs).items():
        if need := needs[name]:
            gradients[arguments.positions[name]] = gradient if need is True else _if_needed(gradient, need)
    return tuple(gradients)
