"""Backward of the schedule that computes gradients during forward: one scaled copy of each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import can_precompile, launch, precompile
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
    others = dict(
        grad_output=grad_output, divisor=divisor, out=out, rows=rows, width=width, PER_ROW=grad_output.dim() > 0
    )
    launch(scaled_copy, (cdiv(rows * width, block),), source=gradient, **others, BLOCK=block)
    if gradient.dim() == 2 and grad_output.dim() == 0 and can_precompile():
        precompile(scaled_copy, source=torch.float32, **others, BLOCK=block)  # more tokens leave a gradient in fp32
