"""Backward of the schedule that computes gradients during forward: it only scales them."""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime import chips
from ...._runtime.launch import launch
from ...common.kernels.plans import cdiv

_BLOCK = 2048


@triton.jit
def scaled(gradient, factor):
    # With every token ignored the factor is infinite, and the gradient still zero.
    return tl.where(gradient == 0.0, 0.0, gradient * factor)


@triton.jit
def over(grad_output, divisor):
    return grad_output if divisor is None else grad_output / tl.load(divisor)


@triton.jit(do_not_specialize=["rows"])
def scaled_copy(source, grad_output, divisor, out, rows, width, PER_ROW: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.cast(rows, tl.int64) * width
    values = tl.load(source + at, inside).to(tl.float32)
    factor = over(tl.load(grad_output + at // width, inside) if PER_ROW else tl.load(grad_output), divisor)
    tl.store(out + at, scaled(values, factor), inside)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["grad_output"])
def scale_unless_by_one(gradient, grad_output, divisor, rows, width, BLOCK: tl.constexpr):
    """Few programs share the work, so that they end at once after the usual `loss.backward()`."""
    factor, size = over(tl.load(grad_output), divisor), tl.cast(rows, tl.int64) * width
    for block in range(
        tl.program_id(0), tl.where(factor == 1.0, 0, tl.cdiv(size, BLOCK)).to(tl.int32), tl.num_programs(0)
    ):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(gradient + at, scaled(tl.load(gradient + at, at < size).to(tl.float32), factor), at < size)


def rescale(gradient: Tensor, grad_output: Tensor, divisor: Tensor | None, out: Tensor) -> None:
    rows, width = gradient.shape if gradient.dim() == 2 else (1, gradient.shape[0])
    common, blocks = dict(grad_output=grad_output, divisor=divisor, rows=rows, width=width), cdiv(rows * width, _BLOCK)
    if out is gradient and grad_output.dim() == 0:
        programs = min(blocks, 16 * chips.chip_of(gradient.device).multiprocessors)
        launch(scale_unless_by_one, (programs,), gradient=gradient, **common, BLOCK=_BLOCK)
    else:
        launch(scaled_copy, (blocks,), source=gradient, out=out, **common, PER_ROW=grad_output.dim() > 0, BLOCK=_BLOCK)
