"""What is rounded to 8 bits, and the choices that the kernels and their emulation share.

With `x` a token's hidden state, `w` a class's row of the weight, and `G` the logits' gradient::

    logit       = (x - x0) . (w - w0)       + x0 . (w - w0)  + x . w0
    grad_input  = G @ (w - w0)              + sum(G) * w0
    grad_weight = G.T @ (x - x0)            + sum(G) * x0
                  8-bit matmuls             float32

Any centres `x0` and `w0` give the same sums, and good ones leave less to round. The centred operands are e4m3, and
`G` is e5m2, whose range keeps the rare classes. Each token's target, label smoothing and the `bf16_classes` stay out
of the 8-bit matmuls. Every scale is a power of two, so a value is rounded once however often it is rescaled.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.loss import Loss
from ..linear.spec import FREQUENT_CLASSES, Head

# A row's scale takes its largest value to between this and twice this. e4m3 ends at 448.
ROW_TOP = 128.0
LEAST_PEAK = 2.0**-60  # that of a row of zeros
LEAST_NORMAL = 2.0**-126
# A token's largest exponential in a tile is stored as at most this power of two. e5m2 ends at 1.75 times that.
TOP_EXPONENT = 15
WIDEST_GAP = 1024.0  # in powers of two. Beyond it, float32 knows too little of a gap's fraction

_SAMPLES, _REFINING_SAMPLES = 512, 4096
_STEP = 2654435761  # a prime, so that the samples do not fall on one place in each sequence
_OUTLIER_SCALE = 256 / ROW_TOP  # that of a row with a value 256 units from its column's centre


class Columns(NamedTuple):
    """Of an operand. They are bfloat16, of which an epilogue's registers hold twice as many."""

    centres: Tensor
    units: Tensor  # powers of two, near each column's spread
    inverse_units: Tensor


def power_of_two(magnitude: Tensor) -> Tensor:
    """The largest that is not above this float32. Infinity stands for NaN."""
    return (magnitude.view(torch.int32) & 0x7F800000).view(torch.float32)


def describe_columns(head: Head, classes: int, order: Tensor, count: Tensor) -> tuple[Columns, Columns]:
    """Of the hidden states, whose first `count` in `order` are live, and of the weight.

    Quantiles of a sample need no pass over the weight, and no outlier or NaN moves them.
    """
    steps = torch.arange(0, _SAMPLES * _STEP, _STEP, device=order.device)
    tokens = order.index_select(0, steps % count.clamp(min=1))
    rows = head.input.index_select(0, tokens), head.linear_weight.index_select(0, steps % classes)
    ordered = torch.stack([each.T for each in rows]).nan_to_num_(0, 0, 0).sort().values
    centres = ordered[..., _SAMPLES // 2].contiguous()
    spreads = ordered[..., -_SAMPLES // 16].float() - ordered[..., _SAMPLES // 16]
    # A column that looks constant may have a value that the sample missed.
    spreads = spreads.maximum(spreads.mean(1, keepdim=True) / 16)
    units = power_of_two(spreads.masked_fill_(spreads < LEAST_PEAK, 1)).bfloat16()
    # An error of the weight's centre is the same for every token, and the 8-bit sums would lose a share of it each.
    steps = torch.arange(0, _REFINING_SAMPLES * _STEP, _STEP, device=order.device)
    gaps, reach = head.linear_weight.index_select(0, steps % classes).sub_(centres[1]), 2 * units[1]
    centres[1] += gaps.nan_to_num_(0, 0, 0).clamp_(-reach, reach).mean(0)
    of_input, of_weight = map(Columns, centres, units, units.reciprocal())
    return of_input, of_weight


def bf16_class_count(classes: int) -> int:
    return max(1, min(FREQUENT_CLASSES, classes // 8))


def bf16_classes(loss: Loss, class_scales: Tensor) -> Tensor:
    """The ids, in order, of the most frequent targets. Rows that would crowd the others out of e4m3's range go first.

    A weight's rounding is the same for every token, so it adds up in a frequent class. There the target's term also
    cancels most of the rest, and lays the error bare.
    """
    ids = loss.target.long()
    keys = (class_scales >= _OUTLIER_SCALE) * class_scales * 2.0**40
    keys.index_add_(0, ids.clamp(0, loss.classes - 1), (ids != loss.ignore_index).float())  # exact in any order
    return keys.sort(descending=True, stable=True).indices[: bf16_class_count(loss.classes)].sort().values
