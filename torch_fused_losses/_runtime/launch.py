"""How a Triton kernel is started: `launch(kernel)[grid](*arguments)`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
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


class Precompilation:
    """For `launching_through`: makes each kernel `CompileOnly`, and notes it."""

    def __init__(self) -> None:
        self.kernels: list[Any] = []

    def __call__(self, kernel: Any) -> CompileOnly:
        self.kernels.append(kernel)
        return CompileOnly(kernel)


def precompile(kernel: Any) -> Callable[..., Any] | None:
    """What compiles a variant for other token counts, so that no later step waits. None while tracing or recording."""
    wrap = _wrapper.get()
    if wrap is None:
        return CompileOnly(kernel)[1,]
    return wrap(kernel)[1,] if isinstance(wrap, Precompilation) else None


@cache
def _triton_settings() -> Any:
    import triton

    return triton.knobs.runtime


def has_launch_hooks() -> bool:
    """Whether a tool such as Proton has asked Triton to tell it of each launch."""
    settings = _triton_settings()
    enter, leave = settings.launch_enter_hook, settings.launch_exit_hook
    # Each is a chain of functions, unless a tool has put one function or None in its place.
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))
