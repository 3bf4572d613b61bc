"""Writing the nodes that turn a chain into one call of a fused op."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from .._loss import statistics_dtype
from .._torch_internals import autocast_off_in
from ._chain import Chain
from ._nodes import between, value
from ._products import Product
from ._steps import Permute, Reshape, Scale, Slice, Step, Tanh


class Operands:
    """The arguments that a chain gives its op, as proxies: tensor code on them adds nodes to the graph.

    `rows` is the logits, or the hidden states if there is a `weight`. The tokens come first, in the loss's order but
    not always in its shape, since reshaping sliced logits would copy them.
    """

    def __init__(self, chain: Chain) -> None:
        self._chain, self._tracer = chain, GraphAppendingTracer(chain.loss.graph)
        self.options: dict[str, Any] = {}
        self.weight: Any = None
        self.rows = self._logits() if chain.product is None else self._output_layer(chain.product)
        self._arrange_tokens()
        self._scale_and_cap()
        if any(isinstance(step, Slice) and step.cuts_classes for step in chain.steps):
            self.options["vocab_size"], self.width = (
                int(chain.classes),
                int(value(chain.source).shape[chain.source_dim]),
            )

    def proxy(self, argument: Any) -> Any:
        def wrap(node: Node) -> Any:
            return Proxy(node, self._tracer)

        return map_arg(argument, wrap)

    def by_token(self, tensor: Any, *last: Any) -> Any:
        """`tensor` with its tokens shaped like those of `rows`."""
        if all(type(size) is int for size in self._token_shape):
            return tensor.reshape((*self._token_shape, *last))
        return tensor.reshape((*(self.rows.size(dim) for dim in range(len(self._token_shape))), *last))

    def _as_read_by(self, reader: Node, operand: Node) -> Any:
        """The fused op runs later than `reader` did. Inductor removes the copy again unless something does write."""
        if self._chain.is_undisturbed_since(reader):
            return self.proxy(operand)
        with reader.graph.inserting_before(reader):
            return self.proxy(operand).clone()

    def _logits(self) -> Any:
        chain = self._chain
        logits = self._as_read_by(chain.steps[-1].node, chain.source) if chain.steps else self.proxy(chain.source)
        return logits if chain.source_dim == value(chain.source).dim() - 1 else logits.movedim(chain.source_dim, -1)

    def _output_layer(self, product: Product) -> Any:
        def operand(node: Node, reader: Node) -> Any:
            read = self._as_read_by(reader, node)
            return read if value(node).dtype == product.dtype else read.to(product.dtype)

        hidden, weight = operand(product.input, product.nodes[-1]), operand(product.weight, product.nodes[-1])
        self.weight = weight.t() if product.transposed else weight
        if product.bias is not None:
            bias = operand(product.bias, product.nodes[0])
            self.options["linear_bias"] = bias if value(product.bias).dim() == 1 else bias.flatten()
        return hidden

    def _arrange_tokens(self) -> None:
        """Do to the tokens of `rows` what the chain did to those of the logits."""
        self._token_shape = _without(value(self._chain.source).shape, self._chain.source_dim)
        reshape = None
        for step in reversed(self._chain.steps):
            if isinstance(step, Reshape):
                reshape = step
            elif _moves_tokens(step):
                if reshape is not None:
                    self.rows, reshape = self.rows.reshape(*self._token_sizes(reshape), self.rows.size(-1)), None
                if isinstance(step, Permute):
                    self.rows = self.rows.permute(*step.order, len(step.order))
                elif isinstance(step, Slice):
                    self.rows = self.rows[self.proxy(step.index)]
                self._token_shape = _without(value(step.node).shape, step.dim)

    def _token_sizes(self, step: Step) -> list[Any]:
        """Asking the old node for a size keeps it in the graph, but Inductor computes nothing for that."""
        sizes = _without(list(enumerate(value(step.node).shape)), step.dim)
        return [size if type(size) is int else self.proxy(step.node).size(dim) for dim, size in sizes]

    def _scale_and_cap(self) -> None:
        """`a * tanh(b * z)` is the cap `|a|` on logits scaled by `a * b`."""
        scales: list[Scale] = []
        of_cap: list[Any] = []
        for step in self._chain.steps:
            if isinstance(step, Scale):
                scales.append(step)
            elif isinstance(step, Tanh):
                self.options["softcap"], of_cap = abs(_constant(scales)), [scale.factor for scale in scales]
        varying = [step for step in scales if isinstance(step.factor, Node) and step.factor not in of_cap]
        constant = _constant([step for step in scales if step not in varying])
        if varying:
            scale = self.rows.new_full((), constant, dtype=statistics_dtype(value(self._chain.source)))
            for step in varying:
                is_tensor = isinstance(value(step.factor), Tensor)
                factor = self._as_read_by(step.node, step.factor).reshape(()) if is_tensor else self.proxy(step.factor)
                scale = scale / factor if step.divides else scale * factor
            self.options["logit_scale_tensor"] = scale
        elif constant != 1:
            self.options["logit_scale"] = constant


def _without(entries: Sequence[Any], dim: int) -> list[Any]:
    return [*entries[:dim], *entries[dim + 1 :]]


def _moves_tokens(step: Step) -> bool:
    if isinstance(step, Permute):
        return step.order != sorted(step.order)
    return isinstance(step, Slice) and any(entry != slice(None) for entry in step.index)


def _constant(steps: list[Scale]) -> float:
    """Exact, so that dividing by a cap and multiplying by it leaves no scale. A symbolic factor is guarded on."""
    return float(math.prod(Fraction(float(value(step.factor))) ** (-1 if step.divides else 1) for step in steps))


def replace_loss(chain: Chain, call: Callable[[Operands], Any]) -> None:
    """`call` writes the op's call, and returns a result shaped like the loss."""
    loss, graph, source = chain.loss, chain.loss.graph, value(chain.source)
    before = loss.prev
    with graph.inserting_before(loss):
        operands = Operands(chain)
        # The product may have run under another autocast state than the loss, so the op must not cast on its own.
        with autocast_off_in(graph, source.device.type) if chain.product else nullcontext():
            result = call(operands)
        if value(loss).dtype != torch.promote_types(source.dtype, torch.float32):
            result = result.to(value(loss).dtype)
    for node in between(before, loss):
        node.meta |= {key: loss.meta[key] for key in ("stack_trace", "nn_module_stack", "custom") if key in loss.meta}
    result.node.meta["example_value"] = value(loss)
    loss.replace_all_uses_with(result.node)
    graph.erase_node(loss)
