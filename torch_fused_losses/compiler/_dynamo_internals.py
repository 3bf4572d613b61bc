"""Every use that the backends make of a private part of PyTorch. The tests of rewrites and backends pin each."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node


def inductor(mode: str | None, options: dict[str, Any] | None) -> tuple[Callable[..., Any], bool]:
    """What `backend="inductor"` stands for, with its checks of the options, and whether it records CUDA graphs."""
    compiler = torch._TorchCompileInductorWrapper(mode, options, None)
    return compiler, compiler.config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def is_compiled(function: Callable[..., Any]) -> bool:
    """Whether it came from `torch.compile`, or is a module whose own `compile` was called."""
    return hasattr(function, "get_compiler_config") or getattr(function, "_compiled_call_impl", None) is not None


def _last_result(graph: Graph) -> tuple[Any, int] | None:
    values = ((node.target, node.meta.get("example_value")) for node in reversed(graph.nodes))
    return next(((target, id(value)) for target, value in values if isinstance(value, Tensor)), None)


def _cause_of_end(module: GraphModule) -> Any:
    """DistributedDataParallel cuts a graph into pieces, of which the last ends as the whole graph did."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    cause: Any = module.compile_subgraph_reason
    if cause.reason.startswith("DDPOptimizer"):
        whole = InstructionTranslator.current_tx().output
        if _last_result(module.graph) == _last_result(whole.graph):
            return whole.compile_subgraph_reason
    return cause


def graph_break_after(module: GraphModule) -> str | None:
    """The `file:line` of the break that ends this graph, or None if the function returns there."""
    cause = _cause_of_end(module)
    return "".join(f"{frame.filename}:{frame.lineno}" for frame in cause.user_stack[-1:]) if cause.graph_break else None


def is_plain_tensor(traced: Any) -> bool:
    """Whether a traced value stands for a dense tensor, and not a subclass or a wrapper of `torch.func`."""
    return type(traced) is FakeTensor and traced.layout == torch.strided and not traced.is_nested


def was_written(traced: Any) -> bool:
    """Whether anything in the graph changed a traced tensor in place."""
    return is_plain_tensor(traced) and (traced.is_inference() or traced._version > 0)


def may_hide_writes(node: Node) -> bool:
    """Tracing does not run a user's Triton kernel."""
    return node.target is torch.ops.higher_order.triton_kernel_wrapper_mutation


def known_number(traced: Any) -> Any:
    """A number's value in the call being traced, with no guard on it. None if it depends on a tensor's data."""
    if isinstance(traced, torch.SymInt | torch.SymFloat):
        return traced.node.hint
    return traced if isinstance(traced, int | float) else None


def changes_gradient_mode(nodes: Iterable[Node]) -> bool:
    """Whether these nodes leave gradients on where they were off, or the reverse. Dynamo records only changes."""
    targets, modes = [node.target for node in nodes], torch.autograd.grad_mode
    return bool(
        targets.count(torch._C._set_grad_enabled) % 2
        or targets.count(modes._enter_inference_mode) != targets.count(modes._exit_inference_mode)
    )


def differentiates_itself(graph: Graph) -> bool:
    targets = [node.target for node in graph.nodes]
    return torch.autograd.grad in targets or any(getattr(t, "__name__", "") == "_enter_dual_level" for t in targets)


@contextmanager
def autocast_off_in(graph: Graph, device: str) -> Iterator[None]:
    """For the nodes that are added meanwhile. A graph that never switches autocast needs none, and stays cacheable."""
    if not any("autocast" in getattr(node.target, "__name__", "") for node in graph.nodes):
        yield
        return
    entered = graph.call_function(torch.amp.autocast_mode._enter_autocast, (device, None, False, None))
    yield
    graph.call_function(torch.amp.autocast_mode._exit_autocast, (entered,))
