"""Reading the nodes of a graph that Dynamo captured."""

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

_NAMESPACES = (torch, F, operator, torch.Tensor, torch.special)

METADATA = {
    "size", "shape", "dim", "ndim", "numel", "stride", "storage_offset", "dtype", "device", "is_contiguous",
    "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor",
}  # fmt: skip
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous", "clone"}
RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
PERMUTATIONS = {"transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "t", "T", "mT"}
SLICES = {"getitem", "narrow", "select"}
COPIES_AND_VIEWS = CASTS | RESHAPES | PERMUTATIONS | SLICES | {"detach"}


def operation(node: Node) -> str | None:
    """One name for `x.f()`, `x.f`, `torch.f(x)`, `F.f(x)` and an operator. None for any other node."""
    if node.op == "call_method":
        return str(node.target)
    if node.target is getattr:
        return str(node.args[1])
    if node.target in (torch.ops.aten.sym_size.int, torch.ops.aten.sym_stride.int):
        return "size"
    name = getattr(node.target, "__name__", "").removeprefix("special_")
    return name if any(getattr(namespace, name, None) is node.target for namespace in _NAMESPACES) else None


def arguments(node: Node, names: str, **defaults: Any) -> dict[str, Any] | None:
    """The call's arguments by name, or None if it does not fit the signature, as when it has `out=`."""
    parameters = names.split()
    given = defaults | dict(zip(parameters, node.args, strict=False)) | node.kwargs
    return given if len(node.args) <= len(parameters) and given.keys() == set(parameters) else None


def first_argument(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def value(argument: Any) -> Any:
    """A constant itself, or the fake tensor or symbolic number that a node gave when it was traced."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def between(first: Node, last: Node) -> Iterator[Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next


def is_fused(node: Node) -> bool:
    """Whether it is one of our losses, which change none of their arguments."""
    return str(node.target).startswith("fused_losses.") and "embedding" not in str(node.target)


def describe(node: Node) -> str:
    name = operation(node) or getattr(node.target, "__name__", node.name)
    return "another loss" if is_fused(node) and not name.endswith("softmax") else f"`{name}`"


def location(node: Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return ":".join(frames[-1]) if frames else node.name
