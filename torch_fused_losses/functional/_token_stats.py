"""Differentiable log-probs, log-sum-exp and entropy of each token."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.common.options import Loss
from .._ops.linear.schedule import early_gradients
from .._ops.linear.token_stats_ops import gathered_logits
from .._ops.linear.token_stats_ops import linear_token_stats as linear_token_stats_op
from .._ops.token_stats.gather_ops import pick_targets
from .._ops.token_stats.ops import token_stats as token_stats_op
from .._ops.vocab_parallel.function import Request, sharded
from .._runtime.torch_internals import reshape_as_new
from . import _options
from ._dtensor import local_head, local_logits
from ._head import SEQUENCE_SCHEMA, WORKSPACE_BYTES, checked_head, checked_workspace, dequantized, take_tokens
from ._shards import Group, take_shard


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
    ignore_index: int | None = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    group: Group | None = None,
    vocab_start: int | None = None,
) -> TokenStats:
    """The log-probs of chosen ids and each token's log-sum-exp, in float32, from one pass over the logits.

    Every field but `argmax` is differentiable.

    Args:
        logits: `(..., V)`.
        index: One id a token, `(...)`, or K ids, `(..., K)`, which may repeat.
        entropy: Also return the entropy of each token's prediction.
        argmax: Also return each token's most likely class; the lowest id wins a tie.
        ignore_index: Such an id gives zero and no gradient. A token with no other id gives zero in every field.
        logit_scale: Multiplies the logits. A 0-d tensor may be learned.
        softcap: Turns the scaled logits `z` into `softcap * tanh(z / softcap)`.
        temperature: Divides the logits last. A number, or a tensor of one element or of the tokens' shape.
        vocab_size: The true number of classes. Later columns are padding.
        group: The process group or 1-D mesh over which the classes are sharded. A `DTensor` needs none.
        vocab_start: The id of this rank's first class, if the shards are not equal. Needs `vocab_size`.
    """
    options: dict[str, Any] = dict(
        entropy=entropy,
        argmax=argmax,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        vocab_size=vocab_size,
        temperature=temperature,
        group=group,
        vocab_start=vocab_start,
    )
    logits, index = local_logits(("logits", "index"), logits, index, options)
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
    ignore_index: int | None = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    group: Group | None = None,
    vocab_start: int | None = None,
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
        linear_bias=linear_bias,
        entropy=entropy,
        argmax=argmax,
        workspace_bytes=workspace_bytes,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        vocab_size=vocab_size,
        temperature=temperature,
        group=group,
        vocab_start=vocab_start,
    )
    input, linear_weight, index = local_head("index", input, dequantized(linear_weight), index, options)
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
        reshape_as_new(lse, shape),
        reshape_as_new(token_entropy, shape) if entropy else token_entropy,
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
    op: Callable[..., Sequence[Tensor]],
    operands: Sequence[Any],
    loss: Loss,
    choice: Sequence[Tensor] | None,
    entropy: bool,
    argmax: bool,
) -> Sequence[Tensor]:
    """The four fields, flat. `choice` is what `pick_targets` made of several ids a token."""
    target, gathered = (loss.target, [None] * 3) if choice is None else (choice[0], choice[1:])
    loss = loss._replace(target=target.reshape(operands[0].shape[:-1]))
    log_prob, lse, token_entropy, _, _, best, *_ = op(*operands, *gathered, entropy, argmax, *loss)
    return log_prob, lse, token_entropy, best


def _run_sharded(
    request: Request, operands: Sequence[Tensor | None], loss: Loss, several: Loss | None
) -> Sequence[Tensor]:
    flat = loss._replace(target=loss.target.flatten() if several is None else several.target).contiguous()
    values, _, best = sharded(request, operands, flat)
    return *values, best


def _shaped(
    fields: Sequence[Tensor], loss: Loss, several: bool, row_shape: Sequence[int], entropy: bool, argmax: bool
) -> tuple[Tensor, ...]:
    """`loss.target` is the index as the caller shaped it."""
    (log_prob, lse, token_entropy, best), index = fields, loss.target
    log_prob = reshape_as_new(log_prob, index.shape)
    return (
        log_prob.masked_fill(index.long() == loss.ignore_index, 0) if several else log_prob,
        *shaped_by_token(lse, token_entropy, best, row_shape, entropy, argmax),
    )


def _token_stats(
    logits: Tensor, index: Tensor, *, entropy: bool = False, argmax: bool = False, **options: Any
) -> tuple[Tensor, ...]:
    _options.check_tensor("logits", logits)
    _options.class_dimension("logits", logits, -1)
    row_shape, width = tuple(logits.shape[:-1]), logits.shape[-1]
    _options.check_index(index, logits, row_shape)
    shard, columns = take_shard(options, width)
    loss = _options.checked_loss(logits, row_shape, columns, index, None, reduction="none", **options)
    several, choice = _several_ids(loss, row_shape), None
    if several and shard is None:
        raw = logits.detach().gather(-1, index.long().clamp(0, width - 1))
        choice = pick_targets(raw.reshape(several.target.shape), *several)
    if logits.dim() != 2:
        logits = logits.reshape(*_options.kernel_row_shape(logits), width)
    if shard is None:
        fields = _run(token_stats_op, [logits], loss, choice, entropy, argmax)
    else:
        fields = _run_sharded(Request(shard, True, entropy, argmax), [logits], loss, several)
    return _shaped(fields, loss, several is not None, row_shape, entropy, argmax)


def _linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    entropy: bool = False,
    argmax: bool = False,
    workspace_bytes: int = WORKSPACE_BYTES,
    **options: Any,
) -> tuple[Tensor, ...]:
    head, workspace_bytes = checked_head(input, linear_weight, linear_bias), checked_workspace(workspace_bytes)
    shard, columns = take_shard(options, linear_weight.shape[0])
    row_shape, token_shards = take_tokens(options, input, shard)
    _options.check_index(index, input, row_shape)
    loss = _options.checked_loss(head.input, row_shape, columns, index, None, reduction="none", **options)
    several, choice = _several_ids(loss, row_shape), None
    if shard is None:
        if several:
            constant = (None if tensor is None else tensor.detach() for tensor in head)
            choice = pick_targets(gathered_logits(*constant, workspace_bytes, *several), *several)
        early = choice is None and early_gradients(head, loss, workspace_bytes)[0]
        fields = _run(linear_token_stats_op, [*head, workspace_bytes, early], loss, choice, entropy, argmax)
    else:
        request = Request(shard, True, entropy, argmax, workspace_bytes=workspace_bytes, token_shards=token_shards)
        fields = _run_sharded(request, head, loss, several)
    return _shaped(fields, loss, several is not None, row_shape, entropy, argmax)


_FIELDS_SCHEMA = "(Tensor log_prob, Tensor lse, Tensor entropy, Tensor argmax)"
_options.public_op(
    "token_stats",
    f"(Tensor logits, Tensor index, *, bool entropy=False, bool argmax=False, {_options.LOGIT_OPTIONS_SCHEMA}, "
    f"{_options.TEMPERATURE_SCHEMA}) -> {_FIELDS_SCHEMA}",
    _token_stats,
)
_options.public_op(
    "linear_token_stats",
    "(Tensor input, Tensor linear_weight, Tensor index, *, Tensor? linear_bias=None, bool entropy=False, "
    f"bool argmax=False, int workspace_bytes={WORKSPACE_BYTES}, {_options.LOGIT_OPTIONS_SCHEMA}, {SEQUENCE_SCHEMA}, "
    f"{_options.TEMPERATURE_SCHEMA}) -> {_FIELDS_SCHEMA}",
    _linear_token_stats,
)
