"""How a Triton kernel is started: `launch(kernel)[grid](*arguments)`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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


def precompile(kernel: Any, *arguments: Any, **options: Any) -> None:
    """For a variant that only another token count needs, so that no later step waits for it."""
    if _wrapper.get() is None:
        kernel.warmup(*arguments, grid=(1,), **options)
