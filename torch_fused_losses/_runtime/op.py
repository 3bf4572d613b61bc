"""How an op is defined and called."""

import importlib
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.library import wrap_triton

from .gate import Gate
from .launch import launching_through
from .launch_cache import run_or_replay
from .placement import warn_of_fallback, why_no_kernels, why_not_on_gpu
from .torch_internals import (
    inline_when_compiled,
    is_differentiated_by_transform,
    is_observed,
    key_compile_cache_on_sources,
    profiler_range,
)


def on_kernel_device(tensor: Tensor) -> bool:
    return tensor.is_cuda


def runs_kernels(tensor: Tensor) -> bool:
    is_supported = on_kernel_device(tensor) and tensor.dtype != torch.float64 and tensor.numel() > 0
    return is_supported and why_not_on_gpu(tensor.get_device()) is None


def _warn_if_kernels_are_expected(tensor: Tensor) -> None:
    is_gpu = on_kernel_device(tensor)
    if is_gpu or not tensor.is_cpu:
        if reason := why_not_on_gpu(tensor.get_device()) if is_gpu else why_no_kernels(tensor.device):
            warn_of_fallback(reason)


def refuse_transforms(arguments: Sequence[Any]) -> None:
    """A custom op would drop a tangent in silence, and our backward cannot be differentiated as `torch.func` needs."""
    if is_differentiated_by_transform(arguments):
        raise RuntimeError(
            "torch_fused_losses has no forward-mode derivatives, and torch.func cannot differentiate it (grad, vjp, "
            "jvp and those built on them): use backward or torch.autograd.grad, or the unfused formula here"
        )


@cache
def _passes(package: str, module: str) -> ModuleType:
    """Triton is imported only once a tensor needs it."""
    return importlib.import_module(f"torch_fused_losses._ops.{module}.{package}")


class Op:
    """A `torch.library.custom_op` named `fused_losses::<name>`.

    The dispatcher costs several times what a small loss does, so a call that nothing observes goes around it and
    runs the same body and autograd formula.

    Args:
        body: Takes the module named `passes`, from `_kernels` or from `_plain`, and then the op's arguments.
        strided: The tensors that the body takes with any strides. It gets all others contiguous.
        inline: Makes the body's kernel launches part of Inductor's code.
        sizes: Kernels run unless the first argument is empty, or one of these sizes of the arguments is zero.
        tiled: The op is not inlined where this size is symbolic: each range with a tile of its own would need a graph.
        check: Runs before each call. The body may not, since its steps are replayed.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        passes: str,
        body: Callable[..., Any],
        *,
        strided: Collection[str] = (),
        inline: bool = False,
        sizes: Callable[..., Sequence[Any]] | None = None,
        tiled: Callable[..., Any] = lambda *_: 1,
        check: Callable[[], None] | None = None,
    ) -> None:
        self._body, self._passes, self._sizes, self._check = body, passes, sizes, check
        self._apply: Callable[..., Any] = self._run_named
        declarations = schema[1 : schema.index(") ->")].split(", ")
        self.names = [declaration.split()[-1] for declaration in declarations]
        self._name, self._gate = f"fused_losses::{name}", Gate(name, declarations, strided)
        written = [parameter.name for parameter in self._gate.written]
        self.definition = torch.library.custom_op(self._name, self._run, mutates_args=written, schema=schema)
        self.packet = getattr(torch.ops.fused_losses, name)
        if inline:
            inline_when_compiled(self.definition, self._traced, runs_kernels, sizes or (lambda *_: ()), tiled)

    def _on_kernels(self, *args: Any) -> Any:
        return self._body(_passes("kernels", self._passes), *args)

    def _traced(self, *args: Any) -> Any:
        with launching_through(wrap_triton):
            return self._on_kernels(*self._gate.admit_traced(args))

    def _run(self, *args: Any) -> Any:
        if self._check is not None:
            self._check()
        admitted = self._gate.admit(args)
        result = self._run_admitted(admitted)
        self._gate.write_back(args, admitted)
        return result

    def _run_named(self, *args: Any) -> Any:
        """Under the name that the dispatcher would give the call in a profile."""
        with profiler_range(self._name):
            return self._run(*args)

    def _run_admitted(self, args: Sequence[Any]) -> Any:
        if not runs_kernels(args[0]) or (self._sizes is not None and 0 in self._sizes(*args)):
            _warn_if_kernels_are_expected(args[0])
            return self._body(_passes("fallback", self._passes), *args)
        device = args[0].get_device()
        if device < 0 or device == torch.cuda.current_device():
            return run_or_replay(self._on_kernels, args)
        with torch.cuda.device(device):
            return run_or_replay(self._on_kernels, args)

    def register_fake(self, fake: Callable[..., Any]) -> None:
        def while_tracing(*args: Any) -> Any:
            key_compile_cache_on_sources()  # in the thread that is about to compile
            return fake(*args)

        self.definition.register_fake(while_tracing)

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        def forward(ctx: Any, *args: Any) -> Any:
            output = self._run_named(*args)
            setup_context(ctx, args, output)
            return output

        self.definition.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._body.__name__, (torch.autograd.Function,), methods)
        self._apply = function.apply

    def register_constant(self) -> None:
        """Say that the outputs have no gradient. A decomposed export forgets that the inputs were detached."""
        self.definition.register_autograd(
            lambda ctx, *_: (None,) * len(ctx.needs_input_grad),
            setup_context=lambda ctx, inputs, output: ctx.mark_non_differentiable(
                *(output if isinstance(output, tuple) else [output])
            ),
        )

    def __call__(self, *args: Any) -> Any:
        refuse_transforms(args)
        if is_observed(args):
            return self.definition(*args)
        if self._gate.written:
            written = (args[parameter.position] for parameter in self._gate.written)
            torch.autograd.graph.increment_version([tensor for tensor in written if tensor is not None])
        return self._apply(*args)


def op(name: str, schema: str, passes: str, **options: Any) -> Callable[[Callable[..., Any]], Op]:
    return partial(Op, name, schema, passes, **options)
