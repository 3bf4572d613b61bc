"""A tensor that each rank uses with its own classes alone, so that its gradient is the sum of theirs."""

from typing import Any

import torch
from torch import Tensor

from .collectives import sum_over_ranks
from .sequence_parallel import TokenShards
from .shards import Shard


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, shard: Shard, token_shards: TokenShards | None) -> Tensor:
        ctx.shard, ctx.token_shards = shard, token_shards
        return tensor if token_shards is None else token_shards.gather(tensor, shard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        start = sum_over_ranks if ctx.token_shards is None else ctx.token_shards.sum_and_scatter
        return start(gradient, ctx.shard)(), None, None


def shared_by_ranks(tensor: Tensor, shard: Shard, token_shards: TokenShards | None = None) -> Tensor:
    """With `token_shards` it holds this rank's hidden states, and the result holds all ranks'."""
    return _Shared.apply(tensor, shard, token_shards)
