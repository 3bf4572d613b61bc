"""`_softmax`, which is `log_softmax` too. As in PyTorch, the result is contiguous and is all that backward needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from .passes import PASSES, Passes
from .spec import BackwardArgs, InPlaceArgs, Softmax, SoftmaxArgs, SoftmaxGradients


def _empty_result(args: SoftmaxArgs) -> Tensor:
    return args.input.new_empty(args.input.shape, dtype=args.dtype)


@op("_softmax", PASSES, inline=True, tiled=lambda args: args.input.shape[args.request.dim])
def softmax(passes: Passes, args: SoftmaxArgs) -> Tensor:
    out = _empty_result(args)
    passes.forward(args.input, args.request, out)
    return out


softmax.register_fake(_empty_result)


@op("_softmax_", PASSES)
def softmax_(passes: Passes, args: InPlaceArgs) -> None:
    passes.forward(args.input, args.request, args.input)


def _empty_gradients(args: BackwardArgs) -> SoftmaxGradients:
    result = args.result
    grad_input = result.new_empty(result.shape, dtype=args.dtype)
    return SoftmaxGradients(grad_input, result.new_empty(result.shape) if args.with_unscaled else None)


@op("_softmax_backward", PASSES, inline=True, tiled=lambda args: args.grad_output.shape[args.request.dim])
def _backward(passes: Passes, args: BackwardArgs) -> SoftmaxGradients:
    out = _empty_gradients(args)
    passes.backward(args.grad_output, args.result, args.request, out.input, out.unscaled)
    return out


_backward.register_fake(_empty_gradients)


class _Saved(NamedTuple):
    result: Tensor
    dtype: torch.dtype  # the input's
    request: Softmax  # without its mask and bias, which backward does not read
    added: dict[str, tuple[torch.Size, torch.dtype]]  # their shapes and dtypes


def _setup(ctx: Any, args: SoftmaxArgs, out: Tensor) -> None:
    request, added = args.request, {}
    if request.mask is not None or request.bias is not None:
        tensors = {"mask": request.mask, "bias": request.bias}
        added = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items() if tensor is not None}
        request = request._replace(mask=None, bias=None)
    save_for_backward(ctx, _Saved(out, args.input.dtype, request, added))


def _sum_to(gradient: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    padded = (*[1] * (gradient.dim() - len(shape)), *shape)
    dims = [d for d, size in enumerate(padded) if size == 1]
    if not dims:  # a copy, or two leaves could end up with one buffer as their `.grad`
        return gradient.to(dtype, copy=True)
    return gradient.sum(dims, dtype=torch.promote_types(gradient.dtype, dtype)).view(shape).to(dtype)


def _differentiate(ctx: Any, grad_output: Tensor, needs: Needs) -> GradientsByName:
    result, dtype, request, added = load_saved(ctx)
    learned = [name for name in added if needs[name]]
    # What is added has the input's gradient, unless that is scaled or rounded.
    differs = bool(learned) and (request.scale != 1 or dtype != result.dtype)
    found = _backward(BackwardArgs(grad_output, result, dtype, differs, request))
    grad_added = found.unscaled if differs and found.unscaled is not None else found.input
    return {"input": found.input, **{name: _sum_to(grad_added, *added[name]) for name in learned}}


softmax.register_autograd(_setup, _differentiate, differentiable=lambda args, out: [out])
