"""The ops as functions."""

from ._cross_entropy import cross_entropy
from ._divergence import linear_divergence
from ._embedding_bag import embedding_bag
from ._linear_cross_entropy import linear_cross_entropy, linear_cross_entropy_with_stats
from ._ranking import logistic_loss, ranking_loss, softmax_loss
from ._sampled import sampled_softmax_loss
from ._softmax import log_softmax, softmax
from ._token_stats import TokenStats, linear_token_stats, token_stats

__all__ = [
    "TokenStats",
    "cross_entropy",
    "embedding_bag",
    "linear_cross_entropy",
    "linear_cross_entropy_with_stats",
    "linear_divergence",
    "linear_token_stats",
    "log_softmax",
    "logistic_loss",
    "ranking_loss",
    "sampled_softmax_loss",
    "softmax",
    "softmax_loss",
    "token_stats",
]
