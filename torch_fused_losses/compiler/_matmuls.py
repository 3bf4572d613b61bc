"""The ways to write an output layer."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._chains.operations import SUMS, widens_to_float64
from .._chains.sums import may_join
from ._nodes import arguments, operation, value
from ._steps import Scale, Step, have_one_shape, is_constant_factor, is_supported, step_before

_MOST_SUMS = 4  # looking further would walk the whole residual stream


class Matmul(NamedTuple):
    nodes: tuple[Node, ...]  # the one that gives the logits first, and the matmul of `weight` last
    input: Node
    weight: Node
    bias: Node | None
    transposed: bool  # the weight is (D, V)
    added_biases: tuple[Node, ...] = ()
    adapters: tuple["Matmul", ...] = ()  # further matmuls that are added, such as LoRA's
    factor: float = 1.0  # of an adapter

    @property
    def dtype(self) -> torch.dtype:
        """Under autocast, not that of the operands."""
        return value(self.nodes[-1]).dtype

    @property
    def terms(self) -> tuple["Matmul", ...]:
        return self, *self.adapters

    @property
    def width(self) -> Any:
        return value(self.input).shape[-1]


def matmul_of(node: Any, sums: int = _MOST_SUMS) -> Matmul | None:
    """`node` as one weight matrix applied to every token, with the classes last, and what is added to that."""
    name = operation(node) if isinstance(node, Node) and is_supported(value(node)) else None
    if name == "linear" and (given := arguments(node, "input weight bias", bias=None)):
        matmul = Matmul((node,), given["input"], given["weight"], given["bias"], False)
    elif name in ("matmul", "mm") and (given := arguments(node, "input other") or arguments(node, "input mat2")):
        matmul = Matmul((node,), given["input"], given.get("other") or given["mat2"], None, True)
    elif name == "addmm" and (given := arguments(node, "input mat1 mat2")):
        matmul = Matmul((node,), given["mat1"], given["mat2"], given["input"], True)
    elif name in SUMS and sums and (given := arguments(node, "input other")):
        total = _sum(node, given["input"], given["other"], sums - 1)
        return total or (_sum(node, given["other"], given["input"], sums - 1) if name == "add" else None)
    else:
        return None
    fits = is_supported(value(matmul.input)) and is_supported(value(matmul.weight))
    fits = fits and value(matmul.weight).dim() == 2 and not statically_known_true(value(matmul.weight).numel() == 0)
    return matmul if fits and (matmul.bias is None or _is_bias(matmul.bias, node)) else None


def _term(node: Any, sums: int, may_scale: bool) -> Matmul | None:
    """A matmul behind casts and, for an adapter, behind constant factors."""
    passed, factor = list[Node](), 1.0
    while is_supported(value(node)) and value(node).dim() and (step := step_before(node, value(node).dim() - 1)):
        if may_scale and isinstance(step, Scale) and is_constant_factor(value(step.factor)):
            factor *= float(value(step.factor)) ** (-1 if step.divides else 1)
        elif type(step) is not Step:
            break
        passed, node = [*passed, node], step.source
    matmul = matmul_of(node, sums)
    return matmul and matmul._replace(nodes=(*passed, *matmul.nodes), factor=factor)


def _sum(node: Node, first: Any, second: Any, sums: int) -> Matmul | None:
    matmul = _term(first, sums, may_scale=False)
    if matmul is None or widens_to_float64(matmul.dtype, value(node).dtype):
        return None
    if (adapter := _term(second, 0, may_scale=True)) is not None and have_one_shape(first, second):
        if not may_join(matmul.width, matmul.dtype, adapter.width, adapter.dtype):
            return None
        total = matmul._replace(nodes=(node, *adapter.nodes, *matmul.nodes), adapters=(*matmul.adapters, adapter))
    elif _is_bias(second, first):
        total = matmul._replace(nodes=(node, *matmul.nodes), added_biases=(*matmul.added_biases, second))
    else:
        return None
    operands = {each for term in total.terms for each in (term.input, term.weight, term.bias, *term.added_biases)}
    return total if operands.isdisjoint(total.nodes) else None


def _is_bias(node: Any, of: Node) -> bool:
    bias, logits = value(node), value(of)
    return (
        is_supported(bias)
        and 1 <= bias.dim() <= logits.dim()
        and statically_known_true(bias.shape[-1] == logits.shape[-1])
        and statically_known_true(bias.numel() == logits.shape[-1])
    )
