"""A support over a sharded vocabulary::

    each rank: the raw logits of the members that it has --> one all-reduce --> each rank: normalise them

Every rank then holds the same results and gets the same gradients for them, so autograd must not differentiate the
collective itself. What is summed in backward is the gradient of the hidden states.
"""

from typing import Any

import torch
from torch import Tensor

from ..common.loss import Loss
from ..vocab_parallel.collectives import whole_of
from ..vocab_parallel.shards import Shard
from .spec import EMPTY, Members


def own_ids(ids: Tensor, shard: Shard) -> Tensor:
    """As the shard numbers them. The slots of other shards' classes are empty."""
    local = ids - shard.start
    return local.where((local >= 0) & (local < shard.classes), EMPTY)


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
