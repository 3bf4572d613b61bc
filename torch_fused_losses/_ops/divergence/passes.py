"""The passes of the divergence, which the kernels and the fallback both implement."""

from typing import Protocol

from torch import Tensor

from ..._runtime.runner import Implementations
from ..common.spec import Gradients
from . import fallback
from .spec import Pair, Tables


class Passes(Protocol):
    def normalise(self, pair: Pair, workspace_bytes: int, norms: Tensor) -> None:
        """Fill the rows of a zeroed `Norm` table, from one matmul for each model."""

    def forward(self, pair: Pair, workspace_bytes: int, tables: Tables, entropy: bool, has_norms: bool) -> None:
        """Fill the rows of zeroed tables, or only of the sums if the table `has_norms`."""

    def forward_with_gradients(
        self, pair: Pair, workspace_bytes: int, tables: Tables, entropy: bool, factors: Tensor, out: Gradients
    ) -> None:
        """As `forward`, and the gradients of the tokens' divergences, each times its entry of `factors`."""

    def backward(
        self, pair: Pair, workspace_bytes: int, tables: Tables, factors: Tensor, out: Gradients, needs_grad_input: bool
    ) -> Tensor | None:
        """From recomputed logits. It returns the gradient of the input, and allocates it unless `out` has."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
