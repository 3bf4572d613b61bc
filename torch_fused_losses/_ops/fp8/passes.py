"""The pass of the 8-bit head, which the kernels and their emulation both implement."""

from typing import Protocol

from torch import Tensor

from ..._runtime.runner import Implementations
from ..common.spec import Forward, Gradients
from . import fallback
from .spec import Fp8Args


class Passes(Protocol):
    def forward_with_gradients(self, args: Fp8Args, argmax: Tensor | None, out: Gradients) -> Forward:
        """The loss, and the gradients of the tokens' sum, or of their mean where that `averages` them."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
