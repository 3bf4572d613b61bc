"""`_softmax`, which is `log_softmax` too. As in PyTorch, the result is contiguous and is all that backward needs."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.op import op
from ..._runtime.saved_tensors import save_tensors, saved_tensors
from ..common.autograd import or_empty
from .spec import SOFTMAX_SCHEMA, Softmax


def _row_length(first: Tensor, *arguments: Any) -> Any:
    return first.shape[Softmax(*arguments[-len(Softmax._fields) :]).dim]


@op(
    "_softmax",
    f"(Tensor input, ScalarType dtype, {SOFTMAX_SCHEMA}) -> Tensor",
    "softmax",
    strided=["input", "mask", "bias"],
    inline=True,
    tiled=_row_length,
)
def softmax(passes: ModuleType, input: Tensor, dtype: torch.dtype, *request: Any) -> Tensor:
    out = input.new_empty(input.shape, dtype=dtype)
    passes.forward(input, Softmax(*request), out)
    return out


@softmax.register_fake
def _(input: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return input.new_empty(input.shape, dtype=dtype)


@op("_softmax_", f"(Tensor(a!) input, {SOFTMAX_SCHEMA}) -> ()", "softmax", strided=["mask", "bias"])
def softmax_(passes: ModuleType, input: Tensor, *request: Any) -> None:
    passes.forward(input, Softmax(*request), input)


def _gradient_buffers(result: Tensor, dtype: torch.dtype, unscaled: bool) -> tuple[Tensor, Tensor | None]:
    return result.new_empty(result.shape, dtype=dtype), result.new_empty(result.shape) if unscaled else None


@op(
    "_softmax_backward",
    f"(Tensor grad_output, Tensor result, ScalarType dtype, bool unscaled, {SOFTMAX_SCHEMA}) -> (Tensor, Tensor)",
    "softmax",
    strided=["grad_output"],
    inline=True,
    tiled=_row_length,
)
def _backward(
    passes: ModuleType, grad_output: Tensor, result: Tensor, dtype: torch.dtype, unscaled: bool, *request: Any
) -> tuple[Tensor, ...]:
    """The input's gradient and, if `unscaled`, that of what is added to the scaled input."""
    buffers = _gradient_buffers(result, dtype, unscaled)
    passes.backward(grad_output, result, Softmax(*request), *buffers)
    return or_empty(result, *buffers)


@_backward.register_fake
def _(grad_output: Tensor, result: Tensor, dtype: torch.dtype, unscaled: bool, *_: Any) -> tuple[Tensor, ...]:
    return or_empty(result, *_gradient_buffers(result, dtype, unscaled))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    save_tensors(ctx, output)
    ctx.dtype, ctx.options = inputs[0].dtype, inputs[4:]
    ctx.added = [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in inputs[2:4]]


def _sum_to(gradient: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    padded = (*[1] * (gradient.dim() - len(shape)), *shape)
    dims = [d for d, size in enumerate(padded) if size == 1]
    if not dims:  # a copy, or two leaves could end up with one buffer as their `.grad`
        return gradient.to(dtype, copy=True)
    return gradient.sum(dims, dtype=torch.promote_types(gradient.dtype, dtype)).view(shape).to(dtype)


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    (result,), request, learned = saved_tensors(ctx), Softmax(None, None, *ctx.options), ctx.needs_input_grad[2:4]
    apart = any(learned) and (request.scale != 1 or ctx.dtype != result.dtype)
    of_input, unscaled = _backward(grad_output, result, ctx.dtype, apart, *request)
    of_added = (
        _sum_to(unscaled if apart else of_input, *like) if wanted else None
        for like, wanted in zip(ctx.added, learned, strict=True)
    )
    return of_input if ctx.needs_input_grad[0] else None, None, *of_added, *[None] * len(ctx.options)


softmax.register_autograd(_differentiate, _setup)
