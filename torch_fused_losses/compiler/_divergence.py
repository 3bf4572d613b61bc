"""Reading a node as a total of the terms that `_chains/divergence.py` describes, with a chain to each model's head."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._chains.divergence import (
    KL_DEFAULTS,
    KL_PARAMETERS,
    NOT_A_PAIR,
    PATTERN,
    SUM_DEFAULTS,
    SUM_PARAMETERS,
    TOTALS,
    Pair,
    Side,
    Total,
    kl_terms,
    log_ratio,
    weighted,
)
from .._chains.findings import Obstacle, Outcome
from .._chains.forms import Form
from .._chains.operations import CASTS, DIFFERENCES, IN_PLACE, PRODUCTS, RESHAPES, widens_to_float64
from .._ops.divergence.ops import repeats_matmuls
from .._runtime.torch_internals import known_number
from ._chain import Chain, other_uses
from ._dynamo_internals import is_plain_tensor
from ._fusion import Context, against_own_derivatives, comes_from_fused_head, verdict_on_matmul
from ._gains import Request
from ._hazards import Hazards
from ._nodes import arguments, first_argument, operation, value
from ._steps import (
    Detach,
    Exp,
    Product,
    Scale,
    Slice,
    Softmax,
    Step,
    Tanh,
    have_one_shape,
    is_constant_factor,
    is_supported,
    step_before,
)
from ._uses import read

_ENDS = {"kl_div", *TOTALS}


class Divergence(NamedTuple):
    chains: tuple[Chain, ...]  # the student's, the teacher's, and that of any probabilities that weigh their ratio
    form: Form
    total: Total
    token_weights: Node | None = None
    passed: tuple[Node, ...] = ()  # a sum over the classes, and the steps from there to a total of the tokens

    @property
    def pattern(self) -> str:
        return PATTERN

    @property
    def chain(self) -> Chain:
        return self.chains[0]

    @property
    def teacher(self) -> Chain:
        return self.chains[1]

    @property
    def node(self) -> Node:
        return self.chain.loss

    @property
    def is_differentiable(self) -> bool:
        return not self.chain.is_detached

    @property
    def is_by_token(self) -> bool:
        return len(self.total.dims) < value(self.chain.logits).dim()

    @property
    def repeats_matmuls(self) -> bool:
        matmul = self.chain.matmul
        assert matmul is not None
        factors = [step.factor for step in self.chain.logit_steps if isinstance(step, Scale)]
        head = [*factors, *matmul.added_biases, *(each for term in matmul.terms for each in (term.weight, term.bias))]
        trains_head = any(isinstance(each, Node) and self._may_need_gradient(each) for each in head)
        return self.is_differentiable and repeats_matmuls(matmul.dtype, self.is_by_token, trains_head)

    def _may_need_gradient(self, node: Node) -> bool:
        return isinstance(value(node), torch.Tensor) and self.chain.hazards.may_need_gradient(node)


class _Reading(NamedTuple):
    """What one node stands for. The logits of each side are a `Chain` that leads back from that node."""

    pair: Pair
    probs: tuple[Chain, ...] = ()

    @property
    def chains(self) -> tuple[Chain, ...]:
        return self.pair.student.logits, self.pair.teacher.logits, *self.probs

    def followed_by(self, node: Node, dim: int, step: Step | None = None) -> "_Reading":
        """Without a `step`, the node works on each element of the operands that the chains lead back from."""
        student, teacher, *probs = (
            replace(chain, logits=node, dim=dim, steps=(step or Step(node, dim, chain.logits, dim), *chain.steps))
            for chain in self.chains
        )
        sides = self.pair.student._replace(logits=student), self.pair.teacher._replace(logits=teacher)
        return _Reading(Pair(*sides, self.pair.form), tuple(probs))


def _side(end: Chain, node: Any, dim: int) -> Side | None:
    """`node` as a form of one model's logits, on the way to the loss of `end`."""
    if not is_supported(value(node)):
        return None
    trains = not end.is_detached and end.hazards.may_need_gradient(node)
    reading = read(replace(end, logits=node, dim=dim, is_detached=not trains))
    if reading is None or reading.chain.matmul is None:
        return None
    return Side(reading.chain, reading.form, reading.chain.matmul.dtype, trains)


def _sides(end: Chain, first: Any, second: Any, dim: int) -> tuple[Side, Side] | None:
    if (one := _side(end, first, dim)) is None or (other := _side(end, second, dim)) is None:
        return None
    return (one, other) if have_one_shape(first, second) and value(first).device == value(second).device else None


def _kl_arguments(node: Node) -> dict[str, Any] | None:
    return arguments(node, f"input {KL_PARAMETERS}", **KL_DEFAULTS) if operation(node) == "kl_div" else None


def _of_kl_div(end: Chain, given: dict[str, Any], dim: int) -> _Reading | None:
    sides = _sides(end, given["input"], given["target"], dim)
    pair = sides and kl_terms(*sides, given)
    return pair and _Reading(pair)


def _of_product(end: Chain, step: Product) -> _Reading | None:
    for first, second in (step.source, step.other), (step.other, step.source):
        ratio = _of_node(end, first, step.dim, may_multiply=False)
        probs = _side(end, second, step.dim) if ratio else None
        if ratio and probs and (pair := weighted(ratio.pair, probs, Chain.has_same_selected_logits)):
            return _Reading(pair, (probs.logits,))
    return None


def _of_step(end: Chain, step: Step, may_multiply: bool) -> _Reading | None:
    """For a step after the two models have met."""
    changes_classes = isinstance(step, Softmax | Exp | Tanh) or (isinstance(step, Slice) and step.cuts_classes)
    if changes_classes or (isinstance(step, Detach) and not end.is_detached):
        return None
    if isinstance(step, Scale) and not is_constant_factor(value(step.factor)):
        return None
    reading = _of_node(end, step.source, step.source_dim, may_multiply)
    if reading and isinstance(step, Scale):
        form = reading.pair.form.scaled(float(value(step.factor)), step.divides)
        return reading._replace(pair=reading.pair._replace(form=form))
    return reading


def _of_node(end: Chain, node: Any, dim: int, may_multiply: bool = True) -> _Reading | None:
    """`node` as a form of two models' logits. Only one product can be part of that, which keeps the search short."""
    if not is_supported(value(node)):
        return None
    reading, step = None, step_before(node, dim)
    if given := _kl_arguments(node):
        reading = _of_kl_div(end, given, dim) if given["reduction"] == "none" else None
    elif operation(node) in DIFFERENCES and (given := arguments(node, "input other")):
        sides = _sides(end, given["input"], given["other"], dim)
        pair = sides and log_ratio(*sides)
        reading = pair and _Reading(pair)
    elif isinstance(step, Product):
        reading, step = _of_product(end, step) if may_multiply else None, None
    elif step is not None:
        reading = _of_step(end, step, may_multiply)
    return None if reading is None or end.against_taking_over(node) else reading.followed_by(node, dim, step)


def _total(node: Node, rank: int, dim: int) -> Total | None:
    if given := _kl_arguments(node):
        is_reduced = given["reduction"] in ("sum", "mean", "batchmean")
        return Total.of_kl_div(given["reduction"], rank) if is_reduced else None
    given = arguments(node, f"input {SUM_PARAMETERS}", **SUM_DEFAULTS)
    return None if given is None else Total.of_call(str(operation(node)), given, rank, dim)


def _ending_in(loss: Node, node: Node, hazards: Hazards) -> Divergence | None:
    """`node` takes the total, and the op is to run where `loss` stands. A total of everything names no class dim."""
    input, given = first_argument(node), _kl_arguments(node)
    for dim in reversed(range(value(input).dim())):
        if (total := _total(node, value(input).dim(), dim)) is None:
            continue
        end = Chain(loss, input, dim, hazards, is_detached=not hazards.may_need_gradient(loss), reader=node)
        reading = _of_kl_div(end, given, dim) if given else _of_node(end, input, dim)
        if reading and reading.pair.is_terms and known_number(end.classes):
            return Divergence(reading.chains, reading.pair.form, total)
    return None


def _token_weights(product: Node, values: Node, hazards: Hazards) -> Node | None:
    """The other factor, if it is a mask or a constant weight for each token."""
    given = arguments(product, "input other") if operation(product) in PRODUCTS - IN_PLACE else None
    weights: Any = given and given["other" if given["input"] is values else "input"]
    if weights is values or not is_plain_tensor(value(weights)) or hazards.may_need_gradient(weights):
        return None
    return weights if have_one_shape(weights, values) and value(weights).device == value(values).device else None


def _with_total_of_tokens(by_token: Divergence) -> Divergence | None:
    """A mean or a masked sum that is the only use of the tokens' results. Reduced, the op needs no second matmuls."""
    hazards, passed, weights = by_token.chain.hazards, [by_token.node], None
    while len(passed[-1].users) == 1:
        values, (user,) = passed[-1], passed[-1].users
        before, after = value(values), value(user)
        if not is_supported(after) or after.device != before.device or widens_to_float64(before.dtype, after.dtype):
            return None
        if operation(user) in TOTALS and arguments(user, "input"):
            break
        keeps_values = operation(user) in CASTS or (operation(user) in RESHAPES and after.dtype == before.dtype)
        if not (keeps_values and first_argument(user) is values):
            if weights is not None or (weights := _token_weights(user, values, hazards)) is None:
                return None
        passed.append(user)
    else:
        return None
    whole = _ending_in(user, by_token.node, hazards)
    if whole is None or any(map(whole.chain.against_taking_over, passed)):
        return None
    every = tuple(range(value(whole.chain.logits).dim()))
    tokens = [dim for dim in every if dim not in whole.total.dims] if operation(user) == "mean" else []
    return whole._replace(
        total=Total(every, (*whole.total.averaged, *tokens)), token_weights=weights, passed=(*passed,)
    )


def divergence_of(node: Node, hazards: Hazards) -> Divergence | None:
    input = first_argument(node)
    if operation(node) not in _ENDS or not (is_supported(value(input)) and is_supported(value(node))):
        return None
    if widens_to_float64(value(input).dtype, value(node).dtype) or hazards.change_after(node, node.all_input_nodes):
        return None
    found = _ending_in(node, node, hazards)
    return (_with_total_of_tokens(found) or found) if found and len(found.total.dims) == 1 else found


def _why_left_alone(end: Chain, given: dict[str, Any], sides: list[Side], fused_sides: int) -> Obstacle:
    if len(sides) == 2 and all(side.trains for side in sides):
        return Obstacle("both of its operands need a gradient", "Run the teacher under `torch.no_grad()`")
    if fused_sides < len(sides):
        return NOT_A_PAIR
    if given["reduction"] == "none" and _of_kl_div(end, given, end.dim):
        return Obstacle("its terms are not summed over the classes next", "Sum them first, and mask the sums")
    return Obstacle(
        "its operands are not the unchanged softmaxes of two output layers in this graph",
        "Compile the student, the teacher and the loss together, with no graph break between them",
    )


def left_alone(node: Node, context: Context) -> Outcome | None:
    """The rule for a `kl_div` of an output layer that is part of no `Divergence`. It only says why."""
    given, hazards = _kl_arguments(node), context.hazards
    if given is None or not is_supported(value(given["input"])) or not (rank := value(given["input"]).dim()):
        return None
    if not any(other_uses(node, ())):  # it has been fused, and stays only to give its shape
        return None
    end = Chain(node, given["input"], rank - 1, hazards, is_detached=not hazards.may_need_gradient(node))
    sides = [side for name in ("input", "target") if (side := _side(end, given[name], end.dim))]
    chains = [side.logits for side in sides if not context.only_fused_heads or comes_from_fused_head(side.logits)]
    if not chains:
        return None
    verdict = verdict_on_matmul(
        chains[0], [], Request(torch.empty(0, device="meta"), "none", has_divergence=True), context
    )
    no_gain = verdict if isinstance(verdict, Obstacle) else None
    obstacle = against_own_derivatives(context) or no_gain or _why_left_alone(end, given, sides, len(chains))
    return Outcome(obstacle=obstacle)
