"""`_linear_cross_entropy`: an (N, D) input. Its loops stay opaque: Inductor would keep every chunk alive."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.op import op
from ..common.autograd import Saved, argmax_buffer, classes_of, option_gradients, or_empty, save, unflatten
from ..common.options import LOSS_SCHEMA, Loss
from ..common.spec import PULLBACK_SCHEMA, Forward, GradCoefficients, Gradients
from .schedule import WeightForm, check_early, multiply, rescale
from .spec import Head, SavedLogits, WeightFactors

HEAD_SCHEMA = "Tensor input, Tensor linear_weight, Tensor? linear_bias, SymInt workspace_bytes"
HEAD_STRIDED = "input", "linear_weight"


def gradient_buffers(
    head: Head, wanted: Sequence[bool], classes: int, wide_weight: bool = False
) -> list[Tensor | None]:
    dtypes = None, torch.float32 if wide_weight else None, None
    buffers = [
        t.new_empty(t.shape, dtype=dtype) if t is not None and want else None
        for t, want, dtype in zip(head, wanted, dtypes, strict=True)
    ]
    for by_class in buffers[1:]:
        if by_class is not None and classes < by_class.shape[0]:
            by_class[classes:].zero_()
    return buffers


def forward_pass(
    passes: ModuleType | None,
    head: Head,
    loss: Loss,
    workspace_bytes: int,
    early: Sequence[bool],
    form: int,
    entropy: bool,
    argmax: bool,
) -> tuple[Tensor, ...]:
    """A `Forward`, the argmax, the summed loss's three gradients, and `WeightFactors`. Without `passes`, empty ones."""
    input, tokens = head.input, head.input.shape[0]
    factors = WeightFactors.empty(input, loss.classes) if early[1] and form == WeightForm.FACTORS else None
    wanted = early[0], early[1] and factors is None, early[2]
    best = argmax_buffer(input, tokens, argmax)
    gradients = gradient_buffers(head, wanted, loss.classes, form == WeightForm.WIDE)
    if passes is None:
        forward = Forward.empty(input, tokens, loss.reduction)
    else:
        arguments = head, loss, entropy, best, workspace_bytes
        if factors is not None:
            forward = passes.forward_with_gradients(*arguments, Gradients(*gradients), weight_factors=factors)
        elif any(early):
            forward = passes.forward_with_gradients(*arguments, Gradients(*gradients))
        else:
            forward = passes.forward(*arguments)
    return *forward, *or_empty(input, best, *gradients, *(factors or [None] * 3))


@op(
    "_linear_cross_entropy",
    f"({HEAD_SCHEMA}, bool[] early, int form, bool entropy, bool argmax, {LOSS_SCHEMA})"
    f" -> ({', '.join(['Tensor'] * 10)})",
    "linear",
    strided=HEAD_STRIDED,
)
def linear_cross_entropy(passes: ModuleType, *arguments: Any) -> tuple[Tensor, ...]:
    return forward_pass(passes, Head(*arguments[:3]), Loss(*arguments[8:]), *arguments[3:8])


@linear_cross_entropy.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return forward_pass(None, Head(*arguments[:3]), Loss(*arguments[8:]), *arguments[3:8])


def _gradients(head: Head, loss: Loss, wanted: Sequence[bool]) -> Gradients:
    return Gradients(
        *gradient_buffers(head, wanted[:3], loss.classes), **option_gradients(head.input, loss, *wanted[3:])
    )


@op(
    "_linear_cross_entropy_backward",
    f"({HEAD_SCHEMA}, bool[] wanted, Tensor? saved_logits, Tensor? maxima, {PULLBACK_SCHEMA}, {LOSS_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "linear",
    strided=HEAD_STRIDED,
    sizes=classes_of,
)
def backward(
    passes: ModuleType,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    workspace_bytes: int,
    wanted: list[bool],
    values: Tensor | None,
    maxima: Tensor | None,
    *arguments: Any,
) -> tuple[Tensor, ...]:
    """The gradients of `Gradients`' fields. Without a `SavedLogits`, the logits are computed again."""
    head, (coefficients, loss) = Head(input, weight, bias), unflatten(arguments)
    out, saved_logits = (
        _gradients(head, loss, [False, *wanted[1:]]),
        None if values is None else SavedLogits(values, maxima),
    )
    return or_empty(
        input, passes.backward(head, loss, coefficients, saved_logits, workspace_bytes, out, wanted[0]), *out[1:]
    )


@backward.register_fake
def _(
    input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, wanted: list[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    return or_empty(input, *_gradients(Head(input, weight, bias), unflatten(arguments[2:])[1], wanted))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dtype, ctx.weight_rows = inputs[0].dtype, inputs[1].shape[0]
    ctx.workspace_bytes, ctx.early, ctx.form = inputs[3:6]
    save(ctx, Loss(*inputs[8:]), output[1:], *(output[4:] if any(ctx.early) else inputs[:3]))


def _scaled_gradients(ctx: Any, saved: Saved, grad_output: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    """The head's, from those of forward."""
    is_factored = wanted[1] and ctx.form == WeightForm.FACTORS
    scaled = [
        rescale(gradient, grad_output, saved.divisor, ctx.dtype) if want else None
        for gradient, want in zip(saved.tensors, (wanted[0], wanted[1] and not is_factored, wanted[2]), strict=False)
    ]
    if is_factored:
        scaled[1] = multiply(*saved.tensors[3:], grad_output, saved.divisor, ctx.weight_rows, saved.loss.classes)
    return scaled


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    saved = Saved(ctx)
    wanted = [*ctx.needs_input_grad[:3], saved.of_target, saved.of_scale]
    gradients: Sequence[Tensor | None] = [None] * 5
    if any(ctx.early):
        check_early("linear_cross_entropy", ctx.early, wanted)
        gradients = [*_scaled_gradients(ctx, saved, grad_output, wanted[:3]), None, None]
    elif any(wanted):
        coefficients = GradCoefficients(saved.rows, grad_output, saved.divisor)
        gradients = backward(*saved.tensors, ctx.workspace_bytes, wanted, None, None, *coefficients, *saved.loss)
    *of_head, target, scale = (gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))
    return *of_head, *[None] * 5, *saved.loss_gradients(grad_output, target, scale)


linear_cross_entropy.register_autograd(_differentiate, _setup)
