"""What the ops of the ranking losses take and return.

Forward fills a `Row` table. `TARGET_GRADIENT` is the positive's, and a negative's is `RATE` times a slope: its
`exp(z - SHIFT)`, its sigmoid, or whether its hinge is active.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.spec import Strided
from ..common.loss import Loss
from ..common.spec import Forward, GradCoefficients, Wanted
from ..linear.spec import Head, HeadGradients, Sampled


class Ranking(NamedTuple):
    """The checked options."""

    kind: str  # "softmax", "hinge" or "logistic"
    margin: float
    reduction: str

    def active_bits(self, negatives: Tensor, wanted: bool) -> Tensor | None:
        """Room for a bit for each hinge, which backward reads in place of the scores."""
        rows, columns = negatives.shape
        is_needed = wanted and self.kind == "hinge"
        return negatives.new_empty((rows, (columns + 7) // 8), dtype=torch.uint8) if is_needed else None


class RankingArgs(NamedTuple):
    negatives: Strided
    positives: Tensor
    weight: Tensor | None
    trains_negatives: bool
    request: Ranking


class RankingResults(NamedTuple):
    forward: Forward
    bits: Tensor | None


class ScoreLayout(NamedTuple):
    """What backward must know of the scores, which it may not have."""

    width: int
    negative_dtype: torch.dtype
    positive_dtype: torch.dtype


class BackwardArgs(NamedTuple):
    rows: Tensor
    grad_output: Tensor
    divisor: Tensor
    source: Strided  # the negatives, or the hinges' bits
    layout: ScoreLayout
    request: Ranking


class ScoreGradients(NamedTuple):
    negatives: Tensor
    positives: Tensor


class SampledArgs(NamedTuple):
    head: Head
    workspace_bytes: int
    wanted: Wanted  # which of the head's gradients this op computes
    learns_scale: bool
    sampled: Sampled
    loss: Loss


class SampledResults(NamedTuple):
    forward: Forward
    gradients: HeadGradients  # of the summed loss


class SampledBackwardArgs(NamedTuple):
    call: SampledArgs
    coefficients: GradCoefficients
