"""Reading a node as one of the uses that `_chains/uses.py` describes, with the chain back to its output layer."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._chains.forms import Form
from .._chains.operations import widens_to_float64
from .._chains.passes import Need
from .._chains.signatures import LOSS_DEFAULTS
from .._chains.uses import LOSSES, REDUCTIONS, gather_pattern, loss_pattern, reduction_of
from .._runtime.torch_internals import known_number
from . import _cross_entropy, _log_probs
from ._chain import Chain, with_matmul
from ._dynamo_internals import is_plain_tensor
from ._hazards import Hazards
from ._nodes import arguments, first_argument, operation, value
from ._steps import Detach, Exp, Product, Scale, Slice, Softmax, Step, Tanh, is_constant_factor, step_before

ENDS = {*LOSSES, *REDUCTIONS, "gather"}


class Use(NamedTuple):
    chains: tuple[Chain, ...]  # its own, and then those of the other factors of a product
    form: Form
    pattern: str
    given: dict[str, Any]
    statistics: tuple[str, ...] = ()

    @property
    def chain(self) -> Chain:
        return self.chains[0]

    @property
    def node(self) -> Node:
        return self.chain.loss

    @property
    def name(self) -> str:
        return str(operation(self.node))

    @property
    def has_ids(self) -> bool:
        return self.name not in REDUCTIONS

    @property
    def is_differentiable(self) -> bool:
        return not self.chain.is_detached

    @property
    def needs(self) -> set[Need]:
        return {Need(name, self.is_differentiable) for name in self.statistics}


def _after(form: Form, step: Step, earlier: list[Step]) -> Form | None:
    """For any step but a product."""
    is_capped = any(isinstance(each, Tanh) for each in earlier)
    if isinstance(step, Scale) and (is_capped or not form.is_logits):
        if not is_constant_factor(factor := value(step.factor)):
            return None
        return form if form.is_logits else form.scaled(float(factor), step.divides)
    if isinstance(step, Tanh) or (isinstance(step, Slice) and step.cuts_classes):
        return form if form.is_logits and not (is_capped and isinstance(step, Tanh)) else None
    if isinstance(step, Softmax):
        return form.normalised(str(operation(step.node)))
    return form.exp() if isinstance(step, Exp) else form


class _Reading(NamedTuple):
    chain: Chain
    factors: list[Chain]  # the other sides of its products
    form: Form


def read(chain: Chain) -> _Reading | None:
    """Follow it back as far as any step goes, and then forward to see what it stands for."""
    while (step := step_before(chain.source, chain.source_dim)) and not chain.against_taking_over(chain.source):
        chain = replace(chain, steps=(*chain.steps, step))
    whole = with_matmul(chain)
    if not isinstance(whole, Chain) or (whole.has(Detach) and not whole.is_detached):
        return None
    factors, earlier = list[Chain](), list[Step]()
    form: Form | None = Form()
    for step in reversed(whole.steps):
        assert form is not None
        if isinstance(step, Product):
            other = read(replace(chain, logits=step.other, dim=step.dim, steps=(), reader=step.node))
            so_far = replace(whole, steps=tuple(reversed(earlier)), logits=step.source, dim=step.dim)
            if other is None or not so_far.has_same_selected_logits(other.chain):
                return None
            factors, form = [*factors, other.chain, *other.factors], form.times(other.form)
        else:
            form = _after(form, step, earlier)
        if form is None:
            return None
        earlier.append(step)
    return None if form is None else _Reading(whole, factors, form)


def _arguments(node: Node, name: str, rank: int) -> tuple[dict[str, Any], int] | None:
    """With the dimension that the call takes for the classes."""
    if name in LOSSES:
        given = arguments(node, _cross_entropy.SIGNATURE, **LOSS_DEFAULTS)
        is_usual = given and not _cross_entropy.unsupported(given) and value(given["target"]).dtype == torch.int64
        return (given, min(rank - 1, 1)) if given and is_usual else None
    if name == "gather":
        given = arguments(node, _log_probs.SIGNATURE, sparse_grad=False)
    else:
        given = arguments(node, "input dim keepdim dtype", keepdim=False, dtype=None)
    dim = given and given["dim"]
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    return (given, dim % rank) if given and type(dim) is int and not given.get("sparse_grad") else None


def use_of(node: Node, hazards: Hazards) -> Use | None:
    name, input = str(operation(node)), first_argument(node)
    if not (is_plain_tensor(value(input)) and is_plain_tensor(value(node)) and value(input).dim()):
        return None
    if (bound := _arguments(node, name, value(input).dim())) is None:
        return None
    given, dim = bound
    reading = read(Chain(node, input, dim, hazards, is_detached=not hazards.may_need_gradient(node)))
    if reading is None or hazards.change_after(node, node.all_input_nodes):
        return None
    chains, form = (reading.chain, *reading.factors), reading.form
    is_float = value(node).is_floating_point() and not widens_to_float64(value(input).dtype, value(node).dtype)
    if not known_number(chains[0].classes) or not (is_float or name == "argmax"):
        return None
    if name in LOSSES:
        return Use(chains, form, loss_pattern(name), given) if form == LOSSES[name] else None
    if name == "gather":
        pattern, fits = gather_pattern(form), not _log_probs.against_index(chains[0], value(given["index"]))
        return Use(chains, form, pattern, given, ("lse",) * form.is_logits) if pattern and fits else None
    reduction = reduction_of(name, form)
    return reduction and Use(chains, form, reduction.pattern, given, reduction.statistics)
