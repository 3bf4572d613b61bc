"""`_sampled_softmax`: the linear loss's passes on a `Sampled` head, whose bias may be wider than its matrices."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._launch import Launch
from .._loss import LOSS_SCHEMA, PULLBACK_SCHEMA, Forward, Gradients, Head, Loss, Pullback, Row, Sampled
from .definition import op
from .linear_cross_entropy import HEAD_SCHEMA, gradient_buffers, rescale_early
from .shared import Saved, implementation, or_empty, save, unflatten

_SCHEMA = f"{HEAD_SCHEMA}, bool[] wanted, Tensor positives, Tensor? scale, Tensor? positive_ids, Tensor? negative_ids"


def _unpack(arguments: Sequence[Any]) -> tuple[Head, int, list[bool], Sampled, Sequence[Any]]:
    return Head(*arguments[:3]), arguments[3], arguments[4], Sampled(*arguments[5:9]), arguments[9:]


@op("_sampled_softmax", f"({_SCHEMA}, {LOSS_SCHEMA}) -> ({', '.join(['Tensor'] * 6)})", inline=False)
def sampled_softmax(_: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    """Returns a `Forward`, and the `wanted` ones of the head's gradients of the summed loss."""
    head, workspace_bytes, early, sampled, fields = _unpack(arguments)
    loss = Loss(*fields).contiguous()
    schedules, gradients = (
        implementation("linear", head.input, loss.classes > 0),
        gradient_buffers(head, early, loss.classes),
    )
    request = head.with_dense_bias(), loss, False, None, workspace_bytes
    if any(early):
        forward = schedules.forward_with_gradients(*request, Gradients(*gradients), sampled)
    else:
        forward = schedules.forward(*request, sampled)
    return *forward, *or_empty(head.input, *gradients)


@sampled_softmax.definition.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    head, _workspace_bytes, early, _sampled, fields = _unpack(arguments)
    loss = Loss(*fields)
    forward = Forward.empty(head.input, head.input.shape[0], loss.reduction)
    return *forward, *or_empty(head.input, *gradient_buffers(head, early, loss.classes))


@op(
    "_sampled_softmax_backward",
    f"({_SCHEMA}, {PULLBACK_SCHEMA}, {LOSS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    inline=False,
)
def _backward(_: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    head, workspace_bytes, wanted, sampled, fields = _unpack(arguments)
    pullback, loss = unflatten(fields)
    out = Gradients(*gradient_buffers(head, [False, *wanted[1:]], loss.classes))
    passes = implementation("linear_backward", head.input, loss.classes > 0)
    of_input = passes.backward(head.with_dense_bias(), loss, pullback, None, workspace_bytes, out, wanted[0], sampled)
    return or_empty(head.input, of_input, out.weight, out.bias)


@_backward.definition.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    head, _workspace_bytes, wanted, *_rest = _unpack(arguments)
    return or_empty(head.input, *gradient_buffers(head, wanted, head.weight.shape[0]))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    head, ctx.workspace_bytes, ctx.early, sampled, fields = _unpack(inputs)
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in head]
    # The scale's gradient is the input's times the input.
    input = head.input if sampled.scale is not None and sampled.scale.requires_grad else None
    kept = (*output[3:], None, sampled.scale, None, None) if any(ctx.early) else (*head, *sampled)
    save(ctx, Loss(*fields), output[1:], *kept, input)


def _differentiate(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(ctx.needs_input_grad)
    saved, needs = Saved(ctx), ctx.needs_input_grad
    head, sampled, input = saved.tensors[:3], Sampled(*saved.tensors[3:7]), saved.tensors[7]
    wanted, scale = [needs[0] or needs[6], *needs[1:3]], sampled.scale
    # Scaled before they are rounded, or float16 gradients would underflow. The bias's and the scale's undo it.
    factor = None if scale is None else scale.where(scale != 0, 1).to(upstream.dtype)
    scaled = upstream if factor is None else upstream * factor
    gradients: Sequence[Any] = [None] * 3
    if any(ctx.early):
        gradients = rescale_early("sampled_softmax_loss", ctx, head, wanted, scaled, saved.divisor)
    elif any(wanted):
        pullback = Pullback(saved.rows, scaled, saved.divisor)
        gradients = _backward(*head, ctx.workspace_bytes, wanted, *sampled, *pullback, *saved.loss)
    of_input, of_weight, of_bias = (
        gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)
    )
    of_scale = None
    if scale is not None:
        of_bias = None if of_bias is None else of_bias / factor
        of_scale = (gradients[0].to(upstream.dtype) * input).sum() / factor if needs[6] else None
        of_input, of_weight = (None if each is None else each * (scale != 0) for each in (of_input, of_weight))
    of_positives = saved.rows[Row.TARGET_GRADIENT] * (upstream / saved.divisor) if needs[5] else None
    return (
        of_input if needs[0] else None, of_weight, of_bias, None, None, of_positives, of_scale, None, None,
        *saved.loss_gradients(upstream, None, None),
    )  # fmt: skip


sampled_softmax.register_autograd(_differentiate, _setup)
