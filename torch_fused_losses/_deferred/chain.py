"""What a deferred tensor stands for, in terms that our ops can take."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._chains.scaling import Scaling
from .._ops.common.dtypes import statistics_dtype
from ..functional._head import dequantized
from .matmul import Matmul


class Term(NamedTuple):
    matmul: Matmul
    factor: float = 1.0


@dataclass(frozen=True, eq=False)
class Logits:
    """Rows of `z = scaling(factor * (sum of the terms + sum of the biases))`. A LoRA adapter is a second term."""

    terms: tuple[Term, ...]  # the first one sets the dtype
    classes: int  # later columns have been cut off
    tokens: Tensor | None = None  # which token each row is. None for all of them, in order
    biases: tuple[Tensor, ...] = ()
    factor: Tensor | None = None  # 0-d
    scaling: Scaling = field(default_factory=Scaling)
    # What a pass has found for each row, by name and by whether it has a gradient. A changed copy starts anew.
    statistics: dict[tuple[str, bool], Tensor] = field(default_factory=dict, init=False)

    @property
    def first(self) -> Matmul:
        return self.terms[0].matmul

    @property
    def width(self) -> int:
        return self.first.weight.shape[0]

    @property
    def is_linear(self) -> bool:
        """Whether it is a constant times a sum of matmuls and biases, so that a further one can join them."""
        return self.scaling.outer is None and self.factor is None and self.classes == self.width

    @contextmanager
    def arguments(self) -> Iterator[dict[str, Any]]:
        """The keywords of a linear op that stands for these logits. It must be called meanwhile."""
        first = self.first
        with ExitStack() as stack:
            stack.enter_context(torch.autocast(first.hidden.device.type, enabled=False))
            inputs, weights, biases = [], [], list(self.biases)
            for matmul, factor in self.terms:
                stack.enter_context(matmul.with_weight())
                hidden = matmul.hidden.view(-1, matmul.hidden.shape[-1])
                hidden = hidden if self.tokens is None else hidden[self.tokens]
                inputs.append((hidden if factor == 1 else hidden * factor).to(first.dtype))
                weights.append(dequantized(matmul.weight).to(first.dtype))
                if matmul.bias is not None:
                    biases.append(matmul.bias if factor == 1 else matmul.bias * factor)
            scale: float | Tensor = self.scaling.logit_scale
            if self.factor is not None:
                scale = self.factor.to(statistics_dtype(first.hidden)) * scale
            yield dict(
                input=inputs[0] if len(inputs) == 1 else torch.cat(inputs, 1),
                linear_weight=weights[0] if len(weights) == 1 else torch.cat(weights, 1),
                linear_bias=sum(biases[1:], biases[0]).to(first.dtype) if biases else None,
                logit_scale=scale,
                softcap=self.scaling.softcap,
                vocab_size=self.classes,
                workspace_bytes=first.settings.workspace_bytes,
            )

    def watch(self, result: Tensor) -> None:
        for term in self.terms:
            term.matmul.watch(result)


class Kind(Enum):
    """A function of the logits `z` that has their shape."""

    LOGITS = auto()
    LOG_PROBS = auto()
    PROBS = auto()
    PROBS_TIMES_LOGITS = auto()
    PROBS_TIMES_LOG_PROBS = auto()


@dataclass(frozen=True)
class Chain:
    """`factor * kind(logits)`, laid out as `like` is, with the classes along `dim` and the rows in order."""

    logits: Logits
    like: Tensor  # on the meta device
    dim: int
    is_differentiable: bool  # gradients have been on all the way
    kind: Kind = Kind.LOGITS
    factor: float = 1.0  # 1 for `LOGITS`, whose factors are in their scaling

    @staticmethod
    def of(matmul: Matmul) -> "Chain":
        classes = matmul.weight.shape[0]
        like = torch.empty((*matmul.hidden.shape[:-1], classes), dtype=matmul.dtype, device="meta")
        return Chain(Logits((Term(matmul),), classes), like, like.dim() - 1, torch.is_grad_enabled())

    @property
    def device(self) -> torch.device:
        return self.logits.first.hidden.device

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (*self.like.shape[: self.dim], *self.like.shape[self.dim + 1 :])

    def is_like(self, other: "Chain") -> bool:
        """Whether the two can be combined element by element."""
        is_laid_out_alike = (self.like.shape, self.dim, self.device) == (other.like.shape, other.dim, other.device)
        return is_laid_out_alike and self.is_differentiable == other.is_differentiable

    def is_class_dim(self, dim: Any) -> bool:
        """For a `dim` as a caller passed it."""
        if isinstance(dim, list | tuple) and len(dim) == 1:
            (dim,) = dim
        return type(dim) is int and dim in (self.dim, self.dim - self.like.dim())

    def token_grid(self) -> Tensor:
        """The tokens' numbers, in their shape."""
        tokens = self.logits.tokens
        every = torch.arange(math.prod(self.token_shape), device=self.device) if tokens is None else tokens
        return every.view(self.token_shape)

    def with_logits(self, **changes: Any) -> "Chain":
        return replace(self, logits=replace(self.logits, **changes))
