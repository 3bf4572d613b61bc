"""`_linear_cross_entropy`: an (N, D) input. Its loops stay opaque: Inductor would keep every chunk alive."""

from collections.abc import Sequence
from itertools import zip_longest
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._loss import LOSS_SCHEMA, PULLBACK_SCHEMA, Forward, Gradients, Head, Kept, Loss, Pullback
from .definition import op
from .shared import Saved, argmax_buffer, classes_of, option_gradients, or_empty, save, unflatten

HEAD_SCHEMA = "Tensor input, Tensor linear_weight, Tensor? linear_bias, SymInt workspace_bytes"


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
        and (statically_known_true(fits) if torch.compiler.is_exporting() else fits)  # a guard would narrow an export
    )
    return wanted if possible else [False] * 3


def keeps_wide_sum(head: Head, workspace_bytes: int) -> bool:
    """Whether the weight gradient, summed in fp32 over several chunks, stays so until backward scales it.

    That saves a pass over it, and costs backward a second weight's size: allowed only where this is no more than
    forward's workspace and token buffers, which are gone by then.
    """
    (tokens, hidden), classes = head.input.shape, head.weight.shape[0]
    return (
        head.input.itemsize == 2
        and statically_known_true(2 * tokens * classes > workspace_bytes)
        and statically_known_true(2 * classes * hidden <= workspace_bytes + 8 * tokens * hidden)
    )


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
    passes: ModuleType,
    head: Head,
    loss: Loss,
    workspace_bytes: int,
    early: Sequence[bool],
    wide_sum: bool,
    entropy: bool,
    argmax: bool,
) -> tuple[Tensor, ...]:
    """Returns a `Forward`, the argmax, and the three gradients of the summed loss."""
    best = argmax_buffer(head.input, len(head.input), argmax)
    gradients = gradient_buffers(head, early, loss.classes, wide_sum)
    arguments = head.with_dense_bias(), loss.contiguous(), entropy, best, workspace_bytes
    if any(early):
        forward = passes.forward_with_gradients(*arguments, Gradients(*gradients))
    else:
        forward = passes.forward(*arguments)
    return *forward, *or_empty(head.input, best, *gradients)


def fake_forward_pass(
    head: Head, loss: Loss, workspace_bytes: int, early: Sequence[bool], wide_sum: bool, entropy: bool, argmax: bool
) -> tuple[Tensor, ...]:
    input, gradients = head.input, gradient_buffers(head, early, loss.classes, wide_sum)
    forward = Forward.empty(input, input.shape[0], loss.reduction)
    return *forward, *or_empty(input, argmax_buffer(input, input.shape[0], argmax), *gradients)


@op(
    "_linear_cross_entropy",
    f"({HEAD_SCHEMA}, bool[] early, bool wide_sum, bool entropy, bool argmax, {LOSS_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    "linear",
)
def linear_cross_entropy(passes: ModuleType, *arguments: Any) -> tuple[Tensor, ...]:
    return forward_pass(passes, Head(*arguments[:3]), Loss(*arguments[8:]), *arguments[3:8])


@linear_cross_entropy.definition.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return fake_forward_pass(Head(*arguments[:3]), Loss(*arguments[8:]), *arguments[3:8])


def _gradients(head: Head, loss: Loss, wanted: Sequence[bool]) -> Gradients:
    return Gradients(
        *gradient_buffers(head, wanted[:3], loss.classes), **option_gradients(head.input, loss, *wanted[3:])
    )


@op(
    "_linear_cross_entropy_backward",
    f"({HEAD_SCHEMA}, bool[] wanted, Tensor? kept, Tensor? peaks, {PULLBACK_SCHEMA}, {LOSS_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "linear_backward",
    sizes=classes_of,
)
def backward(
    passes: ModuleType, input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, wanted: list[bool],
    values: Tensor | None, peaks: Tensor | None, *arguments: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of `Gradients`' fields. Without a `Kept`, the logits are computed again."""
    head, (pullback, loss) = Head(input, weight, bias).with_dense_bias(), unflatten(arguments)
    out, kept = _gradients(head, loss, [False, *wanted[1:]]), None if values is None else Kept(values, peaks)
    return or_empty(input, passes.backward(head, loss, pullback, kept, workspace_bytes, out, wanted[0]), *out[1:])


@backward.definition.register_fake
def _(
    input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, wanted: list[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    return or_empty(input, *_gradients(Head(input, weight, bias), unflatten(arguments[2:])[1], wanted))


@op(
    "_rescale", "(Tensor gradient, Tensor upstream, Tensor divisor, ScalarType dtype) -> Tensor", "rescale", inline=True
)
def rescale(passes: ModuleType, gradient: Tensor, upstream: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    """Out of place, so that backward can run again."""
    out = torch.empty_like(gradient, dtype=dtype)
    passes.rescale(gradient, upstream.contiguous(), divisor, out)
    return out


@rescale.definition.register_fake
def _(gradient: Tensor, upstream: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(gradient, dtype=dtype)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dtype, (ctx.workspace_bytes, ctx.early) = inputs[0].dtype, inputs[3:5]
    save(ctx, Loss(*inputs[8:]), output[1:], *(output[4:] if any(ctx.early) else inputs[:3]))


def check_early(name: str, early: Sequence[bool], wanted: Sequence[bool]) -> None:
    if any(want and not have for want, have in zip_longest(wanted, early)):
        raise RuntimeError(f"{name} was traced with fewer inputs requiring gradients than it has now: trace it again")


def _differentiate(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(ctx.needs_input_grad)
    saved = Saved(ctx)
    wanted = [*ctx.needs_input_grad[:3], saved.of_target, saved.of_scale]
    gradients: Sequence[Tensor | None] = [None] * 5
    if any(ctx.early):
        check_early("linear_cross_entropy", ctx.early, wanted)
        scaled = [
            rescale(t, upstream, saved.divisor, ctx.dtype) if w else None
            for t, w in zip(saved.tensors, wanted[:3], strict=True)
        ]
        gradients = [*scaled, None, None]
    elif any(wanted):
        pullback = Pullback(saved.rows, upstream, saved.divisor)
        gradients = backward(*saved.tensors, ctx.workspace_bytes, wanted, None, None, *pullback, *saved.loss)
    *of_head, target, scale = (gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))
    return *of_head, *[None] * 5, *saved.loss_gradients(upstream, target, scale)


linear_cross_entropy.register_autograd(_differentiate, _setup)
