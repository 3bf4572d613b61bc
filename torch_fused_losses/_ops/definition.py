"""How an op is defined and called."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from .._launch import Eagerly
from .._torch_internals import inline_when_compiled, is_observed
from .shared import runs_kernels

Sizes = Callable[..., Sequence[Any]]
Size = Callable[..., Any]


class Op:
    """A `torch.library.custom_op` named `fused_losses::<name>`. Its body takes a `Launch`, then the op's arguments.

    The dispatcher costs several times what a small loss does, so a call that nothing observes goes around it and
    runs the same body and autograd formula.
    """

    def __init__(
        self, name: str, schema: str, inline: bool, sizes: Sizes, tiled: Size, body: Callable[..., Any]
    ) -> None:
        self._body = body
        self._function: Any = None
        self._mutates = mutated = re.findall(r"Tensor\(\w!\)\?? (\w+)", schema)
        self.definition = torch.library.custom_op(
            f"fused_losses::{name}", self._run, mutates_args=mutated, schema=schema
        )
        if inline:
            inline_when_compiled(self.definition, body, runs_kernels, sizes, tiled)

    def _run(self, *args: Any) -> Any:
        device = args[0].get_device()
        if device < 0 or device == torch.cuda.current_device():
            return self._body(Eagerly, *args)
        with torch.cuda.device(device):
            return self._body(Eagerly, *args)

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        def forward(ctx: Any, *args: Any) -> Any:
            output = self._run(*args)
            setup_context(ctx, args, output)
            return output

        self.definition.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._function = type(self._body.__name__, (torch.autograd.Function,), methods)

    def __call__(self, *args: Any) -> Any:
        if is_observed(args):
            return self.definition(*args)
        if self._mutates:
            torch.autograd.graph.increment_version([a for a in args[: len(self._mutates)] if a is not None])
        return self._run(*args) if self._function is None else self._function.apply(*args)


def op(
    name: str, schema: str, *, inline: bool, sizes: Sizes = lambda *_: (), tiled: Size = lambda *_: 1
) -> Callable[[Callable[..., Any]], Op]:
    """`inline` makes the body's kernel launches part of Inductor's code. Mutated arguments must come first.

    Kernels run unless the first argument is empty, or one of the `sizes` of the arguments is zero. The op stays opaque
    where its `tiled` size is symbolic, since each range with a tile of its own would need a graph of its own.
    """
    return partial(Op, name, schema, inline, sizes, tiled)
