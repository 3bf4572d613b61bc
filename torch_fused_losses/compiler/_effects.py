"""What a node does besides giving its result. It is harmless only if its schema or a table here says so."""

import inspect
import operator
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._chains.operations import CASTS, METADATA
from ._dynamo_internals import (
    Schema,
    is_harmless_helper,
    is_pytorch_function,
    only_runs_its_regions,
    reaches_only_its_arguments,
    schemas_of,
    storages_of,
)
from ._nodes import first_argument, regions_of, value

_PURE_OPERATORS = {
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "neg",
    "pos",
    "abs",
    "invert",
    "not_",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "getitem",
    "index",
}
# PyTorch has no schema under these names, and they only read their arguments.
_PURE_WITHOUT_SCHEMA = (
    METADATA
    | CASTS
    | {
        "long",
        "int",
        "short",
        "bool",
        "byte",
        "char",
        "nelement",
        "element_size",
        "tolist",
        "tensor",
        "as_tensor",
        "cross_entropy",
        "normalize",
        "interpolate",
        "unique",
    }
)
_ASSERTIONS = ("_assert", "sym_constrain_range")
# They point a tensor at other memory. Its traced value then no longer tells which tensors it overlapped before.
_MEMORY_SWAPS = {"set_", "set_data", "shallow_copy_data_"}


class Effect(NamedTuple):
    """To change a tensor is to change its values, its shape, its place in autograd's graph or its hooks."""

    changed: frozenset[int] = frozenset()  # the storages of the tensors that the node may change
    changes_any_tensor: bool = False
    changes_settings: bool = False  # PyTorch's own, such as the precision of matmuls


def storages(nodes: Iterable[Node]) -> frozenset[int]:
    """Tensors that share memory have one of these in common."""
    found: set[int] = set()
    seen, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if (own := storages_of(value(node))) is not None:
            found |= own
        elif node not in seen:  # a wrapper, such as a sparse tensor, may hold anything that it was made from
            seen.add(node)
            waiting += node.all_input_nodes
    return frozenset(found)


def effect_of(node: Node) -> Effect:
    if node.op in ("placeholder", "get_attr", "output") or is_harmless_helper(node.target):
        return Effect()
    if node.op == "call_module":  # its parameters are not among its arguments
        return Effect(changes_any_tensor=True, changes_settings=True)
    if regions_of(node) or reaches_only_its_arguments(node.target):
        return _of_higher_order_op(node)
    name = str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "").partition(".")[0]
    if name in _MEMORY_SWAPS:
        return Effect(changes_any_tensor=True)
    changed = _changed_arguments(node, name)
    if changed is None:
        return Effect(storages(node.all_input_nodes), changes_settings=True)
    nodes: list[Node] = []
    map_arg(changed, lambda argument: nodes.append(argument))
    return Effect(storages(nodes))


def _of_higher_order_op(node: Node) -> Effect:
    """One that only runs its regions, as a checkpoint does, is as harmless as they are."""
    inner = [each for region in regions_of(node) for each in region.graph.nodes]
    inputs, effects = storages(each for each in inner if each.op == "placeholder"), list(map(effect_of, inner))
    only_runs_them = only_runs_its_regions(node.target)
    is_known = only_runs_them or reaches_only_its_arguments(node.target)
    is_pure = only_runs_them and not any(effect.changed & inputs for effect in effects)
    return Effect(
        frozenset() if is_pure else storages(node.all_input_nodes),
        any(effect.changes_any_tensor for effect in effects),
        not is_known or any(effect.changes_settings for effect in effects),
    )


def _changed_arguments(node: Node, name: str) -> list[Any] | None:
    """None if nothing is known about the call."""
    is_method = node.op == "call_method"
    if is_method and not isinstance(value(first_argument(node)), torch.Tensor):
        return None
    if getattr(operator, name, None) is node.target or (is_method and name.startswith("__") and name in vars(operator)):
        return [] if name.strip("_") in _PURE_OPERATORS or name in _PURE_OPERATORS else [first_argument(node)]
    is_pytorchs = is_method or is_pytorch_function(node.target)
    schemas = schemas_of(f"aten::{name}" if is_pytorchs else node.target)
    if not schemas and not (is_pytorchs and name in _PURE_WITHOUT_SCHEMA):
        return _everything(node) if is_method or (is_pytorchs and value(node) is not None) else None
    if not name.startswith(_ASSERTIONS) and not any(schema.written for schema in schemas):
        if any(not schema.returns for schema in schemas):  # it is called for an effect that it does not declare
            return None
        if name.endswith("_") and not name.endswith("__"):  # the name promises a change that the schema leaves out
            return _everything(node)
    signatures = [_parameters(node.target)] if inspect.isfunction(node.target) else [s.positional for s in schemas]
    return [
        node.kwargs.get("out"),
        *(_declared_writes(node, schema) for schema in schemas),
        *(_undeclared_writes(_by_name(node, parameters)) for parameters in signatures),
    ]


def _everything(node: Node) -> list[Any]:
    return list(node.all_input_nodes)


@cache
def _parameters(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _by_name(node: Node, parameters: Iterable[str]) -> dict[str, Any]:
    return dict(zip(parameters, node.args, strict=False)) | node.kwargs


def _declared_writes(node: Node, schema: Schema) -> list[Any]:
    given = _by_name(node, schema.positional)
    if "self" in schema.written and "self" not in given:  # Python has other names for it
        return _everything(node)
    return [given.get(name) for name in schema.written]


def _undeclared_writes(given: dict[str, Any]) -> list[Any]:
    """Writes that depend on an option have no mark in a schema."""
    return [
        given.get("input") if given.get("inplace") else None,
        given.get("weight") if given.get("max_norm") is not None else None,
        *map(given.get, ("running_mean", "running_var", "out")),
    ]
