"""Launch plans of the embedding bag. They put no guard on the number of bags or lookups, which may be symbolic."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...._runtime.lengths import at_least
from ...common.kernels.plans import cdiv, covering_power_of_two, round_up

PIECE = 256  # lookups of a long bag that are pooled apart from the rest
RUN_REGISTERS = 128  # of a thread that sums a collection's runs. Sixteen warps then fit a multiprocessor

_VECTOR = 4  # elements, also of 16 bits: the float32 sums beside them then need no other layout
_LINE = 32  # elements
_SPAN_BYTES = 256
_LOADS = 8  # vectors that a thread has in flight
_MOST_STRIPES = 2
_SHORTEST_SLICE = 16
# For the lookups, then for the two sums that each slice leaves to the next level.
_MOST_SLICES = (16384, 512, 32, 1)
_MOST_SLICES_OF_A_COLLECTION = (32768, 2048, 128, 8, 1)
_FEW_LOOKUPS = 2**16


class Tiling(NamedTuple):
    """A tile is stripes x rows x columns, and each of its rows has a bag, slice or lookup of its own.

    The stripes of a row lie side by side in memory, and in the same threads. So a warp takes several rows at once, and
    works out each address once for several loads. That arithmetic, not memory, would otherwise set the pace.
    """

    align: int
    stripes: int
    rows: int
    columns: int
    steps: int  # lookups that each row has in flight
    warps: int
    # For each thread. Left to choose, the assembler saves some by waiting for each load before it starts the next.
    registers: int | None = None

    def arguments(self) -> dict[str, Any]:
        """For a kernel that walks. Inductor takes no option but the warps, so only a collection's names registers."""
        sizes = dict(ALIGN=self.align, STRIPES=self.stripes, ROWS=self.rows, COLUMNS=self.columns, STEPS=self.steps)
        return sizes | {"num_warps": self.warps} | ({} if self.registers is None else {"maxnreg": self.registers})

    def programs(self, rows: int, width: int) -> tuple[int]:
        return (cdiv(rows, self.rows) * cdiv(width, self.stripes * self.columns),)


def alignment(*matrices: Tensor) -> int:
    """The widest vector that divides the width and the row strides. Triton itself only notices multiples of 16."""
    vector = _VECTOR
    while any(size % vector for matrix in matrices for size in (matrix.shape[1], matrix.stride(0))):
        vector //= 2
    return vector


def walk_tiling_for(
    width: int, itemsize: int, align: int, whole_rows: bool = False, loads_more: bool = False, spans: int = 1
) -> Tiling:
    """`loads_more` says that each step also loads winners, or a state of each element. A tile covers `spans` spans."""
    span = covering_power_of_two(width, 16, 2**20 if whole_rows else spans * _SPAN_BYTES // itemsize)
    stripes = min(spans * _MOST_STRIPES, cdiv(span, _LINE))
    columns, warp, steps = span // stripes, 32 * align, _LOADS // stripes // (2 if loads_more else 1)
    return Tiling(align, stripes, cdiv(warp, columns), columns, steps, min(16, cdiv(columns, warp)))


def walk_tiling(source: Tensor, *others: Tensor, whole_rows: bool = False, with_winners: bool = False) -> Tiling:
    return walk_tiling_for(source.shape[1], source.itemsize, alignment(source, *others), whole_rows, with_winners)


def collection_pool_tiling(width: int, itemsize: int, align: int) -> Tiling:
    """A program must first find its tables, which a larger tile does less often. Most bags need only a few steps."""
    tiling = walk_tiling_for(width, itemsize, align, spans=2)
    steps = max(2, tiling.steps // 2)
    registers = 48 + 6 * tiling.stripes * steps  # just enough for a round's loads, so that many warps fit
    return tiling._replace(rows=2 * tiling.rows, steps=steps, warps=2 * tiling.warps, registers=registers)


def lookup_tiling_for(width: int, align: int) -> Tiling:
    """For passes in which each row of a tile is one lookup."""
    columns = covering_power_of_two(width, 16, 256)
    return Tiling(align, 1, 2048 // columns, columns, 1, 4)


def lookup_tiling(*matrices: Tensor) -> Tiling:
    return lookup_tiling_for(matrices[0].shape[1], alignment(*matrices))


def clear_tiling(gradient: Tensor) -> Tiling:
    """Each thread searches for one row."""
    return Tiling(alignment(gradient), 1, 128, covering_power_of_two(gradient.shape[1], 16, _LINE), 1, 4)


def levels(lookups: int, is_collection: bool = False) -> tuple[int, ...]:
    """The most slices of each level. With few lookups, a launch costs more than it saves."""
    if statically_known_true(lookups <= _FEW_LOOKUPS):
        return _MOST_SLICES[0], *_MOST_SLICES[2:]
    return _MOST_SLICES_OF_A_COLLECTION if is_collection else _MOST_SLICES


def slice_length(entries: int, most_slices: int) -> int:
    return at_least(_SHORTEST_SLICE, round_up(cdiv(entries, most_slices), _LOADS))


def columns_within(workspace_bytes: int) -> int:
    """How many columns may be summed at once, in whole spans. Each slice leaves two float32 sums of each."""
    span = _SPAN_BYTES // 2
    return max(1, workspace_bytes // (2 * sum(_MOST_SLICES) * 4 * span)) * span
