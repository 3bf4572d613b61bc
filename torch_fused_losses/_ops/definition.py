"""How an op is defined and called."""

import importlib
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.library import wrap_triton

from .._launch import launching_through
from .._torch_internals import inline_when_compiled, is_observed
from .recording import run_or_replay


def on_kernel_device(tensor: Tensor) -> bool:
    return tensor.is_cuda


def runs_kernels(tensor: Tensor) -> bool:
    return on_kernel_device(tensor) and tensor.dtype != torch.float64 and tensor.numel() > 0


@cache
def _passes(package: str, module: str) -> ModuleType:
    """Triton is imported only once a tensor needs it."""
    return importlib.import_module(f"torch_fused_losses.{package}.{module}")


class Op:
    """A `torch.library.custom_op` named `fused_losses::<name>`. Mutated arguments must come first.

    The dispatcher costs several times what a small loss does, so a call that nothing observes goes around it and
    runs the same body and autograd formula.

    Args:
        body: Takes the module named `passes`, from `_kernels` or from `_plain`, and then the op's arguments.
        inline: Makes the body's kernel launches part of Inductor's code.
        sizes: Kernels run unless the first argument is empty, or one of these sizes of the arguments is zero.
        tiled: The op is not inlined where this size is symbolic: each range with a tile of its own would need a graph.
        check: Runs before each call. The body may not, since its steps are replayed.
    """

    def __init__(
        self, name: str, schema: str, passes: str, body: Callable[..., Any], *, inline: bool = False,
        sizes: Callable[..., Sequence[Any]] | None = None, tiled: Callable[..., Any] = lambda *_: 1,
        check: Callable[[], None] | None = None,
    ) -> None:  # fmt: skip
        self._body, self._passes, self._sizes, self._check = body, passes, sizes, check
        self._apply: Callable[..., Any] = self._run
        self._mutates = mutated = re.findall(r"Tensor\(\w!\)\?? (\w+)", schema)
        self.definition = torch.library.custom_op(
            f"fused_losses::{name}", self._run, mutates_args=mutated, schema=schema
        )
        if inline:
            inline_when_compiled(self.definition, self._traced, runs_kernels, sizes or (lambda *_: ()), tiled)

    def _on_kernels(self, *args: Any) -> Any:
        return self._body(_passes("_kernels", self._passes), *args)

    def _traced(self, *args: Any) -> Any:
        with launching_through(wrap_triton):
            return self._on_kernels(*args)

    def _run(self, *args: Any) -> Any:
        if self._check is not None:
            self._check()
        if not runs_kernels(args[0]) or (self._sizes is not None and 0 in self._sizes(*args)):
            return self._body(_passes("_plain", self._passes), *args)
        device = args[0].get_device()
        if device < 0 or device == torch.cuda.current_device():
            return run_or_replay(self._on_kernels, args)
        with torch.cuda.device(device):
            return run_or_replay(self._on_kernels, args)

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        def forward(ctx: Any, *args: Any) -> Any:
            output = self._run(*args)
            setup_context(ctx, args, output)
            return output

        self.definition.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._body.__name__, (torch.autograd.Function,), methods)
        self._apply = function.apply

    def __call__(self, *args: Any) -> Any:
        if is_observed(args):
            return self.definition(*args)
        if self._mutates:
            torch.autograd.graph.increment_version([a for a in args[: len(self._mutates)] if a is not None])
        return self._apply(*args)


def op(name: str, schema: str, passes: str, **options: Any) -> Callable[[Callable[..., Any]], Op]:
    return partial(Op, name, schema, passes, **options)
