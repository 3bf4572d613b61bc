"""Gradients that forward computes: when it does, in which form, and how backward finishes them."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import zip_longest
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._runtime.op import op, runs_kernels
from ..._runtime.torch_internals import is_exporting
from ..common.options import Loss
from .spec import Head, WeightFactors


def early_gradients(head: Head, loss: Loss, workspace_bytes: int, of_input: bool = False) -> list[bool]:
    """Which of the head's gradients forward computes. If none, backward rebuilds the logits instead.

    The token count plays no part, so one compiled graph serves them all. `of_input` asks for the input's gradient
    even if the input needs none.
    """
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in head]
    wanted[0] |= of_input
    of_parameters = wanted[1] or wanted[2]
    # Each chunk reads the weight twice, and reads and writes its gradient: short chunks would wait for memory.
    shortest_chunk = (3072 if wanted[1] else 1024) // head.input.itemsize
    fits = workspace_bytes >= shortest_chunk * loss.classes * head.input.itemsize
    possible = (
        head.input.dtype != torch.float16  # unscaled gradients would underflow
        and loss.ids is not None
        and not (loss.reduction == "none" and of_parameters)  # the sum over rows needs their upstream gradients
        and not (loss.logit_scale is not None and loss.logit_scale.requires_grad)
        and not (loss.softcap is not None and loss.label_smoothing > 0)
        and (statically_known_true(fits) if is_exporting() else fits)  # a guard would narrow an export
    )
    return wanted if possible else [False] * 3


class WeightForm(IntEnum):
    """How a weight's gradient that forward computes waits for backward to scale it."""

    NARROW = 0
    WIDE = 1  # as the fp32 sum over several chunks, which saves a pass over it
    FACTORS = 2  # not yet multiplied, which saves two passes and a copy


def weight_form(head: Head, loss: Loss, workspace_bytes: int) -> WeightForm:
    """It puts no guard on the token count, so a graph for all counts has the narrow form."""
    (tokens, hidden), classes = head.input.shape, head.linear_weight.shape[0]
    if head.input.itemsize != 2:
        return WeightForm.NARROW
    rows, columns = WeightFactors.shape(tokens, loss.classes)
    are_few = (tokens > 0) & (rows <= hidden) & (2 * rows * columns <= workspace_bytes)
    if statically_known_true(are_few) and runs_kernels(head.input):
        return WeightForm.FACTORS
    # A wide sum costs backward a second weight's size, which forward's buffers, gone by then, must cover.
    is_covered = 2 * classes * hidden <= workspace_bytes + 8 * tokens * hidden
    is_wide = statically_known_true((2 * tokens * classes > workspace_bytes) & is_covered)
    return WeightForm.WIDE if is_wide else WeightForm.NARROW


def check_early(name: str, early: Sequence[bool], wanted: Sequence[bool]) -> None:
    if any(want and not have for want, have in zip_longest(wanted, early)):
        raise RuntimeError(f"{name} was traced with fewer inputs requiring gradients than it has now: trace it again")


@op(
    "_rescale",
    "(Tensor gradient, Tensor grad_output, Tensor divisor, ScalarType dtype) -> Tensor",
    "linear",
    inline=True,
)
def rescale(passes: ModuleType, gradient: Tensor, grad_output: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    """Out of place, so that backward can run again."""
    out = gradient.new_empty(gradient.shape, dtype=dtype)
    passes.rescale(gradient, grad_output, divisor, out)
    return out


@rescale.register_fake
def _(gradient: Tensor, grad_output: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(gradient.shape, dtype=dtype)


@op(
    "_multiply_factors",
    "(Tensor exponentials, Tensor hidden, Tensor live, Tensor grad_output, Tensor divisor, SymInt rows, SymInt classes)"
    " -> Tensor",
    "linear",
)
def multiply(passes: ModuleType, *arguments: Any) -> Tensor:
    """The finished gradient of a weight with these `rows`, from its `WeightFactors`."""
    factors, (grad_output, divisor, rows, classes) = WeightFactors(*arguments[:3]), arguments[3:]
    out = factors.hidden.new_empty((rows, factors.hidden.shape[1]))
    if classes < rows:
        out[classes:].zero_()
    passes.multiply_factors(factors, grad_output, divisor, out[:classes])
    return out


@multiply.register_fake
def _(exponentials: Tensor, hidden: Tensor, *arguments: Any) -> Tensor:
    return hidden.new_empty((arguments[-2], hidden.shape[1]))
