"""Reading the nodes of a graph that Dynamo captured."""

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from .._chains.operations import CASTS, IN_PLACE, PERMUTATIONS, RESHAPES, SLICES
from .._chains.signatures import bind

_NAMESPACES = (torch, F, operator, torch.Tensor, torch.special)
# Dynamo records these properties and methods as ATen ops. For `T` and `mT` it depends on PyTorch's version.
_ATEN_NAMES = {"aten.sym_size.int": "size", "aten.sym_stride.int": "size", "aten.numpy_T": "T", "aten.mT": "mT"}

COPIES_AND_VIEWS = CASTS | RESHAPES | PERMUTATIONS | SLICES | {"detach"}


def operation(node: Node) -> str | None:
    """One name for `x.f()`, `x.f`, `torch.f(x)`, `F.f(x)` and an operator. None for any other node."""
    if node.op == "call_method":
        return str(node.target)
    if node.target is getattr:
        return str(node.args[1])
    if name := _ATEN_NAMES.get(str(node.target).removesuffix(".default")):
        return name
    name = getattr(node.target, "__name__", "").removeprefix("special_")
    return name if any(getattr(namespace, name, None) is node.target for namespace in _NAMESPACES) else None


def arguments(node: Node, names: str, **defaults: Any) -> dict[str, Any] | None:
    return bind(node.args, node.kwargs, names, defaults)


def first_argument(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def value(argument: Any) -> Any:
    """A constant itself, or the fake tensor or symbolic number that a node gave when it was traced."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def requires_grad(node: Node) -> bool:
    """Whether its result does, or one of several."""
    results = value(node) if isinstance(value(node), tuple | list) else [value(node)]
    return any(getattr(result, "requires_grad", False) for result in results)


def between(first: Node, last: Node) -> Iterator[Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next


def regions_of(node: Node) -> list[GraphModule]:
    """The graphs that a higher-order op is given, such as the body of a checkpoint."""
    names = (str(argument.target) for argument in node.all_input_nodes if argument.op == "get_attr")
    attributes = (operator.attrgetter(name)(node.graph.owning_module) for name in names)
    return [attribute for attribute in attributes if isinstance(attribute, GraphModule)]


def read_in_place_results(graph: Graph) -> None:
    """After `x.div_(t)`, have later nodes read the call's result. It is the same tensor, but now they form a chain."""
    for node in graph.nodes:
        if node.op == "call_method" and node.target in IN_PLACE:
            changed = node.all_input_nodes[0]
            for user in [user for user in changed.users if user > node]:
                user.replace_input_with(changed, node)


def describe(node: Node) -> str:
    name = operation(node) or getattr(node.target, "__name__", node.name)
    is_loss = str(node.target).startswith("fused_losses.") and not name.endswith(("softmax", "embedding_bag"))
    return "another loss" if is_loss else f"`{name}`"


def location(node: Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return ":".join(frames[-1]) if frames else node.name
