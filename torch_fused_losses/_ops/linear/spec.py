"""What the ops of the fused output layer take and return."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..._runtime.spec import Strided
from ..common.loss import Loss
from ..common.spec import TILE_ROWS, Forward, GradCoefficients, OptionGradients, Wanted
from ..token_stats.spec import StatsRequest, StatsResults


class Head(NamedTuple):
    """The output layer, with an (N, D) input: ``logits = input @ linear_weight.T + linear_bias``."""

    input: Strided
    linear_weight: Strided
    linear_bias: Tensor | None

    def detach(self) -> "Head":
        bias = None if self.linear_bias is None else self.linear_bias.detach()
        return Head(self.input.detach(), self.linear_weight.detach(), bias)

    def flops(self, wanted: Wanted, with_logits: bool) -> int:
        """Those of the unfused matmuls, so that a model's count and utilisation stay the same when its loss is fused.

        Logits that backward recomputes are not counted. Ignored tokens are, since only the device knows their number.
        """
        (tokens, hidden), (classes, _) = self.input.shape, self.linear_weight.shape
        return (with_logits + wanted.grad_input + wanted.grad_weight) * 2 * tokens * hidden * classes


class HeadGradients(NamedTuple):
    input: Tensor | None = None
    linear_weight: Tensor | None = None
    linear_bias: Tensor | None = None

    def by_name(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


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
    """A shard's logits, saved by forward so that backward need not multiply again. Live tokens come first.

    The kernels store `z` less the maximum of its run of `RUN` classes, as float16 if the input has 16 bits: the
    likelier a class, the more exact its entry. The fallback stores the raw logits.
    """

    values: Tensor
    maxima: Tensor | None  # a row's maxima, then its target's z. None once `values` is the logits' gradient

    @staticmethod
    def columns(classes: int) -> tuple[int, int]:
        """Rows of `values` start on a cache line, and those of `maxima` cover whole tiles of the widest matmul."""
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
    """A weight's gradient as ``exponentials.T @ hidden``, over the first `live` rows. The rest may hold anything."""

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


# How a weight's gradient that forward computes waits for backward to scale it:
# - "narrow": in the weight's dtype;
# - "wide": as the float32 sum over several chunks, which saves a pass over it;
# - "factors": as `WeightFactors`, which saves two passes and a copy.
WeightForm = Literal["narrow", "wide", "factors"]


class LinearArgs(NamedTuple):
    head: Head
    workspace_bytes: int
    in_forward: Wanted  # this and the form are the `Schedule`'s
    weight_form: WeightForm
    entropy: bool
    argmax: bool
    loss: Loss


class LinearResults(NamedTuple):
    forward: Forward
    argmax: Tensor
    gradients: HeadGradients  # of the summed loss
    factors: WeightFactors | None


class BackwardArgs(NamedTuple):
    head: Head
    workspace_bytes: int
    wanted: Wanted
    coefficients: GradCoefficients
    loss: Loss
    saved_logits: SavedLogits | None = None  # without them, the logits are recomputed


class BackwardResults(NamedTuple):
    head: HeadGradients
    options: OptionGradients


class RescaleArgs(NamedTuple):
    gradient: Tensor
    grad_output: Tensor  # 0-d, or one for each row
    divisor: Tensor
    dtype: torch.dtype  # the result's


class MultiplyArgs(NamedTuple):
    factors: WeightFactors
    grad_output: Tensor
    divisor: Tensor
    weight_rows: int
    classes: int  # the rows past these are padding


class GatherArgs(NamedTuple):
    head: Head
    workspace_bytes: int
    loss: Loss


class LinearStatsArgs(NamedTuple):
    head: Head
    workspace_bytes: int
    grad_input_in_forward: bool
    request: StatsRequest


class LinearStatsResults(NamedTuple):
    results: StatsResults
    grad_input: Tensor | None  # of each token's negated log-prob
