"""`_token_stats` and `_linear_token_stats`: the passes of an unreduced loss, with three differentiable outputs.

Both take the fields of a `Chosen`, which are `None` for one id a token, and return the log-probs, the log-sum-exp,
the entropy, a 0-d one, the `Row` table and the argmax.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._launch import Launch
from .._loss import LOSS_SCHEMA, Chosen, Forward, Head, Loss, Pullback, Row, Upstream
from .._objective import token_statistics
from . import cross_entropy, linear_cross_entropy
from .definition import op
from .linear_cross_entropy import HEAD_SCHEMA
from .shared import Saved, argmax_buffer, implementation, or_empty, save

_CHOSEN_SCHEMA = "Tensor? ids, Tensor? chosen_logits, Tensor? gaps"
_REQUEST_SCHEMA = f"{_CHOSEN_SCHEMA}, bool entropy, bool argmax, {LOSS_SCHEMA}"
_OUTPUTS = "Tensor, Tensor, Tensor, Tensor, Tensor, Tensor"


def _pullback_buffers(rows: Tensor, of_scale: bool, upstream: Upstream, gaps: Tensor | None) -> list[Tensor | None]:
    tokens = rows.shape[1]
    return [
        rows.new_empty((Row.LOG_SUM + 1, tokens)),
        None if upstream.entropy is None else rows.new_empty(tokens),
        None if gaps is None else rows.new_empty(gaps.shape),
        rows.new_empty(tokens) if gaps is not None and of_scale else None,
    ]


@op(
    "_pull_back",
    "(Tensor rows, bool of_scale, Tensor? log_prob, Tensor? lse, Tensor? entropy, "
    f"{_CHOSEN_SCHEMA}, {LOSS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    inline=True,
)
def _pull_back(launch: Launch, rows: Tensor, of_scale: bool, *arguments: Any) -> tuple[Tensor, ...]:
    """A `Pullback`'s rows, slope and entries, and what the K ids add to each row's share of the scale's gradient."""
    upstream = Upstream(*(None if t is None else t.contiguous() for t in arguments[:3]))
    chosen, loss = None if arguments[3] is None else Chosen(*arguments[3:6]), Loss(*arguments[6:]).contiguous()
    buffers = _pullback_buffers(rows, of_scale, upstream, arguments[5])
    implementation("pullback", rows).pull_back(rows, upstream, chosen, loss, *buffers, launch)
    return or_empty(rows, *buffers)


@_pull_back.definition.register_fake
def _(rows: Tensor, of_scale: bool, *arguments: Any) -> tuple[Tensor, ...]:
    return or_empty(rows, *_pullback_buffers(rows, of_scale, Upstream(*arguments[:3]), arguments[5]))


def _pullback(saved: Saved, upstream: Upstream) -> tuple[Pullback, Tensor | None]:
    """Also the part of the scale's gradient that a pass over the logits does not see."""
    one, chosen = saved.divisor, [None] * 3 if upstream.log_prob is None else saved.tensors[:3]
    ids = chosen[0]
    if ids is None and upstream.log_prob is not None and upstream.lse is None and upstream.entropy is None:
        return Pullback(saved.rows, -upstream.log_prob, one), None  # the loss's own backward
    rows, slope, entries, of_scale = _pull_back(saved.rows, saved.of_scale, *upstream, *chosen, *saved.loss)
    pullback = Pullback(
        rows, one, one, None if upstream.entropy is None else slope, ids, None if ids is None else entries
    )
    return pullback, of_scale.sum() if ids is not None and saved.of_scale else None


def _request_gradients(saved: Saved, scale: Tensor | None, scale_part: Tensor | None) -> tuple[Tensor | None, ...]:
    if scale is not None and scale_part is not None:
        scale = scale + scale_part
    return *[None] * 5, *saved.loss_gradients(saved.divisor, None, scale)


@op("_token_stats", f"(Tensor logits, {_REQUEST_SCHEMA}) -> ({_OUTPUTS})", inline=True)
def token_stats(
    launch: Launch, logits: Tensor, ids: Tensor | None, raw: Tensor | None, gaps: Tensor | None,
    entropy: bool, argmax: bool, *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    loss, best = Loss(*options).contiguous(), argmax_buffer(logits, math.prod(logits.shape[:-1]), argmax)
    _, one, rows = implementation("logits", logits).forward(logits, loss, entropy, best, launch)
    return *token_statistics(rows, gaps, entropy), one, rows, *or_empty(logits, best)


@token_stats.definition.register_fake
def _(
    logits: Tensor, ids: Tensor | None, raw: Tensor | None, gaps: Tensor | None, entropy: bool, argmax: bool, *_: Any
) -> tuple[Tensor, ...]:
    tokens = math.prod(logits.shape[:-1])
    (_losses, one, rows), best = Forward.empty(logits, tokens, "none"), argmax_buffer(logits, tokens, argmax)
    return *token_statistics(rows, gaps, entropy), one, rows, *or_empty(logits, best)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.entropy = inputs[4]
    save(ctx, Loss(*inputs[6:]), output[3:], *inputs[1:4], inputs[0])


def _differentiate(
    ctx: Any, log_prob: Tensor | None, lse: Tensor | None, entropy: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    upstream = Upstream(log_prob, lse, entropy if ctx.entropy else None)
    if all(gradient is None for gradient in upstream):
        return (None,) * len(ctx.needs_input_grad)
    saved = Saved(ctx)
    pullback, scale_part = _pullback(saved, upstream)
    gradient, _unused, scale = cross_entropy.backward(saved.tensors[3], False, saved.of_scale, *pullback, *saved.loss)
    return gradient if ctx.needs_input_grad[0] else None, *_request_gradients(saved, scale, scale_part)


token_stats.register_autograd(_differentiate, _setup)


def _linear_outputs(
    forward_pass: Callable[..., tuple[Tensor, ...]], input: Tensor, weight: Tensor, bias: Tensor | None,
    workspace_bytes: int, early: bool, ids: Tensor | None, raw: Tensor | None, gaps: Tensor | None,
    entropy: bool, argmax: bool, *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    head, loss = Head(input, weight, bias), Loss(*options)
    _, one, rows, best, of_input, *_ = forward_pass(
        head, loss, workspace_bytes, [early, False, False], False, entropy, argmax
    )
    return *token_statistics(rows, gaps, entropy), one, rows, best, of_input


@op("_linear_token_stats", f"({HEAD_SCHEMA}, bool early, {_REQUEST_SCHEMA}) -> ({_OUTPUTS}, Tensor)", inline=False)
def linear_token_stats(_: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    """With `early`, the last output is the input's gradient of each token's negated log-prob."""
    return _linear_outputs(linear_cross_entropy.forward_pass, *arguments)


@linear_token_stats.definition.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return _linear_outputs(linear_cross_entropy.fake_forward_pass, *arguments)


def _setup_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.workspace_bytes, early, ctx.entropy = inputs[3], inputs[4], inputs[8]
    save(ctx, Loss(*inputs[10:]), output[3:], *inputs[5:8], *inputs[:3], output[-1] if early else None)


def _differentiate_linear(
    ctx: Any, log_prob: Tensor | None, lse: Tensor | None, entropy: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    upstream = Upstream(log_prob, lse, entropy if ctx.entropy else None)
    if all(gradient is None for gradient in upstream):
        return (None,) * len(ctx.needs_input_grad)
    saved = Saved(ctx)
    (*head, early), wanted = saved.tensors[3:], [*ctx.needs_input_grad[:3], False, saved.of_scale]
    pullback, scale_part = _pullback(saved, upstream)
    if early is not None and upstream.lse is None and upstream.entropy is None and not any(wanted[1:]):
        gradients = [linear_cross_entropy.rescale(early, pullback.upstream, pullback.divisor, early.dtype), *[None] * 4]
    else:
        gradients = linear_cross_entropy.backward(*head, ctx.workspace_bytes, wanted, *pullback, *saved.loss)
    *of_head, _unused, scale = (gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))
    return *of_head, None, None, *_request_gradients(saved, scale, scale_part)


linear_token_stats.register_autograd(_differentiate_linear, _setup_linear)
