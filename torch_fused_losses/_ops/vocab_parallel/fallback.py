"""The loss from the shards' partial statistics."""

import torch
from torch import Tensor

from ..common.dtypes import as_integers
from ..common.fallback import check_ids
from ..common.loss import Loss
from ..common.objective import Statistics, describe_rows, has_target, live_rows, reduce_rows, shift_for
from ..common.spec import Forward, Partial


def merge(
    partials: Tensor, target_logits: Tensor, loss: Loss, entropy: bool, argmax: Tensor | None, strays: bool
) -> Forward:
    if not strays:
        check_ids(loss)
    totals, maxima = partials[Partial.SUM_EXP], partials[Partial.MAX]
    row_max = maxima.amax(0)
    gaps, decays = shift_for(maxima) - shift_for(row_max), (maxima - shift_for(row_max)).exp()
    moment, mass, dot = None, torch.zeros_like(row_max), torch.zeros_like(row_max)
    if entropy:
        moment = (decays * partials[Partial.MOMENT] + decays * totals * gaps).sum(0)
    if loss.has_soft_label:
        mass, dot = partials[Partial.MASS].sum(0), (partials[Partial.DOT] + partials[Partial.MASS] * gaps).sum(0)
    if argmax is not None:
        best = as_integers(partials)[Partial.ARGMAX].where((maxima == row_max) | maxima.isnan(), loss.classes).amin(0)
        argmax.copy_(best.where(live_rows(loss), 0))
    target_logit = target_logits.where(has_target(loss), -torch.inf)
    statistics = Statistics(row_max, target_logit, (decays * totals).sum(0), moment, mass, dot)
    return reduce_rows(describe_rows(statistics, loss), loss.reduction)
