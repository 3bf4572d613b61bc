"""What the layers of the ranking losses hand one another.

Forward fills a `Row` table. `TARGET_GRADIENT` is the positive's, and a negative's is `RATE` times a slope: its
`exp(z - SHIFT)`, its sigmoid, or whether its hinge is active.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Ranking(NamedTuple):
    """A checked request. The ops take these fields as their last arguments, in this order."""

    kind: str  # "softmax", "hinge" or "logistic"
    margin: float
    reduction: str

    def active_bits(self, negatives: Tensor, wanted: bool) -> Tensor | None:
        """Room for a bit for each hinge, which backward reads in place of the scores."""
        rows, columns = negatives.shape
        is_needed = wanted and self.kind == "hinge"
        return negatives.new_empty((rows, (columns + 7) // 8), dtype=torch.uint8) if is_needed else None


RANKING_SCHEMA = "str kind, float margin, str reduction"
