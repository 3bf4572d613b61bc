"""Losses that rank each positive's score above those of its negatives."""

from functools import partial

import torch
from torch import Tensor

from .._ops.common.options import check_reduction, checked_row_weight
from .._ops.ranking.ops import ranking
from .._ops.ranking.spec import Ranking, RankingArgs
from .._runtime.checks import check_number, check_tensor
from ._public_ops import public_op


def softmax_loss(
    pos_scores: Tensor, neg_scores: Tensor, weight: Tensor | None = None, *, reduction: str = "sum"
) -> Tensor:
    """For each row, `logsumexp(pos, *negs) - pos`.

    Args:
        pos_scores: `(P,)`.
        neg_scores: `(P, N)`, with any strides.
        weight: `(P,)`. Multiplies each row's loss, and its share of the mean's divisor. It may be learned.
        reduction: "sum", "mean" or "none".
    """
    run = torch.ops.fused_losses.softmax_loss if torch.compiler.is_compiling() else _softmax_loss
    return run(pos_scores, neg_scores, weight, reduction=reduction)


def ranking_loss(
    pos_scores: Tensor, neg_scores: Tensor, weight: Tensor | None = None, *, margin: float, reduction: str = "sum"
) -> Tensor:
    """For each row, the sum over its negatives of `max(0, margin - pos + neg)`. The rest is as in `softmax_loss`."""
    run = torch.ops.fused_losses.ranking_loss if torch.compiler.is_compiling() else _ranking_loss
    return run(pos_scores, neg_scores, weight, margin=margin, reduction=reduction)


def logistic_loss(
    pos_scores: Tensor, neg_scores: Tensor, weight: Tensor | None = None, *, reduction: str = "sum"
) -> Tensor:
    """For each row, `softplus(-pos)` plus the mean of `softplus(neg)`. The rest is as in `softmax_loss`."""
    run = torch.ops.fused_losses.logistic_loss if torch.compiler.is_compiling() else _logistic_loss
    return run(pos_scores, neg_scores, weight, reduction=reduction)


def check_scores(pos_scores: Tensor, neg_scores: Tensor, weight: Tensor | None) -> Tensor | None:
    """Returns the weight as floats."""
    check_tensor("pos_scores", pos_scores)
    check_tensor("neg_scores", neg_scores, pos_scores)
    if pos_scores.dim() != 1:
        raise ValueError(f"pos_scores must have shape (P,), got {tuple(pos_scores.shape)}")
    if neg_scores.dim() != 2 or neg_scores.shape[0] != pos_scores.shape[0]:
        raise ValueError(f"neg_scores must have shape ({pos_scores.shape[0]}, N), got {tuple(neg_scores.shape)}")
    if (pos_scores.dtype == torch.float64) != (neg_scores.dtype == torch.float64):
        raise TypeError(f"neg_scores is {neg_scores.dtype} and pos_scores is {pos_scores.dtype}; cast one")
    return checked_row_weight("weight", weight, pos_scores, pos_scores.shape)


def _run(
    kind: str,
    pos_scores: Tensor,
    neg_scores: Tensor,
    weight: Tensor | None = None,
    *,
    margin: float = 0.0,
    reduction: str = "sum",
) -> Tensor:
    weight, margin = check_scores(pos_scores, neg_scores, weight), check_number("margin", margin)
    check_reduction(reduction)
    trains = torch.is_grad_enabled() and neg_scores.requires_grad
    return ranking(RankingArgs(neg_scores, pos_scores, weight, trains, Ranking(kind, margin, reduction))).forward.value


_softmax_loss, _ranking_loss, _logistic_loss = (partial(_run, kind) for kind in ("softmax", "hinge", "logistic"))

_SCHEMA = "(Tensor pos_scores, Tensor neg_scores, Tensor? weight=None, *, {}str reduction='sum') -> Tensor"
public_op("softmax_loss", _SCHEMA.format(""), _softmax_loss)
public_op("ranking_loss", _SCHEMA.format("float margin, "), _ranking_loss)
public_op("logistic_loss", _SCHEMA.format(""), _logistic_loss)
