"""Applying the rule for a call, if it is safe to. In its arguments, each deferred tensor is given as its `Node`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._chains.operations import DIFFERENCES, IN_PLACE, PRODUCTS, SUMS
from .._runtime.torch_internals import is_observed
from .calls import Call, functions_named
from .chain import Chain
from .history import Node, trained_among
from .internals import tree_leaves, tree_map_only
from .matmul import is_plain
from .steps import STEPS
from .uses import USES

RULES = functions_named(STEPS | USES)
_PAIRING = {"kl_div", *DIFFERENCES, *PRODUCTS} - IN_PLACE  # a teacher's logits may come first in these


def apply_rule(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Node | Tensor | None:
    """The node of a step, the result of a use, or None if the call needs the real logits."""
    name = RULES[function]
    if not args and "input" in kwargs:
        args, kwargs = [kwargs["input"]], {key: value for key, value in kwargs.items() if key != "input"}
    node, *rest = args or [None]
    if name in (PRODUCTS | SUMS) - IN_PLACE and len(rest) == 1 and not kwargs and is_plain(node):
        node, *rest = reversed(args)
    if not isinstance(node, Node) or node.chain is None:
        return None
    others = tree_leaves((rest, kwargs))
    tensors = [each for each in others if isinstance(each, Tensor)]
    nodes = [each for each in others if isinstance(each, Node)]
    if not all(each.conditions.allow_deferring() for each in (node, *nodes)):
        return None
    if is_observed([node.chain.logits.first.hidden, *tensors]):
        return None
    trains_others = any(each.requires_grad for each in tensors)
    trains_others |= name not in _PAIRING and any(each.operands for each in nodes)
    if trains_others and torch.is_grad_enabled() and not node.chain.is_differentiable:
        return None  # our op would run without gradients
    if name in USES and not (name == "kl_div" and kwargs.get("reduction") == "none"):
        return _use(trained_among([node, *nodes]), _call(name, function, node, rest, kwargs))
    joining = {id(each) for other in nodes for each in other.operands} - set(map(id, node.operands))
    has_new_operand = (joining and node.operands) or any(each.requires_grad for each in tensors)
    if has_new_operand and any(each.family.bypassed for each in (node, *nodes)):
        return None  # the operand may come from these logits, and a node's operands must be independent
    if name in IN_PLACE and not _may_change_in_place(node, node.chain, nodes):
        return None
    most = max(node.chain.logits.width, node.chain.logits.first.hidden.numel())  # no step takes a larger operand
    if not all(is_plain(each) and each.numel() <= most for each in tensors):
        return None
    copies = {id(each): each.clone() for each in tensors}  # the program may change these before they are used
    rest, kwargs = tree_map_only(Tensor, lambda each: copies[id(each)], (rest, kwargs))
    chain = _step(_call(name, function, node, rest, kwargs))
    if chain is None or chain is node.chain:
        return None if chain is None else node

    def replay(first: Tensor, *_: Tensor) -> Tensor:
        real_rest, real_kwargs = tree_map_only(Node, lambda each: each.real, (rest, kwargs))
        return function(first, *real_rest, **real_kwargs)

    return Node(chain, replay, [node, *nodes], list(copies.values()))


def _call(name: str, function: Any, node: Node, rest: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    return Call(name, function, *tree_map_only(Node, lambda each: each.chain, (node, tuple(rest), kwargs)))


def _may_change_in_place(node: Node, chain: Chain, others: list[Node]) -> bool:
    """Not if a relative would have to see the change, or if autograd would have to miss it."""
    return len(node.family.tensors) == 1 and node not in others and torch.is_grad_enabled() == chain.is_differentiable


def _use(node: Node, call: Call) -> Tensor | None:
    """`node` is the argument that a gradient would have reached."""
    assert node.chain is not None
    with torch.set_grad_enabled(torch.is_grad_enabled() and node.chain.is_differentiable):
        result = USES[call.name](call.chain, call)
    node.family.bypassed |= result is not None and result.requires_grad
    return result


def _step(call: Call) -> Chain | None:
    """The call's own chain if it returns its argument, as a cast to its own dtype does."""
    before = call.chain
    try:
        chain = STEPS[call.name](before, call)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None  # the real call says what is wrong, in PyTorch's words
    if chain is None:
        return None
    if chain.like is before.like and call.name != "detach":
        return before
    like = before.like if call.name in IN_PLACE else chain.like
    return replace(chain, like=like, is_differentiable=chain.is_differentiable and torch.is_grad_enabled())
