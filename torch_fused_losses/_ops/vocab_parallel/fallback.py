"""The loss from the shards' partial statistics."""

import torch
from torch import Tensor

from ..common.fallback import check_ids
from ..common.objective import Statistics, describe_rows, has_target, live_rows, reduce_rows, shift_for
from ..common.options import Loss
from ..common.spec import Forward, Partial, as_integers


def merge(
    partials: Tensor, target_logits: Tensor, loss: Loss, entropy: bool, argmax: Tensor | None, strays: bool
) -> Forward:
    if not strays:
        check_ids(loss)
    totals, peaks = partials[Partial.TOTAL], partials[Partial.PEAK]
    peak = peaks.amax(0)
    gaps, decays = shift_for(peaks) - shift_for(peak), (peaks - shift_for(peak)).exp()
    moment, mass, dot = None, torch.zeros_like(peak), torch.zeros_like(peak)
    if entropy:
        moment = (decays * partials[Partial.MOMENT] + decays * totals * gaps).sum(0)
    if loss.is_spread:
        mass, dot = partials[Partial.MASS].sum(0), (partials[Partial.DOT] + partials[Partial.MASS] * gaps).sum(0)
    if argmax is not None:
        best = as_integers(partials)[Partial.ARGMAX].where((peaks == peak) | peaks.isnan(), loss.classes).amin(0)
        argmax.copy_(best.where(live_rows(loss), 0))
    chosen = target_logits.where(has_target(loss), -torch.inf)
    statistics = Statistics(peak, chosen, (decays * totals).sum(0), moment, mass, dot)
    return reduce_rows(describe_rows(statistics, loss), loss.reduction)
