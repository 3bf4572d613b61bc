"""The pass that joins the shards, which the kernels and the fallback both implement."""

from typing import Protocol

from torch import Tensor

from ..._runtime.runner import Implementations
from ..common.loss import Loss
from ..common.spec import Forward
from . import fallback


class Passes(Protocol):
    def merge(
        self, partials: Tensor, target_logits: Tensor, loss: Loss, entropy: bool, argmax: Tensor | None, strays: bool
    ) -> Forward:
        """The loss from a `Partial` table whose splits are the shards."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
