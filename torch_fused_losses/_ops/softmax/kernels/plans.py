"""The softmax's launch plan. Like those of the row kernels, it never branches on a symbolic row count."""

from typing import NamedTuple

from ...._runtime.chips import Chip
from ...._runtime.sizes import sym_max, sym_min
from ...common.kernels.plans import VECTOR, cdiv, covering_power_of_two
from .layout import Layout

MOST_SPLITS = 512


class LaunchPlan(NamedTuple):
    rows: int  # with `columns`, a tile
    columns: int
    warps: int
    held: bool  # a tile covers its rows, so they are read once. Otherwise they are streamed
    row_blocks: int
    splits: int  # programs that share a streamed row


def launch_plan(
    length: int, run: int, runs: int, itemsize: int, adjacent: bool, backward: bool, chip: Chip
) -> LaunchPlan:
    """For `runs` runs of `run` rows each. A tile stays within a run.

    `adjacent` says that a row's elements are neighbours in memory; if not, the rows of a run usually are.
    """
    if adjacent:
        columns, warps = _along_rows(length, itemsize, backward)
        rows = _at_most(max(1, 1024 // columns), run, runs)
        # Without full vectors a thread needs more addresses, so it takes half the elements. No row may span two warps.
        if length < 32 and length % VECTOR:
            warps = max(1, rows * columns // 512)
        elif length < 64 and length % 2:
            rows = _at_most(512 // columns, run, runs)
    else:
        rows, columns, warps = _across_rows(length, run, runs, itemsize)
    held, row_blocks, splits = length <= columns, sym_max(1, runs * cdiv(run, rows)), 1
    if not held:
        wanted = sym_min(2 * chip.multiprocessors // row_blocks, MOST_SPLITS)
        splits = sym_max(1, sym_min(wanted, length // columns))
    return LaunchPlan(rows, columns, warps, held, row_blocks, splits)


def shares(plan: LaunchPlan, layout: Layout) -> int:
    """How many threads of a streamed row keep sums of their own.

    They must follow the way in which Triton spreads threads over the tile, or 3.6 sums across the wrong warps.
    """
    if plan.held or not (plan.rows == 1 or layout.across):
        return 1
    columns = min(plan.columns, 32 * plan.warps * VECTOR // plan.rows)
    return columns // (1 if layout.kind == "strided" else VECTOR)


def _along_rows(length: int, itemsize: int, backward: bool) -> tuple[int, int]:
    """A tile's columns, and the warps."""
    element_bytes = itemsize * (2 if backward else 1)
    # A row that fills the registers leaves no room for a second program, and only float32 keeps the memory busy then.
    columns = covering_power_of_two(length, 1, 2**15 if itemsize == 4 and not backward else 2**14)
    # The lanes past a row's end cost as much arithmetic as the others.
    if length <= columns and (columns <= 2**13 or 4 * length > 3 * columns):
        return columns, max(1, columns // (2048 if element_bytes == 2 else 1024))
    # Longer rows get more warps, which keeps the rows that are being read at any time within the cache.
    row_bytes = length * element_bytes
    if backward:
        warps = covering_power_of_two(row_bytes // 8192, 4, 32)
        return 512 * warps, warps
    warps = 32 if row_bytes > 3 * 2**16 else covering_power_of_two(row_bytes // 8192, 4, 16)
    return 8192 if warps == 16 else 1024 * warps, warps


def _across_rows(length: int, run: int, runs: int, itemsize: int) -> tuple[int, int, int]:
    """A tile's rows and columns, and the warps: few where rows are held, since sums across warps are slow here."""
    rows = _at_most(64 // itemsize, run, runs)
    columns = covering_power_of_two(length, 1, 2**13 // rows)
    if length <= columns:
        rows = _at_most(max(rows, 2048 // columns), run, runs)
        return rows, columns, max(1, rows * columns // 2048)
    rows = _at_most(128 // itemsize, run, runs)
    columns = min(columns, 2**13 // rows)
    return rows, columns, rows * columns // 1024


def _at_most(rows: int, run: int, runs: int) -> int:
    """Fewer rows, where each of many short runs would leave most of a tile empty."""
    is_single = isinstance(runs, int) and runs == 1
    return covering_power_of_two(run, 1, rows) if isinstance(run, int) and not is_single else rows
