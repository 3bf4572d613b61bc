"""The passes over a support, which the kernels and the fallback both implement."""

from typing import Protocol

from torch import Tensor

from ..._runtime.runner import Implementations
from . import fallback
from .spec import (
    DotArgs,
    MemberArgs,
    Members,
    NormaliseArgs,
    NormaliseBackwardArgs,
    Normalised,
    NormaliseGradients,
)


class Passes(Protocol):
    def find_members(self, args: MemberArgs, out: Members) -> None:
        """Also refuses bad ids. `args.support` is sorted, and both it and the index are int64."""

    def normalise(self, args: NormaliseArgs, out: Normalised) -> None:
        """The log-softmax over each token's members."""

    def normalise_backward(self, args: NormaliseBackwardArgs, out: NormaliseGradients) -> None:
        """From the gradients of the log-probs and of `lse` to those of the raw logits."""

    def sum_by_token(self, dots: DotArgs, grad_raw: Tensor, out: Tensor) -> None:
        """The input's gradient: each token's rows of the weight, times their entries of `grad_raw`."""

    def sum_by_class(
        self, dots: DotArgs, grad_raw: Tensor, grad_weight: Tensor | None, grad_bias: Tensor | None
    ) -> None:
        """Writes every row, and sums each in a fixed order."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
