"""What the ops of the fused output layer take and return."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.options import Loss
from ..common.spec import TILE_ROWS


class Head(NamedTuple):
    """The linear ops' operands: ``logits = input @ weight.T + bias``."""

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None


class Sampled(NamedTuple):
    """What makes a head's classes sampled negatives: its logits become ``scale * input @ weight.T + bias``.

    Each row's target is its positive, which is no column. The linear passes give the gradients without the scale.
    """

    positives: Tensor  # (N,) finished logits
    scale: Tensor | None
    positive_ids: Tensor | None  # a negative with its row's positive id gets the logit -inf
    negative_ids: Tensor | None


def with_positive(loss: Loss) -> Loss:
    """A sampled head's targets name the class after its last. This is the loss that has that class."""
    return loss._replace(classes=loss.classes + 1)


class SavedLogits(NamedTuple):
    """A shard's logits, kept by forward so that backward need not multiply again. Live tokens come first.

    The kernels store `z` less the maximum of its run of `RUN` classes, as float16 if the input has 16 bits: the
    likelier a class, the more exact its entry. The plain path stores the raw logits.
    """

    values: Tensor
    maxima: Tensor | None  # a row's maxima, then its target's z. None once `values` is the logits' gradient

    @staticmethod
    def columns(classes: int) -> tuple[int, int]:
        """Rows of `values` start on a cache line, and those of `maxima` cover whole tiles of the widest GEMM."""
        return -(-classes // RUN) * RUN, -(-classes // 256) * (256 // RUN) + 1

    @staticmethod
    def row_bytes(like: Tensor, classes: int) -> int:
        values, maxima = SavedLogits.columns(classes)
        return values * like.itemsize + maxima * 4

    @staticmethod
    def empty(like: Tensor, classes: int) -> "SavedLogits":
        values, maxima = ((like.shape[0], columns) for columns in SavedLogits.columns(classes))
        return SavedLogits(like.new_empty(values), like.new_empty(maxima, dtype=torch.float32))


RUN = 64


class WeightFactors(NamedTuple):
    """A weight's gradient as ``exponentials.T @ hidden``, over the first `live` rows.

    Only the kernels make these, and leave the other rows and the padding unwritten.
    """

    exponentials: Tensor
    hidden: Tensor
    live: Tensor

    @staticmethod
    def shape(tokens: int, classes: int) -> tuple[int, int]:
        """Of `exponentials`: whole tiles of rows, each of which starts on a cache line."""
        return -(-tokens // TILE_ROWS) * TILE_ROWS, -(-classes // RUN) * RUN

    @staticmethod
    def empty(input: Tensor, classes: int) -> "WeightFactors":
        exponentials = input.new_empty(WeightFactors.shape(input.shape[0], classes))
        hidden = input.new_empty((exponentials.shape[0], input.shape[1]))
        return WeightFactors(exponentials, hidden, input.new_empty((), dtype=torch.int32))

    def block(self, classes: int) -> Tensor:
        return self.exponentials[:, :classes]
