"""What the layers hand one another: the loss that was asked for, and what forward keeps of each row."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor


class Loss(NamedTuple):
    """A checked request. Every op takes these fields as its last arguments, in this order."""

    target: Tensor  # class ids shaped like the rows, or probabilities shaped like the logits
    weight: Tensor | None
    sample_weight: Tensor | None
    logit_scale: Tensor | None
    inverse_temperature: Tensor | None  # (N,): multiplies the capped logits. It is one at ignored tokens
    softcap: float | None
    ignore_index: int
    classes: int  # columns past this are padding
    label_smoothing: float
    z_loss: float
    reduction: str

    @property
    def ids(self) -> Tensor | None:
        return None if self.target.is_floating_point() else self.target

    @property
    def probabilities(self) -> Tensor | None:
        return self.target if self.target.is_floating_point() else None

    @property
    def is_spread(self) -> bool:
        """Whether classes other than the target id get a share of the label."""
        return self.label_smoothing > 0 or self.target.is_floating_point()

    def contiguous(self) -> "Loss":
        if self.weight is None and self.sample_weight is None and self.target.is_contiguous():
            return self
        return self._replace(
            target=self.target.contiguous(),
            weight=None if self.weight is None else self.weight.contiguous(),
            sample_weight=None if self.sample_weight is None else self.sample_weight.contiguous(),
        )


LOSS_SCHEMA = (
    "Tensor target, Tensor? weight, Tensor? sample_weight, Tensor? logit_scale, Tensor? inverse_temperature, "
    "float? softcap, SymInt ignore_index, SymInt classes, float label_smoothing, float z_loss, str reduction"
)


class Partial(IntEnum):
    """The fields of the ``(fields, splits, N)`` table of partial statistics.

    A split covers some of a row's classes, with ``c = z - shift``. The first four fields leave out the target id,
    so that a confident row's ``1 - p`` is a sum and not a difference.
    """

    TOTAL = 0  # sum of exp(c)
    PEAK = 1  # maximum of z
    MOMENT = 2  # sum of c * exp(c)
    ARGMAX = 3  # where PEAK is, as the bits of an integer
    MASS = 4  # sum of q, the label's spread part
    DOT = 5  # sum of q * c


def partial_fields(loss: Loss, extras: bool = False) -> int:
    return 1 + (Partial.DOT if loss.is_spread else Partial.ARGMAX if extras else Partial.PEAK).value


class Row(IntEnum):
    """The fields of the ``(len(Row), N)`` table that forward fills. An ignored row is all zeros.

    With ``q`` the label's spread part, a row's gradient is ``RATE * exp(z - SHIFT) - SAMPLE_WEIGHT * q`` at every
    class but the target id, and ``TARGET_GRADIENT`` there.
    """

    SHIFT = 0
    RATE = 1
    TARGET_GRADIENT = 2
    SAMPLE_WEIGHT = 3
    LOG_SUM = 4  # log-sum-exp less SHIFT: adding the two early would lose the loss of huge logits
    LOSS = 5  # before the sample weight
    CLASS_WEIGHT = 6
    LOG_PROB = 7
    ENTROPY = 8


class Forward(NamedTuple):
    """What a forward pass returns."""

    value: Tensor  # the loss: 0-d, or (N,) when unreduced
    divisor: Tensor  # what the sum was divided by; 1 unless the reduction is the mean
    rows: Tensor

    @staticmethod
    def empty(like: Tensor, tokens: int, reduction: str) -> "Forward":
        dtype = statistics_dtype(like)
        return Forward(
            like.new_empty((tokens,) if reduction == "none" else (), dtype=dtype),
            like.new_empty((), dtype=dtype),
            like.new_empty((len(Row), tokens), dtype=dtype),
        )


class Chosen(NamedTuple):
    """K ids a token, each field (N, K). A masked id is replaced by the token's target.

    That target is the likeliest id. No other can hold most of the probability, so it alone needs the loss's care with
    ``1 - p``, and the others' log-probs are its own plus their gaps.
    """

    ids: Tensor
    logits: Tensor  # raw
    gaps: Tensor  # z less the target's, both rounded alike


class Upstream(NamedTuple):
    """The gradient of each per-token statistic; ``None`` where it gets none."""

    log_prob: Tensor | None  # (N,) or (N, K)
    lse: Tensor | None
    entropy: Tensor | None


class Pullback(NamedTuple):
    """What backward rebuilds the logits' gradient from: each row's as in `Row`, times ``upstream / divisor``.

    The other fields serve the per-token statistics, and already include their upstream gradients.
    """

    rows: Tensor  # the fields up to LOG_SUM are enough
    upstream: Tensor  # 0-d or (N,)
    divisor: Tensor
    slope: Tensor | None = None  # (N,): adds `slope * (z - SHIFT)` to the rate, for the entropy
    ids: Tensor | None = None  # (N, K): the columns at which the finished gradient is `entries`
    entries: Tensor | None = None


PULLBACK_SCHEMA = "Tensor rows, Tensor upstream, Tensor divisor, Tensor? slope, Tensor? ids, Tensor? entries"

# The exponential of less is zero even in float64. Stopping here keeps `c * exp(c)` from becoming `-inf * 0`.
LEAST_EXPONENT = -1000.0


class Head(NamedTuple):
    """The linear ops' operands: ``logits = input @ weight.T + bias``."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None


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


class Kept(NamedTuple):
    """A shard's logits, kept by forward so that backward need not multiply again. Live tokens come first.

    The kernels store `z` less the maximum of its run of `RUN` classes, as float16 if the input has 16 bits: the
    likelier a class, the more exact its entry. The plain path stores the raw logits.
    """

    values: Tensor
    peaks: Tensor | None  # a row's maxima, then its target's z. None once `values` is the logits' gradient

    @staticmethod
    def columns(classes: int) -> tuple[int, int]:
        """Rows of `values` start on a cache line, and those of `peaks` cover whole tiles of the widest GEMM."""
        return -(-classes // RUN) * RUN, -(-classes // 256) * (256 // RUN) + 1

    @staticmethod
    def row_bytes(like: Tensor, classes: int) -> int:
        values, peaks = Kept.columns(classes)
        return values * like.itemsize + peaks * 4

    @staticmethod
    def empty(like: Tensor, classes: int) -> "Kept":
        values, peaks = ((like.shape[0], columns) for columns in Kept.columns(classes))
        return Kept(like.new_empty(values), like.new_empty(peaks, dtype=torch.float32))


RUN = 64
TILE_ROWS = 128  # every GEMM tile's height, so token buffers are padded once for all of them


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


class Gradients(NamedTuple):
    """Buffers for a pass to fill; ``None`` where the gradient is not wanted."""

    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    target: Tensor | None = None
    logit_scale: Tensor | None = None


class Summary(NamedTuple):
    """What one shard tells the others about each row."""

    partials: Tensor  # (fields, N): a `Partial` table with one split
    target_logits: Tensor  # z at the target id; zero where another shard has it

    @staticmethod
    def empty(like: Tensor, tokens: int, loss: Loss, extras: bool) -> "Summary":
        partials = like.new_empty((partial_fields(loss, extras), tokens), dtype=statistics_dtype(like))
        return Summary(partials, partials.new_empty(tokens))


def as_integers(statistics: Tensor) -> Tensor:
    """The same bits."""
    return statistics.view(torch.int64 if statistics.dtype == torch.float64 else torch.int32)


def statistics_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32
