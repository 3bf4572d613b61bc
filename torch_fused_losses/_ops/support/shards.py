"""A support over a sharded vocabulary::

    each rank: the raw logits of the members that it has --> one all-reduce --> each rank: normalise them

Every rank then holds the same results and gets the same gradients for them, so autograd must not differentiate the
collective itself. What is summed in backward is the gradient of the hidden states.
"""

from typing import Any

import torch
from torch import Tensor

from ..common.loss import Loss
from ..linear.spec import Head
from ..vocab_parallel.collectives import sum_over_ranks, whole_of
from ..vocab_parallel.sequence_parallel import TokenShards
from ..vocab_parallel.shards import Shard
from .spec import EMPTY, Members


def own_ids(ids: Tensor, shard: Shard) -> Tensor:
    """As the shard numbers them. The slots of other shards' classes are empty."""
    local = ids - shard.start
    return local.where((local >= 0) & (local < shard.classes), EMPTY)


class _SharedInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, shard: Shard, token_shards: TokenShards | None) -> Tensor:
        ctx.shard, ctx.token_shards = shard, token_shards
        return input if token_shards is None else token_shards.gather(input, shard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        start = sum_over_ranks if ctx.token_shards is None else ctx.token_shards.sum_and_scatter
        return start(gradient, ctx.shard)(), None, None


def with_shared_input(head: Head, shard: Shard, token_shards: TokenShards | None) -> Head:
    """With all ranks' tokens, whose gradient is summed over the ranks."""
    return head._replace(input=_SharedInput.apply(head.input, shard, token_shards))


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raw: Tensor, own: Tensor, shard: Shard, request: Loss, hidden: Tensor | None) -> Tensor:
        return whole_of(raw.where(own != EMPTY, 0), shard, request, hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None, None, None


def joined(raw: Tensor, own: Tensor, shard: Shard, members: Members, loss: Loss, hidden: Tensor | None) -> Tensor:
    """The raw logits of all members. It raises unless the ranks agree on those, the `loss` and any `hidden` states."""
    request = loss._replace(target=torch.cat(members, 1), ignore_index=EMPTY, transform=loss.transform.detach())
    return _Joined.apply(raw, own, shard, request, None if hidden is None else hidden.detach())
