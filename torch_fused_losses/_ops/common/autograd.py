"""What the backward of every loss shares."""

from typing import NamedTuple

from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs
from .dtypes import statistics_dtype
from .loss import Loss
from .objective import sample_weight_gradient
from .spec import GradCoefficients, OptionGradients, Wanted


class SavedLoss(NamedTuple):
    """What every loss saves. Its value is not among it, so callers may go on to change that in place."""

    divisor: Tensor
    rows: Tensor
    loss: Loss

    def coefficients(self, grad_output: Tensor) -> GradCoefficients:
        return GradCoefficients(self.rows, grad_output, self.divisor)

    def option_gradients(self, needs: Needs, grad_output: Tensor, found: OptionGradients) -> GradientsByName:
        """Those that a pass has `found`, and the sample weights', which follows from the `Row` table alone."""
        gradients = {"target": found.target, "logit_scale": found.logit_scale}
        if needs["sample_weight"]:
            gradients["sample_weight"] = sample_weight_gradient(self.rows, grad_output, self.divisor, self.loss)
        return gradients


def option_buffers(like: Tensor, loss: Loss, wanted: Wanted) -> OptionGradients:
    target = None
    if wanted.grad_target:
        target = loss.target.new_empty(loss.target.shape)
        if loss.classes < target.shape[-1]:
            target[..., loss.classes :].zero_()
    return OptionGradients(target, like.new_zeros((), dtype=statistics_dtype(like)) if wanted.grad_scale else None)
