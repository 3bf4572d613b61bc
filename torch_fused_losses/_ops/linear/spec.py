"""What the ops of the fused output layer take and return."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._runtime.sizes import sym_max, sym_min
from ..._runtime.spec import Mutated, Strided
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
    """The logits, saved by forward so that backward need not multiply again. Live tokens come first.

    The kernels store `z` less the maximum of its `span` of classes, as float16 if the input has 16 bits: the likelier
    a class, the more exact its entry. The fallback stores the raw logits.
    """

    values: Tensor
    maxima: Tensor | None  # a row's maxima, then its target's z. None once `values` is the logits' gradient

    @staticmethod
    def span(like: Tensor) -> int:
        """No tile of the logits' matmul is narrower."""
        return 256 // like.itemsize

    @staticmethod
    def columns(like: Tensor, classes: int) -> tuple[int, int]:
        """Rows of `values` start on a cache line, and those of `maxima` cover whole tiles of the widest matmul."""
        return -(-classes // RUN) * RUN, -(-classes // 256) * (256 // SavedLogits.span(like)) + 1

    @staticmethod
    def row_bytes(like: Tensor, classes: int) -> int:
        values, maxima = SavedLogits.columns(like, classes)
        return values * like.itemsize + maxima * 4

    @staticmethod
    def empty(like: Tensor, classes: int, rows: int | None = None) -> "SavedLogits":
        values, maxima = (
            (like.shape[0] if rows is None else rows, columns) for columns in SavedLogits.columns(like, classes)
        )
        return SavedLogits(like.new_empty(values), like.new_empty(maxima, dtype=torch.float32))

    @staticmethod
    def if_they_fit(like: Tensor, classes: int, most: int) -> "SavedLogits | None":
        """For more than the `most` tokens, a stub. Its size is arithmetic, so that one graph serves all counts.

        A stub has two rows, since PyTorch puts a guard on any size that may be zero or one.
        """
        if statically_known_true(most == 0):
            return None
        tokens = like.shape[0]
        fits = sym_max(0, sym_min(1, most + 1 - tokens))
        return SavedLogits.empty(like, classes, sym_max(sym_min(2, tokens), tokens * fits))

    def unless_stub(self, head: Head) -> "SavedLogits | None":
        return self if len(self.values) == len(head.input) else None


class Diagnostics(NamedTuple):
    """Statistics of each token that trainers log, without gradients. Each is (N,), or None if it is not wanted."""

    mean_logit: Tensor | None = None  # of `z`, over the classes
    log_sum_squares: Tensor | None = None  # the log of the sum of the squared probabilities


NO_DIAGNOSTICS = Diagnostics()

RUN = 64
REST_BYTES = 32 * 2**20  # what a call may take beyond its workspace, its gradients and a few numbers for each token

# For a weight's gradient that is summed in 16 bits. Over a few chunks its error stays within twice eager's as it is.
# Over the most, that of the rows that no target names nears one unit in the last place.
FEW_CHUNKS, MOST_CHUNKS = 3, 48
FREQUENT_CLASSES = 1024  # whose rows are computed again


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


# What backward may do to `SavedLogits`. To keep within the workspace it turns them into their gradient in place:
# - "read": nothing, since other ops read them too;
# - "overwrite": no backward follows;
# - "refill after": one may, so forward's matmul runs again;
# - "refill before": an equal call, which a compiler has merged with this one, has overwritten them.
SavedLogitsUse = Literal["read", "overwrite", "refill after", "refill before"]


class LinearArgs(NamedTuple):
    head: Head
    workspace_bytes: int
    in_forward: Wanted  # this and the next two are the `Schedule`'s
    in_factors: bool
    most_saved: int
    entropy: bool
    argmax: bool
    loss: Loss


class LinearResults(NamedTuple):
    forward: Forward
    argmax: Tensor
    gradients: HeadGradients  # of the summed loss, or of the mean where that `averages` the tokens
    factors: WeightFactors | None
    saved_logits: SavedLogits | None


def averages(loss: Loss) -> bool:
    """Whether the mean's divisor is the number of live tokens, which forward knows from the start."""
    return loss.reduction == "mean" and loss.class_weight is None and loss.sample_weight is None


class BackwardArgs(NamedTuple):
    head: Head
    workspace_bytes: int
    wanted: Wanted
    coefficients: GradCoefficients
    loss: Loss
    saved_logits: SavedLogits | None = None  # without them, the logits are recomputed
    use: SavedLogitsUse = "read"


class BackwardResults(NamedTuple):
    head: HeadGradients
    options: OptionGradients


class RescaleArgs(NamedTuple):
    gradient: Tensor
    grad_output: Tensor  # 0-d, or one for each row
    divisor: Tensor | None
    dtype: torch.dtype  # the result's


class ScaleArgs(NamedTuple):
    grad_output: Tensor
    divisor: Tensor | None
    grad_input: Mutated | None
    grad_weight: Mutated | None
    grad_bias: Mutated | None


class MultiplyArgs(NamedTuple):
    factors: WeightFactors
    scale: Tensor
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
    most_saved: int
    request: StatsRequest


class LinearStatsResults(NamedTuple):
    results: StatsResults
    grad_input: Tensor | None  # of each token's negated log-prob
    saved_logits: SavedLogits | None


class DiagnosticsArgs(NamedTuple):
    stats: LinearStatsArgs
    mean_logit: bool
    log_sum_squares: bool


class DiagnosticsResults(NamedTuple):
    stats: LinearStatsResults
    diagnostics: Diagnostics
