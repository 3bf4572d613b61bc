"""What the ops of `softmax` and `log_softmax` take and return."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.spec import Mutated, Strided


class Softmax(NamedTuple):
    """The checked options."""

    mask: Strided | None  # boolean or additive; like the bias, it broadcasts to the input
    bias: Strided | None
    dim: int  # not negative
    scale: float
    lowest: int | None  # query q keeps the keys from q + lowest to q + highest
    highest: int | None
    log: bool

    @property
    def is_banded(self) -> bool:
        return self.lowest is not None or self.highest is not None

    @property
    def excludes_keys(self) -> bool:
        """Whether a row without a finite score gives zeros, and not PyTorch's NaN."""
        return self.is_banded or self.mask is not None or self.bias is not None


class SoftmaxArgs(NamedTuple):
    input: Strided
    dtype: torch.dtype  # the result's
    request: Softmax


class InPlaceArgs(NamedTuple):
    input: Mutated
    request: Softmax


class BackwardArgs(NamedTuple):
    grad_output: Strided
    result: Tensor
    dtype: torch.dtype  # the input's
    with_unscaled: bool
    request: Softmax


class SoftmaxGradients(NamedTuple):
    input: Tensor
    unscaled: Tensor | None  # the gradient of what is added to the scaled input
