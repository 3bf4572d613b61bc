"""The passes over the ids of each token, which the kernels and the fallback both implement."""

from typing import Protocol

from torch import Tensor

from ..._runtime.runner import Implementations
from ..common.loss import Loss
from . import fallback
from .spec import CoefficientArgs, CoefficientResults, PickedTargets


class Passes(Protocol):
    def pick_targets(self, raw: Tensor, loss: Loss, out: PickedTargets) -> None:
        """`raw` are the logits of the K ids in `loss.target`."""

    def grad_coefficients(self, args: CoefficientArgs, out: CoefficientResults) -> None:
        """Fold the gradients of the statistics into what the backward of a loss takes."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
