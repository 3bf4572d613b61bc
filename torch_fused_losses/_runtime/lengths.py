"""Lengths that may differ between a recording and its replays, such as a bag's count of ids.

A spec marks such a tensor `AnyLength`. The op's kernel path then reads its length only with `length_of`, allocates for
it only with `new_rows`, takes no view of it, and has Triton specialise no kernel on it. While a call is recorded,
`length_of` gives a `Length`, which writes down the arithmetic that is done on it. A replay repeats that arithmetic on
its own lengths. At any other time, both functions deal in plain numbers.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class Arithmetic:
    """What one recorded call works out from its lengths, as the first lines of its replay."""

    def __init__(self, give_up: str) -> None:
        self.lines: list[str] = []
        self.lengths = WeakIdKeyDictionary()  # by tensor
        self.rows_to_allocate: Length | None = None  # set while `new_rows` allocates
        self._give_up = give_up

    def assign(self, expression: str, value: int) -> "Length":
        self.lines.append(f"{(name := f'length{len(self.lines)}')} = {expression}")
        return Length(self, name, value)

    def require(self, expression: str, outcome: bool) -> bool:
        """The recorded steps followed from this outcome, so a replay that finds the other must give up."""
        self.lines.append(f"if ({expression}) is not {outcome}: {self._give_up}")
        return outcome


_recorded: ContextVar[Arithmetic | None] = ContextVar("recorded", default=None)


@contextmanager
def noting(arithmetic: Arithmetic) -> Iterator[None]:
    token = _recorded.set(arithmetic)
    try:
        yield
    finally:
        _recorded.reset(token)


def value_of(number: Any) -> Any:
    """In the call that is being recorded."""
    return number.value if type(number) is Length else number


def _operation(symbol: str, compute: Callable[[int, int], Any]) -> Callable[..., Any]:
    def method(self: "Length", other: Any) -> Any:
        expression, value = f"{self} {symbol} {other}", compute(self.value, value_of(other))
        return (self.arithmetic.require if type(value) is bool else self.arithmetic.assign)(expression, value)

    return method


class Length:
    """It is no `int`, so a use that a replay could not repeat raises an error. It prints as its variable."""

    def __init__(self, arithmetic: Arithmetic, name: str, value: int) -> None:
        self.arithmetic, self._name, self.value = arithmetic, name, value

    def __str__(self) -> str:
        return self._name

    def __bool__(self) -> bool:
        return self != 0

    __add__ = __radd__ = _operation("+", operator.add)
    __mul__ = __rmul__ = _operation("*", operator.mul)
    __sub__ = _operation("-", operator.sub)
    __floordiv__ = _operation("//", operator.floordiv)
    __lt__ = _operation("<", operator.lt)
    __le__ = _operation("<=", operator.le)
    __gt__ = _operation(">", operator.gt)
    __ge__ = _operation(">=", operator.ge)
    __eq__ = _operation("==", operator.eq)


def at_least(least: int, number: Any) -> Any:
    """`max`, which neither a traced graph nor a replay has to compare for."""
    if type(number) is Length:
        return number.arithmetic.assign(f"max({least}, {number})", max(least, number.value))
    return torch.sym_max(least, number)


def length_of(tensor: Tensor) -> Any:
    """The first size of an `AnyLength` argument, or of a result of `new_rows`."""
    arithmetic = _recorded.get()
    return tensor.shape[0] if arithmetic is None else arithmetic.lengths.get(tensor, tensor.shape[0])


def new_rows(like: Tensor, rows: Any, *row_shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, for a first size that may follow from `length_of`."""
    if type(rows) is not Length:
        return like.new_empty((rows, *row_shape), dtype=dtype)
    arithmetic = rows.arithmetic
    arithmetic.rows_to_allocate = rows
    tensor = like.new_empty((rows.value, *row_shape), dtype=dtype)
    arithmetic.rows_to_allocate, arithmetic.lengths[tensor] = None, rows
    return tensor
