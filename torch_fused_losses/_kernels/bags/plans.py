"""Launch plans of the embedding bag. They never branch on the number of bags or lookups, which may be symbolic."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..plans import VECTOR, cdiv, covering_power_of_two, round_up

PIECE = 256  # lookups of a long bag that are pooled apart from the rest

_WARP_ELEMENTS = 256
_STEPS = 8
_SHORTEST_SLICE = 16
# For the lookups, then for the two sums that each slice leaves to the next level.
MOST_SLICES = (16384, 128, 1)


class Tiling(NamedTuple):
    """Each of a tile's rows walks through a bag or slice of its own, and has the loads of `steps` lookups in flight."""

    rows: int
    columns: int
    steps: int
    warps: int

    def programs(self, rows: int, width: int) -> tuple[int]:
        return (cdiv(rows, self.rows) * cdiv(width, self.columns),)


def walk_tiling(width: int, whole_rows: bool = False) -> Tiling:
    columns = covering_power_of_two(width, 16, 2**20 if whole_rows else _WARP_ELEMENTS)
    warps = min(16, cdiv(columns, _WARP_ELEMENTS))
    steps = max(1, min(_STEPS, _STEPS * warps * _WARP_ELEMENTS // columns))
    return Tiling(cdiv(_WARP_ELEMENTS, columns), columns, steps, warps)


def lookup_tiling(width: int) -> Tiling:
    """For passes in which each row of a tile is one lookup."""
    columns = covering_power_of_two(width, 16, 256)
    return Tiling(2048 // columns, columns, 1, 4)


def slice_length(entries: int, most_slices: int) -> int:
    return torch.sym_max(_SHORTEST_SLICE, round_up(cdiv(entries, most_slices), _STEPS))


def alignment(*matrices: Tensor) -> int:
    """The widest vector that divides the width and the row strides. Triton itself only notices multiples of 16."""
    vector = VECTOR
    while any(size % vector for matrix in matrices for size in (matrix.shape[1], matrix.stride(0))):
        vector //= 2
    return vector
