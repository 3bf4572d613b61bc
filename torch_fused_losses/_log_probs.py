"""Per-token statistics from the `Row` table of an unreduced loss, and their gradients back into its terms.

Of a token's K ids, the most likely one is that loss's target. It is the only one that can hold most of the
probability, so it alone needs the loss's care with `1 - p`. The others' log-probs follow from their logits.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._loss import LEAST_EXPONENT, Loss, Pullback, Row
from ._objective import live_rows, transform


class Chosen(NamedTuple):
    """K ids a token and their raw logits, each (N, K). A masked entry repeats the target."""

    ids: Tensor
    logits: Tensor


class Upstream(NamedTuple):
    """The gradient of each output; `None` where it gets none."""

    log_prob: Tensor | None  # (N,) or (N, K)
    lse: Tensor | None
    entropy: Tensor | None


def choose(index: Tensor, logits: Tensor, loss: Loss) -> tuple[Tensor, Chosen]:
    """Each token's target among the ids of `index`. An id out of range goes first, so that the loss refuses it."""
    rank = transform(logits, loss).nan_to_num().masked_fill((index < 0) | (index >= loss.classes), torch.inf)
    masked = index == loss.ignore_index
    place = rank.masked_fill(masked, -torch.inf).argmax(1, keepdim=True)
    target = index.gather(1, place)
    return target[:, 0], Chosen(
        torch.where(masked, target, index), torch.where(masked, logits.gather(1, place), logits)
    )


def _log_probs(rows: Tensor, z: Tensor) -> Tensor:
    # Gaps to the target, since these logits may be rounded differently from those that the loss summed.
    top = z.amax(1, keepdim=True)
    return rows[Row.LOG_PROB, :, None] + torch.where(z == top, 0, z - top)


def statistics(rows: Tensor, chosen: Chosen | None, loss: Loss, entropy: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probs, the log-sum-exp, and the entropy or an empty tensor. None is a view, as backward reads `rows`."""
    return (
        rows[Row.LOG_PROB].clone() if chosen is None else _log_probs(rows, transform(chosen.logits, loss)),
        rows[Row.SHIFT] + rows[Row.LOG_SUM],
        rows[Row.ENTROPY].clone() if entropy else rows.new_empty(0),
    )


def _sum_repeats(ids: Tensor, values: Tensor) -> Tensor:
    """For each entry, its row's sum over the entries with its id. Atomic additions would not be repeatable."""
    ordered, order = ids.sort(dim=1, stable=True)
    running = F.pad(values.gather(1, order).cumsum(1, dtype=torch.float64), (1, 0))
    before, after = (running.gather(1, torch.searchsorted(ordered, ids, right=right)) for right in (False, True))
    return (after - before).to(values.dtype)


def _at_ids(rows: Tensor, upstream: Upstream, log_prob: Tensor, own: Tensor, total: Tensor) -> Tensor:
    """The gradient of z at ids with these log-probs, whose upstream gradients are `own` of the row's `total`."""
    factor = own - total
    if upstream.lse is not None:
        factor = factor + upstream.lse[:, None]
    if upstream.entropy is not None:
        factor = factor - upstream.entropy[:, None] * (log_prob.clamp(min=LEAST_EXPONENT) + rows[Row.ENTROPY, :, None])
    return factor * log_prob.exp() - own * log_prob.expm1()


def _pullback(rows: Tensor, one: Tensor, upstream: Upstream, total: Tensor, at_target: Tensor) -> Pullback:
    factor, slope = -total if upstream.lse is None else upstream.lse - total, None
    if upstream.entropy is not None:
        factor = factor - upstream.entropy * (rows[Row.ENTROPY] - rows[Row.LOG_SUM])
        slope = -upstream.entropy * rows[Row.RATE]
    fields = rows[Row.SHIFT], factor * rows[Row.RATE], at_target, rows[Row.SAMPLE_WEIGHT], rows[Row.LOG_SUM]
    return Pullback(torch.stack(fields), one, one, slope)


def pull_back(rows: Tensor, one: Tensor, upstream: Upstream) -> Pullback:
    """For one id a token. `one` is a 0-d one."""
    total = torch.zeros_like(rows[0]) if upstream.log_prob is None else upstream.log_prob
    if upstream.lse is None and upstream.entropy is None:
        return Pullback(rows, -total, one)
    at_target = _at_ids(rows, upstream, rows[Row.LOG_PROB, :, None], total[:, None], total[:, None])
    return _pullback(rows, one, upstream, total, at_target[:, 0])


def pull_back_chosen(
    rows: Tensor, one: Tensor, upstream: Upstream, chosen: Chosen, loss: Loss, of_scale: bool
) -> tuple[Pullback, Tensor | None]:
    """For K ids a token. Also the part of the scale's gradient that a pass over the logits does not see."""
    assert upstream.log_prob is not None
    z, total = transform(chosen.logits, loss), upstream.log_prob.sum(1, keepdim=True, dtype=torch.float64)
    own, total = _sum_repeats(chosen.ids, upstream.log_prob), total.to(rows.dtype)
    entries = _at_ids(rows, upstream, _log_probs(rows, z), own, total)
    is_target = chosen.ids == loss.target.reshape(-1, 1)
    pullback = _pullback(rows, one, upstream, total[:, 0], entries.where(is_target, -torch.inf).amax(1))

    cap_slope = 1 if loss.softcap is None else 1 - (z / loss.softcap).square()
    scale_part = None
    if of_scale:
        terms = upstream.log_prob * cap_slope * chosen.logits
        scale_part = terms.masked_fill(is_target | (upstream.log_prob == 0), 0).sum()
    if loss.softcap is not None:
        entries = entries * cap_slope
    if loss.logit_scale is not None:
        entries = entries * loss.logit_scale
    return pullback._replace(ids=chosen.ids, entries=entries.where(live_rows(loss).reshape(-1, 1), 0)), scale_part
