"""The calls that were deferred, so that the real tensors can be computed exactly as the program asked.

Once one tensor is needed, all its relatives that are still alive are computed too. Views then share memory, and a
copy misses a later write, as if nothing had been deferred.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._chains.findings import Obstacle
from . import report
from .chain import Chain
from .conditions import Conditions
from .internals import writes_to

_numbers = itertools.count()
one_thread = threading.RLock()  # no thread may note a step on a tensor that another is computing


@dataclass(eq=False)
class Family:
    """The nodes that come from one call of an output layer, or from several that were added up.

    A node of two models belongs to the student's family, and is a guest among the `nodes` of the teacher's. The two are
    computed together only while it lives, so a later read of the teacher's logits does not cost the student's.
    """

    nodes: weakref.WeakSet["Node"] = field(default_factory=weakref.WeakSet)
    tensors: weakref.WeakValueDictionary[int, Any] = field(default_factory=weakref.WeakValueDictionary)  # by id
    bypassed: bool = False  # a fused op has taken a gradient past these tensors


class Node:
    """One deferred call. It has its `chain` until it has its `real` tensor.

    `operands` are the tensors that its value depends on and that require a gradient.
    """

    def __init__(
        self, chain: Chain, compute: Callable[..., Tensor], parents: Sequence["Node"], operands: Sequence[Tensor]
    ) -> None:
        self.chain: Chain | None = chain
        self.real: Tensor | None = None
        self.family: Family = trained_among(parents).family if parents else Family()
        self.conditions = Conditions.now(chain.device)
        self._number, self._compute, self._parents = next(_numbers), compute, parents
        self._as_computed: Any = None
        self.displaced_hooks: list[Callable[[Tensor], None]] = []  # each moves one from the operands to the real tensor
        inherited = [operand for parent in parents for operand in parent.operands]
        trained = {id(each): each for each in (*inherited, *operands) if each.requires_grad}
        self.operands: list[Tensor] = list(trained.values()) if chain.is_differentiable else []
        self.family.nodes.add(self)
        for other in {parent.family for parent in parents} - {self.family}:
            if chain.teacher is None:
                self._adopt(other)
            else:
                other.nodes.add(self)

    def _adopt(self, other: Family) -> None:
        self.family.nodes |= other.nodes
        self.family.tensors.update(other.tensors)
        self.family.bypassed |= other.bypassed
        for node in other.nodes:
            if node.family is other:
                node.family = self.family

    def _waiting_relatives(self) -> list["Node"]:
        """The latest first."""
        families, waiting = [self.family], set[Node]()
        for family in families:
            for node in [node for node in family.nodes if node.chain is not None]:
                waiting.add(node)
                families += {each.family for each in (node, *node._parents)} - set(families)
        return sorted(waiting, key=lambda node: -node._number)

    def with_gradient(self) -> "Node":
        """For a copy that was made with gradients off: the same copy with them on."""
        (parent,) = self._parents
        assert self.chain is not None and parent.chain is not None
        with torch.enable_grad():
            return Node(
                replace(self.chain, is_differentiable=parent.chain.is_differentiable), self._compute, [parent], ()
            )

    def _replay(self) -> None:
        with self.conditions.restored():
            self.real = self._compute(*[parent.real for parent in self._parents])
        self._as_computed = writes_to(self.real), self.real.grad_fn
        del self._compute, self._parents  # which frees a tensor in between that nothing else holds
        self.chain = None

    def realize(self, obstacle: Obstacle, trains_another: bool = False) -> Tensor:
        """`trains_another` says that they serve a training step even if they need no gradient, as a teacher's do."""
        with one_thread:
            if self.chain is not None:
                waiting = self._waiting_relatives()
                trains = trains_another or any(node.operands for node in waiting)
                report.not_fused(self.chain.logits.first.settings, obstacle, trains, self.family.bypassed)
                while waiting:
                    waiting.pop()._replay()
        assert self.real is not None
        return self.real

    def operand_gradients(self, gradient: Tensor, obstacle: Obstacle) -> Sequence[Tensor | None]:
        """For a gradient that has reached the deferred tensor itself, and not the real one."""
        real = self.realize(obstacle)
        version, grad_fn = self._as_computed
        if real.grad_fn is not grad_fn and (writes_to(real) != version or real.grad_fn is None):
            raise RuntimeError(
                "a fused model's logits were changed in place, and also passed to a custom autograd.Function: "
                "pass it logits.clone() after the change, or call unfuse"
            )
        options: dict[str, Any] = dict(retain_graph=True, create_graph=torch.is_grad_enabled(), allow_unused=True)
        try:
            return torch.autograd.grad(real, self.operands, gradient, **options)
        except RuntimeError as error:
            if "a second time" not in str(error):
                raise
            raise RuntimeError(
                "a fused model's logits get a gradient both from a custom autograd.Function and from another use: "
                "pass retain_graph=True to backward, or call unfuse"
            ) from error


def trained_among(nodes: Sequence[Node]) -> Node:
    """The first that needs a gradient, or else the first."""
    return next((node for node in nodes if node.operands), nodes[0])
