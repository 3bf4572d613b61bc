"""Finding the nodes that a rewrite may not cross.

A fused op reads its operands later than the program did, and again in backward. The tensors between them and the loss
no longer exist, so a hook on one would never run.
"""

from collections.abc import Collection, Iterable

from torch.fx import Graph, Node

from .._chains.findings import Obstacle
from ._dynamo_internals import only_runs_its_regions
from ._effects import Effect, effect_of, storages
from ._nodes import describe, value


class Hazards:
    """The nodes of a graph that are not known to be harmless.

    If the graph is a region, `outer` has those that follow its call: they can reach its inputs and results.
    """

    def __init__(self, graph: Graph, outer: Iterable[tuple[Node, Effect]] = (), may_loop: bool = False) -> None:
        self._own = [(node, effect) for node in graph.nodes if any(effect := effect_of(node))]
        self._outer, self._may_loop = list(outer), may_loop

    def in_region(self, graph: Graph, call: Node) -> "Hazards":
        return Hazards(graph, self._after(call), self._may_loop or not only_runs_its_regions(call.target))

    def _after(self, node: Node) -> list[tuple[Node, Effect]]:
        return [(later, effect) for later, effect in self._own if later > node] + self._outer

    def change_after(self, node: Node, tensors: Iterable[Node], besides: Collection[Node] = ()) -> Node | None:
        """The first later node that may change one of `tensors`, through any alias."""
        watched = storages(tensors)
        for later, effect in self._after(node):
            if (effect.changes_any_tensor or effect.changed & watched) and later not in besides:
                return later
        return None

    def may_need_gradient(self, node: Node) -> bool:
        """A traced value can deny it: it shows a later `detach_`, and only the first round of a loop."""
        is_unsure = self._may_loop or self.change_after(node, [node]) is not None
        return value(node).requires_grad or (is_unsure and value(node).is_floating_point())

    def has_effect(self, node: Node) -> bool:
        return any(node is each for each, _ in self._own)

    def setting_between(self, first: Node, last: Node) -> Node | None:
        """A node after which `first` might compute something else, if it ran where `last` stands."""
        return next((node for node, effect in self._own if effect.changes_settings and first < node < last), None)


def changed_by(node: Node, what: str) -> Obstacle:
    return Obstacle(
        f"{describe(node)} may change {what}, in place or through autograd",
        "Use an operation that returns a new tensor, give it a copy, or move it to before their use",
    )
