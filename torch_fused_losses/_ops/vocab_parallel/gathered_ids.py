"""K ids a token over a sharded vocabulary.

The loss's target is the likeliest id, which no rank knows before the collective. So each leaves the likeliest of its
own ids out of its sums, and afterwards all but the winner are put back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.options import Loss
from ..common.spec import Partial, Summary, statistics_dtype
from ..linear.token_stats_ops import chosen_logits
from ..token_stats.gather_ops import choose
from .collectives import exchange, own_slot
from .shards import ELSEWHERE, IGNORED, Shard


def choose_locally(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, workspace_bytes: int, local: Loss
) -> tuple[Loss, Tensor]:
    """The shard's request with one id a token, and the raw logits of the ids it has, zero at the others."""
    mine = local.target >= 0
    several = local._replace(target=local.target.clamp(min=ELSEWHERE), ignore_index=ELSEWHERE)
    if weight is not None:
        raw = chosen_logits(input, weight, bias, workspace_bytes, *several)
    elif local.classes > 0:
        raw = input.gather(-1, local.target.clamp(min=0).view(*input.shape[:-1], mine.shape[1])).view(mine.shape)
    else:
        raw = input.new_zeros(mine.shape)
    raw = raw.to(statistics_dtype(input)).where(mine, 0)
    target = choose(raw, *several)[0].masked_fill((local.target == IGNORED).all(1), IGNORED)
    return local._replace(target=target), raw


def join(
    summary: Summary, raw: Tensor, local: Loss, shard: Shard, loss: Loss, hidden: Tensor | None, entropy: bool,
    argmax: bool,
) -> tuple[Tensor, Tensor, Loss, Sequence[Tensor]]:  # fmt: skip
    """The `Partial` table, the targets' z, the request with one id a token, and the `Chosen`."""
    left_out = (local.target + shard.start).where(local.target >= 0, ELSEWHERE)
    owned = own_slot(summary.target_logits, shard), own_slot(left_out, shard), raw
    partials, logits, ids, raw = exchange(summary, owned, shard, loss, hidden, entropy, argmax)
    target, *chosen = choose(raw, *loss)
    is_target = ids == target

    # Each class that is put back is a split of its own. The winner's has its peak and no weight.
    splits = torch.zeros_like(partials)
    splits[Partial.TOTAL] = (ids >= 0) & ~is_target
    splits[Partial.PEAK] = logits.masked_fill(logits.isnan(), torch.inf).where(ids >= 0, -torch.inf)
    if argmax:
        splits[Partial.ARGMAX] = ids.where(ids >= 0, loss.classes).view(splits.dtype)
    target_logits = logits.where(is_target, 0).sum(0)
    return torch.cat([partials, splits], 1), target_logits, loss._replace(target=target), chosen
