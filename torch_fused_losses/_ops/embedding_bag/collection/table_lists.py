"""Ops over hundreds of tables, for which the host has no time to take each one through the dispatcher and the gate.

An op reads a few facts of every table, in loops that run in C. Facts that it has seen before have passed its checks.
"""

import math
import struct
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ...._runtime.gate import Gate
from ...._runtime.runner import runs_kernels
from ...._runtime.spec import Leaf
from ...._runtime.torch_internals import likeness_test
from ..spec import STATES, Rule
from ..steps import check_states
from .layout import directory_on, layout_of, layout_text, tables_of
from .spec import PLACE_BIAS, Found

_MOST_KNOWN = 256
_MOST_MODES = 8  # in which one memory is known. A step's forward and backward may differ, as in autocast


class _Known(NamedTuple):
    found: Found  # without its directory
    origin: int  # the first table that has rows
    are_alike: Callable[..., bool]


_known: dict[tuple[Any, ...], list[_Known]] = {}


def sizes(args: Any) -> tuple[int, int]:
    return args.jagged.lengths.shape[1], args.jagged.ids.shape[0]


def check_tables(tables: Sequence[Tensor], features: str, modes: str) -> None:
    """Also for traced tensors."""
    for number, table in enumerate(tables):
        if table.dim() != 2 or table.shape[1] == 0:
            raise ValueError(f"table {number} must have shape (rows, width) and a column, got {tuple(table.shape)}")
        if table.dtype != tables[0].dtype or table.device != tables[0].device:
            raise ValueError(
                f"table {number} is {table.dtype} on {table.device}, and table 0 {tables[0].dtype} on "
                f"{tables[0].device}: give a collection's tables one dtype and device, or make two collections"
            )
    read, each = tables_of(features), modes.split(",")
    if not all(0 <= table < len(tables) for table in read):
        raise ValueError(f"each feature must name one of the {len(tables)} tables, got {read}")
    if not set(each) <= {"sum", "mean"} or len(each) not in (1, len(read)):
        raise ValueError(f"mode must be 'sum' or 'mean', for all features or for each, got {modes!r}")


def _check_written(tables: Sequence[Tensor], states: Sequence[Tensor], rule: Rule) -> None:
    if len(states) != len(tables) * len(STATES[rule.kind]):
        raise RuntimeError("the tables have changed, or a state is None: call fuse_optimizer again")
    for number, table in enumerate(tables):
        check_states(table, states[number :: len(tables)], rule)
    if len({state.dtype for state in states}) > 1:
        raise RuntimeError("the optimizer's states differ in dtype: call fuse_optimizer again")
    if not all(tensor.layout == torch.strided and tensor.is_contiguous() for tensor in (*tables, *states)):
        raise RuntimeError("fuse_optimizer needs a collection's tables and states to be contiguous: clone them so")
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for each in (*tables, *states) if each.numel())
    if any(end > start > 0 for (_, end), (start, _) in pairwise(spans)):
        raise RuntimeError(
            "two of these tables or states share memory, so fuse_optimizer would step a row twice at once: "
            "keep one table, and map both features to it with `features`"
        )


def _through_the_gate(tensors: list[Tensor], count: int) -> Sequence[Tensor]:
    names = [f"table {number}" if number < count else f"state {number - count}" for number in range(len(tensors))]
    return Gate("embedding_bag_collection", [Leaf.of(name, Tensor, False) for name in names]).admit(tensors)


def _survey(tensors: list[Tensor], count: int, features: str, modes: str, by_row: bool) -> _Known:
    """The first `count` are the tables."""
    text = layout_text([table.shape for table in tensors[:count]], features, modes)
    layout, origin = layout_of(text), next((number for number in range(count) if tensors[number].numel()), 0)
    starts, align = list[int](), layout.align
    for first in range(0, len(tensors), count):
        group, is_by_row = tensors[first : first + count], by_row and first > 0
        at = group[origin].data_ptr()
        distances = [(each.data_ptr() - at) // each.itemsize if each.numel() else 0 for each in group]
        starts += layout.slot_starts(distances, is_by_row)
        align = align if is_by_row else math.gcd(align, *distances)
    places = struct.pack(f"<{len(starts)}q", *[PLACE_BIAS + 16 * start for start in starts])
    return _Known(Found(text, None, int.from_bytes(places, "little"), align), origin, likeness_test(tensors))


def _memory(tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """An address does not tell that the memory is whole: a storage that shrinks may get its old one again."""
    try:
        return (
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.storage_offset, tensors),
            *map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)),
        )
    except RuntimeError:  # one has no dense memory
        return None


def find_tables(args: Any, states: Sequence[Tensor] = (), rule: Rule | None = None, writes: bool = False) -> Any:
    """An op's `settle`: fills in `found`, and leaves the kernels only the tensors from which they reach the others.

    With a `rule`, the tables are checked for its step. Only the op that `writes` looks at known tables' states again.
    """
    tables, modes, kind = args.tables, args.jagged.modes, rule and rule.kind
    given, count, copies = [*tables, *states] if writes else tables, len(tables), []
    key = args.features, modes, kind, writes, _memory(given)
    for known in (seen := _known.get(key, [])):
        if known.are_alike(*given):
            break
    else:
        check_tables(tables, args.features, modes)
        if rule is not None:
            _check_written(tables, states, rule)
        dense = _through_the_gate(given, count)
        copies = [copy for copy, tensor in zip(dense, given, strict=True) if copy is not tensor]
        if copies and rule is not None:
            raise RuntimeError("fuse_optimizer needs a collection's tables and states to be plain tensors: clone them")
        given = [*dense]
        known = _survey(given, count, args.features, modes, kind == "rowwise_adagrad")
        if not copies:
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            _known[key] = [known, *seen][:_MOST_MODES]
    (layout, _, places, align), origin = known.found, given[known.origin]
    if 0 in sizes(args) or not runs_kernels(origin):
        return args._replace(tables=given[:count], found=Found(layout))
    found = Found(layout, directory_on(layout, origin.device), places, align)
    firsts = {} if rule is None else {"states": given[count + known.origin :: count]}
    return args._replace(tables=[origin, *copies], found=found, **firsts)  # the list keeps the copies alive
