"""Backward of the schedule that computes gradients during forward."""

import torch
from torch import Tensor


def rescale(gradient: Tensor, upstream: Tensor, divisor: Tensor, out: Tensor) -> None:
    factor = upstream / divisor
    torch.mul(gradient, factor[:, None] if factor.dim() else factor, out=out)
    # With every token ignored the factor is infinite, and the gradient still zero.
    out.masked_fill_(gradient == 0, 0)
