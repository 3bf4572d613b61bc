"""How a kernel that serves one table serves a collection: where it finds a bag's table, and a key's row.

The tables lie anywhere in memory, so each is reached by its distance from the first. Their rows are numbered by keys,
which are cut into slots of `2 ** shift`. A table has one slot or several, and shares none.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .tiles import load_aligned


class Features(NamedTuple):
    """All but the last have a number for each feature."""

    rows: Tensor
    widths: Tensor
    columns: Tensor  # where it begins in a row of the result
    slots: Tensor  # its table's first
    means: Tensor  # 1 if it is pooled by the mean
    number: int


class Slots(NamedTuple):
    """For the passes that go by keys."""

    starts: Tensor  # of each slot, in elements. Those of the optimizer's states follow those of the tables
    widths: Tensor | None  # of each slot, if they differ
    number: int
    shift: int
    width: int  # the largest
    align: int  # divides each width, each start, and `unit`
    unit: int  # a lookup's owner is where its columns of the upstream gradient begin, in so many elements
    used: Tensor  # how many ids come before the padding


def slot_arguments(slots: Slots | None) -> dict[str, Any]:
    """Triton 3.6 cannot compare a tuple with None if it holds a None, so the widths go apart."""
    if slots is None:
        return {"slots": None, "widths": None}
    return {"slots": (slots.starts, slots.number, slots.shift), "widths": slots.widths}


@triton.jit
def feature_of(features, bag, bags):
    """And the bag's place in the batch."""
    batch, bag = bags // features[5], tl.minimum(bag, bags - 1)
    return bag // batch, bag % batch


@triton.jit
def find_row(slots, widths, key, width, ALIGN: tl.constexpr):
    """A key's slot, its row in that slot, and the row's width. A load that needs no mask can start sooner."""
    shift = slots[2]
    slot = tl.maximum(key >> shift, 0)
    if widths is not None:
        width = load_aligned(widths + slot, ALIGN).to(tl.int32)
    return slot, key - (slot << shift), width


@triton.jit
def lies_beside(slots, widths, first_key, last_key, columns):
    """Whether each of a tile's slices stays within one table, which is too narrow to reach these columns."""
    slot, _, width = find_row(slots, widths, last_key, 0, 1)
    return tl.min(((first_key >> slots[2] == slot) & (width <= tl.min(columns))).to(tl.int32)) == 1


@triton.jit
def start_of(slots, slot, LIST: tl.constexpr, ALIGN: tl.constexpr):
    """In the tables for a `LIST` of 0, and else in that state of the optimizer."""
    return load_aligned(slots[0] + LIST * slots[1] + slot, ALIGN)
