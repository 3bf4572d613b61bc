"""What the ops and the passes of the embedding bag take and return."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._runtime.lengths import length_of, new_rows
from ..._runtime.spec import AnyLength, Mutated, Strided, StridedMutated
from ..common.dtypes import statistics_dtype

NO_ROW = -1  # the key of a lookup that does not count: padding, or one past the last bag
MOST_LOOKUPS = 2**30  # the kernels number them in 32 bits
SEEDS = 2**31 - 1  # the kernels take 32 bits
NO_SEED = -1  # a step rounds to nearest
# For each kind of optimizer, the names of an `Update`'s `state` and `averages`.
STATES = {"sgd": (), "rowwise_adagrad": ("adagrad_sum",), "adagrad": ("sum",), "adam": ("exp_avg_sq", "exp_avg")}
STALE = (
    "the table has changed since this lookup. With fuse_optimizer, look a table up once for each backward: "
    "join the lookups into one call, and split its result"
)
# Stochastic rounding draws its numbers by hashing, with these multipliers of the hash known as lowbias32.
MIXERS = 0x21F0AAAD, 0x735A2D97


class Bags(NamedTuple):
    """One call's lookups."""

    ids: AnyLength
    offsets: Tensor
    weights: AnyLength | None
    pooling: str  # PyTorch's `mode`. An op that changes an argument cannot be traced if another has that name
    has_end: bool  # the last offset ends the last bag
    padding: int  # a row, or `NO_ROW`
    by_frequency: bool

    @property
    def size(self) -> int:
        return self.offsets.shape[0] - int(self.has_end)

    @property
    def lookups(self) -> int:
        return length_of(self.ids)

    @property
    def learns_weights(self) -> bool:
        return self.weights is not None and self.weights.requires_grad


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
            table.new_empty(bags.size if bags.pooling == "mean" else 0, dtype=torch.int32),
            table.new_empty(shape if bags.pooling == "max" else 0, dtype=torch.int32),
        )


class Lookups(NamedTuple):
    """What backward needs of each lookup."""

    keys: Tensor  # its row or `NO_ROW`, in the narrowest type, since a radix sort takes a pass for each byte
    owners: Tensor  # its bag
    factors: Tensor | None  # what forward multiplied its row by

    @staticmethod
    def empty(like: Tensor, rows: int, bags: Bags, owners: torch.dtype = torch.int32) -> "Lookups":
        scaled = bags.weights is not None or bags.pooling == "mean"
        return Lookups(
            new_rows(like, bags.lookups, dtype=key_dtype(rows)),
            new_rows(like, bags.lookups, dtype=owners),
            new_rows(like, bags.lookups, dtype=statistics_dtype(like)) if scaled else None,
        )


class RowGradients(NamedTuple):
    """What each row's gradient is summed from."""

    grad_output: Tensor
    lookups: Lookups
    winners: Tensor | None
    by_frequency: bool


class Rule(NamedTuple):
    """An optimizer's constants."""

    eps: float
    kind: str  # a key of `STATES`
    beta1: float = 0.0
    beta2: float = 0.0
    decay: float = 0.0
    seed: int = NO_SEED

    @property
    def is_rowwise(self) -> bool:
        return self.kind == "rowwise_adagrad"

    @property
    def changes_idle_rows(self) -> bool:
        """Whether a step changes a row whose gradient is zero."""
        return self.kind == "adam" or self.decay != 0

    def state_shape(self, table: Tensor) -> torch.Size:
        return table.shape[:1] if self.is_rowwise else table.shape


class Update(NamedTuple):
    """One step of an optimizer."""

    lr: Tensor
    number: Tensor  # of this step, from 1
    rule: Rule
    state: Tensor | None = None  # the sums or averages of the gradient's squares
    averages: Tensor | None = None  # those of the gradient itself

    def rounds_at_random(self, table: Tensor) -> bool:
        return self.rule.seed != NO_SEED and table.itemsize == 2


class BagArgs(NamedTuple):
    table: Strided
    sparse: bool
    bags: Bags


class GradPooled(NamedTuple):
    """A `Pooled` with the gradient in place of its values."""

    grad_output: Strided
    counts: Tensor
    winners: Tensor


GradLayout = Literal["dense", "sparse"]


class BackwardArgs(NamedTuple):
    upstream: GradPooled
    table_rows: int
    layout: GradLayout | None  # None if the table needs no gradient
    table: Strided | None  # given if the per-sample weights need one
    bags: Bags


class BagGradients(NamedTuple):
    table: Tensor | None  # if sparse, a row for each lookup
    keys: Tensor | None  # and then the table's row for each
    weights: Tensor | None


class RenormArgs(NamedTuple):
    table: StridedMutated
    max_norm: float
    norm_type: float
    bags: Bags


class FusedTable(NamedTuple):
    """A table with the optimizer that its backward runs."""

    table: Strided
    updates: Tensor  # counts the steps so far
    state: Tensor | None
    lr: Tensor
    rule: Rule
    averages: Tensor | None


class LookupArgs(NamedTuple):
    fused: FusedTable
    anchor: Tensor
    bags: Bags


class LookupResults(NamedTuple):
    pooled: Pooled
    seen: Tensor  # the count of updates at this lookup


class UpdateArgs(NamedTuple):
    """It begins with the fields of a `FusedTable`, four of which it writes to."""

    table: StridedMutated
    updates: Mutated
    state: Mutated | None
    lr: Tensor
    rule: Rule
    averages: Mutated | None
    seen: Tensor  # empty in a graph that was traced with two lookups of a table
    needs_grad_weights: bool
    upstream: GradPooled
    bags: Bags


def key_dtype(rows: int) -> torch.dtype:
    for dtype in (torch.int8, torch.int16, torch.int32):
        if rows <= 2 ** (8 * dtype.itemsize - 1):
            return dtype
    return torch.int64
