"""Launch plans: pure functions of shape, dtype and chip.

The row kernels are traced with symbolic token counts, so their plans never branch on one.
"""

from typing import NamedTuple

from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...._runtime.chips import Chip
from ...._runtime.sizes import sym_max, sym_min
from ..spec import TILE_ROWS

VECTOR = 8  # elements to which rows are aligned: 16 bytes of the narrowest dtype


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


class LogitStrides(NamedTuple):
    outer: int
    inner: int
    classes: int


def three_strides(strides: tuple[int, ...]) -> LogitStrides:
    """For logits of two or three dimensions."""
    return LogitStrides(*(0, *strides)[-3:])


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


def covering_power_of_two(size: int, least: int, most: int) -> int:
    # Comparisons leave a symbolic size symbolic, within a range.
    block = least
    while block < most and block < size:
        block *= 2
    return block


class RowTiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def row_tiling(width: int, classes_adjacent: bool, ragged: bool = False) -> RowTiling:
    if not classes_adjacent:
        columns = covering_power_of_two(width, 2, 32)
        return RowTiling(2048 // columns, columns, 4)
    # One warp a program needs no barrier for its reductions.
    columns = covering_power_of_two(width, 16, 1024)
    if ragged and columns <= 128:  # a thread's share of the ends is then less work
        columns = min(columns, 32)
    elif statically_known_true((width > 1024) & (width < 4096) & (round_up(width, 512) % 1024 > 0)):
        columns = 512  # a last tile that is half empty would be much of the row
    return RowTiling(1024 // columns, columns, 1)


def most_row_splits(width: int, tiling: RowTiling) -> int:
    return cdiv(width, 4 * tiling.columns)


def row_splits(row_blocks: int, width: int, tiling: RowTiling, chip: Chip) -> int:
    """How many programs share a row: enough for eight waves of warps, so that the last wave costs little."""
    wanted = 8 * 32 * chip.multiprocessors // (tiling.warps * row_blocks)
    return sym_max(1, sym_min(wanted, most_row_splits(width, tiling)))


def objective_tiling(most_splits: int) -> RowTiling:
    """The rows and splits that the objective's kernel reads at a time."""
    splits = covering_power_of_two(most_splits, 1, 512)
    return RowTiling(max(8, min(TILE_ROWS, 2048 // splits)), splits, max(4, splits // 64))


def id_tiling(ids_per_token: int) -> tuple[int, int]:
    """The rows and ids that a kernel over K ids a token reads at a time."""
    ids = covering_power_of_two(ids_per_token, 1, 32)
    return 512 // ids, ids
