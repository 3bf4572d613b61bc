"""`_cross_entropy`: logits of two or three dimensions, classes last."""

import math
from collections.abc import Sequence
from enum import IntEnum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.op import op
from ..common.autograd import Saved, option_gradients, or_empty, save, unflatten
from ..common.options import LOSS_SCHEMA, Loss
from ..common.spec import PULLBACK_SCHEMA, Forward, GradCoefficients, Gradients
from . import pointwise

_BACKWARD_SCHEMA = f"bool of_target, bool of_scale, {PULLBACK_SCHEMA}, {LOSS_SCHEMA}"


class Backward(IntEnum):
    """How the logits' gradient is written."""

    ALLOCATE = 0
    OVERWRITE = 1
    POINTWISE = 2  # by Inductor's own kernel


@op(
    "_cross_entropy",
    f"(Tensor logits, int backward, {LOSS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    "cross_entropy",
    strided=["logits"],
    inline=True,
)
def cross_entropy(passes: ModuleType, logits: Tensor, backward: int, *options: Any) -> tuple[Tensor, ...]:
    return tuple(passes.forward(logits, Loss(*options), False, None))


@cross_entropy.register_fake
def _(logits: Tensor, backward: int, *options: Any) -> tuple[Tensor, ...]:
    return tuple(Forward.empty(logits, math.prod(logits.shape[:-1]), Loss(*options).reduction))


def _write_gradient(
    passes: ModuleType, into: Tensor, logits: Tensor, of_target: bool, of_scale: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    coefficients, loss = unflatten(arguments)
    out = Gradients(into, **option_gradients(logits, loss, of_target, of_scale))
    passes.backward(logits, loss, coefficients, out)
    return or_empty(logits, out.target, out.logit_scale)


def _fake_option_gradients(logits: Tensor, of_target: bool, of_scale: bool, *arguments: Any) -> tuple[Tensor, ...]:
    return or_empty(logits, *option_gradients(logits, unflatten(arguments)[1], of_target, of_scale).values())


@op(
    "_cross_entropy_backward",
    f"(Tensor logits, {_BACKWARD_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    "cross_entropy",
    strided=["logits"],
    inline=True,
)
def backward(passes: ModuleType, logits: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    gradient = torch.empty_like(logits)
    return gradient, *_write_gradient(passes, gradient, logits, *arguments)


@backward.register_fake
def _(logits: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(logits), *_fake_option_gradients(logits, *arguments)


@op(
    "_cross_entropy_backward_",
    f"(Tensor(a!) logits, {_BACKWARD_SCHEMA}) -> (Tensor, Tensor)",
    "cross_entropy",
    strided=["logits"],
    inline=True,
)
def _backward_in_place(passes: ModuleType, logits: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _write_gradient(passes, logits, logits, *arguments)


_backward_in_place.register_fake(_fake_option_gradients)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, ctx.way, *options = inputs
    save(ctx, Loss(*options), output[1:], logits)


def gradients(
    logits: Tensor, way: int, wanted: Sequence[bool], coefficients: GradCoefficients, loss: Loss
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of the logits, of a probability target and of the scale."""
    of_logits, *of_options = wanted
    gradient = target = scale = None
    if way == Backward.POINTWISE and not any(of_options):
        gradient = pointwise.gradient(logits, loss, coefficients) if of_logits else None
    elif way == Backward.OVERWRITE and of_logits:
        gradient = logits.detach()
        target, scale = _backward_in_place(gradient, *of_options, *coefficients, *loss)
    elif any(wanted):
        gradient, target, scale = backward(logits, *of_options, *coefficients, *loss)
    return gradient if of_logits else None, target, scale


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    saved = Saved(ctx)
    wanted = ctx.needs_input_grad[0], saved.of_target, saved.of_scale
    coefficients = GradCoefficients(saved.rows, grad_output, saved.divisor)
    gradient, target, scale = gradients(saved.tensors[0], ctx.way, wanted, coefficients, saved.loss)
    return gradient, None, *saved.loss_gradients(grad_output, target, scale)


cross_entropy.register_autograd(_differentiate, _setup)
