"""The passes of the softmax, which the kernels and the fallback both implement."""

from typing import Protocol

from torch import Tensor

from ..._runtime.runner import Implementations
from . import fallback
from .spec import Softmax


class Passes(Protocol):
    def forward(self, input: Tensor, request: Softmax, out: Tensor) -> None:
        """`out` may be the input."""

    def backward(
        self, grad_output: Tensor, result: Tensor, request: Softmax, out: Tensor, unscaled: Tensor | None
    ) -> None:
        """`out` receives the gradient of the input, and `unscaled` that of a bias."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
