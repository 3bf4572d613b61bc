"""What the per-token statistics take and return."""

from typing import NamedTuple

from torch import Tensor


class Gathered(NamedTuple):
    """K ids a token, each field (N, K). A masked id is replaced by the token's target.

    That target is the likeliest id. No other can hold most of the probability, so it alone needs the loss's care with
    ``1 - p``, and the others' log-probs are its own plus their gaps.
    """

    ids: Tensor
    logits: Tensor  # raw
    gaps: Tensor  # z less the target's, both rounded alike


class GradStats(NamedTuple):
    """The gradient of each per-token statistic; ``None`` where it gets none."""

    log_prob: Tensor | None  # (N,) or (N, K)
    lse: Tensor | None
    entropy: Tensor | None
