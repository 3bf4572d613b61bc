"""How a Triton kernel is started: `launch(kernel)[grid](*arguments)`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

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


def precompile(kernel: Any) -> Callable[..., Any] | None:
    """What compiles a variant that other token counts need, so that no later step waits. None under a wrapper."""
    return partial(kernel.warmup, grid=(1,)) if _wrapper.get() is None else None
