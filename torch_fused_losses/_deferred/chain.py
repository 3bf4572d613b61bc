"""What a deferred tensor stands for, in terms that our ops can take."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._chains import sums
from .._chains.forms import Form
from .._chains.passes import Found
from .._chains.scaling import Scaling
from .._ops.common.dtypes import statistics_dtype
from ..functional._head import dequantized
from .matmul import Matmul
from .open_pass import OpenPass
from .settings import LaterUse


def in_dtype(like: Tensor, dtype: torch.dtype) -> Tensor:
    """On the meta device `empty_like` is written in Python, and slow."""
    if like.is_contiguous():
        return torch.empty_strided(like.shape, like.stride(), dtype=dtype, device="meta")
    return torch.empty_like(like, dtype=dtype)


class Term(NamedTuple):
    matmul: Matmul
    factor: float = 1.0


@dataclass(eq=False)
class Passes:
    """What the passes over one set of rows have left for later uses."""

    found: Found = field(default_factory=Found)
    open: OpenPass | None = None


@dataclass(eq=False)
class Uses:
    """Those of one function of the tokens, whichever tokens each picks."""

    whole: Passes = field(default_factory=Passes)  # over all tokens
    first: Passes | None = None  # those of the first use's tokens
    expected: frozenset[LaterUse] = frozenset()
    later: set[LaterUse] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Logits:
    """Rows of `z = scaling(factor * (sum of the terms + sum of the biases))`. A LoRA adapter is a second term."""

    terms: tuple[Term, ...]  # the first one sets the dtype
    classes: int  # later columns have been cut off
    tokens: Tensor | None = None  # which token each row is. None for all of them, in order
    are_distinct: bool = True  # no token is picked twice
    biases: tuple[Tensor, ...] = ()
    factor: Tensor | None = None  # 0-d
    scaling: Scaling = field(default_factory=Scaling)
    uses: Uses = field(default_factory=Uses)
    _own_passes: Passes = field(default_factory=Passes, init=False)

    @property
    def passes(self) -> Passes:
        return self.uses.whole if self.tokens is None else self._own_passes

    @property
    def rows(self) -> int:
        return math.prod(self.first.hidden.shape[:-1]) if self.tokens is None else len(self.tokens)

    @property
    def requires_grad(self) -> bool:
        operands = [each for term in self.terms for each in term.matmul.operands]
        return any(each is not None and each.requires_grad for each in (*operands, *self.biases, self.factor))

    def whole(self) -> "Logits":
        return replace(self, tokens=None)

    def at(self, places: Tensor, are_distinct: bool) -> "Logits":
        """These of its rows."""
        tokens = places if self.tokens is None else self.tokens[places]
        return replace(self, tokens=tokens, are_distinct=are_distinct and self.are_distinct)

    def equals(self, other: "Logits") -> bool:
        """Whether both are known to hold the same values, as when a program writes `logits / 2` twice."""

        def described(logits: Logits) -> tuple[Any, ...]:
            tensors = logits.tokens, logits.factor, *logits.biases
            return logits.terms, logits.classes, logits.scaling, *map(id, tensors)

        return described(self) == described(other)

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
    def gathered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for term in self.terms:
                stack.enter_context(term.matmul.gathered())
            yield

    @contextmanager
    def arguments(self) -> Iterator[dict[str, Any]]:
        """The keywords of a linear op for these logits, once they are `gathered`. It must be called meanwhile."""
        first = self.first
        with torch.autocast(first.hidden.device.type, enabled=False):
            terms = []
            for matmul, factor in self.terms:
                matmul.check_weight()
                hidden = matmul.hidden.view(-1, matmul.hidden.shape[-1])
                hidden = hidden if self.tokens is None else hidden[self.tokens]
                terms.append(sums.Term(hidden, dequantized(matmul.weight), matmul.bias, factor))
            input, weight, bias, _ = terms[0]
            if len(terms) > 1:
                input, weight = sums.joined_matrices(terms, first.dtype)
            if len(terms) > 1 or self.biases:
                bias = sums.joined_bias(terms, self.biases, first.dtype)
            scale: float | Tensor = self.scaling.logit_scale
            if self.factor is not None:
                scale = self.factor.to(statistics_dtype(first.hidden)) * scale
            yield dict(
                input=input,
                linear_weight=weight.to(first.dtype),
                linear_bias=bias,
                logit_scale=scale,
                softcap=self.scaling.softcap,
                vocab_size=self.classes,
                workspace_bytes=first.settings.workspace_bytes,
            )

    def watch(self, result: Tensor) -> None:
        for term in self.terms:
            term.matmul.watch(result)


@dataclass(frozen=True)
class Chain:
    """A `form` of the `logits`, laid out as `like` is, with the classes along `dim` and the rows in order."""

    logits: Logits
    like: Tensor  # on the meta device
    dim: int
    is_differentiable: bool  # gradients have been on all the way
    form: Form = field(default_factory=Form)
    teacher: Logits | None = None  # for a form of two models, whose `logits` are the student's. It gets no gradient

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

    def is_laid_out_like(self, other: "Chain") -> bool:
        return (self.like.shape, self.dim, self.device) == (other.like.shape, other.dim, other.device)

    def is_like(self, other: "Chain") -> bool:
        """Whether the two can be combined element by element."""
        return self.is_laid_out_like(other) and self.is_differentiable == other.is_differentiable

    def is_class_dim(self, dim: Any) -> bool:
        """For a `dim` as a caller passed it."""
        if isinstance(dim, list | tuple) and len(dim) == 1:
            (dim,) = dim
        return type(dim) is int and dim in (self.dim, self.dim - self.like.dim())

    def row_grid(self) -> Tensor:
        """The rows' numbers, in the tokens' shape."""
        return torch.arange(math.prod(self.token_shape), device=self.device).view(self.token_shape)

    def with_logits(self, **changes: Any) -> "Chain":
        """Other values, of which nothing is known yet."""
        return replace(self, logits=replace(self.logits, **changes, uses=Uses()))

    def with_rows(self, rows: Tensor, are_distinct: bool = True) -> "Chain":
        picked = rows.flatten(), are_distinct
        return replace(self, logits=self.logits.at(*picked), teacher=self.teacher and self.teacher.at(*picked))
