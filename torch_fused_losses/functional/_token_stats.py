"""Differentiable log-probs, log-sum-exp and entropy of each token."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._loss import Loss
from .._ops.chosen import choose, chosen_logits
from .._ops.linear_cross_entropy import early_gradients
from .._ops.linear_token_stats import linear_token_stats as linear_token_stats_op
from .._ops.token_stats import token_stats as token_stats_op
from . import _options
from ._head import WORKSPACE_BYTES, checked_head, checked_workspace


class TokenStats(NamedTuple):
    """Per-token statistics of the scaled and capped logits. Ignored tokens give zeros."""

    log_prob: Tensor  # shaped like the ids; None only for a loss with probability targets
    lse: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


def token_stats(
    logits: Tensor,
    index: Tensor,
    *,
    entropy: bool = False,
    argmax: bool = False,
    ignore_index: int = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
) -> TokenStats:
    """The log-probs of chosen ids and each token's log-sum-exp, in float32, from one pass over the logits.

    Every field but `argmax` is differentiable.

    Args:
        logits: `(..., V)`.
        index: One id a token, `(...)`, or K ids, `(..., K)`, which may repeat.
        entropy: Also return the entropy of each token's prediction.
        argmax: Also return each token's most likely class; the lowest id wins a tie.
        ignore_index: Such an id gives zero and no gradient. A token with no other id gives zero in every field.
        logit_scale: Multiplies the logits: the inverse temperature. A 0-d tensor may be learned.
        softcap: Turns the scaled logits `z` into `softcap * tanh(z / softcap)`.
        vocab_size: The true number of classes. Later columns are padding.
    """
    options: dict[str, Any] = dict(
        entropy=entropy, argmax=argmax,
        ignore_index=ignore_index, logit_scale=logit_scale, softcap=softcap, vocab_size=vocab_size,
    )  # fmt: skip
    if torch.compiler.is_compiling():
        return named(torch.ops.fused_losses.token_stats(logits, index, **_options.op_options(options)), entropy, argmax)
    return named(_token_stats(logits, index, **options), entropy, argmax)


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    entropy: bool = False,
    argmax: bool = False,
    workspace_bytes: int = WORKSPACE_BYTES,
    ignore_index: int = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
) -> TokenStats:
    """`token_stats(linear(input, linear_weight, linear_bias), index)` without holding the logits.

    Ignored tokens cost no matrix product. The options not listed here are those of `token_stats`.

    Args:
        input: Hidden states, `(..., D)`.
        linear_weight: `(V, D)`, as in `torch.nn.Linear`.
        linear_bias: `(V,)`.
        workspace_bytes: How much memory may stand in for the logits. Less is slower.
    """
    options: dict[str, Any] = dict(
        linear_bias=linear_bias, entropy=entropy, argmax=argmax, workspace_bytes=workspace_bytes,
        ignore_index=ignore_index, logit_scale=logit_scale, softcap=softcap, vocab_size=vocab_size,
    )  # fmt: skip
    if torch.compiler.is_compiling():
        fields = torch.ops.fused_losses.linear_token_stats(input, linear_weight, index, **_options.op_options(options))
    else:
        fields = _linear_token_stats(input, linear_weight, index, **options)
    return named(fields, entropy, argmax)


def named(fields: Sequence[Any], entropy: bool, argmax: bool) -> TokenStats:
    """From an op's four outputs, which hold an empty tensor where nothing was asked for."""
    return TokenStats(fields[0], fields[1], fields[2] if entropy else None, fields[3] if argmax else None)


def shaped_by_token(
    lse: Tensor, token_entropy: Tensor, best: Tensor, shape: Sequence[int], entropy: bool, argmax: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """A public op's last three outputs, from an internal one's flat or empty tensors."""
    return (
        lse.view(shape),
        token_entropy.view(shape) if entropy else token_entropy,
        best.view(shape) if argmax else best.long(),
    )


def _several_ids(loss: Loss, row_shape: Sequence[int]) -> Loss | None:
    """The request with an (N, K) target and no gradient, if a token has more than one id."""
    index, scale = loss.target, loss.logit_scale
    if index.dim() == len(row_shape) or index.shape[-1] == 1:
        return None
    flat = index.long().reshape(math.prod(row_shape), index.shape[-1])
    return loss._replace(target=flat, logit_scale=None if scale is None else scale.detach())


def _run(
    op: Callable[..., Sequence[Tensor]], operands: Sequence[Any], loss: Loss, choice: Sequence[Tensor] | None,
    row_shape: Sequence[int], entropy: bool, argmax: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`loss.target` is the index as the caller shaped it. `choice` is what `choose` made of several ids a token."""
    index = loss.target
    target, chosen = (index, [None] * 3) if choice is None else (choice[0], choice[1:])
    loss = loss._replace(target=target.reshape(operands[0].shape[:-1]))
    log_prob, lse, token_entropy, _, _, best, *_ = op(*operands, *chosen, entropy, argmax, *loss)
    log_prob = log_prob.view(index.shape)
    return (
        log_prob if choice is None else log_prob.masked_fill(index.long() == loss.ignore_index, 0),
        *shaped_by_token(lse, token_entropy, best, row_shape, entropy, argmax),
    )


def _token_stats(
    logits: Tensor, index: Tensor, *, entropy: bool = False, argmax: bool = False, **options: Any
) -> tuple[Tensor, ...]:
    _options.check_tensor("logits", logits)
    if logits.dim() == 0:
        raise ValueError("logits must have a class dimension, got a 0-d tensor")
    _options.check_index(index, logits)
    row_shape, width = logits.shape[:-1], logits.shape[-1]
    loss = _options.checked_loss(logits, row_shape, width, index, None, reduction="none", **options)
    choice = None
    if several := _several_ids(loss, row_shape):
        raw = logits.detach().gather(-1, index.long().clamp(0, width - 1))
        choice = choose(raw.reshape(several.target.shape), *several)
    if logits.dim() != 2:
        logits = logits.reshape(*_options.kernel_row_shape(logits), width)
    return _run(token_stats_op, [logits], loss, choice, row_shape, entropy, argmax)


def _linear_token_stats(
    input: Tensor, linear_weight: Tensor, index: Tensor, *, linear_bias: Tensor | None = None, entropy: bool = False,
    argmax: bool = False, workspace_bytes: int = WORKSPACE_BYTES, **options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    head, workspace_bytes = checked_head(input, linear_weight, linear_bias), checked_workspace(workspace_bytes)
    _options.check_index(index, input)
    row_shape = input.shape[:-1]
    loss = _options.checked_loss(
        head.input, row_shape, linear_weight.shape[0], index, None, reduction="none", **options
    )
    choice = None
    if several := _several_ids(loss, row_shape):
        constant = (None if tensor is None else tensor.detach() for tensor in head)
        choice = choose(chosen_logits(*constant, workspace_bytes, *several), *several)
    early = choice is None and early_gradients(head, loss, workspace_bytes)[0]
    return _run(linear_token_stats_op, [*head, workspace_bytes, early], loss, choice, row_shape, entropy, argmax)


_FIELDS_SCHEMA = "(Tensor log_prob, Tensor lse, Tensor entropy, Tensor argmax)"
_options.public_op(
    "token_stats",
    f"(Tensor logits, Tensor index, *, bool entropy=False, bool argmax=False, {_options.LOGIT_OPTIONS_SCHEMA})"
    f" -> {_FIELDS_SCHEMA}",
    _token_stats,
)
_options.public_op(
    "linear_token_stats",
    "(Tensor input, Tensor linear_weight, Tensor index, *, Tensor? linear_bias=None, bool entropy=False, "
    f"bool argmax=False, int workspace_bytes={WORKSPACE_BYTES}, {_options.LOGIT_OPTIONS_SCHEMA}) -> {_FIELDS_SCHEMA}",
    _linear_token_stats,
)
