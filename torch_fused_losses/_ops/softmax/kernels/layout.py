"""The operands' rows, described by few enough numbers for a kernel's arguments."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...common.kernels.plans import VECTOR

ROW_DIMENSIONS = 4
_SHORTEST_RAGGED = 64  # in a shorter row, the ends would be much of the work

Strides = tuple[int, ...]


class Layout(NamedTuple):
    sizes: tuple[int, ...]  # of the row dimensions. The last is a run
    strides: tuple[Strides, ...]  # for each operand, those of the row dimensions and then the keys'
    query_step: int  # 1 if a run counts the queries, else 0
    kind: str  # as `row_body` takes it
    adjacent: bool
    across: bool  # in every operand, the rows of a run are neighbours in memory
    run_unit: int  # divides the run and the outer strides, so that the compiler may load vectors across rows
    key_unit: int  # divides a short row's length and all rows' strides, for narrower vectors than an aligned row's

    @property
    def run(self) -> int:
        return self.sizes[-1]

    @property
    def runs(self) -> int:
        return math.prod(self.sizes[:-1])


def broadcast_strides(rank: int, shape: Sequence[int], strides: Sequence[int]) -> Strides:
    own = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return *[0] * (rank - len(shape)), *own


def _merged(shape: Sequence[int], dim: int, operands: Sequence[Strides]) -> list[tuple[int, Strides]]:
    """Each row dimension's size and strides, with neighbours joined where every operand allows it."""
    merged: list[tuple[int, Strides]] = []
    for d, size in enumerate(shape):
        if d == dim or statically_known_true(size == 1):
            continue
        steps = tuple(strides[d] for strides in operands)
        if merged and all(statically_known_true(a == b * size) for a, b in zip(merged[-1][1], steps, strict=True)):
            size = size * merged.pop()[0]
        merged.append((size, steps))
    # A single row is described like one of many, which then need no kernel of their own.
    return merged or [(1, tuple(strides[dim] * shape[dim] for strides in operands))]


def _are_multiples(numbers: Sequence[int], unit: int) -> bool:
    return all(statically_known_true(number % unit == 0) for number in numbers)


def _widest_vector(length: int, operands: Sequence[Strides]) -> int:
    """In elements, such that every row is whole, aligned vectors."""
    if not all(statically_known_true(own[-1] == 1) for own in operands):
        return 1
    numbers = [length, *(stride for own in operands for stride in own[:-1])]
    return next((unit for unit in (VECTOR, 4, 2) if _are_multiples(numbers, unit)), 1)


def layout_of(shape: Sequence[int], dim: int, banded: bool, operands: Sequence[Strides | None]) -> Layout | None:
    """`operands` start with what is read and what is written. None if the rows have too many dimensions."""
    rank, length = len(shape), shape[dim]
    queries = tuple(int(banded and d == rank - 2) for d in range(rank))
    given = [strides or (0,) * rank for strides in operands]
    *outer, run = _merged(shape, dim, [*given, queries])
    if len(outer) >= ROW_DIMENSIONS:
        return None
    sizes, steps = zip(*outer, *[(1, (0,) * len(run[1]))] * (ROW_DIMENSIONS - 1 - len(outer)), run, strict=True)
    strides = tuple((*(step[i] for step in steps), operand[dim]) for i, operand in enumerate(given))

    present = [own for own, operand in zip(strides, operands, strict=True) if operand is not None]
    read, written = strides[:2]
    kind, unit = "strided", _widest_vector(length, present)
    if unit == VECTOR:
        kind = "aligned"
    elif all(statically_known_true(a == b) for a, b in zip((*read, 1), (*written, read[-1]), strict=True)):
        kind = "strided" if length < _SHORTEST_RAGGED else "ragged"
    adjacent = statically_known_true(read[-1] <= 1) and statically_known_true(written[-1] <= 1)
    run_unit = 16 if not adjacent and _are_multiples((sizes[-1], *read[:-2], *written[:-2]), 16) else 1
    across = all(statically_known_true(own[-2] == 1) for own in present)
    key_unit = unit if kind == "strided" and statically_known_true(length < _SHORTEST_RAGGED) else 1
    return Layout(sizes, strides, run[1][-1], kind, adjacent, across, run_unit, key_unit)
