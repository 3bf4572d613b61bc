"""What the ops and the passes of a collection take and return."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime.spec import AnyLength, Mutated, Strided
from ..spec import NO_ROW, Bags, Rule

# A place is an element's distance from the first table, written as `PLACE_BIAS + 16 * distance`. Triton then takes
# every one for a 64-bit multiple of 16, and compiles one kernel wherever the tables lie.
PLACE_BIAS = 2**62


class Found(NamedTuple):
    """What an op works out from its tables, each time that it runs. A caller passes None."""

    layout: str
    directory: Tensor | None = None  # on the kernel path, as are the rest
    places: int = 0  # of each slot of the tables and then of the states, 64 bits each. As one number it keys a replay
    align: int = 1  # divides the widths, and the distances of all but row-wise states


class Jagged(NamedTuple):
    """One call's lookups."""

    ids: AnyLength
    lengths: Tensor
    weights: AnyLength | None
    modes: str  # one for all features, or one for each, with commas between

    def bags(self, offsets: Tensor) -> Bags:
        """Feature by feature. Among means, a sum is one whose count is 1."""
        return Bags(self.ids, offsets, self.weights, "mean" if "mean" in self.modes else "sum", True, NO_ROW, False)


class PooledFeatures(NamedTuple):
    values: Tensor
    counts: Tensor  # the divisor of each bag, or empty if no feature takes a mean
    offsets: Tensor

    @staticmethod
    def empty(like: Tensor, width: int, jagged: Jagged) -> "PooledFeatures":
        bags = jagged.lengths.numel()
        return PooledFeatures(
            like.new_empty((jagged.lengths.shape[1], width)),
            like.new_empty(bags if "mean" in jagged.modes else 0, dtype=torch.int32),
            like.new_empty(bags + 1, dtype=torch.int32),
        )


class Upstream(NamedTuple):
    """A `PooledFeatures` with the gradient in place of its values."""

    grad_output: Strided
    counts: Tensor
    offsets: Tensor


class CollectionArgs(NamedTuple):
    tables: list[Tensor]
    features: str
    jagged: Jagged
    found: Found | None = None


class TableGradientArgs(NamedTuple):
    upstream: Upstream
    jagged: Jagged
    layout: str  # in which a table that needs no gradient has no rows
    directory: Tensor | None = None


class WeightGradientArgs(NamedTuple):
    tables: list[Tensor]
    features: str
    jagged: Jagged
    upstream: Upstream
    found: Found | None = None


class Optimizer(NamedTuple):
    updates: Tensor  # counts the steps so far
    lr: Tensor
    rule: Rule


class Counter(NamedTuple):
    """A lookup copies the count of `updates` to `seen`. Its step checks that they are still equal, and adds one."""

    updates: Tensor
    seen: Tensor


class LookupArgs(NamedTuple):
    tables: list[Tensor]
    states: list[Tensor]  # every table's `state`, then every table's `averages`
    optimizer: Optimizer
    anchor: Tensor
    features: str
    jagged: Jagged
    found: Found | None = None


class LookupResults(NamedTuple):
    pooled: PooledFeatures
    seen: Tensor  # the count of updates at this lookup


class UpdateArgs(NamedTuple):
    tables: list[Mutated]
    states: list[Mutated]
    updates: Mutated
    lr: Tensor
    rule: Rule
    seen: Tensor  # empty in a graph that was traced with two lookups of a table
    needs_grad_weights: bool
    features: str
    jagged: Jagged
    upstream: Upstream
    found: Found | None = None
