"""The logits' gradient as one elementwise expression, for Inductor to compile.

It can then write the gradient over logits that nothing else needs, and add their other gradients in the same pass. A
kernel of ours needs a buffer of its own, and a further pass for the sum.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.fallback import soft_label
from ..common.loss import Loss
from ..common.objective import live_rows
from ..common.spec import GradCoefficients, Row


def gradient(logits: Tensor, loss: Loss, coefficients: GradCoefficients) -> Tensor:
    def by_row(values: Tensor) -> Tensor:
        return values.view(*logits.shape[:-1], 1)

    rows, factors = coefficients.rows, coefficients.grad_output / coefficients.divisor
    z = loss.transform.apply(logits[..., : loss.classes])
    # With `exp`, or with 64-bit ids, arithmetic and not memory would set the kernel's speed.
    result = by_row(rows[Row.RATE] * factors) * ((z - by_row(rows[Row.SHIFT])) * math.log2(math.e)).exp2()
    if loss.has_soft_label:
        result = result - by_row(rows[Row.SAMPLE_WEIGHT] * factors) * soft_label(loss, z)
    if loss.ids is not None:
        is_target = torch.arange(loss.classes, dtype=torch.int32, device=z.device) == loss.ids.int()[..., None]
        result = by_row(rows[Row.TARGET_GRADIENT] * factors).where(is_target, result)
    result = loss.transform.grad_scaled(result, z)
    if loss.transform.logit_scale is not None:
        result = result * loss.transform.logit_scale
    result = result.where(live_rows(loss)[..., None], 0).to(logits.dtype)
    return F.pad(result, (0, logits.shape[-1] - loss.classes))
