"""K ids a token over a sharded vocabulary.

The loss's target is the likeliest id, which no rank knows before the collective. So each leaves the likeliest of its
own ids out of its sums, and afterwards all but the winner are put back.
"""

import torch
from torch import Tensor

from ..common.dtypes import statistics_dtype
from ..common.loss import Loss
from ..common.spec import Partial, ShardStats
from ..linear.spec import GatherArgs, Head
from ..linear.token_stats_ops import gathered_logits
from ..token_stats.gather_ops import pick_targets
from ..token_stats.spec import Gathered, PickArgs
from .collectives import exchange, own_slot
from .shards import ELSEWHERE, IGNORED, Shard


def pick_local_targets(
    logits: Tensor | None, head: Head | None, workspace_bytes: int, local: Loss
) -> tuple[Loss, Tensor]:
    """The shard's loss with one id a token, and the raw logits of the ids it has, zero at the others."""
    mine = local.target >= 0
    several = local._replace(target=local.target.clamp(min=ELSEWHERE), ignore_index=ELSEWHERE)
    if head is not None:
        raw = gathered_logits(GatherArgs(head, workspace_bytes, several))
    else:
        assert logits is not None
        ids = local.target.clamp(min=0).view(*logits.shape[:-1], mine.shape[1])
        raw = logits.gather(-1, ids).view(mine.shape) if local.classes > 0 else logits.new_zeros(mine.shape)
    raw = raw.to(statistics_dtype(raw)).where(mine, 0)
    target = pick_targets(PickArgs(raw, several)).target.masked_fill((local.target == IGNORED).all(1), IGNORED)
    return local._replace(target=target), raw


def join(
    stats: ShardStats,
    raw: Tensor,
    local: Loss,
    shard: Shard,
    loss: Loss,
    hidden: Tensor | None,
    entropy: bool,
    argmax: bool,
) -> tuple[Tensor, Tensor, Loss, Gathered]:
    """The `Partial` table, the targets' z, the loss with one id a token, and the `Gathered`."""
    left_out = (local.target + shard.start).where(local.target >= 0, ELSEWHERE)
    owned = own_slot(stats.target_logits, shard), own_slot(left_out, shard), raw
    partials, logits, ids, raw = exchange(stats, owned, shard, loss, hidden, entropy, argmax)
    target, gathered = pick_targets(PickArgs(raw, loss))
    is_target = ids == target

    # Each class that is put back is a split of its own. The winner's has its max and no weight.
    splits = torch.zeros_like(partials)
    splits[Partial.SUM_EXP] = (ids >= 0) & ~is_target
    splits[Partial.MAX] = logits.masked_fill(logits.isnan(), torch.inf).where(ids >= 0, -torch.inf)
    if argmax:
        splits[Partial.ARGMAX] = ids.where(ids >= 0, loss.classes).view(splits.dtype)
    target_logits = logits.where(is_target, 0).sum(0)
    return torch.cat([partials, splits], 1), target_logits, loss._replace(target=target), gathered
