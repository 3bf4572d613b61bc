"""K ids a token over a sharded vocabulary.

The loss's target is the likeliest id, which no rank knows before the collective. So each leaves the likeliest of its
own ids out of its sums, and afterwards all but the winner are put back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.options import Loss
from ..common.spec import Partial, ShardStats, statistics_dtype
from ..linear.token_stats_ops import gathered_logits
from ..token_stats.gather_ops import pick_targets
from .collectives import exchange, own_slot
from .shards import ELSEWHERE, IGNORED, Shard


def pick_local_targets(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, workspace_bytes: int, local: Loss
) -> tuple[Loss, Tensor]:
    """The shard's request with one id a token, and the raw logits of the ids it has, zero at the others."""
    mine = local.target >= 0
    several = local._replace(target=local.target.clamp(min=ELSEWHERE), ignore_index=ELSEWHERE)
    if weight is not None:
        raw = gathered_logits(input, weight, bias, workspace_bytes, *several)
    elif local.classes > 0:
        raw = input.gather(-1, local.target.clamp(min=0).view(*input.shape[:-1], mine.shape[1])).view(mine.shape)
    else:
        raw = input.new_zeros(mine.shape)
    raw = raw.to(statistics_dtype(input)).where(mine, 0)
    target = pick_targets(raw, *several)[0].masked_fill((local.target == IGNORED).all(1), IGNORED)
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
) -> tuple[Tensor, Tensor, Loss, Sequence[Tensor]]:
    """The `Partial` table, the targets' z, the request with one id a token, and the `Gathered`."""
    left_out = (local.target + shard.start).where(local.target >= 0, ELSEWHERE)
    owned = own_slot(stats.target_logits, shard), own_slot(left_out, shard), raw
    partials, logits, ids, raw = exchange(stats, owned, shard, loss, hidden, entropy, argmax)
    target, *gathered = pick_targets(raw, *loss)
    is_target = ids == target

    # Each class that is put back is a split of its own. The winner's has its peak and no weight.
    splits = torch.zeros_like(partials)
    splits[Partial.SUM_EXP] = (ids >= 0) & ~is_target
    splits[Partial.MAX] = logits.masked_fill(logits.isnan(), torch.inf).where(ids >= 0, -torch.inf)
    if argmax:
        splits[Partial.ARGMAX] = ids.where(ids >= 0, loss.classes).view(splits.dtype)
    target_logits = logits.where(is_target, 0).sum(0)
    return torch.cat([partials, splits], 1), target_logits, loss._replace(target=target), gathered
