"""The softmax's launch plan. Like those of the row kernels, it never branches on a symbolic row count."""

from typing import NamedTuple

import torch

from ..plans import VECTOR, Chip, cdiv, covering_power_of_two

MOST_SPLITS = 512


class Schedule(NamedTuple):
    rows: int  # with `columns`, a tile
    columns: int
    warps: int
    held: bool  # a tile covers its rows, so they are read once. Otherwise they are streamed
    row_blocks: int
    splits: int  # programs that share a streamed row


def schedule(length: int, run: int, runs: int, itemsize: int, adjacent: bool, backward: bool, chip: Chip) -> Schedule:
    """For `runs` runs of `run` rows each. A tile stays within a run.

    `adjacent` says that a row's elements are neighbours in memory; if not, the rows of a run usually are.
    """
    # Backward holds two numbers for each element, which share a register if they have 16 bits.
    held_elements = 2**14 if backward and itemsize == 4 else 2**15
    if adjacent:
        columns = covering_power_of_two(length, 1, held_elements)
        held = bool(length <= columns)
        columns = columns if held else 2**14
        rows = max(1, 1024 // columns)
    else:
        fewest_rows = _at_most(64 // itemsize, run, runs)
        columns = covering_power_of_two(length, 1, 2**14 // fewest_rows)
        held = bool(length <= columns)
        columns = columns if held else 2**13 // fewest_rows
        rows = max(fewest_rows, 2048 // columns)
    rows = _at_most(rows, run, runs)
    warps = min(32, max(1, rows * columns // (32 * 4 * VECTOR)))
    row_blocks, splits = torch.sym_max(1, runs * cdiv(run, rows)), 1
    if not held:
        wanted = torch.sym_min(2 * chip.multiprocessors // row_blocks, MOST_SPLITS)
        splits = torch.sym_max(1, torch.sym_min(wanted, length // columns))
    return Schedule(rows, columns, warps, held, row_blocks, splits)


def _at_most(rows: int, run: int, runs: int) -> int:
    """Fewer rows, where each of many short runs would leave most of a tile empty."""
    is_single = isinstance(runs, int) and runs == 1
    return covering_power_of_two(run, 1, rows) if isinstance(run, int) and not is_single else rows
