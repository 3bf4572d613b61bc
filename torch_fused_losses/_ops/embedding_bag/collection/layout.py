"""The shapes of a collection's tables and which feature reads which, and the copy of that on a device."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ...common.kept import kept_on_device
from ...common.kernels.plans import cdiv, round_up

_MOST_SHIFT = 30
_SLOTS_FOR_A_TABLE = 8  # on average. More would not be worth the narrower keys


def features_text(tables: Sequence[int]) -> str:
    """Each feature's table, as the ops take it. Unlike a list, a string costs a call nothing for each item."""
    return ",".join([str(table) for table in tables])


def tables_of(features: str) -> list[int]:
    return [int(table) for table in features.split(",")]


def layout_text(shapes: Sequence[Sequence[int]], features: str, modes: str) -> str:
    return f"{','.join(f'{int(rows)}x{int(width)}' for rows, width in shapes)} {features} {modes}"


class Layout:
    """`kernels/directory.py` explains keys and slots."""

    def __init__(self, text: str) -> None:
        shapes, features, modes = text.split(" ")
        self.shapes = [(int(rows), int(width)) for rows, width in (shape.split("x") for shape in shapes.split(","))]
        self.tables = tables_of(features)
        self.means = [mode == "mean" for mode in modes.split(",")] * (1 if "," in modes else len(self.tables))
        self.widths = [self.shapes[table][1] for table in self.tables]
        *self.columns, self.out_width = accumulate(self.widths, initial=0)
        self.widest, self.align = max(self.widths), math.gcd(4, *[width for _, width in self.shapes])
        self.sizes = [rows * width for rows, width in self.shapes]
        self.shift = self._shift()
        *self.first_slots, self.slots = accumulate(self._slots_by_table(self.shift), initial=0)

    def _slots_by_table(self, shift: int) -> list[int]:
        return [max(1, cdiv(rows, 2**shift)) for rows, _ in self.shapes]

    def _shift(self) -> int:
        """A slot for each table, unless smaller slots bring the keys down to 32 bits, which sort twice as fast."""
        whole = min(_MOST_SHIFT, max(0, max(rows for rows, _ in self.shapes) - 1).bit_length())
        for shift in range(whole, -1, -1):
            slots = sum(self._slots_by_table(shift))
            if slots << shift <= 2**31 and slots <= _SLOTS_FOR_A_TABLE * len(self.shapes):
                return shift
        return whole

    def slot_starts(self, starts: Sequence[int], by_row: bool = False) -> list[int]:
        """From where each table starts, in elements. `by_row` is for a state with one element a row."""
        tables = zip(starts, self.shapes, self._slots_by_table(self.shift), strict=True)
        return [
            start + (slot << self.shift) * (1 if by_row else width)
            for start, (_, width), slots in tables
            for slot in range(slots)
        ]

    @cached_property
    def directory(self) -> Tensor:
        """The rows of a `Features`, then each slot's width, and its start in the gradients of all tables."""
        slots = self._slots_by_table(self.shift)
        rows: list[Sequence[int]] = [
            [self.shapes[table][0] for table in self.tables],
            self.widths,
            self.columns,
            [self.first_slots[table] for table in self.tables],
            self.means,
            [width for (_, width), count in zip(self.shapes, slots, strict=True) for _ in range(count)],
            self.slot_starts([0, *accumulate(self.sizes[:-1])]),
        ]
        length = round_up(max(map(len, rows)), 2)  # so that each row is aligned as Triton expects of a pointer
        return torch.tensor([[*row, *[0] * (length - len(row))] for row in rows], dtype=torch.int64, device="cpu")


layout_of = cache(Layout)


@kept_on_device
def directory_on(layout: str) -> Tensor:
    return layout_of(layout).directory
