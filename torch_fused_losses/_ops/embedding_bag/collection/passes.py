"""The passes of a collection, which the kernels and the fallback both implement.

The fallback gets every table and state. The kernels get the first of each, and find the others through `found`.
"""

from typing import Protocol

from torch import Tensor

from ...._runtime.runner import Implementations
from ..spec import Update
from . import fallback
from .spec import Counter, Found, Jagged, PooledFeatures, Upstream


class Passes(Protocol):
    def forward(
        self, tables: list[Tensor], found: Found, jagged: Jagged, out: PooledFeatures, counter: Counter | None
    ) -> None:
        """Pool each bag."""

    def table_gradients(self, found: Found, jagged: Jagged, upstream: Upstream) -> Tensor:
        """The dense gradients, one after another in a vector."""

    def weight_gradients(self, tables: list[Tensor], found: Found, jagged: Jagged, upstream: Upstream) -> Tensor:
        """The gradients of the per-sample weights."""

    def update_tables(
        self,
        tables: list[Tensor],
        states: list[Tensor],
        found: Found,
        jagged: Jagged,
        upstream: Upstream,
        step: Update,
        seen: Tensor,
    ) -> None:
        """Count one step, as a `Counter` says, and take it on the rows that were looked up. It brings no states."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
