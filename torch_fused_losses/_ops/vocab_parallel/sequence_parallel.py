"""Hidden states whose tokens are sharded over the same ranks as the vocabulary."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_internals import start_all_gather, start_reduce_scatter, wait_for
from .shards import Shard


class TokenShards(NamedTuple):
    """Flat hidden states that are `(outer, length, inner, D)`, with `length` split over the ranks as by `chunk`."""

    outer: int
    length: int
    inner: int
    local_length: int

    @staticmethod
    def along(dim: int, row_shape: Sequence[int], local_length: int) -> "TokenShards":
        return TokenShards(math.prod(row_shape[:dim]), row_shape[dim], math.prod(row_shape[dim + 1 :]), local_length)

    def longest(self, shard: Shard) -> int:
        return (self.length + shard.ranks - 1) // shard.ranks

    def _resized(self, hidden: Tensor, length: int, new_length: int) -> Tensor:
        rows = hidden.reshape(self.outer, length, self.inner, hidden.shape[-1])
        return rows[:, :new_length] if new_length <= length else F.pad(rows, (0, 0, 0, 0, 0, new_length - length))

    def gather(self, hidden: Tensor, shard: Shard) -> Tensor:
        assert shard.group is not None
        longest = self.longest(shard)
        mine = self._resized(hidden, self.local_length, longest)[None].contiguous()
        by_rank = wait_for(start_all_gather(mine, shard.ranks, shard.group))
        return self._resized(by_rank.transpose(0, 1), shard.ranks * longest, self.length).flatten(0, 2)

    def sum_and_scatter(self, gradient: Tensor, shard: Shard) -> Callable[[], Tensor]:
        """Like `sum_over_ranks`."""
        assert shard.group is not None
        longest = self.longest(shard)
        by_rank = self._resized(gradient, self.length, shard.ranks * longest).unflatten(1, (shard.ranks, longest))
        started = start_reduce_scatter(by_rank.transpose(0, 1).contiguous(), shard.ranks, shard.group)
        return lambda: self._resized(wait_for(started), longest, self.local_length).flatten(0, 2)
