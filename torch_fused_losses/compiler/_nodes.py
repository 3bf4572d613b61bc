"""Reading the nodes of a graph that Dynamo captured."""

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from .._torch_internals import NATIVE_PAD

_NAMESPACES = (torch, F, operator, torch.Tensor, torch.special)

METADATA = {
    "size", "shape", "dim", "ndim", "numel", "stride", "storage_offset", "dtype", "device", "is_contiguous",
}  # fmt: skip
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"}
RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
PERMUTATIONS = {"transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "t", "T", "mT"}
COPIES_AND_VIEWS = CASTS | RESHAPES | PERMUTATIONS | {"getitem", "narrow", "detach"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "neg", "tanh", "exp", "clamp", "linear", "matmul"}
_ON_LABELS = {"pad", "roll", "cat", "where", "masked_fill", "long", "eq", "ne", "lt", "le", "gt", "ge"}
_ON_LOGITS = {"sum", "mean", "max", "argmax", "logsumexp", "softmax", "log_softmax", "gather", "cross_entropy"}
_READ_ONLY = METADATA | COPIES_AND_VIEWS | _ARITHMETIC | _ON_LABELS | _ON_LOGITS | {"item", "new_full"}


def operation(node: Node) -> str | None:
    """One name for `x.f()`, `x.f`, `torch.f(x)`, `F.f(x)` and an operator. None for any other node."""
    if node.op == "call_method":
        return str(node.target)
    if node.target is getattr:
        return str(node.args[1])
    if node.target in (torch.ops.aten.sym_size.int, torch.ops.aten.sym_stride.int):
        return "size"
    if node.target is NATIVE_PAD:
        return "pad"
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


def may_write(node: Node) -> bool:
    """Whether a node could change a tensor in place. Every operation that is not known could."""
    return node.op not in ("placeholder", "get_attr") and (operation(node) not in _READ_ONLY or "out" in node.kwargs)


def describe(node: Node) -> str:
    name = operation(node) or getattr(node.target, "__name__", node.name)
    return f"`{name}`"


def location(node: Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return ":".join(frames[-1]) if frames else node.name
