"""The passes over logits in memory, which the kernels and the fallback both implement."""

from typing import Protocol

from torch import Tensor

from ..._runtime.runner import Implementations
from ..common.loss import Loss
from ..common.spec import Forward, GradCoefficients, Gradients, ShardStats
from . import fallback


class Passes(Protocol):
    def forward(self, logits: Tensor, loss: Loss, entropy: bool, argmax: Tensor | None) -> Forward:
        """The loss and the `Row` table. It fills any `argmax`."""

    def shard_stats(self, logits: Tensor, loss: Loss, entropy: bool, argmax: bool, out: ShardStats) -> None:
        """The statistics of one shard of the classes."""

    def backward(self, logits: Tensor, loss: Loss, coefficients: GradCoefficients, out: Gradients) -> None:
        """`out.input` receives the gradient of the logits, and may be the logits."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
