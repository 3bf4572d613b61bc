"""Compiling an op's kernels side by side before its first call, which would wait for each in turn."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Any

import torch
from torch import Tensor

from .._launch import CompileOnly, launching_through

rehearsed: set[tuple[Any, ...]] = set()


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.dim()
    return float if type(value) in (int, float) else str(value)


def _without_data(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


@contextmanager
def _without_collector() -> Iterator[None]:
    """In some Pythons, a collection during `ast.parse` lets in another thread, whose parse then breaks the first."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compile(body: Callable[..., Any], args: Sequence[Any]) -> None:
    import triton

    with (
        warnings.catch_warnings(),  # Triton 3.6's threads would leave their filters behind
        _without_collector(),
        suppress(RuntimeError),  # a pool takes no work once the main thread has ended
        ThreadPoolExecutor() as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
        launching_through(CompileOnly),
    ):
        body(*map(_without_data, args))


def rehearse(body: Callable[..., Any], args: Sequence[Any]) -> None:
    """Once for all calls that differ only in sizes and numbers. A launch compiles what this missed, or says why not."""
    kind = body, *map(_kind, args)
    if kind not in rehearsed:
        rehearsed.add(kind)
        Context().run(_compile, body, args)  # Triton's mode does not nest, and 3.6 leaves it on if interrupted
