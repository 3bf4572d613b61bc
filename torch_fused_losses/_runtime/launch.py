"""How a Triton kernel is started: `launch(kernel, grid, name=value, ...)`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

_wrapper: ContextVar[Callable[[Any], Any] | None] = ContextVar("wrapper", default=None)


def _start(kernel: Any, wrapped: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    values = [arguments.pop(name) for name in kernel.arg_names]  # a replay needs them all, by position
    wrapped[grid](*values, **arguments)


def launch(kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
    """Takes each of the kernel's arguments by name, and Triton's options, such as `num_warps`."""
    wrap = _wrapper.get()
    _start(kernel, kernel if wrap is None else wrap(kernel), grid, arguments)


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


def can_precompile() -> bool:
    """Not while launches are traced or recorded."""
    return isinstance(_wrapper.get(), Precompilation | None)


def precompile(kernel: Any, /, **arguments: Any) -> None:
    """Compile a variant that other token counts need, so that no later step waits. A dtype may stand for a tensor."""
    assert can_precompile()
    _start(kernel, (_wrapper.get() or CompileOnly)(kernel), (1,), arguments)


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
