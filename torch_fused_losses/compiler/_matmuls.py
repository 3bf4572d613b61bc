"""The ways to write an output layer."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._chains.operations import SUMS
from ._nodes import arguments, operation, value
from ._steps import is_supported


class Matmul(NamedTuple):
    nodes: tuple[Node, ...]  # the one that gives the logits first
    input: Node
    weight: Node
    bias: Node | None
    transposed: bool  # the weight is (D, V)

    @property
    def dtype(self) -> torch.dtype:
        """Under autocast, not that of the operands."""
        return value(self.nodes[-1]).dtype


def matmul_of(node: Any) -> Matmul | None:
    """`node` as one weight matrix applied to every token, with the classes last."""
    name = operation(node) if isinstance(node, Node) and is_supported(value(node)) else None
    if name == "linear" and (given := arguments(node, "input weight bias", bias=None)):
        matmul = Matmul((node,), given["input"], given["weight"], given["bias"], False)
    elif name in ("matmul", "mm") and (given := arguments(node, "input other") or arguments(node, "input mat2")):
        matmul = Matmul((node,), given["input"], given.get("other") or given["mat2"], None, True)
    elif name == "addmm" and (given := arguments(node, "input mat1 mat2")):
        matmul = Matmul((node,), given["mat1"], given["mat2"], given["input"], True)
    elif name in SUMS and (given := arguments(node, "input other")):
        biased = _with_bias(node, given["input"], given["other"])
        return biased or (_with_bias(node, given["other"], given["input"]) if name == "add" else None)
    else:
        return None
    fits = is_supported(value(matmul.input)) and is_supported(value(matmul.weight))
    fits = fits and value(matmul.weight).dim() == 2 and not statically_known_true(value(matmul.weight).numel() == 0)
    return matmul if fits and (matmul.bias is None or _is_bias(matmul.bias, node)) else None


def _with_bias(node: Node, unbiased: Any, bias: Any) -> Matmul | None:
    # A sum has its bias already, and looking into it would walk the whole residual stream.
    is_sum = isinstance(unbiased, Node) and operation(unbiased) in SUMS
    matmul = None if is_sum else matmul_of(unbiased)
    if matmul is None or matmul.bias is not None or not _is_bias(bias, unbiased):
        return None
    # A wider bias would be rounded on its way into the fused op.
    return matmul._replace(nodes=(node, unbiased), bias=bias) if value(bias).dtype == matmul.dtype else None


def _is_bias(node: Any, of: Node) -> bool:
    bias, logits = value(node), value(of)
    return (
        is_supported(bias)
        and 1 <= bias.dim() <= logits.dim()
        and statically_known_true(bias.shape[-1] == logits.shape[-1])
        and statically_known_true(bias.numel() == logits.shape[-1])
    )
