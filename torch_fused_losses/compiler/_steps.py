"""The operations that may stand between an output layer and its loss, each read against the class dimension."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from .._chains.operations import (
    CASTS,
    IN_PLACE,
    PERMUTATIONS,
    PRODUCTS,
    QUOTIENTS,
    RESHAPES,
    SLICES,
    is_moderate,
    widens_to_float64,
)
from .._runtime.checks import FLOATS
from .._runtime.torch_internals import known_number
from ._dynamo_internals import is_plain_tensor
from ._nodes import arguments, first_argument, operation, value


@dataclass(frozen=True)
class Step:
    """`node` comes from `source`, and each has its classes along one dimension. This class only casts or copies."""

    node: Node
    dim: int
    source: Node
    source_dim: int


class Reshape(Step):
    pass


@dataclass(frozen=True)
class Permute(Step):
    order: list[int]  # of the token dimensions


@dataclass(frozen=True)
class Slice(Step):
    index: tuple[Any, ...]  # into the token dimensions
    cuts_classes: bool


@dataclass(frozen=True)
class Scale(Step):
    factor: Any  # a number, or a node that gives a number or a one-element tensor
    divides: bool


class Tanh(Step):
    pass


@dataclass(frozen=True)
class Pick(Step):
    mask: Node  # over the first token dimensions


class Softmax(Step):
    pass


class LogSoftmax(Softmax):
    pass


class Exp(Step):
    pass


class Detach(Step):
    pass


@dataclass(frozen=True)
class Product(Step):
    other: Node  # of the same shape


_ELEMENTWISE = {"tanh": Tanh, "tanh_": Tanh, "exp": Exp, "detach": Detach}


def step_before(node: Node, dim: int) -> Step | None:
    """How `node`, whose classes lie along `dim`, comes from one other tensor, if the fused ops can do the same."""
    name, source = operation(node), first_argument(node)
    if name in PRODUCTS | QUOTIENTS:
        step = _scale(node, dim, divides=name in QUOTIENTS) or _product(node, dim)
    elif not is_plain_tensor(value(source)) or "out" in node.kwargs:
        return None
    elif name in CASTS:
        step = Step(node, dim, source, dim)
    elif name in RESHAPES:
        step = _reshape(node, source, dim)
    elif name in PERMUTATIONS:
        step = _permute(node, source, dim)
    elif name in SLICES:
        step = _pick(node, source, dim) or _slice(node, source, dim)
    elif name == "neg":
        step = Scale(node, dim, source, dim, -1, False)
    elif name in _ELEMENTWISE:
        step = _ELEMENTWISE[name](node, dim, source, dim)
    elif name in ("softmax", "log_softmax"):
        along = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        kind = Softmax if name == "softmax" else LogSoftmax
        step = kind(node, dim, source, dim) if along in (dim, dim - value(node).dim()) else None
    else:
        return None
    return step if step is not None and _keeps_kind(value(step.source), value(node)) else None


def _keeps_kind(before: Tensor, after: Tensor) -> bool:
    are_floats = is_supported(before) and is_supported(after)
    return are_floats and before.device == after.device and not widens_to_float64(before.dtype, after.dtype)


def is_supported(tensor: Any) -> bool:
    return is_plain_tensor(tensor) and tensor.dtype in FLOATS


def _scale(node: Node, dim: int, divides: bool) -> Step | None:
    if (given := arguments(node, "input other")) is None:
        return None
    commutes, operands = not divides and operation(node) not in IN_PLACE, (given["input"], given["other"])
    for source, factor in (operands, operands[::-1])[: 1 + commutes]:
        if is_plain_tensor(value(source)) and value(source).dim() == value(node).dim() and _is_factor(value(factor)):
            return Scale(node, dim, source, dim, factor, divides)
    return None


def _product(node: Node, dim: int) -> Step | None:
    given = arguments(node, "input other") if operation(node) in PRODUCTS - IN_PLACE else None
    if given is None or not all(is_supported(value(each)) for each in given.values()):
        return None
    first, second = given["input"], given["other"]
    return Product(node, dim, first, dim, second) if have_one_shape(first, second) else None


def have_one_shape(first: Node, second: Node) -> bool:
    ours, theirs = value(first).shape, value(second).shape
    return len(ours) == len(theirs) and all(statically_known_true(a == b) for a, b in zip(ours, theirs, strict=True))


def _is_factor(factor: Any) -> bool:
    if isinstance(factor, Tensor):
        return is_plain_tensor(factor) and statically_known_true(factor.numel() == 1)
    if isinstance(factor, int | float):
        return is_constant_factor(factor)
    return isinstance(factor, torch.SymInt | torch.SymFloat)


def is_constant_factor(factor: Any) -> bool:
    return is_moderate(known_number(factor) or 0)


def _reshape(node: Node, source: Node, dim: int) -> Step | None:
    before, after = value(source), value(node)
    if before.dtype != after.dtype:  # `view(dtype)` reads the same bits as other numbers
        return None
    for old in range(before.dim()):
        same_rest = math.prod(before.shape[old + 1 :]) == math.prod(after.shape[dim + 1 :])
        if statically_known_true(same_rest) and guard_or_false(before.shape[old] == after.shape[dim]):
            return Reshape(node, dim, source, old)
    return None


def _permute(node: Node, source: Node, dim: int) -> Step | None:
    if len(node.all_input_nodes) > 1:
        return None
    # Where the same call takes dimensions of sizes 0, 1, 2... is the permutation.
    probe, name = torch.empty(tuple(range(value(source).dim())), device="meta"), str(operation(node))
    options = {key: option for key, option in node.kwargs.items() if key != "input"}
    moved = getattr(probe, name) if name in ("T", "mT") else getattr(probe, name)(*node.args[1:], **options)
    old = moved.shape[dim]
    return Permute(node, dim, source, old, [d - (d > old) for d in moved.shape if d != old])


def _pick(node: Node, source: Node, dim: int) -> Step | None:
    if operation(node) != "getitem" or dim != value(node).dim() - 1:
        return None
    (mask, *rest), rank = _index(node, 0) or [None], value(source).dim()
    is_mask = is_plain_tensor(value(mask)) and value(mask).dtype == torch.bool and 0 < value(mask).dim() < rank
    takes_the_rest = all(entry is ... or entry == slice(None) for entry in rest)
    return Pick(node, dim, source, rank - 1, mask) if is_mask and takes_the_rest else None


def _index(node: Node, rank: int) -> list[Any] | None:
    if operation(node) == "getitem":
        _, index = node.args
        return list(index) if isinstance(index, tuple) else [index]
    given = arguments(node, "input dim index" if operation(node) == "select" else "input dim start length")
    if given is None or type(given["dim"]) is not int:
        return None
    before, start, length = [slice(None)] * (given["dim"] % rank), given.get("start"), given.get("length")
    if operation(node) == "select":
        return [*before, given["index"]]
    if type(start) is int and type(length) is int:
        return [*before, slice(start, None if start < 0 == start + length else start + length)]
    return [*before, slice(length)] if start == 0 else None


def _entries(node: Node, rank: int) -> list[Any] | None:
    """The index of a slice, with an entry for every dimension."""
    if (entries := _index(node, rank)) is None:
        return None
    if not all(e is None or e is ... or type(value(e)) in (slice, int, torch.SymInt) for e in entries):
        return None
    at = entries.index(...) if ... in entries else len(entries)
    rest = [slice(None)] * (rank - sum(e is not None and e is not ... for e in entries))
    return entries[:at] + rest + entries[at + 1 :]


def _slice(node: Node, source: Node, dim: int) -> Step | None:
    entries = _entries(node, value(source).dim())
    if entries is None or "unbacked_bindings" in node.meta:  # a second slice would give a second, unrelated size
        return None
    at = [i for i, entry in enumerate(entries) if entry is None or isinstance(entry, slice)][dim]
    old, classes = sum(entry is not None for entry in entries[:at]), entries[at]
    if classes is None or classes.start not in (None, 0) or classes.step not in (None, 1):
        return None
    kept, width = value(node).shape[dim], value(source).shape[old]
    cuts_classes = not statically_known_true(kept == width)
    if cuts_classes and (known_number(kept) is None or known_number(width) is None):
        return None
    return Slice(node, dim, source, old, (*entries[:at], *entries[at + 1 :]), cuts_classes)
