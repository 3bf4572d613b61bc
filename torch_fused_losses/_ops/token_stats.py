"""`_token_stats` and `_linear_token_stats`: the passes of an unreduced loss, with three differentiable outputs.

Both take the fields of a `Chosen`, which are `None` for one id a token, and return the log-probs, the log-sum-exp,
the entropy, a 0-d one, the `Row` table and the argmax.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._launch import Launch
from .._log_probs import Chosen, Upstream, pull_back, pull_back_chosen, statistics
from .._loss import LOSS_SCHEMA, Forward, Head, Loss, Pullback, statistics_dtype
from . import cross_entropy, linear_cross_entropy
from .definition import op
from .linear_cross_entropy import HEAD_SCHEMA
from .shared import Saved, argmax_buffer, implementation, or_empty, save

_REQUEST_SCHEMA = f"Tensor? ids, Tensor? chosen_logits, bool entropy, bool argmax, {LOSS_SCHEMA}"
_OUTPUTS = "Tensor, Tensor, Tensor, Tensor, Tensor, Tensor"


def _chosen(ids: Tensor | None, logits: Tensor | None) -> Chosen | None:
    return None if ids is None or logits is None else Chosen(ids, logits)


def _pull_back(saved: Saved, upstream: Upstream) -> tuple[Pullback, Tensor | None]:
    chosen = _chosen(*saved.tensors[:2])
    if chosen is None or upstream.log_prob is None:
        return pull_back(saved.rows, saved.divisor, upstream), None
    return pull_back_chosen(saved.rows, saved.divisor, upstream, chosen, saved.loss, saved.of_scale)


def _request_gradients(saved: Saved, scale: Tensor | None, scale_part: Tensor | None) -> tuple[Tensor | None, ...]:
    if scale is not None and scale_part is not None:
        scale = scale + scale_part
    return None, None, None, None, *saved.loss_gradients(saved.divisor, None, scale)


@op("_token_stats", f"(Tensor logits, {_REQUEST_SCHEMA}) -> ({_OUTPUTS})", inline=True)
def token_stats(
    launch: Launch, logits: Tensor, ids: Tensor | None, chosen: Tensor | None, entropy: bool, argmax: bool,
    *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    loss, best = Loss(*options).contiguous(), argmax_buffer(logits, math.prod(logits.shape[:-1]), argmax)
    _, one, rows = implementation("logits", logits).forward(logits, loss, entropy, best, launch)
    return *statistics(rows, _chosen(ids, chosen), loss, entropy), one, rows, *or_empty(logits, best)


@token_stats.definition.register_fake
def _(
    logits: Tensor, ids: Tensor | None, chosen: Tensor | None, entropy: bool, argmax: bool, *options: Any
) -> tuple[Tensor, ...]:
    tokens = math.prod(logits.shape[:-1])
    (_, one, rows), best = Forward.empty(logits, tokens, "none"), argmax_buffer(logits, tokens, argmax)
    return *statistics(rows, _chosen(ids, chosen), Loss(*options), entropy), one, rows, *or_empty(logits, best)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, ids, chosen, ctx.entropy, _, *options = inputs
    save(ctx, Loss(*options), output[3:], ids, chosen, logits)


def _differentiate(
    ctx: Any, log_prob: Tensor | None, lse: Tensor | None, entropy: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    upstream = Upstream(log_prob, lse, entropy if ctx.entropy else None)
    if all(gradient is None for gradient in upstream):
        return (None,) * len(ctx.needs_input_grad)
    saved = Saved(ctx)
    pullback, scale_part = _pull_back(saved, upstream)
    gradient, _unused, scale = cross_entropy.backward(saved.tensors[2], False, saved.of_scale, *pullback, *saved.loss)
    return gradient if ctx.needs_input_grad[0] else None, *_request_gradients(saved, scale, scale_part)


token_stats.register_autograd(_differentiate, _setup)


@op("_chosen_logits", f"({HEAD_SCHEMA}, Tensor index, SymInt classes, SymInt ignore_index) -> Tensor", inline=True)
def chosen_logits(
    launch: Launch, input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, index: Tensor,
    classes: int, ignore_index: int,
) -> Tensor:  # fmt: skip
    """The raw logits of an (N, K) `index`, without a gradient. Those of masked ids and bad ones mean nothing."""
    head = Head(input, weight, None if bias is None else bias.contiguous())
    out = input.new_empty(index.shape, dtype=statistics_dtype(input))
    implementation("chosen", input).logits(
        head, index.contiguous(), classes, ignore_index, workspace_bytes, out, launch
    )
    return out


@chosen_logits.definition.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, index: Tensor, *_: int) -> Tensor:
    return input.new_empty(index.shape, dtype=statistics_dtype(input))


def _linear_outputs(
    forward_pass: Callable[..., tuple[Tensor, ...]], input: Tensor, weight: Tensor, bias: Tensor | None,
    workspace_bytes: int, early: bool, ids: Tensor | None, chosen: Tensor | None, entropy: bool, argmax: bool,
    *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    head, loss = Head(input, weight, bias), Loss(*options)
    _, one, rows, best, of_input, *_ = forward_pass(
        head, loss, workspace_bytes, [early, False, False], False, entropy, argmax
    )
    return *statistics(rows, _chosen(ids, chosen), loss, entropy), one, rows, best, of_input


@op("_linear_token_stats", f"({HEAD_SCHEMA}, bool early, {_REQUEST_SCHEMA}) -> ({_OUTPUTS}, Tensor)", inline=False)
def linear_token_stats(_: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    """With `early`, the last output is the input's gradient of each token's negated log-prob."""
    return _linear_outputs(linear_cross_entropy.forward_pass, *arguments)


@linear_token_stats.definition.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return _linear_outputs(linear_cross_entropy.fake_forward_pass, *arguments)


def _setup_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.workspace_bytes, early, ids, chosen, ctx.entropy, _, *options = inputs[3:]
    save(ctx, Loss(*options), output[3:], ids, chosen, *inputs[:3], output[-1] if early else None)


def _differentiate_linear(
    ctx: Any, log_prob: Tensor | None, lse: Tensor | None, entropy: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    upstream = Upstream(log_prob, lse, entropy if ctx.entropy else None)
    if all(gradient is None for gradient in upstream):
        return (None,) * len(ctx.needs_input_grad)
    saved = Saved(ctx)
    (*head, early), wanted = saved.tensors[2:], [*ctx.needs_input_grad[:3], False, saved.of_scale]
    pullback, scale_part = _pull_back(saved, upstream)
    if early is not None and upstream.lse is None and upstream.entropy is None and not any(wanted[1:]):
        gradients = [linear_cross_entropy.rescale(early, pullback.upstream, pullback.divisor, early.dtype), *[None] * 4]
    else:
        gradients = linear_cross_entropy.backward(*head, ctx.workspace_bytes, wanted, *pullback, *saved.loss)
    *of_head, _unused, scale = (gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))
    return *of_head, None, None, *_request_gradients(saved, scale, scale_part)


linear_token_stats.register_autograd(_differentiate_linear, _setup_linear)
