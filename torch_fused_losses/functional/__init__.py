"""The losses as functions."""

from ._cross_entropy import cross_entropy
from ._linear_cross_entropy import TokenStats, linear_cross_entropy, linear_cross_entropy_with_stats

__all__ = ["TokenStats", "cross_entropy", "linear_cross_entropy", "linear_cross_entropy_with_stats"]
