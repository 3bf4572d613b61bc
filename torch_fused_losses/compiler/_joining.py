"""Joining embedding bags that do not depend on one another into one call, whose launches do not grow with their number.

The joined call stands before the first use of any of the results. What a later bag's arguments are computed from
moves up with it, if that is no more than indexing and arithmetic.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._chains.operations import DIFFERENCES, METADATA, PRODUCTS, QUOTIENTS, SUMS
from .._ops.embedding_bag.spec import MOST_LOOKUPS
from .._runtime.torch_internals import known_number
from ..functional import _joined_bags  # noqa: F401  registers the op
from ._dynamo_internals import changes_gradient_mode, switches_autocast
from ._embedding_bag import bag_arguments
from ._hazards import Hazards
from ._nodes import COPIES_AND_VIEWS, arguments, between, operation, requires_grad, value

# None of these draws random numbers, whose order a move would change.
_MOVABLE = (COPIES_AND_VIEWS | METADATA | SUMS | DIFFERENCES | PRODUCTS | QUOTIENTS) | set(
    "long int mod remainder floordiv clamp abs where cumsum cat pad arange unbind split chunk sigmoid".split()
)
_TAKE_A_TEMPLATE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class _Bag(NamedTuple):
    node: Node
    given: dict[str, Any]
    batch: Any
    kind: tuple[Any, ...]  # what the bags of one call have in common

    @property
    def lookups(self) -> int:
        return known_number(value(self.given["input"]).numel()) or 0


def _is_only_a_template(node: Node, user: Node) -> bool:
    """Whether `user` takes no more from it than a dtype, a device or a shape."""
    return operation(user) in _TAKE_A_TEMPLATE and node is not user.args[0]


def _may_get_a_gradient(node: Node) -> bool:
    """For the table of a result that leads to no output, a joined call would fill a whole gradient and drop it."""
    waiting, seen = [node], {node}
    while waiting:
        for user in (source := waiting.pop()).users:
            if _is_only_a_template(source, user):
                continue
            if user.op == "output" or operation(user) == "setitem":
                return True
            if user not in seen and requires_grad(user):
                seen.add(user)
                waiting.append(user)
    return False


def _joinable(node: Node) -> _Bag | None:
    given = bag_arguments(node)
    assert given is not None
    ids, table, offsets, weights = (value(given[name]) for name in ("input", "weight", "offsets", "per_sample_weights"))
    if given["mode"] == "max" or given["scale_grad_by_freq"] or not table.is_contiguous():
        return None
    if given["padding_idx"] is not None or given["max_norm"] is not None:
        return None
    if not node.users or (value(node).requires_grad and not _may_get_a_gradient(node)):
        return None
    batch, has_end = value(node).shape[0], offsets is not None and bool(given["include_last_offset"])
    if not known_number(batch):
        return None
    of_weights = None if weights is None else (weights.dtype, weights.requires_grad)
    return _Bag(node, given, batch, (table.dtype, table.device, table.requires_grad, ids.dim(), has_end, of_weights))


class _Group:
    def __init__(self, first: _Bag) -> None:
        self.bags, self.moved = [first], set[Node]()
        self.first_use: Node = min(first.node.users)

    def _in_the_way(self, bag: _Bag) -> set[Node]:
        """What the bag's arguments come from, as far as it stands at or after the first use of a result."""
        found, waiting = set(), list(bag.node.all_input_nodes)
        while waiting:
            if (node := waiting.pop()) not in found and (node >= self.first_use or self._holds(node)):
                found.add(node)
                waiting += node.all_input_nodes
        return found

    def _holds(self, node: Node) -> bool:
        return any(node is bag.node for bag in self.bags)

    def admit(self, bag: _Bag, hazards: Hazards) -> bool:
        first = self.bags[0]
        if bag.kind != first.kind or not statically_known_true(bag.batch == first.batch):
            return False
        if sum(each.lookups for each in (*self.bags, bag)) > MOST_LOOKUPS:
            return False
        if any(changes_gradient_mode([n]) or switches_autocast(n) for n in between(self.bags[-1].node, bag.node)):
            return False
        moved = self._in_the_way(bag)
        if any(operation(node) not in _MOVABLE or hazards.has_effect(node) for node in moved):
            return False
        read = [each for node in (bag.node, *moved) for each in node.all_input_nodes]
        if hazards.setting_between(first.node, bag.node) or hazards.change_after(first.node, read):
            return False
        self.bags.append(bag)
        self.moved |= moved
        self.first_use = min([self.first_use, *bag.node.users])
        return True

    def _concatenation(self) -> tuple[Node, list[Any]] | None:
        """A `cat` or `stack` that only puts the results side by side, as the joined call has them, and its tensors."""
        nodes, user = [bag.node for bag in self.bags], self.first_use
        given = arguments(user, "tensors dim", dim=0) if user.target in (torch.cat, torch.stack) else None
        if given is None or given["dim"] not in (1, 1 - value(user).dim()) or any(len(n.users) > 1 for n in nodes):
            return None
        tensors = list(given["tensors"])
        places = [place for place, tensor in enumerate(tensors) if tensor in nodes]
        return (user, tensors) if tensors[places[0] : places[-1] + 1] == nodes else None

    def _replace_run(self, whole: Node, user: Node, tensors: list[Any]) -> None:
        """Inductor would launch a copy for each result, in forward and in backward."""
        first, count = tensors.index(self.bags[0].node), len(tensors)
        tensors[first : first + len(self.bags)] = [whole]
        if user.target is torch.cat:
            user.args, user.kwargs = (tensors, 1), {}
        else:
            with user.graph.inserting_before(user):
                flat = user.graph.call_function(torch.cat, (tensors, 1))
            flat.meta = dict(user.meta)
            user.target, user.args, user.kwargs = torch.unflatten, (flat, 1, (count, -1)), {}

    def join(self) -> None:
        # No later than the last bag, since autocast or the gradient mode may change after it.
        place = min(self.first_use, self.bags[-1].node)
        for node in sorted(self.moved):
            place.prepend(node)
        tables = list(dict.fromkeys(bag.given["weight"] for bag in self.bags))
        lists = (
            [bag.given[name] for bag in self.bags if bag.given[name] is not None]
            for name in ("input", "offsets", "per_sample_weights")
        )
        features = [tables.index(bag.given["weight"]) for bag in self.bags]
        modes = ",".join(bag.given["mode"] for bag in self.bags)
        has_end = bool(self.bags[0].given["include_last_offset"])
        concatenation = self._concatenation()
        with place.graph.inserting_before(place):
            joined = place.graph.call_function(
                torch.ops.fused_losses._joined_bags, (tables, features, modes, *lists, has_end, concatenation is None)
            )
        joined.meta = self.bags[0].node.meta | {"example_value": [value(bag.node) for bag in self.bags]}
        # Each bag's node keeps its users and its traced value.
        for number, bag in reversed([*enumerate(self.bags)]):
            joined.append(bag.node)
            bag.node.target, bag.node.args, bag.node.kwargs = operator.getitem, (joined, number), {}
        if concatenation is not None:
            whole, *others = (bag.node for bag in self.bags)
            self._replace_run(whole, *concatenation)
            for node in others:
                node.graph.erase_node(node)


def join_bags(rewritten: Sequence[Node], hazards: Hazards) -> Iterator[list[Node]]:
    """Yields the nodes of each joined call. `rewritten` are calls of our `embedding_bag`, in the graph's order."""
    waiting = [bag for node in rewritten if (bag := _joinable(node)) is not None]
    while waiting:
        group = _Group(waiting[0])
        waiting = [bag for bag in waiting[1:] if not group.admit(bag, hazards)]
        if len(group.bags) > 1:
            group.join()
            yield [bag.node for bag in group.bags]
