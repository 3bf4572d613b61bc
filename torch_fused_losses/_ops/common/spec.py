"""The tables and groups that every loss shares::

logits --(a pass over the classes)--> `Partial` --(the objective)--> `Row` --(backward)--> `Gradients`
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.autograd import Needs
from .dtypes import statistics_dtype
from .loss import Loss


class Partial(IntEnum):
    """The fields of the ``(fields, splits, N)`` table of partial statistics.

    A split covers some of a row's classes, with ``c = z - shift``. The first four fields leave out the target id,
    so that a confident row's ``1 - p`` is a sum and not a difference.
    """

    SUM_EXP = 0  # sum of exp(c)
    MAX = 1  # maximum of z
    MOMENT = 2  # sum of c * exp(c)
    ARGMAX = 3  # where MAX is, as the bits of an integer
    MASS = 4  # sum of q, the soft label: what smoothing or a probability target gives each class
    DOT = 5  # sum of q * c


def partial_fields(loss: Loss, extras: bool = False) -> int:
    return 1 + (Partial.DOT if loss.has_soft_label else Partial.ARGMAX if extras else Partial.MAX).value


class Row(IntEnum):
    """The fields of the ``(len(Row), N)`` table that forward fills. An ignored row is all zeros.

    With ``q`` the soft label, a row's gradient is ``RATE * exp(z - SHIFT) - SAMPLE_WEIGHT * q`` at every
    class but the target id, and ``TARGET_GRADIENT`` there.
    """

    SHIFT = 0
    RATE = 1
    TARGET_GRADIENT = 2
    SAMPLE_WEIGHT = 3
    LOG_SUM = 4  # log-sum-exp less SHIFT: adding the two early would lose the loss of huge logits
    LOSS = 5  # before the sample weight
    TARGET_WEIGHT = 6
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


class Stats(NamedTuple):
    """The differentiable statistics of each token."""

    log_prob: Tensor  # (N,), or (N, K) for K ids a token
    lse: Tensor
    entropy: Tensor  # empty unless it was asked for

    def present(self, with_entropy: bool) -> tuple[Tensor, ...]:
        return self if with_entropy else (self.log_prob, self.lse)


class GradCoefficients(NamedTuple):
    """What backward rebuilds the logits' gradient from: each row's as in `Row`, times ``grad_output / divisor``.

    The other fields serve the per-token statistics, and already include their upstream gradients.
    """

    rows: Tensor  # the fields up to LOG_SUM are enough
    grad_output: Tensor  # 0-d or (N,)
    divisor: Tensor
    entropy_rate: Tensor | None = None  # (N,): the entropy's gradient adds `entropy_rate * (z - SHIFT)` to the rate
    ids: Tensor | None = None  # (N, K): the columns at which the finished gradient is `entries`
    entries: Tensor | None = None


# The exponential of less is zero even in float64. Stopping here keeps `c * exp(c)` from becoming `-inf * 0`.
LEAST_EXPONENT = -1000.0
TILE_ROWS = 128  # every matmul tile's height, so token buffers are padded once for all of them


class Wanted(NamedTuple):
    """Which of the `Gradients` a pass computes. For logits in memory, they are the input."""

    grad_input: bool = False
    grad_weight: bool = False
    grad_bias: bool = False
    grad_target: bool = False
    grad_scale: bool = False

    @staticmethod
    def of_head(needs: Needs) -> "Wanted":
        return Wanted(needs["input"], needs["linear_weight"], needs["linear_bias"])

    @staticmethod
    def of(needs: Needs) -> "Wanted":
        """For an op that takes a head and a loss."""
        return Wanted(
            needs["input"], needs["linear_weight"], needs["linear_bias"], needs["target"], needs["logit_scale"]
        )


class OptionGradients(NamedTuple):
    """Those of a probability target and of the scale, which only a pass over the logits can compute."""

    target: Tensor | None = None
    logit_scale: Tensor | None = None


class Gradients(NamedTuple):
    """Buffers for a pass to fill; ``None`` where the gradient is not wanted."""

    input: Tensor | None = None
    linear_weight: Tensor | None = None
    linear_bias: Tensor | None = None
    target: Tensor | None = None
    logit_scale: Tensor | None = None


class ShardStats(NamedTuple):
    """What one shard tells the others about each row."""

    partials: Tensor  # (fields, N): a `Partial` table with one split
    target_logits: Tensor  # z at the target id; zero where another shard has it

    @staticmethod
    def empty(like: Tensor, tokens: int, loss: Loss, extras: bool) -> "ShardStats":
        partials = like.new_empty((partial_fields(loss, extras), tokens), dtype=statistics_dtype(like))
        return ShardStats(partials, partials.new_empty(tokens))


def argmax_buffer(like: Tensor, tokens: int, wanted: bool) -> Tensor | None:
    return like.new_empty(tokens, dtype=torch.int64) if wanted else None


def or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if tensor is None else tensor
