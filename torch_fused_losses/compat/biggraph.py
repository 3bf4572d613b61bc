"""The loss functions of PyTorch-BigGraph. Only `register` needs it installed."""

from typing import Any

import torch
from torch import Tensor

from ..functional import logistic_loss, ranking_loss, softmax_loss
from ..functional._ranking import check_scores

__all__ = ["LogisticLossFunction", "RankingLossFunction", "SoftmaxLossFunction", "register"]


class _LossFunction(torch.nn.Module):
    _is_zero_when_empty = True  # then BigGraph returns a new leaf, on which backward works whatever the inputs

    def __init__(self, **unused: Any) -> None:
        """BigGraph's trainers pass every loss the margin."""
        super().__init__()

    def forward(self, pos_scores: Tensor, neg_scores: Tensor, weight: Tensor | None = None) -> Tensor:
        """The weighted sum over the rows of `(P,)` and `(P, N)` scores."""
        try:
            check_scores(pos_scores, neg_scores, weight)
        except ValueError as error:
            raise TypeError(str(error)) from None
        if self._is_zero_when_empty and neg_scores.numel() == 0 and not torch.compiler.is_compiling():
            return torch.zeros((), device=pos_scores.device, dtype=torch.float32, requires_grad=True)
        return self._loss(pos_scores, neg_scores, weight)

    def _loss(self, pos_scores: Tensor, neg_scores: Tensor, weight: Tensor | None) -> Tensor:
        raise NotImplementedError


class SoftmaxLossFunction(_LossFunction):
    """`softmax_loss` as a module."""

    def _loss(self, pos_scores: Tensor, neg_scores: Tensor, weight: Tensor | None) -> Tensor:
        return softmax_loss(pos_scores, neg_scores, weight)


class RankingLossFunction(_LossFunction):
    """`ranking_loss` as a module."""

    def __init__(self, *, margin: float, **unused: Any) -> None:
        super().__init__()
        self.margin = margin

    def _loss(self, pos_scores: Tensor, neg_scores: Tensor, weight: Tensor | None) -> Tensor:
        return ranking_loss(pos_scores, neg_scores, weight, margin=self.margin)


class LogisticLossFunction(_LossFunction):
    """`logistic_loss` as a module."""

    _is_zero_when_empty = False

    def _loss(self, pos_scores: Tensor, neg_scores: Tensor, weight: Tensor | None) -> Tensor:
        return logistic_loss(pos_scores, neg_scores, weight)


def register() -> None:
    """Add "fused_softmax", "fused_ranking" and "fused_logistic" to what a BigGraph config's `loss_fn` may name.

    Calling it again does nothing.
    """
    from torchbiggraph.losses import LOSS_FUNCTIONS, AbstractLossFunction

    classes = {"softmax": SoftmaxLossFunction, "ranking": RankingLossFunction, "logistic": LogisticLossFunction}
    for name, loss in classes.items():
        # A virtual subclass, so that a subprocess can unpickle it without this call.
        LOSS_FUNCTIONS.register(f"fused_{name}", AbstractLossFunction.register(loss))
