"""Following a loss's logits back towards the output layer, and finding who else needs them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from torch.fx import Node

from .._chains.findings import Obstacle
from .._chains.operations import CASTS, IN_PLACE, METADATA, RESHAPES, SLICES
from ._dynamo_internals import changes_gradient_mode
from ._hazards import Hazards, changed_by
from ._matmuls import Matmul, matmul_of
from ._nodes import COPIES_AND_VIEWS, between, describe, first_argument, operation, value
from ._steps import (
    Detach,
    Exp,
    LogSoftmax,
    Permute,
    Pick,
    Product,
    Scale,
    Slice,
    Softmax,
    Step,
    Tanh,
    is_constant_factor,
    step_before,
)

_NO_NODES = dict.fromkeys(("node", "source", "dim", "source_dim"))  # what two steps that do the same need not share


def token_shape(node: Node, dim: int) -> list[str]:
    """As text, since comparing symbolic sizes would put a guard on them."""
    return [str(size) for place, size in enumerate(value(node).shape) if place != dim]


def moves_tokens(step: Step) -> bool:
    if isinstance(step, Permute):
        return step.order != sorted(step.order)
    return isinstance(step, Pick) or (isinstance(step, Slice) and any(entry != slice(None) for entry in step.index))


@dataclass(frozen=True)
class Chain:
    """`loss` reads `logits`, whose classes lie along `dim`. `steps` lead back from there, the latest first."""

    loss: Node
    logits: Node
    dim: int
    hazards: Hazards
    steps: tuple[Step, ...] = ()
    matmul: Matmul | None = None  # what gives the `source`, if the loss is to be fused with it
    is_detached: bool = False  # the op is given detached operands, so no gradient mode matters
    reader: Node | None = None  # of `logits`, if that is a product on the way to the loss

    @property
    def source(self) -> Node:
        return self.steps[-1].source if self.steps else self.logits

    @property
    def source_dim(self) -> int:
        return self.steps[-1].source_dim if self.steps else self.dim

    @property
    def classes(self) -> int:
        return value(self.logits).shape[self.dim]

    @property
    def nodes(self) -> list[Node]:
        """What the fused op replaces, besides the loss."""
        return [*(step.node for step in self.steps), *(self.matmul.nodes if self.matmul else ())]

    @property
    def edges(self) -> set[tuple[Node, Node]]:
        """Each node of the chain, with the one that reads it."""
        line, inner = [self.reader or self.loss, *(step.node for step in self.steps), self.source], self.matmul
        within = (
            [(read, node) for node in inner.nodes for read in node.all_input_nodes if read in inner.nodes]
            if inner
            else []
        )
        return {*zip(line[1:], line, strict=False), *within}

    @property
    def logit_steps(self) -> list[Step]:
        """Those that still give logits, the earliest first."""
        return list(takewhile(lambda step: not isinstance(step, Softmax | Product), reversed(self.steps)))

    @property
    def selection(self) -> list[Any]:
        """Two chains of one matmul have the same tokens in the same order if these are equal. Empty for all tokens."""
        moves = (step for step in reversed(self.steps) if moves_tokens(step))
        return [(token_shape(step.source, step.source_dim), type(step), vars(step) | _NO_NODES) for step in moves]

    @property
    def is_simple(self) -> bool:
        """Whether `follow` finds all of it."""
        has_log_softmax, taken = self.has(LogSoftmax), replace(self, steps=())
        return all(
            _may_extend(replace(taken, steps=self.steps[:done]), step, has_log_softmax)
            for done, step in enumerate(self.steps)
        )

    def has_same_selected_logits(self, other: "Chain") -> bool:
        return self.has_same_logits(other) and self.selection == other.selection

    def has_same_logits(self, other: "Chain") -> bool:
        """Whether a token has the same logits in both."""

        def arithmetic(chain: Chain) -> list[Any]:
            steps = (step for step in chain.logit_steps if isinstance(step, Scale | Tanh))
            return [chain.source, str(chain.classes), *(vars(step) | _NO_NODES for step in steps)]

        return arithmetic(self) == arithmetic(other)

    def has(self, kind: type[Step]) -> bool:
        return any(isinstance(step, kind) for step in self.steps)

    def against_taking_over(self, *nodes: Node) -> Obstacle | None:
        """Why the fused op, which runs where the loss stands, could not do the work of `nodes`."""
        own = {self.loss, *self.nodes, *nodes}
        for node in nodes:
            if change := self.hazards.change_after(node, [node, *node.all_input_nodes], own):
                return changed_by(change, "the logits or what they are made from")
            if unknown := self.hazards.setting_between(node, self.loss):
                return Obstacle(
                    f"{describe(unknown)} runs between the logits and the loss, and is not known to be harmless",
                    "Move it before the output layer or after the loss",
                )
            if not self.is_detached and changes_gradient_mode(between(node, self.loss)):
                return Obstacle(
                    "gradients are switched on or off before the loss", "Compute the logits and the loss in one mode"
                )
        return None

    def other_uses(self, node: Node) -> Iterator[tuple[Node, Node]]:
        return other_uses(node, self.edges)


def other_uses(node: Node, edges: Collection[tuple[Node, Node]]) -> Iterator[tuple[Node, Node]]:
    """Each use of `node` off these edges, looking through whole copies and views: what is used, and by whom."""
    for user in node.users:
        if (node, user) in edges:
            if [*user.args, *user.kwargs.values()].count(node) > 1:  # as its own target, say
                yield node, user
        elif operation(user) in COPIES_AND_VIEWS and first_argument(user) is node and "out" not in user.kwargs:
            uses = list(other_uses(user, edges))
            yield from [(node, user)] if uses and operation(user) in SLICES else uses
        elif operation(user) not in METADATA | CASTS | RESHAPES:  # `x.type_as(node)` reads no values
            yield node, user


def follow(
    loss: Node, logits: Node, dim: int, hazards: Hazards, *, log_probs: bool, is_detached: bool = False
) -> Chain:
    """The longest chain that one fused op can stand for. With `log_probs`, it may pass one `log_softmax`."""
    chain = Chain(loss, logits, dim, hazards, is_detached=is_detached)
    while chain.against_taking_over(chain.source) is None:
        step = step_before(chain.source, chain.source_dim)
        if step is None or not _may_extend(chain, step, log_probs):
            break
        chain = replace(chain, steps=(*chain.steps, step))
    return chain


def _may_extend(chain: Chain, step: Step, log_probs: bool) -> bool:
    if type(step) in (Softmax, Exp, Detach, Product):
        return False
    if log_probs and not chain.has(LogSoftmax):
        return not isinstance(step, Scale | Tanh) and not (isinstance(step, Slice) and step.cuts_classes)
    if isinstance(step, Tanh):  # the factors after it make the cap, which is a constant of the kernels
        factors = (later.factor for later in chain.steps if isinstance(later, Scale))
        return not chain.has(Tanh) and all(is_constant_factor(value(factor)) for factor in factors)
    return not isinstance(step, LogSoftmax)


def on_logits(chain: Chain) -> Chain:
    """The part of a chain that may be fused while the logits stay: their other users must see a change in place."""
    for length, step in enumerate(chain.steps):
        if operation(step.node) in IN_PLACE or isinstance(step, Pick):
            return replace(chain, steps=chain.steps[:length])
    return chain


def with_matmul(chain: Chain) -> Chain | Obstacle:
    """The chain from its output layer on, whoever else uses the logits."""
    source, matmul = chain.source, matmul_of(chain.source)
    if source.op == "placeholder":
        return Obstacle(
            "the logits are computed outside this graph",
            "Compile the output layer and the loss together, with no graph break between them",
        )
    if obstacle := chain.against_taking_over(*(matmul.nodes if matmul else [source])):
        return obstacle
    if matmul is None:
        return Obstacle(
            f"the logits come from {describe(source)}, which the fused op cannot take over",
            "Keep to a weight matrix with any biases and adapters, "
            "followed only by casts, views, token slices, scalar factors and a soft cap",
        )
    if chain.source_dim != value(source).dim() - 1:
        return Obstacle(
            "the classes do not run along the last dimension of the product", "Write the product as `hidden @ weight.T`"
        )
    return replace(chain, matmul=matmul)
