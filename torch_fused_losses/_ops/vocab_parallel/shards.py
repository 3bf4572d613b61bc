"""One rank's share of a loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.loss import Loss

# What a shard's own ids hold in place of a class.
ELSEWHERE, IGNORED = -1, -2


class Shard(NamedTuple):
    """This rank's classes. Without a group it has them all."""

    group: str | None
    rank: int
    ranks: int
    start: int
    classes: int  # its columns past these are padding


def local_ids(ids: Tensor, shard: Shard, ignore_index: int) -> Tensor:
    ids = ids.long()
    mine = (ids >= shard.start) & (ids < shard.start + shard.classes)
    return torch.where(mine, ids - shard.start, ELSEWHERE).masked_fill(ids == ignore_index, IGNORED)


def local_smoothing(loss: Loss, shard: Shard) -> float:
    """The smoothing that gives each of the shard's classes its share, `label_smoothing / all classes`."""
    # An empty shard must stay smoothed too, or its statistics would have fewer fields than the others'.
    return loss.label_smoothing * (max(shard.classes, 1) / loss.classes)


def local_loss(loss: Loss, shard: Shard, target: Tensor | None = None) -> Loss:
    """The loss as the passes over this shard see it, with its `target` if that is at hand."""
    if target is None:  # probabilities are the shard's already
        target = loss.target if loss.ids is None else local_ids(loss.ids, shard, loss.ignore_index)
    class_weight = loss.class_weight if shard.classes else None
    return loss._replace(
        target=target,
        class_weight=None if class_weight is None else class_weight[shard.start : shard.start + shard.classes],
        sample_weight=None,
        reduction=loss.reduction if loss.sample_weight is None else "none",  # their gradient shows each row's loss
        ignore_index=IGNORED,
        classes=shard.classes,
        label_smoothing=local_smoothing(loss, shard),
    )
