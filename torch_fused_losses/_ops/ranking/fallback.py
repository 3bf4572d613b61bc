"""The ranking losses, a chunk of rows at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.dtypes import statistics_dtype
from ..common.objective import reduce_rows, shift_for
from ..common.slices import row_slices
from ..common.spec import Forward, GradCoefficients, Row
from .spec import Ranking


def _bit_values(like: Tensor) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=like.device)


def _softplus(x: Tensor) -> Tensor:
    return x.abs().neg_().exp_().log1p_().add_(x.clamp(min=0))


def _softmax(positives: Tensor, negatives: Tensor) -> dict[Row, Tensor]:
    shift = shift_for(positives.maximum(negatives.amax(1)) if negatives.shape[1] else positives)
    centred, others = positives - shift, (negatives - shift[:, None]).exp_().sum(1)
    total = others + centred.exp()
    loss = torch.where(centred == 0, others.log1p(), total.log()) - centred
    return {Row.SHIFT: shift, Row.RATE: 1 / total, Row.TARGET_GRADIENT: -others / total, Row.LOSS: loss}


def _hinge(positives: Tensor, negatives: Tensor, margin: float, bits: Tensor | None) -> dict[Row, Tensor]:
    violations = (negatives - positives[:, None]).add_(margin)
    active = violations >= 0
    if bits is not None:
        padded = F.pad(active, (0, -active.shape[1] % 8)).view(*bits.shape, 8)
        bits.copy_((padded * _bit_values(bits)).sum(2, dtype=torch.uint8))
    loss = violations.clamp_(min=0).sum(1)
    return {Row.RATE: torch.ones_like(loss), Row.TARGET_GRADIENT: -active.sum(1), Row.LOSS: loss}


def _logistic(positives: Tensor, negatives: Tensor) -> dict[Row, Tensor]:
    rate = torch.full_like(positives, 1 / max(negatives.shape[1], 1))
    loss = _softplus(-positives) + rate * _softplus(negatives).sum(1)
    return {Row.RATE: rate, Row.TARGET_GRADIENT: -(-positives).sigmoid(), Row.LOSS: loss}


def forward(
    negatives: Tensor, positives: Tensor, weight: Tensor | None, request: Ranking, bits: Tensor | None
) -> Forward:
    rows = negatives.new_zeros((len(Row), len(negatives)), dtype=statistics_dtype(negatives))
    for (index,) in row_slices(negatives.shape):
        scores = positives[index].to(rows.dtype), negatives[index].to(rows.dtype)
        if request.kind == "hinge":
            fields = _hinge(*scores, request.margin, None if bits is None else bits[index])
        else:
            fields = (_softmax if request.kind == "softmax" else _logistic)(*scores)
        for field, values in fields.items():
            rows[field, index] = values
    rows[Row.SAMPLE_WEIGHT], rows[Row.TARGET_WEIGHT] = 1 if weight is None else weight, 1
    rows[Row.RATE : Row.TARGET_GRADIENT + 1] *= rows[Row.SAMPLE_WEIGHT]
    return reduce_rows(rows, request.reduction)


def backward(
    source: Tensor, coefficients: GradCoefficients, request: Ranking, grad_negatives: Tensor, grad_positives: Tensor
) -> None:
    rows, factors = coefficients.rows, coefficients.grad_output / coefficients.divisor
    grad_positives.copy_(rows[Row.TARGET_GRADIENT] * factors)
    rates = rows[Row.RATE] * factors
    for (index,) in row_slices(grad_negatives.shape):
        if request.kind == "hinge":
            slopes = (source[index, :, None] & _bit_values(source)).flatten(1)[:, : grad_negatives.shape[1]] != 0
        elif request.kind == "softmax":
            slopes = (source[index] - rows[Row.SHIFT, index, None]).exp_()
        else:
            slopes = source[index].to(rows.dtype).sigmoid()
        grad_negatives[index] = slopes * rates[index, None]
