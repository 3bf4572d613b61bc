"""The passes of the ranking losses, which the kernels and the fallback both implement."""

from typing import Protocol

from torch import Tensor

from ..._runtime.runner import Implementations
from ..common.spec import Forward, GradCoefficients
from . import fallback
from .spec import Ranking


class Passes(Protocol):
    def forward(
        self, negatives: Tensor, positives: Tensor, weight: Tensor | None, request: Ranking, bits: Tensor | None
    ) -> Forward:
        """It sets one of any `bits` for each active hinge."""

    def backward(
        self,
        source: Tensor,
        coefficients: GradCoefficients,
        request: Ranking,
        grad_negatives: Tensor,
        grad_positives: Tensor,
    ) -> None:
        """`source` is the negatives, or the bits of the hinges."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
