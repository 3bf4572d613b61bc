"""`_sampled_softmax`: the linear loss's passes on a `Sampled` head, whose bias may be wider than its matrices."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.op import op
from ..common.autograd import Saved, classes_of, or_empty, save, unflatten
from ..common.options import LOSS_SCHEMA, Loss
from ..common.spec import PULLBACK_SCHEMA, Forward, GradCoefficients, Gradients, Row
from ..linear.ops import HEAD_SCHEMA, HEAD_STRIDED, gradient_buffers
from ..linear.schedule import check_early, rescale
from ..linear.spec import Head, Sampled

_SCHEMA = (
    f"{HEAD_SCHEMA}, bool[] wanted, bool learns_scale, "
    "Tensor positives, Tensor? scale, Tensor? positive_ids, Tensor? negative_ids"
)


class _Call(NamedTuple):
    head: Head
    workspace_bytes: int
    wanted: Sequence[bool]  # which of the head's gradients this pass computes
    learns_scale: bool
    sampled: Sampled
    rest: Sequence[Any]

    @staticmethod
    def of(arguments: Sequence[Any]) -> "_Call":
        return _Call(Head(*arguments[:3]), *arguments[3:6], Sampled(*arguments[6:10]), arguments[10:])  # type: ignore[call-arg]

    def buffers(self) -> list[Tensor | None]:
        """For gradients that lack their scale, which float16 may not hold.

        The scale's gradient is the input's times the input, and its terms cancel: so that one is not rounded either.
        """
        input, weight, _ = self.head
        is_half = input.dtype == torch.float16
        dtype = self.sampled.positives.dtype if self.learns_scale or is_half else input.dtype
        of_input = input.new_empty(input.shape, dtype=dtype) if self.wanted[0] else None
        return [of_input, *gradient_buffers(self.head, [False, *self.wanted[1:]], weight.shape[0], is_half)[1:]]


@op(
    "_sampled_softmax",
    f"({_SCHEMA}, {LOSS_SCHEMA}) -> ({', '.join(['Tensor'] * 6)})",
    "linear",
    strided=HEAD_STRIDED,
    sizes=classes_of,
)
def sampled_softmax(passes: ModuleType, *arguments: Any) -> tuple[Tensor, ...]:
    """Returns a `Forward`, and the `wanted` ones of the head's gradients of the summed loss."""
    call = _Call.of(arguments)
    head, loss, gradients = call.head, Loss(*call.rest), call.buffers()
    request = head, loss, False, None, call.workspace_bytes
    if any(call.wanted):
        forward = passes.forward_with_gradients(*request, Gradients(*gradients), call.sampled)
    else:
        forward = passes.forward(*request, call.sampled)
    return *forward, *or_empty(head.input, *gradients)


@sampled_softmax.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    call, input = _Call.of(arguments), arguments[0]
    return *Forward.empty(input, input.shape[0], Loss(*call.rest).reduction), *or_empty(input, *call.buffers())


@op(
    "_sampled_softmax_backward",
    f"({_SCHEMA}, {PULLBACK_SCHEMA}, {LOSS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    "linear",
    strided=HEAD_STRIDED,
    sizes=classes_of,
)
def backward(passes: ModuleType, *arguments: Any) -> tuple[Tensor, ...]:
    call = _Call.of(arguments)
    head, (coefficients, loss), out = call.head, unflatten(call.rest), call.buffers()
    passes.backward(head, loss, coefficients, None, call.workspace_bytes, Gradients(*out), call.wanted[0], call.sampled)
    return or_empty(head.input, *out)


@backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return or_empty(arguments[0], *_Call.of(arguments).buffers())


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    head, ctx.workspace_bytes, ctx.early, learns_scale, sampled, fields = _Call.of(inputs)
    ctx.dtypes = head.input.dtype, head.input.dtype, sampled.positives.dtype
    saved_logits = (*output[3:], None, sampled.scale, None, None) if any(ctx.early) else (*head, *sampled)
    save(ctx, Loss(*fields), output[1:], *saved_logits, head.input if learns_scale else None)


def _boost(grad_positives: Tensor) -> Tensor:
    """The factor that lifts the scores' gradient to the top of float16's range. No entry exceeds its positive's."""
    sizes = grad_positives.abs().nan_to_num(0, 0)
    return 2.0**14 / F.pad(sizes, (0, 1), value=2.0**-60).amax()


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    if grad_output is None:
        return (None,) * len(needs)
    saved = Saved(ctx)
    unscaled, sampled, input = saved.tensors[:3], Sampled(*saved.tensors[3:7]), saved.tensors[7]
    wanted, scale, learns_scale = [needs[0] or needs[7], *needs[1:3]], sampled.scale, input is not None
    check_early("sampled_softmax_loss", [learns_scale, *(ctx.early if any(ctx.early) else wanted)], [needs[7], *wanted])
    grad_positives = saved.rows[Row.TARGET_GRADIENT] * (grad_output / saved.divisor)
    # What each of the `unscaled` gradients still lacks, besides the scale.
    factor, divisor = grad_output, saved.divisor
    if any(wanted) and not any(ctx.early):
        factor = divisor.new_ones(())
        divisor = _boost(grad_positives) if ctx.dtypes[0] == torch.float16 else factor
        coefficients = GradCoefficients(saved.rows, grad_output * divisor, saved.divisor)
        unscaled = backward(*unscaled, ctx.workspace_bytes, wanted, learns_scale, *sampled, *coefficients, *saved.loss)
    scaled = factor if scale is None else factor * scale
    of_head = (
        rescale(gradient, by, divisor, dtype) if need else None
        for gradient, by, dtype, need in zip(unscaled, (scaled, scaled, factor), ctx.dtypes, needs, strict=False)
    )
    of_scale = ((unscaled[0] * input).sum(1) * factor).sum() / divisor if needs[7] else None
    of_sampled = grad_positives if needs[6] else None, of_scale, None, None
    return *of_head, None, None, None, *of_sampled, *saved.loss_gradients(grad_output, None, None)


sampled_softmax.register_autograd(_differentiate, _setup)
