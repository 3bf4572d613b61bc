"""Writing the nodes that turn a chain into one call of a fused op."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from .._chains import sums
from .._chains.scaling import Scaling
from .._ops.common.dtypes import statistics_dtype
from ..functional._head import WORKSPACE_BYTES
from ._chain import Chain, moves_tokens
from ._dynamo_internals import autocast_off_in, is_view
from ._matmuls import Matmul
from ._nodes import between, value
from ._steps import Permute, Pick, Reshape, Scale, Slice, Step, Tanh

# A method call on a new node, which has no traced value, would keep the whole graph out of the compile cache.
aten = torch.ops.aten
_PLACES = "fused_losses_places"  # in the `meta` of a node that picks tokens by a mask


def size_of(tensor: Any, dim: int, traced: Any) -> Any:
    """A size of a proxy: the `traced` one if that is a constant, or else a node that reads it."""
    return traced if type(traced) is int else aten.sym_size.int(tensor, dim)


class Operands:
    """The arguments that a chain gives its op, as proxies: tensor code on them adds nodes to the graph.

    `rows` is the logits, or the hidden states if there is a `weight`. The tokens come first, in the loss's order but
    not always in its shape, since reshaping sliced logits would copy them.
    """

    def __init__(self, chain: Chain, tracer: GraphAppendingTracer) -> None:
        self._chain, self._tracer = chain, tracer
        self.options: dict[str, Any] = {}
        self.weight: Any = None
        self.all_rows = self._logits() if chain.matmul is None else self._output_layer(chain.matmul)
        self.rows = self._arranged(self.all_rows)
        self._scale_and_cap()
        if any(isinstance(step, Slice) and step.cuts_classes for step in chain.steps):
            self.options["vocab_size"] = int(chain.classes)

    def proxy(self, argument: Any) -> Any:
        def wrap(node: Node) -> Any:
            return Proxy(node, self._tracer)

        return map_arg(argument, wrap)

    def as_head(self, is_differentiable: bool, on_all_tokens: bool = False) -> dict[str, Any]:
        """The keywords of a public linear op, with the tokens flat."""
        rows = torch.flatten(aten.unsqueeze(self.all_rows if on_all_tokens else self.rows, 0), 0, -2)
        head = dict(self.options, input=rows, linear_weight=self.weight)
        detached = [] if is_differentiable else [name for name in head if isinstance(head[name], Proxy)]
        return head | {name: torch.detach(head[name]) for name in detached}

    def by_token(self, tensor: Any, *last: Any) -> Any:
        """`tensor` with its tokens shaped like those of `rows`."""
        sizes = (size_of(self.rows, dim, size) for dim, size in enumerate(self._token_shape))
        return torch.reshape(tensor, (*sizes, *last))

    def _logits(self) -> Any:
        logits, dim = self._chain.source, self._chain.source_dim
        return self.proxy(logits) if dim == value(logits).dim() - 1 else self.proxy(logits).movedim(dim, -1)

    def _output_layer(self, matmul: Matmul) -> Any:
        def narrowed(node: Node) -> Any:
            return self.proxy(node) if value(node).dtype == matmul.dtype else self.proxy(node).to(matmul.dtype)

        def flat(bias: Node, proxy: Any) -> Any:
            return proxy if value(bias).dim() == 1 else torch.flatten(proxy)

        def term(each: Matmul) -> sums.Term:
            weight = torch.t(narrowed(each.weight)) if each.transposed else narrowed(each.weight)
            bias = None if each.bias is None else flat(each.bias, narrowed(each.bias))
            return sums.Term(narrowed(each.input), weight, bias, each.factor)

        terms = [term(each) for each in matmul.terms]
        input, self.weight, bias, _ = terms[0]
        if matmul.adapters:
            input, self.weight = sums.joined_matrices(terms, matmul.dtype)
        if matmul.adapters or matmul.added_biases:
            bias = sums.joined_bias(terms, [flat(each, self.proxy(each)) for each in matmul.added_biases], matmul.dtype)
        if bias is not None:
            self.options["linear_bias"] = bias
        return input

    def token_numbers(self) -> Any:
        """Which of `all_rows` each of `rows` is."""
        ones = torch.ones_like(self.all_rows[..., :1], dtype=torch.int64, memory_format=torch.contiguous_format)
        return torch.flatten(self._arranged(aten.reshape_as(torch.cumsum(torch.flatten(ones), 0) - 1, ones)))

    def _arranged(self, rows: Any) -> Any:
        """Do to the tokens of `rows` what the chain did to those of the logits."""
        self._token_shape = _without(value(self._chain.source).shape, self._chain.source_dim)
        reshape = None
        for step in reversed(self._chain.steps):
            if isinstance(step, Reshape):
                reshape = step
            elif moves_tokens(step):
                if reshape is not None:
                    rows, reshape = torch.reshape(rows, self._reshaped(rows, reshape)), None
                if isinstance(step, Permute):
                    rows = torch.permute(rows, (*step.order, len(step.order)))
                elif isinstance(step, Slice):
                    rows = rows[self.proxy(step.index)]
                elif isinstance(step, Pick):
                    places = self.proxy(_places(step))
                    rows = rows[tuple(places[:, dim] for dim in range(value(step.mask).dim()))]
                self._token_shape = _without(value(step.node).shape, step.dim)
        return rows

    def _reshaped(self, rows: Any, step: Step) -> list[Any]:
        """Asking the old node for a size keeps it in the graph, but Inductor computes nothing for that."""
        sizes = _without(list(enumerate(value(step.node).shape)), step.dim)
        tokens = [size_of(self.proxy(step.node), dim, size) for dim, size in sizes]
        return [*tokens, aten.sym_size.int(rows, len(self._token_shape))]

    def _scale_and_cap(self) -> None:
        """The cap is a constant of the kernels, so a symbolic factor of it is guarded on, wherever it stands."""
        steps = self._chain.logit_steps[::-1]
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


def _places(pick: Pick) -> Node:
    """Where the mask is set. This one node takes over the size that depends on data, which may be defined only once."""
    meta = pick.node.meta
    if _PLACES not in meta:
        with pick.node.graph.inserting_before(pick.node):
            meta[_PLACES] = pick.node.graph.call_function(torch.nonzero, (pick.mask,))
        meta[_PLACES].meta |= {key: meta[key] for key in ("unbacked_bindings", "stack_trace") if key in meta}
    return meta[_PLACES]


def _without(entries: Sequence[Any], dim: int) -> list[Any]:
    return [*entries[:dim], *entries[dim + 1 :]]


@contextmanager
def writing_in_place_of(chain: Chain, tracer: GraphAppendingTracer) -> Iterator[Operands]:
    """Meanwhile, code on proxies adds its nodes before the chain's loss."""
    loss, graph, matmul, before = chain.loss, chain.loss.graph, chain.matmul, chain.loss.prev
    with graph.inserting_before(loss):
        operands = Operands(chain, tracer)
        # The matmul may have run under another autocast state than the loss, so the op must not cast on its own.
        device, has_wide_bias = value(chain.source).device.type, bool(matmul and matmul.added_biases)
        with autocast_off_in(graph, device, has_wide_bias) if matmul else nullcontext():
            yield operands
    for node in between(before, loss):
        node.meta |= {key: loss.meta[key] for key in ("stack_trace", "nn_module_stack", "custom") if key in loss.meta}


def hand_over(old: Node, new: Node) -> None:
    new.meta["example_value"] = value(old)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def replace_loss(chain: Chain, call: Callable[[Operands], Any], workspace_bytes: int) -> None:
    """`call` writes the op's call, and returns a result shaped like the loss."""
    loss = chain.loss
    with writing_in_place_of(chain, GraphAppendingTracer(loss.graph)) as operands:
        if chain.matmul and workspace_bytes != WORKSPACE_BYTES:
            operands.options["workspace_bytes"] = workspace_bytes
        result = call(operands)
        if value(loss).dtype != statistics_dtype(value(chain.source)):
            result = aten.to(result, value(loss).dtype)
        if chain.hazards.change_after(loss, [loss]) and not is_view(value(loss)):
            # Our result may be a view, which refuses `detach_` and loses its hooks when it is written to.
            result = aten.clone(result)
    hand_over(loss, result.node)


def keep_only_size(pick: Pick) -> Node:
    """The graph asks picked logits how many they are, and would compute them for that. The mask alone can say."""
    node, tracer = pick.node, GraphAppendingTracer(pick.node.graph)
    with node.graph.inserting_before(node):
        places, source = (Proxy(each, tracer) for each in (_places(pick), pick.source))
        sizes = list(enumerate(value(pick.source).shape))[value(pick.mask).dim() :]
        shape = aten.sym_size.int(places, 0), *(size_of(source, dim, size) for dim, size in sizes)
        empty = aten.new_empty(places, shape, dtype=value(node).dtype)
    hand_over(node, empty.node)
    return empty.node
