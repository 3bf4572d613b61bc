"""Backward of the schedule that computes gradients during forward: one scaled copy of each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch, precompile
from ...common.kernels.plans import cdiv


@triton.jit
def scaled(gradient, factor):
    # With every token ignored the factor is infinite, and the gradient still zero.
    return tl.where(gradient == 0.0, 0.0, gradient * factor)


@triton.jit(do_not_specialize=["rows"])
def scaled_copy(source, grad_output, divisor, out, rows, width, PER_ROW: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.cast(rows, tl.int64) * width
    values = tl.load(source + at, inside).to(tl.float32)
    factor = (tl.load(grad_output + at // width, inside) if PER_ROW else tl.load(grad_output)) / tl.load(divisor)
    tl.store(out + at, scaled(values, factor), inside)


def rescale(gradient: Tensor, grad_output: Tensor, divisor: Tensor, out: Tensor) -> None:
    rows, width = gradient.shape if gradient.dim() == 2 else (1, gradient.shape[0])
    block = 2048
    others = grad_output, divisor, out, rows, width, grad_output.dim() > 0, block
    launch(scaled_copy)[(cdiv(rows * width, block),)](gradient, *others)
    if gradient.dim() == 2 and grad_output.dim() == 0 and (compile_only := precompile(scaled_copy)):
        compile_only(torch.float32, *others)  # more tokens leave a weight's gradient in fp32
