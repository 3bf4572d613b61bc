"""The Kullback-Leibler divergence of two output layers: how a program builds it, and the call that it becomes.

With the student `s` and the teacher `t`::

    kl_div(log s, t)    or    t * (log t - log s)    gives the terms of the forward divergence
    kl_div(log t, s)    or    s * (log s - log t)    gives those of the reverse one

A `Total` of the terms ends the pattern. Like `passes.py`, `Total.of_terms` runs on tensors and on proxies.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .findings import Obstacle
from .forms import Form, Kind

PATTERN, OP = "kl_div", "linear_divergence"
KL_PARAMETERS = "target size_average reduce reduction log_target"  # after the input
KL_DEFAULTS = dict(size_average=None, reduce=None, reduction="mean", log_target=False)
SUM_PARAMETERS = "dim keepdim dtype"
SUM_DEFAULTS = dict(dim=None, keepdim=False, dtype=None)
TOTALS = ("sum", "mean")

NOT_A_PAIR = Obstacle(
    "`kl_div` fuses only on the softmaxes of two fused models, of which at most one needs a gradient",
    "Fuse the student and the teacher, and run the teacher under `torch.no_grad()`",
)

_BETAS = {Kind.FORWARD_KL_TERMS: 0.0, Kind.REVERSE_KL_TERMS: 1.0}
_OPTIONS_OF_A_TEACHER = {
    "linear_bias": "teacher_bias",
    **{name: f"teacher_{name}" for name in ("logit_scale", "logit_scale_tensor", "softcap")},
}


class Side(NamedTuple):
    """A `form` of one model's `logits`, which `fuse` and the backends each describe in their own way."""

    logits: Any
    form: Form
    dtype: torch.dtype  # of the matmul
    trains: bool


class Pair(NamedTuple):
    """A `form` of two models' logits. The student is the side that needs a gradient, if one does."""

    student: Side
    teacher: Side
    form: Form

    @property
    def is_terms(self) -> bool:
        return self.form.kind in _BETAS


def _paired(first: Side, second: Side, form: Form, if_swapped: Form) -> Pair | None:
    """`form` is for a student that comes first."""
    if (first.trains and second.trains) or (first.dtype == torch.float64) != (second.dtype == torch.float64):
        return None
    return Pair(second, first, if_swapped) if second.trains else Pair(first, second, form)


def kl_terms(input: Side, target: Side, given: dict[str, Any]) -> Pair | None:
    """Those of a `kl_div` with the `given` options, before its reduction."""
    is_usual = given["size_average"] is None and given["reduce"] is None and type(given["log_target"]) is bool
    if not is_usual or given["reduction"] not in ("none", "sum", "mean", "batchmean"):
        return None
    if (input.form, target.form) != (Form(Kind.LOG_PROBS), Form(Kind.LOG_PROBS if given["log_target"] else Kind.PROBS)):
        return None
    return _paired(input, target, Form(Kind.FORWARD_KL_TERMS), Form(Kind.REVERSE_KL_TERMS))


def log_ratio(first: Side, second: Side) -> Pair | None:
    """`first - second`."""
    if first.form != second.form or first.form.kind is not Kind.LOG_PROBS:
        return None
    return _paired(first, second, Form(Kind.LOG_RATIO, first.form.factor), Form(Kind.LOG_RATIO, -first.form.factor))


def weighted(ratio: Pair, probs: Side, are_same: Callable[[Any, Any], bool]) -> Pair | None:
    """`ratio * probs`. The probabilities must be one side's, and need a gradient just if that side does."""
    if (ratio.form.kind, probs.form.kind) != (Kind.LOG_RATIO, Kind.PROBS):
        return None
    choices = (ratio.student, Kind.REVERSE_KL_TERMS, 1), (ratio.teacher, Kind.FORWARD_KL_TERMS, -1)
    for side, kind, sign in choices:
        if side.trains == probs.trains and are_same(side.logits, probs.logits):
            return ratio._replace(form=Form(kind, sign * ratio.form.factor * probs.form.factor))
    return None


class Total(NamedTuple):
    """A sum of the terms along `dims`, which include the classes, divided by the sizes of the `averaged` ones."""

    dims: tuple[int, ...]
    averaged: tuple[int, ...]
    keepdim: bool = False

    @staticmethod
    def of_kl_div(reduction: str, rank: int) -> "Total":
        every = tuple(range(rank))
        return Total(every, {"sum": (), "batchmean": (0,), "mean": every}[reduction])

    @staticmethod
    def of_call(name: str, given: dict[str, Any], rank: int, class_dim: int) -> "Total | None":
        """For one of `TOTALS`."""
        named = range(rank) if given["dim"] is None else given["dim"]
        named = named if isinstance(named, range | list | tuple) else [named]
        dims = tuple({dim % rank for dim in named if type(dim) is int and -rank <= dim < rank})
        if len(dims) != len(named) or class_dim not in dims or type(given["keepdim"]) is not bool:
            return None
        return Total(dims, dims if name == "mean" else (), given["keepdim"])

    def of_terms(self, terms: "Terms", shape: Sequence[Any], class_dim: int, by_token: bool, **options: Any) -> Any:
        """The terms have this `shape`. Only `by_token` can serve a total that leaves a dimension."""
        divisor = math.prod(shape[dim] for dim in self.averaged)
        if by_token:
            by_place = [1 if dim == class_dim else size for dim, size in enumerate(shape)]
            values = torch.reshape(terms.summed(reduction="none", **options), by_place)
            total = torch.sum(values, self.dims, self.keepdim)
            total = total / divisor if self.averaged else total
        else:
            total = terms.summed(normalizer=divisor, **options)
            total = torch.reshape(total, [1] * len(shape)) if self.keepdim else total
        return total * terms.form.factor  # a new tensor, so the program may write to it


class Terms(NamedTuple):
    """Each model is given as the keywords of a public linear op."""

    form: Form
    student: dict[str, Any]
    teacher: dict[str, Any]

    def summed(self, **options: Any) -> Any:
        student, teacher = dict(self.student), self.teacher
        heads = student.pop("input"), student.pop("linear_weight"), teacher["input"], teacher["linear_weight"]
        options |= {new: teacher[old] for old, new in _OPTIONS_OF_A_TEACHER.items() if old in teacher}
        options |= {"vocab_size": teacher["vocab_size"]} if "vocab_size" in teacher else {}
        return torch.ops.fused_losses.linear_divergence(*heads, **student | options, beta=_BETAS[self.form.kind])
