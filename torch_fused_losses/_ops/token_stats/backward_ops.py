"""`_grad_coefficients`: the first step of the per-token statistics' backward. The second is a loss's backward."""

from typing import NamedTuple

from torch import Tensor

from ..._runtime.op import op
from ..common.autograd import SavedLoss
from ..common.spec import GradCoefficients, Row
from .passes import PASSES, Passes
from .spec import CoefficientArgs, CoefficientResults, Gathered, GradStats


def _empty_coefficients(args: CoefficientArgs) -> CoefficientResults:
    rows, gathered, tokens = args.rows, args.gathered, args.rows.shape[1]
    return CoefficientResults(
        rows=rows.new_empty((Row.LOG_SUM + 1, tokens)),
        entropy_rate=None if args.grad_output.entropy is None else rows.new_empty(tokens),
        entries=None if gathered is None else rows.new_empty(gathered.gaps.shape),
        grad_scale=rows.new_empty(tokens) if gathered is not None and args.needs_grad_scale else None,
    )


@op("_grad_coefficients", PASSES, inline=True)
def _grad_coefficients(passes: Passes, args: CoefficientArgs) -> CoefficientResults:
    out = _empty_coefficients(args)
    passes.grad_coefficients(args, out)
    return out


_grad_coefficients.register_fake(_empty_coefficients)


class StatsBackward(NamedTuple):
    coefficients: GradCoefficients
    grad_scale_at_ids: Tensor | None = None  # the part of the scale's gradient that a pass over the logits does not see

    def whole_grad_scale(self, from_logits: Tensor | None) -> Tensor | None:
        if from_logits is None or self.grad_scale_at_ids is None:
            return from_logits
        return from_logits + self.grad_scale_at_ids


def begin_backward(
    saved: SavedLoss, gathered: Gathered | None, grad_output: GradStats, needs_grad_scale: bool
) -> StatsBackward:
    one, (grad_log_prob, grad_lse, grad_entropy) = saved.divisor, grad_output
    if grad_log_prob is None:
        gathered = None
    elif gathered is None and grad_lse is None and grad_entropy is None:
        return StatsBackward(saved.coefficients(-grad_log_prob))  # a log-prob is the negated loss
    out = _grad_coefficients(CoefficientArgs(saved.rows, needs_grad_scale, grad_output, gathered, saved.loss))
    coefficients = GradCoefficients(out.rows, one, one, entropy_rate=None if grad_entropy is None else out.entropy_rate)
    if gathered is None:
        return StatsBackward(coefficients)
    at_ids = out.grad_scale.sum() if needs_grad_scale and out.grad_scale is not None else None
    return StatsBackward(coefficients._replace(ids=gathered.ids, entries=out.entries), at_ids)
