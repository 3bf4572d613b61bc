"""Row statistics to loss, in PyTorch. `kernels/objective.py` holds the same formulas for the GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from .loss import Loss
from .spec import LEAST_EXPONENT, Forward, Row, Stats


class Statistics(NamedTuple):
    """Sums over a row's classes of ``c = z - shift_for(row_max)``, with ``q`` the soft label."""

    row_max: Tensor
    target_logit: Tensor  # z at the target id; -inf where there is none
    others: Tensor  # sum of exp(c), the target id left out
    moment: Tensor | None  # sum of c * exp(c) likewise, if the entropy is wanted
    mass: Tensor  # sum of q
    dot: Tensor  # sum of q * c


def shift_for(row_max: Tensor) -> Tensor:
    """What to subtract before exponentiating: the maximum, unless there is none."""
    return row_max.where(row_max != -torch.inf, 0)


def has_target(loss: Loss) -> Tensor:
    """Which rows' target is one of these classes. Another shard may have it."""
    if loss.ids is None:
        return ~live_rows(loss)
    ids = loss.ids.long()
    return (ids >= 0) & (ids < loss.classes)


def describe_rows(statistics: Statistics, loss: Loss) -> Tensor:
    """The `Row` table, for a `loss` whose target and sample weights are those of these rows."""
    row_max, target_logit, others, moment, mass, dot = statistics
    shift = shift_for(row_max)
    target_logit = target_logit - shift
    own = target_logit.exp()
    total = others + own
    log_sum = torch.where(target_logit == 0, others.log1p(), total.log())
    zeros, ones = torch.zeros_like(shift), torch.ones_like(shift)

    value, target_weight, hard, log_prob = zeros, ones, zeros, zeros
    if loss.ids is not None:
        if loss.class_weight is not None:
            target_weight = loss.class_weight[loss.ids.long().clamp(0, loss.classes - 1)].to(shift.dtype)
        hard = target_weight * (1 - loss.label_smoothing)
        log_prob = target_logit.where(has_target(loss), 0) - log_sum
        value = value - hard * log_prob
    if loss.has_soft_label:
        value = value + (mass * log_sum - dot)
    soft = mass
    if loss.z_loss:
        lse = shift + log_sum
        value = value + loss.z_loss * lse * lse
        soft = soft + 2 * loss.z_loss * lse

    own_soft_label = target_weight * (loss.label_smoothing / loss.classes)
    share = ones if loss.sample_weight is None else loss.sample_weight.to(shift.dtype)
    fields = {
        Row.SHIFT: shift,
        Row.RATE: share * (hard + soft) / total,
        Row.TARGET_GRADIENT: share * ((soft * own - hard * others) / total - own_soft_label),
        Row.SAMPLE_WEIGHT: share,
        Row.LOG_SUM: log_sum,
        Row.LOSS: value,
        Row.TARGET_WEIGHT: target_weight,
        Row.LOG_PROB: log_prob,
        Row.ENTROPY: zeros
        if moment is None
        else log_sum - (moment + own * target_logit.clamp(min=LEAST_EXPONENT)) / total,
    }
    return torch.stack([fields[field] for field in Row]).where(live_rows(loss), 0)


def live_rows(loss: Loss) -> Tensor:
    if loss.ids is None:
        return loss.target.new_ones(loss.target.shape[:-1], dtype=torch.bool)
    return loss.ids.long() != loss.ignore_index


def reduce_rows(rows: Tensor, reduction: str) -> Forward:
    losses = rows[Row.SAMPLE_WEIGHT] * rows[Row.LOSS]
    divisor = (rows[Row.SAMPLE_WEIGHT] * rows[Row.TARGET_WEIGHT]).sum() if reduction == "mean" else rows.new_ones(())
    return Forward(losses if reduction == "none" else losses.sum() / divisor, divisor, rows)


def token_statistics(rows: Tensor, gaps: Tensor | None, entropy: bool) -> Stats:
    """No field is a view of `rows`, which backward reads."""
    return Stats(
        log_prob=rows[Row.LOG_PROB].clone() if gaps is None else rows[Row.LOG_PROB, :, None] + gaps,
        lse=rows[Row.SHIFT] + rows[Row.LOG_SUM],
        entropy=rows[Row.ENTROPY].clone() if entropy else rows.new_empty(0),
    )


def share_gradient(rows: Tensor, grad_output: Tensor, divisor: Tensor, reduction: str) -> Tensor:
    """That of each row's `SAMPLE_WEIGHT`."""
    gradient = rows[Row.LOSS]
    if reduction == "mean":
        gradient = (gradient - reduce_rows(rows, "mean").value * rows[Row.TARGET_WEIGHT]) / divisor
    return grad_output * gradient


def sample_weight_gradient(rows: Tensor, grad_output: Tensor, divisor: Tensor, loss: Loss) -> Tensor:
    assert loss.sample_weight is not None
    gradient = share_gradient(rows, grad_output, divisor, loss.reduction).view(loss.sample_weight.shape)
    return gradient.where(live_rows(loss), 0).to(loss.sample_weight.dtype)
