"""Differentiable log-probs, log-sum-exp and entropy of each token."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.common.loss import Loss, checked_loss
from .._ops.common.spec import Stats
from .._ops.linear.schedule import choose_schedule
from .._ops.linear.spec import GatherArgs, Head, LinearStatsArgs
from .._ops.linear.token_stats_ops import gathered_logits
from .._ops.linear.token_stats_ops import linear_token_stats as linear_token_stats_op
from .._ops.token_stats.gather_ops import pick_targets
from .._ops.token_stats.ops import token_stats as token_stats_op
from .._ops.token_stats.spec import PickArgs, PickedTargets, StatsRequest, TokenStatsArgs
from .._ops.vocab_parallel.function import Request, sharded
from .._ops.vocab_parallel.sequence_parallel import TokenShards
from .._ops.vocab_parallel.shards import Shard
from .._runtime.checks import check_tensor
from .._runtime.torch_internals import reshape_as_new
from ._dtensor import local_head, local_logits
from ._head import WORKSPACE_BYTES, checked_head, checked_workspace, dequantized, take_tokens
from ._public_ops import op_options, options_schema, public_op, with_option_docs
from ._rows import check_index, class_dimension, kernel_row_shape
from ._shards import Group, take_shard
from ._support import over_support_of_head, over_support_of_logits


class TokenStats(NamedTuple):
    """Per-token statistics of the scaled and capped logits. Ignored tokens give zeros."""

    log_prob: Tensor  # shaped like the ids; None only for a loss with probability targets
    lse: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


@with_option_docs
def token_stats(
    logits: Tensor,
    index: Tensor,
    *,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    group: Group | None = None,
    vocab_start: int | None = None,
) -> TokenStats:
    """The log-probs of the given ids and each token's log-sum-exp, in float32, from one pass over the logits.

    Every field but `argmax` is differentiable.

    Args:
        logits: `(..., V)`.
        index: One id a token, `(...)`, or K ids, `(..., K)`, which may repeat. A token whose ids are all ignored
            gives zero in every field.
        entropy: Also return the entropy of each token's prediction.
        argmax: Also return each token's most likely class; the lowest id wins a tie.
        support: `(..., K)` ids, padded with `ignore_index`: the classes that a top-k or top-p sampler could draw.
            `log_prob` and `lse` are normalised over them, and each id of `index` must be among them. A repeated id
            counts once. `entropy` and `argmax` stay those of all classes.
        group: The process group or 1-D mesh over which the classes are sharded. A `DTensor` needs none.
        vocab_start: The id of this rank's first class, if the shards are not equal. Needs `vocab_size`.
    """
    options: dict[str, Any] = dict(
        entropy=entropy,
        argmax=argmax,
        support=support,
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
        return named(torch.ops.fused_losses.token_stats(logits, index, **op_options(options)), entropy, argmax)
    return named(_token_stats(logits, index, **options), entropy, argmax)


@with_option_docs
def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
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

    Ignored tokens cost no matmul. With a `support`, only `entropy` and `argmax` cost one. The options not listed here
    are those of `token_stats`.

    Args:
        input: Hidden states, `(..., D)`.
        linear_weight: `(V, D)`, as in `torch.nn.Linear`.
        linear_bias: `(V,)`.
        workspace_bytes: How much memory a call may take besides its gradients. Less is slower.
    """
    options: dict[str, Any] = dict(
        linear_bias=linear_bias,
        entropy=entropy,
        argmax=argmax,
        support=support,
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
        fields = torch.ops.fused_losses.linear_token_stats(input, linear_weight, index, **op_options(options))
    else:
        fields = _linear_token_stats(input, linear_weight, index, **options)
    return named(fields, entropy, argmax)


def named(fields: Sequence[Any], entropy: bool, argmax: bool) -> TokenStats:
    """From an op's four outputs, which hold an empty tensor where nothing was asked for."""
    log_prob, lse, token_entropy, best = fields
    return TokenStats(log_prob, lse, token_entropy if entropy else None, best if argmax else None)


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
    """The loss with an (N, K) target and no gradient, if a token has more than one id."""
    index = loss.target
    if index.dim() == len(row_shape) or index.shape[-1] == 1:
        return None
    flat = index.long().reshape(math.prod(row_shape), index.shape[-1])
    return loss._replace(target=flat, transform=loss.transform.detach())


def _request(
    loss: Loss, picked: PickedTargets | None, shape: Sequence[int], entropy: bool, argmax: bool
) -> StatsRequest:
    """With one target for each row of this `shape`: the token's only id, or the one that was `picked` among several."""
    target, gathered = picked or (loss.target, None)
    return StatsRequest(gathered, entropy, argmax, loss._replace(target=target.reshape(shape)))


def _run_sharded(request: Request, source: Tensor | Head, loss: Loss, several: Loss | None) -> tuple[Stats, Tensor]:
    flat = loss._replace(target=loss.target.flatten() if several is None else several.target).contiguous()
    out = sharded(request, source, flat)
    return out.stats, out.argmax


def _shaped(
    stats: Stats, best: Tensor, loss: Loss, several: bool, row_shape: Sequence[int], entropy: bool, argmax: bool
) -> tuple[Tensor, ...]:
    """`loss.target` is the index as the caller shaped it."""
    index = loss.target
    log_prob = reshape_as_new(stats.log_prob, index.shape)
    return (
        log_prob.masked_fill(index.long() == loss.ignore_index, 0) if several else log_prob,
        *shaped_by_token(stats.lse, stats.entropy, best, row_shape, entropy, argmax),
    )


def _with_support(
    normalised: tuple[Tensor, Tensor], over_all_classes: Callable[[], tuple[Tensor, ...]], entropy: bool, argmax: bool
) -> tuple[Tensor, ...]:
    """The pass over all classes comes last, so its backward is done before the support's gradients exist."""
    if not entropy and not argmax:
        return *normalised, normalised[0].new_empty(0), normalised[0].new_empty(0, dtype=torch.int64)
    with torch.set_grad_enabled(entropy and torch.is_grad_enabled()):
        return *normalised, *over_all_classes()[2:]


def _stats_of_logits(
    logits: Tensor, loss: Loss, shard: Shard | None, entropy: bool, argmax: bool
) -> tuple[Tensor, ...]:
    """Over all classes."""
    index, row_shape, width = loss.target, tuple(logits.shape[:-1]), logits.shape[-1]
    several, picked = _several_ids(loss, row_shape), None
    if several and shard is None:
        raw = logits.detach().gather(-1, index.long().clamp(0, width - 1))
        picked = pick_targets(PickArgs(raw.reshape(several.target.shape), several))
    if logits.dim() != 2:
        logits = logits.reshape(*kernel_row_shape(logits), width)
    if shard is None:
        out = token_stats_op(TokenStatsArgs(logits, _request(loss, picked, logits.shape[:-1], entropy, argmax)))
        stats, best = out.stats, out.argmax
    else:
        stats, best = _run_sharded(Request(shard, True, entropy, argmax), logits, loss, several)
    return _shaped(stats, best, loss, several is not None, row_shape, entropy, argmax)


def _token_stats(
    logits: Tensor,
    index: Tensor,
    *,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    check_tensor("logits", logits)
    class_dimension("logits", logits, -1)
    row_shape, width = tuple(logits.shape[:-1]), logits.shape[-1]
    check_index(index, logits, row_shape)
    shard, columns = take_shard(options, width)
    loss = checked_loss(logits, row_shape, columns, index, options | {"reduction": "none"})
    if support is None:
        return _stats_of_logits(logits, loss, shard, entropy, argmax)
    over_all_classes = partial(_stats_of_logits, logits, loss, shard, entropy, argmax)
    return _with_support(over_support_of_logits(logits, support, loss, shard), over_all_classes, entropy, argmax)


def _linear_stats_args(
    head: Head, loss: Loss, several: Loss | None, workspace_bytes: int, entropy: bool, argmax: bool, *, log_probs: bool
) -> LinearStatsArgs:
    """For a head that is not sharded. Forward computes the gradient of the `log_probs` only if they will be used."""
    picked = None
    if several:
        picked = pick_targets(PickArgs(gathered_logits(GatherArgs(head.detach(), workspace_bytes, several)), several))
    schedule = choose_schedule(head, loss, workspace_bytes, several_ids=several is not None or not log_probs)
    request = _request(loss, picked, head.input.shape[:-1], entropy, argmax)
    return LinearStatsArgs(head, workspace_bytes, schedule.in_forward.grad_input, schedule.most_saved, request)


def _stats_of_head(
    head: Head,
    loss: Loss,
    row_shape: Sequence[int],
    workspace_bytes: int,
    shard: Shard | None,
    token_shards: TokenShards | None,
    entropy: bool,
    argmax: bool,
    *,
    log_probs: bool,
) -> tuple[Tensor, ...]:
    """Over all classes."""
    several = _several_ids(loss, row_shape)
    if shard is None:
        args = _linear_stats_args(head, loss, several, workspace_bytes, entropy, argmax, log_probs=log_probs)
        out = linear_token_stats_op(args)
        stats, best = out.results.stats, out.results.argmax
    else:
        sharding = Request(shard, True, entropy, argmax, workspace_bytes=workspace_bytes, token_shards=token_shards)
        stats, best = _run_sharded(sharding, head, loss, several)
    return _shaped(stats, best, loss, several is not None, row_shape, entropy, argmax)


def _linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    entropy: bool = False,
    argmax: bool = False,
    workspace_bytes: int = WORKSPACE_BYTES,
    support: Tensor | None = None,
    allows_outsiders: bool = False,
    **options: Any,
) -> tuple[Tensor, ...]:
    """The public op's four outputs, for plain tensors. It takes that op's options, and one that is internal.

    With `allows_outsiders`, an id of `index` may lie outside the `support`, as TRL's `score_ids` may. Its value is
    then its logit less the support's `lse`, with the gradient of that difference. It adds nothing to `lse`, so the
    value is no log-prob and may be positive. To have a target count in `lse` wherever it lies, add it to `support`.
    """
    head, workspace_bytes = checked_head(input, linear_weight, linear_bias), checked_workspace(workspace_bytes)
    shard, columns = take_shard(options, linear_weight.shape[0])
    row_shape, token_shards = take_tokens(options, input, shard)
    check_index(index, input, row_shape)
    loss = checked_loss(head.input, row_shape, columns, index, options | {"reduction": "none"})
    over_all_classes = partial(
        _stats_of_head, head, loss, row_shape, workspace_bytes, shard, token_shards, entropy, argmax
    )
    if support is None:
        return over_all_classes(log_probs=True)
    normalised = over_support_of_head(
        head, support, loss, row_shape, workspace_bytes, shard, token_shards, allows_outsiders
    )
    return _with_support(normalised, partial(over_all_classes, log_probs=False), entropy, argmax)


_FIELDS_SCHEMA = "(Tensor log_prob, Tensor lse, Tensor entropy, Tensor argmax)"
public_op(
    "token_stats",
    "(Tensor logits, Tensor index, *, bool entropy=False, bool argmax=False, "
    f"{options_schema(for_statistics=True)}) -> {_FIELDS_SCHEMA}",
    _token_stats,
)
public_op(
    "linear_token_stats",
    "(Tensor input, Tensor linear_weight, Tensor index, *, Tensor? linear_bias=None, bool entropy=False, "
    f"bool argmax=False, int workspace_bytes={WORKSPACE_BYTES}, "
    f"{options_schema(for_statistics=True, for_head=True)}) -> {_FIELDS_SCHEMA}",
    _linear_token_stats,
)
