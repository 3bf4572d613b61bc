"""A whole op in one file, as small as one can be: `out[i] = scale * inputs[i] ** 2`, for a list of tensors.

In the package, each section below is a file of the family's folder.
"""

from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_fused_losses._runtime.autograd import load_saved, save_for_backward
from torch_fused_losses._runtime.launch import launch
from torch_fused_losses._runtime.op import op
from torch_fused_losses._runtime.runner import Implementations


# spec.py
class SquaresArgs(NamedTuple):
    scale: Tensor
    inputs: list[Tensor]


class Squares(NamedTuple):
    values: list[Tensor]


# fallback.py
def square_in_pytorch(input, scale, out):
    torch.mul(input.square(), scale, out=out)


# kernels/
@triton.jit
def square_elements(input, scale, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(input + at, at < size)
    tl.store(out + at, x * x * tl.load(scale), at < size)


def square_in_triton(input, scale, out):
    size, block = input.numel(), 64
    launch(square_elements, (triton.cdiv(size, block),), input=input, scale=scale, out=out, size=size, BLOCK=block)


# passes.py
PASSES = Implementations(lambda: SimpleNamespace(square=square_in_triton), SimpleNamespace(square=square_in_pytorch))


# ops.py
def _empty(args):
    return Squares([input.new_empty(input.shape) for input in args.inputs])


@op("_toy_squares", PASSES)
def squares(passes, args: SquaresArgs) -> Squares:
    out = _empty(args)
    for input, values in zip(args.inputs, out.values, strict=True):
        passes.square(input, args.scale, values)
    return out


squares.register_fake(_empty)


def _differentiate(ctx, grads, needs):
    scale, inputs = load_saved(ctx)
    pairs = [(0 if grad is None else grad, input) for grad, input in zip(grads.values, inputs, strict=True)]
    return {
        "inputs": [2 * scale * grad * input for grad, input in pairs],
        "scale": sum((grad * input.square()).sum() for grad, input in pairs),
    }


squares.register_autograd(
    lambda ctx, args, out: save_for_backward(ctx, args), _differentiate, differentiable=lambda args, out: out.values
)
