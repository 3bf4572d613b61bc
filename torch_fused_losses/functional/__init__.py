"""The ops as functions."""

from ._cross_entropy import cross_entropy
from ._embedding_bag import embedding_bag
from ._linear_cross_entropy import linear_cross_entropy, linear_cross_entropy_with_stats
from ._token_stats import TokenStats, linear_token_stats, token_stats

__all__ = [
    "TokenStats",
    "cross_entropy",
    "embedding_bag",
    "linear_cross_entropy",
    "linear_cross_entropy_with_stats",
    "linear_token_stats",
    "token_stats",
]
