"""How a Triton kernel is started: `launch(kernel)[grid](*arguments)`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

_wrapper: ContextVar[Callable[[Any], Any] | None] = ContextVar("wrapper", default=None)


def launch(kernel: Any) -> Any:
    wrap = _wrapper.get()
    return kernel if wrap is None else wrap(kernel)


@contextmanager
def launching_through(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """For a tracer or a recorder, which must see each launch."""
    token = _wrapper.set(wrap)
    try:
        yield
    finally:
        _wrapper.reset(token)


class CompileOnly(NamedTuple):
    """A kernel whose launches compile it, and run nothing."""

    kernel: Any

    def __getitem__(self, grid: Any) -> Any:
        return partial(self.kernel.warmup, grid=grid)


def precompile(kernel: Any) -> Callable[..., Any] | None:
    """What compiles a variant for other token counts, so that no later step waits. None while tracing or recording."""
    return CompileOnly(kernel)[1,] if _wrapper.get() in (None, CompileOnly) else None
