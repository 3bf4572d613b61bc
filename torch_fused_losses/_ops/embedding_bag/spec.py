"""What the layers of the embedding bag hand one another."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.spec import statistics_dtype

NO_ROW = -1  # the key of a lookup that does not count: padding, or one past the last bag

# An op that changes an argument cannot be traced if another is named `mode`.
BAGS_SCHEMA = "Tensor ids, Tensor offsets, Tensor? weights, str kind, bool has_end, SymInt padding, bool by_frequency"


class Bags(NamedTuple):
    """One call's lookups. Ops take these fields flat, last among their arguments."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    mode: str
    has_end: bool  # the last offset ends the last bag
    padding: int  # a row, or `NO_ROW`
    by_frequency: bool

    @property
    def size(self) -> int:
        return self.offsets.shape[0] - int(self.has_end)

    @property
    def lookups(self) -> int:
        return self.ids.shape[0]


class Pooled(NamedTuple):
    """The result of forward. A field that the mode does not need is empty."""

    values: Tensor
    counts: Tensor  # the mean's divisors
    winners: Tensor  # which lookup gave each maximum

    @staticmethod
    def empty(table: Tensor, bags: Bags) -> "Pooled":
        shape = bags.size, table.shape[1]
        return Pooled(
            table.new_empty(shape),
            table.new_empty(bags.size if bags.mode == "mean" else 0, dtype=torch.int32),
            table.new_empty(shape if bags.mode == "max" else 0, dtype=torch.int32),
        )


class Lookups(NamedTuple):
    """What backward needs of each lookup."""

    keys: Tensor  # its row or `NO_ROW`, in the narrowest type, since a radix sort takes a pass for each byte
    owners: Tensor  # its bag
    factors: Tensor | None  # what forward multiplied its row by

    @staticmethod
    def empty(like: Tensor, rows: int, bags: Bags) -> "Lookups":
        scaled = bags.weights is not None or bags.mode == "mean"
        return Lookups(
            like.new_empty(bags.lookups, dtype=key_dtype(rows)),
            like.new_empty(bags.lookups, dtype=torch.int32),
            like.new_empty(bags.lookups, dtype=statistics_dtype(like)) if scaled else None,
        )


class RowGradients(NamedTuple):
    """What each row's gradient is summed from."""

    grad_output: Tensor
    lookups: Lookups
    winners: Tensor | None
    by_frequency: bool


class Update(NamedTuple):
    """One step of SGD or, with a `state`, of row-wise Adagrad."""

    lr: Tensor
    state: Tensor | None
    eps: float


def key_dtype(rows: int) -> torch.dtype:
    for dtype in (torch.int8, torch.int16, torch.int32):
        if rows <= 2 ** (8 * dtype.itemsize - 1):
            return dtype
    return torch.int64
