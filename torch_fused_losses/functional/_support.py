"""The statistics' `support` option: its check, and the log-probs that are normalised over it."""

import math
from collections.abc import Sequence

from torch import Tensor

from .._ops.common.loss import Loss
from .._ops.linear.spec import Head
from .._ops.support import shards
from .._ops.support.logit_ops import columns, dots
from .._ops.support.ops import find_members, normalise
from .._ops.support.spec import ColumnArgs, DotArgs, MemberArgs, Members, NormaliseArgs
from .._ops.vocab_parallel.sequence_parallel import TokenShards
from .._ops.vocab_parallel.shards import Shard
from .._ops.vocab_parallel.shared import shared_by_ranks
from .._runtime.checks import IDS, check_tensor
from .._runtime.torch_internals import reshape_as_new


def _members(support: Tensor, loss: Loss, row_shape: Sequence[int], allows_outsiders: bool) -> Members:
    index, tokens = loss.target, math.prod(row_shape)
    check_tensor("support", support, index, IDS)
    if support.dim() != len(row_shape) + 1 or support.shape[:-1] != tuple(row_shape):
        expected = ", ".join([*map(str, row_shape), "K"])
        raise ValueError(f"support must hold K ids for each token, shape ({expected}), got {tuple(support.shape)}")
    if support.shape[-1] == 0:
        raise ValueError(f"support must hold at least one id a token, got shape {tuple(support.shape)}")
    by_token = index.reshape(tokens, index.shape[-1] if index.dim() > len(row_shape) else 1)
    args = MemberArgs(
        support.reshape(tokens, support.shape[-1]), by_token, loss.classes, loss.ignore_index, allows_outsiders
    )
    return find_members(args)


def _normalised(
    raw: Tensor, members: Members, support: Tensor, loss: Loss, row_shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    out = normalise(NormaliseArgs(raw, members, support.shape[-1], loss.transform))
    return reshape_as_new(out.log_prob, loss.target.shape), reshape_as_new(out.lse, row_shape)


def over_support_of_logits(logits: Tensor, support: Tensor, loss: Loss, shard: Shard | None) -> tuple[Tensor, Tensor]:
    """`log_prob` and `lse`. `loss.target` is the index, and all tensors are shaped as the caller shaped them."""
    members = _members(support, loss, logits.shape[:-1], allows_outsiders=False)
    ids = members.ids if shard is None else shards.own_ids(members.ids, shard)
    raw = columns(ColumnArgs(logits, ids))
    if shard is not None:
        raw = shards.joined(raw, ids, shard, members, loss, None)
    return _normalised(raw, members, support, loss, logits.shape[:-1])


def over_support_of_head(
    head: Head,
    support: Tensor,
    loss: Loss,
    row_shape: Sequence[int],
    workspace_bytes: int,
    shard: Shard | None,
    token_shards: TokenShards | None,
    allows_outsiders: bool,
) -> tuple[Tensor, Tensor]:
    """As `over_support_of_logits`, with no product over the vocabulary."""
    members = _members(support, loss, row_shape, allows_outsiders)
    if shard is None:
        raw = dots(DotArgs(head, members.ids, loss.classes, workspace_bytes))
    else:
        ids = shards.own_ids(members.ids, shard)
        shared = head._replace(input=shared_by_ranks(head.input, shard, token_shards))
        raw = dots(DotArgs(shared, ids, shard.classes, workspace_bytes))
        raw = shards.joined(raw, ids, shard, members, loss, head.input if token_shards is None else None)
    return _normalised(raw, members, support, loss, row_shape)
