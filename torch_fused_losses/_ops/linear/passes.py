"""The passes of the fused head, which the kernels and the fallback both implement."""

from typing import Protocol

from torch import Tensor

from ..._runtime.runner import Implementations
from ..common.loss import Loss
from ..common.spec import Forward, GradCoefficients, Gradients, ShardStats
from . import fallback
from .spec import NO_DIAGNOSTICS, Diagnostics, Head, Sampled, SavedLogits, WeightFactors


class Passes(Protocol):
    def forward(
        self,
        head: Head,
        loss: Loss,
        entropy: bool,
        argmax: Tensor | None,
        workspace_bytes: int,
        sampled: Sampled | None = None,
        saved_logits: SavedLogits | None = None,
        diagnostics: Diagnostics = NO_DIAGNOSTICS,
    ) -> Forward:
        """The loss and the `Row` table, from one matmul. It fills any `saved_logits` and `diagnostics`."""

    def forward_with_gradients(
        self,
        head: Head,
        loss: Loss,
        entropy: bool,
        argmax: Tensor | None,
        workspace_bytes: int,
        out: Gradients,
        sampled: Sampled | None = None,
        weight_factors: WeightFactors | None = None,
        averages: bool = False,
        diagnostics: Diagnostics = NO_DIAGNOSTICS,
    ) -> Forward:
        """As `forward`, and the gradients of the tokens' sum, or with `averages` of their mean.

        `weight_factors` stand in for that of the weight.
        """

    def rescale(self, gradient: Tensor, grad_output: Tensor, divisor: Tensor | None, out: Tensor) -> None:
        """Finish a gradient of `forward_with_gradients`: `gradient * grad_output / divisor`. `out` may be it."""

    def multiply_factors(self, factors: WeightFactors, scale: Tensor, out: Tensor) -> None:
        """As `rescale`, for a gradient that is still in factors."""

    def backward(
        self,
        head: Head,
        loss: Loss,
        coefficients: GradCoefficients,
        saved_logits: SavedLogits | None,
        workspace_bytes: int,
        out: Gradients,
        needs_grad_input: bool,
        sampled: Sampled | None = None,
    ) -> Tensor | None:
        """From saved or recomputed logits. It returns the gradient of the input, and allocates it unless `out` has."""

    def shard_stats(
        self,
        head: Head,
        loss: Loss,
        entropy: bool,
        argmax: bool,
        workspace_bytes: int,
        out: ShardStats,
        saved_logits: SavedLogits | None,
    ) -> None:
        """The statistics of one shard of the classes. It fills any `saved_logits`."""

    def grad_saved_logits(
        self, head: Head, loss: Loss, coefficients: GradCoefficients, saved_logits: SavedLogits, out: Tensor
    ) -> None:
        """The gradient of all saved logits, laid out like them. `out` may be their `values`."""

    def gathered_logits(self, head: Head, loss: Loss, workspace_bytes: int, out: Tensor) -> None:
        """The raw logits of the K ids of each token."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
