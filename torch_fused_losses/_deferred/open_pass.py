"""A differentiable statistic that is taken before the labels are known, as in `logsumexp(z) - z.gather(...)`.

Two passes would each have a backward, and each would round a gradient that nearly cancels the other's. So the first
pass keeps its graph to itself. A later pass with the labels takes its place, and one backward serves both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_internals import keeps_graph

Statistics = dict[str, Tensor]


@dataclass
class _Inner:
    """The pass whose backward will run, on detached operands."""

    operands: list[Tensor]
    statistics: Statistics
    repeat: Callable[..., Statistics] | None  # with another index, while that is possible


class _Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inner: _Inner, names: tuple[str, ...], *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.inner, ctx.names = inner, names
        ctx.set_materialize_grads(False)
        return tuple(inner.statistics[name].clone() for name in names)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # PyTorch then refuses a second backward in its own words
        inner: _Inner = ctx.inner
        inner.repeat = None  # ids that come after a backward get a pass of their own
        given = {name: each for name, each in zip(ctx.names, gradients, strict=True) if each is not None}
        operands, results = inner.operands, [inner.statistics[name] for name in given]
        if not keeps_graph():  # or a loss would keep the operands alive
            inner.operands, inner.statistics = [], {}
        if not given:
            return None, None, *[None] * len(operands)
        options: dict[str, Any] = dict(
            retain_graph=keeps_graph(), create_graph=torch.is_grad_enabled(), allow_unused=True
        )
        return None, None, *torch.autograd.grad(results, operands, [*given.values()], **options)


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholders: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class OpenPass:
    """`run(**arguments, index=index)` is the pass, with an (N, 1) index."""

    def __init__(self, run: Callable[..., Statistics], arguments: dict[str, Any], index: Tensor) -> None:
        trained = {name: each for name, each in arguments.items() if isinstance(each, Tensor) and each.requires_grad}
        detached = {name: each.detach().requires_grad_() for name, each in trained.items()}
        run = partial(run, **arguments | detached)
        self._inner = _Inner([*detached.values()], run(index=index), run)
        found = self._inner.statistics
        names = tuple(name for name in found if name != "argmax")
        results = dict(zip(names, _Outer.apply(self._inner, names, *trained.values()), strict=True))
        self.statistics = {name: results.get(name, values) for name, values in found.items()}

    @property
    def is_open(self) -> bool:
        return self._inner.repeat is not None

    def close(self, index: Tensor) -> Tensor:
        """The log-probs of `index`. Their gradient takes the way that was made for those of the first index."""
        assert self._inner.repeat is not None
        self._inner.statistics, self._inner.repeat = self._inner.repeat(index=index), None
        return _WithValues.apply(self.statistics["log_prob"], self._inner.statistics["log_prob"].detach())
