"""Every use that the backends make of a private part of PyTorch. The tests of rewrites and backends pin each."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves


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


def is_erased(node: Node) -> bool:
    return node._erased


def is_view(traced: Tensor) -> bool:
    return traced._is_view()


def storages_of(traced: Any) -> set[int] | None:
    """An id for the memory of each tensor in a traced value. None if some of it cannot be seen."""
    found: set[int] = set()
    for leaf in tree_leaves(traced):
        if is_traceable_wrapper_subclass(leaf):
            inner = storages_of([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
            if inner is None:
                return None
            found |= inner
        elif isinstance(leaf, FakeTensor) and leaf.layout == torch.strided:
            found.add(id(leaf.untyped_storage()))
        elif not isinstance(leaf, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            return None
    return found


class Schema(NamedTuple):
    """What one overload of an op declares."""

    positional: tuple[str, ...]
    written: tuple[str, ...]
    returns: bool


def schemas_of(op: Any) -> tuple[Schema, ...]:
    """For an op of any library, or a name such as "aten::add". Anything else has none."""
    if isinstance(op, torch._ops.OpOverload):
        return (_read_schema(op._schema),)
    name = op._qualified_op_name if isinstance(op, torch._ops.OpOverloadPacket) else op
    return _schemas_named(name) if isinstance(name, str) else ()


@cache
def _schemas_named(name: str) -> tuple[Schema, ...]:
    """Without TorchScript's overloads for lists and numbers, which have no kernel."""
    schemas = torch._C._jit_get_schemas_for_operator(name)
    kept = (each for each in schemas if torch._C._dispatch_has_kernel(f"{name}.{each.overload_name}".rstrip(".")))
    return tuple(map(_read_schema, kept))


def _read_schema(schema: Any) -> Schema:
    return Schema(
        tuple(argument.name for argument in schema.arguments if not argument.kwarg_only),
        tuple(argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write),
        bool(schema.returns),
    )


_FUNCTION_MODULES = {
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._tensor",
    "torch._C._nn",
    "torch._C._linalg",
    "torch._C._special",
    "torch._C._fft",
}


def is_pytorch_function(target: Any) -> bool:
    """Whether it is one of PyTorch's functions or methods on tensors, which carry the name of their ATen op."""
    is_method = getattr(target, "__objclass__", None) is torch._C.TensorBase
    return is_method or getattr(target, "__module__", None) in _FUNCTION_MODULES


# By module. They switch gradients or autocast, for which the rules allow, or only check, label or read something.
_HARMLESS_HELPERS = {
    "builtins": {"getattr", "len", "min", "max", "abs", "round", "int", "float", "bool"},
    "torch": {
        "sym_int",
        "sym_float",
        "sym_not",
        "sym_min",
        "sym_max",
        "sym_ite",
        "sym_sum",
        "_check",
        "_check_is_size",
        "set_autocast_enabled",
        "set_autocast_dtype",
        "set_autocast_cache_enabled",
        "clear_autocast_cache",
        "autocast_increment_nesting",
        "autocast_decrement_nesting",
    },
    "torch._C": {"_set_grad_enabled", "_log_api_usage_once"},
    "torch._C._autograd": {"_get_data_attr"},
    "torch.amp.autocast_mode": {"_enter_autocast", "_exit_autocast"},
    "torch.autograd.grad_mode": {"_enter_inference_mode", "_exit_inference_mode"},
}


def is_harmless_helper(target: Any) -> bool:
    """Whether it is one of the functions without a schema that Dynamo records, and that change no tensor."""
    module = getattr(target, "__module__", None) or ""
    is_listed = getattr(target, "__name__", None) in _HARMLESS_HELPERS.get(module, ())
    return is_listed or module in ("math", "torch._ops.profiler")


def _higher_order_name(target: Any) -> str | None:
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None


def only_runs_its_regions(target: Any) -> bool:
    return _higher_order_name(target) in ("tag_activation_checkpoint", "cond", "invoke_subgraph", "flex_attention")


def reaches_only_its_arguments(target: Any) -> bool:
    """A user's Triton kernel, `autograd.Function` or hook. Each may do anything to the tensors that it is given."""
    return _higher_order_name(target) in ("triton_kernel_wrapper_mutation", "autograd_function_apply", "register_hook")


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


def switches_autocast(node: Node) -> bool:
    return "autocast" in getattr(node.target, "__name__", "")


@contextmanager
def autocast_off_in(graph: Graph, device: str, also_the_callers: bool) -> Iterator[None]:
    """For the nodes that are added meanwhile. A graph that never switches autocast needs none, and stays cacheable."""
    if not (any(map(switches_autocast, graph.nodes)) or (also_the_callers and torch.is_autocast_enabled(device))):
        yield
        return
    entered = graph.call_function(torch.amp.autocast_mode._enter_autocast, (device, None, False, None))
    yield
    graph.call_function(torch.amp.autocast_mode._exit_autocast, (entered,))


while_tracing = comptime  # has Dynamo call a function for real, with a context for `TracedCall`. Else it does nothing


class TracedCall:
    """The call that Dynamo is tracing, and the graph that it is building."""

    def __init__(self, context: Any) -> None:
        self._tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()

    def object_named(self, name: str) -> Any:
        return getattr(self._tracer.symbolic_locals[name].realize(), "value", None)

    def node_named(self, name: str) -> Node | None:
        """None unless that local variable is a tensor."""
        return getattr(getattr(self._tracer.symbolic_locals[name].realize(), "proxy", None), "node", None)

    def wrap_backend(self, wrapper: Any, *arguments: Any) -> None:
        """This graph alone goes to `wrapper(backend, *arguments)`."""
        output = self._tracer.output
        if not isinstance(output.compiler_fn, wrapper):
            output.compiler_fn = wrapper(output.compiler_fn, *arguments)
