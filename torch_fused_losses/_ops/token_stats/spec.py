"""What the ops of the per-token statistics take and return."""

from typing import NamedTuple

from torch import Tensor

from ..._runtime.spec import Strided
from ..common.loss import Loss
from ..common.spec import Stats


class Gathered(NamedTuple):
    """K ids a token, each field (N, K). A masked id is replaced by the token's target.

    That target is the likeliest id. No other can hold most of the probability, so it alone needs the loss's care with
    ``1 - p``, and the others' log-probs are its own plus their gaps.
    """

    ids: Tensor
    raw_logits: Tensor
    gaps: Tensor  # z less the target's, both rounded alike


class PickArgs(NamedTuple):
    raw_logits: Tensor  # those of the loss's (N, K) target
    loss: Loss


class PickedTargets(NamedTuple):
    target: Tensor  # (N,)
    gathered: Gathered


class StatsRequest(NamedTuple):
    gathered: Gathered | None  # None for one id a token
    entropy: bool
    argmax: bool
    loss: Loss  # unreduced, with one target a token

    @property
    def gaps(self) -> Tensor | None:
        return None if self.gathered is None else self.gathered.gaps


class TokenStatsArgs(NamedTuple):
    logits: Strided
    request: StatsRequest


class StatsResults(NamedTuple):
    stats: Stats
    divisor: Tensor  # one
    rows: Tensor
    argmax: Tensor


class GradStats(NamedTuple):
    """The gradient of each of the `Stats`, or None where it gets none."""

    log_prob: Tensor | None
    lse: Tensor | None
    entropy: Tensor | None


class CoefficientArgs(NamedTuple):
    rows: Tensor
    needs_grad_scale: bool
    grad_output: GradStats
    gathered: Gathered | None
    loss: Loss


class CoefficientResults(NamedTuple):
    """The first three become fields of a `GradCoefficients`."""

    rows: Tensor
    entropy_rate: Tensor | None
    entries: Tensor | None
    grad_scale: Tensor | None  # what the K ids add to each row's share of the scale's gradient
