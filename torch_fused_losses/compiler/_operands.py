"""Writing the nodes that turn a chain into one call of a fused op."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from .._chains.scaling import Scaling
from .._ops.common.dtypes import statistics_dtype
from ..functional._head import WORKSPACE_BYTES
from ._chain import Chain
from ._dynamo_internals import autocast_off_in, is_view
from ._matmuls import Matmul
from ._nodes import between, value
from ._steps import Permute, Reshape, Scale, Slice, Step, Tanh

# A method call on a new node, which has no traced value, would keep the whole graph out of the compile cache.
aten = torch.ops.aten


def size_of(tensor: Any, dim: int, traced: Any) -> Any:
    """A size of a proxy: the `traced` one if that is a constant, or else a node that reads it."""
    return traced if type(traced) is int else aten.sym_size.int(tensor, dim)


class Operands:
    """The arguments that a chain gives its op, as proxies: tensor code on them adds nodes to the graph.

    `rows` is the logits, or the hidden states if there is a `weight`. The tokens come first, in the loss's order but
    not always in its shape, since reshaping sliced logits would copy them.
    """

    def __init__(self, chain: Chain) -> None:
        self._chain, self._tracer = chain, GraphAppendingTracer(chain.loss.graph)
        self.options: dict[str, Any] = {}
        self.weight: Any = None
        self.rows = self._logits() if chain.matmul is None else self._output_layer(chain.matmul)
        self._arrange_tokens()
        self._scale_and_cap()
        if any(isinstance(step, Slice) and step.cuts_classes for step in chain.steps):
            self.options["vocab_size"] = int(chain.classes)

    def proxy(self, argument: Any) -> Any:
        def wrap(node: Node) -> Any:
            return Proxy(node, self._tracer)

        return map_arg(argument, wrap)

    def by_token(self, tensor: Any, *last: Any) -> Any:
        """`tensor` with its tokens shaped like those of `rows`."""
        sizes = (size_of(self.rows, dim, size) for dim, size in enumerate(self._token_shape))
        return torch.reshape(tensor, (*sizes, *last))

    def _logits(self) -> Any:
        logits, dim = self._chain.source, self._chain.source_dim
        return self.proxy(logits) if dim == value(logits).dim() - 1 else self.proxy(logits).movedim(dim, -1)

    def _output_layer(self, matmul: Matmul) -> Any:
        def cast(node: Node) -> Any:
            return self.proxy(node) if value(node).dtype == matmul.dtype else self.proxy(node).to(matmul.dtype)

        self.weight = torch.t(cast(matmul.weight)) if matmul.transposed else cast(matmul.weight)
        if matmul.bias is not None:
            bias = cast(matmul.bias)
            self.options["linear_bias"] = bias if value(matmul.bias).dim() == 1 else torch.flatten(bias)
        return cast(matmul.input)

    def _arrange_tokens(self) -> None:
        """Do to the tokens of `rows` what the chain did to those of the logits."""
        self._token_shape = _without(value(self._chain.source).shape, self._chain.source_dim)
        reshape = None
        for step in reversed(self._chain.steps):
            if isinstance(step, Reshape):
                reshape = step
            elif _moves_tokens(step):
                if reshape is not None:
                    self.rows, reshape = torch.reshape(self.rows, self._reshaped(reshape)), None
                if isinstance(step, Permute):
                    self.rows = torch.permute(self.rows, (*step.order, len(step.order)))
                elif isinstance(step, Slice):
                    self.rows = self.rows[self.proxy(step.index)]
                self._token_shape = _without(value(step.node).shape, step.dim)

    def _reshaped(self, step: Step) -> list[Any]:
        """Asking the old node for a size keeps it in the graph, but Inductor computes nothing for that."""
        sizes = _without(list(enumerate(value(step.node).shape)), step.dim)
        tokens = [size_of(self.proxy(step.node), dim, size) for dim, size in sizes]
        return [*tokens, aten.sym_size.int(self.rows, len(self._token_shape))]

    def _scale_and_cap(self) -> None:
        """The cap is a constant of the kernels, so a symbolic factor of it is guarded on, wherever it stands."""
        steps = self._chain.steps
        after_tanh = next((steps[:number] for number, step in enumerate(steps) if isinstance(step, Tanh)), ())
        cap_factors = [step.factor for step in after_tanh if isinstance(step, Scale)]
        scales = [step for step in steps if isinstance(step, Scale)]
        varying = [step for step in scales if isinstance(step.factor, Node) and step.factor not in cap_factors]
        scaling = Scaling()
        for step in reversed(steps):
            if isinstance(step, Tanh):
                scaling = scaling.tanh()
            elif isinstance(step, Scale) and step not in varying:
                scaling = scaling.times(float(value(step.factor)), step.divides)
        if scaling.softcap is not None:
            self.options["softcap"] = scaling.softcap
        constant = scaling.logit_scale
        if varying:
            scale = aten.new_full(self.rows, (), constant, dtype=statistics_dtype(value(self._chain.source)))
            for step in varying:
                factor = self.proxy(step.factor)
                factor = factor.reshape(()) if isinstance(value(step.factor), Tensor) else factor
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


def replace_loss(chain: Chain, call: Callable[[Operands], Any], workspace_bytes: int) -> None:
    """`call` writes the op's call, and returns a result shaped like the loss."""
    loss, graph, source = chain.loss, chain.loss.graph, value(chain.source)
    before = loss.prev
    with graph.inserting_before(loss):
        operands = Operands(chain)
        if chain.matmul and workspace_bytes != WORKSPACE_BYTES:
            operands.options["workspace_bytes"] = workspace_bytes
        # The matmul may have run under another autocast state than the loss, so the op must not cast on its own.
        with autocast_off_in(graph, source.device.type) if chain.matmul else nullcontext():
            result = call(operands)
        if value(loss).dtype != statistics_dtype(source):
            result = aten.to(result, value(loss).dtype)
        if chain.hazards.change_after(loss, [loss]) and not is_view(value(loss)):
            # Our result may be a view, which refuses `detach_` and loses its hooks when it is written to.
            result = aten.clone(result)
    for node in between(before, loss):
        node.meta |= {key: loss.meta[key] for key in ("stack_trace", "nn_module_stack", "custom") if key in loss.meta}
    result.node.meta["example_value"] = value(loss)
    loss.replace_all_uses_with(result.node)
    graph.erase_node(loss)
