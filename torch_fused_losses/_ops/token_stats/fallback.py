"""The passes of the per-token statistics in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.loss import Loss
from ..common.objective import live_rows
from ..common.spec import LEAST_EXPONENT, Row
from .spec import CoefficientArgs, CoefficientResults, GradStats, PickedTargets


def pick_targets(raw: Tensor, loss: Loss, out: PickedTargets) -> None:
    (target, gathered), index, z = out, loss.target, loss.transform.apply(raw)
    masked = index == loss.ignore_index
    rank = z.nan_to_num().masked_fill((index < 0) | (index >= loss.classes), torch.inf)
    place = rank.masked_fill(masked, -torch.inf).argmax(1, keepdim=True)
    top = z.gather(1, place)
    target.copy_(index.gather(1, place)[:, 0])
    gathered.ids.copy_(torch.where(masked, target[:, None], index))
    gathered.raw_logits.copy_(torch.where(masked, raw.gather(1, place), raw))
    gathered.gaps.copy_(torch.where(masked | (z == top), 0, z - top))


def _sum_repeats(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For each entry, its row's sums over the entries with its id and over the rest."""
    # Atomic additions would not be repeatable.
    ordered, order = ids.sort(dim=1, stable=True)
    running = F.pad(values.gather(1, order).cumsum(1, dtype=torch.float64), (1, 0))
    before, after = (running.gather(1, torch.searchsorted(ordered, ids, right=right)) for right in (False, True))
    return (after - before).to(values.dtype), (running[:, -1:] - after + before).to(values.dtype)


def _at_ids(rows: Tensor, grad_output: GradStats, log_prob: Tensor, own: Tensor, rest: Tensor) -> Tensor:
    """The gradient of z at ids whose log-probs get the upstream gradient `own`, while the row's others get `rest`."""
    factor = -rest if grad_output.lse is None else grad_output.lse[:, None] - rest
    if grad_output.entropy is not None:
        factor = factor - grad_output.entropy[:, None] * (
            log_prob.clamp(min=LEAST_EXPONENT) + rows[Row.ENTROPY, :, None]
        )
    return factor * log_prob.exp() - own * log_prob.expm1()


def grad_coefficients(args: CoefficientArgs, out: CoefficientResults) -> None:
    rows, grad_output, gathered, loss = args.rows, args.grad_output, args.gathered, args.loss
    out_rows, entropy_rate, entries, grad_scale = out
    log_prob = rows[Row.LOG_PROB, :, None]
    own = rest = torch.zeros_like(log_prob)
    if grad_output.log_prob is not None and gathered is None:
        own = grad_output.log_prob[:, None]
    elif grad_output.log_prob is not None and gathered is not None:
        is_target = gathered.ids == loss.target.reshape(-1, 1)
        own, rest = (grad_output.log_prob.where(mask, 0).sum(1, keepdim=True) for mask in (is_target, ~is_target))
        grad_z = _at_ids(rows, grad_output, log_prob + gathered.gaps, *_sum_repeats(gathered.ids, grad_output.log_prob))
        z = loss.transform.apply(gathered.raw_logits)
        grad_raw = loss.transform.grad_scaled(grad_z, z) * (
            1 if loss.transform.logit_scale is None else loss.transform.logit_scale
        )
        assert entries is not None
        entries.copy_(grad_raw.where(live_rows(loss).reshape(-1, 1), 0))
        if grad_scale is not None:
            terms = loss.transform.grad_scaled(grad_output.log_prob, z) * gathered.raw_logits
            grad_scale.copy_(terms.masked_fill(is_target | (grad_output.log_prob == 0), 0).sum(1))

    factor = -(own + rest)[:, 0] if grad_output.lse is None else grad_output.lse - (own + rest)[:, 0]
    if grad_output.entropy is not None and entropy_rate is not None:
        factor = factor - grad_output.entropy * (rows[Row.ENTROPY] - rows[Row.LOG_SUM])
        entropy_rate.copy_(-grad_output.entropy * rows[Row.RATE])
    out_rows.copy_(rows[: len(out_rows)])
    out_rows[Row.RATE] *= factor
    out_rows[Row.TARGET_GRADIENT] = _at_ids(rows, grad_output, log_prob, own, rest)[:, 0]
