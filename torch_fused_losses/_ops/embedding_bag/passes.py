"""The passes of the embedding bag, which the kernels and the fallback both implement."""

from typing import Protocol

import torch
from torch import Tensor

from ..._runtime.runner import Implementations
from . import fallback
from .spec import Bags, Lookups, Pooled, RowGradients, Update


class Passes(Protocol):
    def forward(self, table: Tensor, bags: Bags, out: Pooled) -> None:
        """Pool each bag."""

    def locate(self, like: Tensor, table_rows: int, bags: Bags, counts: Tensor | None) -> Lookups:
        """The row, bag and factor of each lookup."""

    def locate_winners(self, grad_output: Tensor, winners: Tensor, table_rows: int, bags: Bags) -> RowGradients:
        """Each maximum as a lookup of its own."""

    def entry_gradients(self, grad_output: Tensor, lookups: Lookups) -> Tensor:
        """The values of a sparse gradient: what each lookup adds to its row."""

    def weight_gradients(self, grad_output: Tensor, table: Tensor, lookups: Lookups, dtype: torch.dtype) -> Tensor:
        """The gradients of the per-sample weights."""

    def table_gradient(self, gradients: RowGradients, table_rows: int) -> Tensor:
        """The dense gradient."""

    def update_table(self, gradients: RowGradients, table: Tensor, update: Update) -> None:
        """One step of the optimizer on the rows that were looked up."""

    def renorm(self, table: Tensor, keys: Tensor, max_norm: float, norm_type: float) -> None:
        """Shrink these rows to `max_norm`, in place."""


def _kernels() -> Passes:
    from . import kernels

    return kernels


PASSES = Implementations[Passes](_kernels, fallback)
