"""The options of a loss, each declared once: its type in a schema, its default, its meaning and its check.

`transform.py` declares those that reshape the logits. The public ops' schemas and the docstrings are made from these.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.checks import (
    FLOATS,
    IDS,
    as_scalar,
    check_integer,
    check_number,
    check_shape,
    check_tensor,
    warn_if_rounded,
)
from .dtypes import statistics_dtype

IGNORE_INDEX = -100


class Call(NamedTuple):
    """What an option is checked against."""

    like: Tensor  # has the logits' dtype and device
    row_shape: Sequence[int]
    width: int  # the logits' columns, on all ranks together
    target: Tensor
    checked: dict[str, Any]  # the options that are declared above this one


Check = Callable[[Any, Call], Any]


class Option(NamedTuple):
    schema_type: str
    default: Any
    meaning: str
    check: Check  # raises, or returns the value as the ops take it
    or_tensor: bool  # a schema's argument has one type, so a tensor then goes by the name `<option>_tensor`
    for_statistics: bool  # `token_stats` and `linear_token_stats` take it too
    checks_default: bool  # the check may turn the default into something else. Otherwise that skips it


OPTIONS: dict[str, Option] = {}


def option(
    schema_type: str,
    default: Any,
    *,
    or_tensor: bool = False,
    for_statistics: bool = False,
    checks_default: bool = False,
) -> Callable[[Check], None]:
    """Declares an option by its check, whose name is the option's and whose docstring is its meaning."""

    def declare(check: Check) -> None:
        meaning = inspect.getdoc(check) or ""
        OPTIONS[check.__name__] = Option(
            schema_type, default, meaning, check, or_tensor, for_statistics, checks_default
        )

    return declare


def check_reduction(value: str) -> str:
    if value not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {value!r}")
    return value


def checked_classes(size: int | None, width: int) -> int:
    if width == 0:
        raise ValueError("there are no classes: the class dimension must not be empty")
    classes = width if size is None else check_integer("vocab_size", size)
    if not 1 <= classes <= width:
        raise ValueError(f"vocab_size must be between 1 and the {width} columns of logits, got {classes}")
    return classes


def check_smoothing(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {value}")
    return value


def checked_row_weight(name: str, value: Tensor | None, like: Tensor, row_shape: Sequence[int]) -> Tensor | None:
    if value is None:
        return None
    check_tensor(name, value, like, (*FLOATS, *IDS, torch.bool))
    check_shape(name, value, row_shape, "row")
    return value if value.is_floating_point() else value.to(statistics_dtype(like))


@option("str", "mean")
def reduction(value: str, call: Call) -> str:
    """One of "mean", "sum" and "none"."""
    return check_reduction(value)


@option("SymInt?", None, for_statistics=True, checks_default=True)
def vocab_size(value: int | None, call: Call) -> int:
    """The true number of classes. Later columns are padding."""
    return checked_classes(value, call.width)


@option("float", 0.0)
def label_smoothing(value: float, call: Call) -> float:
    """The share of the label that is spread evenly over the classes."""
    return check_smoothing(check_number("label_smoothing", value))


@option("float", 0.0)
def z_loss(value: float, call: Call) -> float:
    """Adds `z_loss * logsumexp(logits) ** 2` to each row."""
    if (value := check_number("z_loss", value)) < 0:
        raise ValueError(f"z_loss must not be negative, got {value}")
    return value


@option("int", IGNORE_INDEX, for_statistics=True)
def ignore_index(value: int | None, call: Call) -> int:
    """A target with this id gives zero and no gradient."""
    value = IGNORE_INDEX if value is None else check_integer("ignore_index", value)
    if call.target.is_floating_point() and value >= 0:
        raise ValueError("ignore_index needs class ids as the target; with probabilities, use sample_weight")
    return value


@option("Tensor?", None)
def weight(value: Tensor | None, call: Call) -> Tensor | None:
    """One weight per class."""
    if value is None:
        return None
    check_tensor("weight", value, call.like)
    classes = call.checked["vocab_size"]
    if value.shape != (classes,) and value.shape != (call.width,):
        raise ValueError(f"weight must hold one value per class, shape ({classes},), got {tuple(value.shape)}")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError("the class weight has no gradient here: pass weight.detach(), or use sample_weight")
    return value


@option("Tensor?", None)
def sample_weight(value: Tensor | None, call: Call) -> Tensor | None:
    """Multiplies each row's loss and its share of the mean's divisor."""
    return checked_row_weight("sample_weight", value, call.like, call.row_shape)


@option("Scalar?", None, or_tensor=True)
def normalizer(value: float | Tensor | None, call: Call) -> float | Tensor | None:
    """Replaces the mean's divisor."""
    if value is None:
        return None
    if (given := call.checked["reduction"]) != "mean":
        raise ValueError(f"normalizer replaces the mean's divisor, so reduction must be 'mean', got {given!r}")
    if isinstance(value, Tensor):
        check_tensor("normalizer", as_scalar("normalizer", value), None if value.is_cpu else call.like, IDS + FLOATS)
        warn_if_rounded("normalizer", value, "a number or an integer tensor")
    elif not isinstance(value, torch.SymInt | torch.SymFloat):  # reading one would compile a graph for each value
        check_number("normalizer", value)
    return value
