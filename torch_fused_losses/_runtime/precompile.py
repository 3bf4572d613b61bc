"""Compiling an op's kernels side by side before its first call, which would wait for each in turn."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Any

import torch
from torch import Tensor

from .launch import Precompilation, launching_through

precompiled: set[tuple[Any, ...]] = set()
_one_at_a_time = threading.RLock()  # precompiling changes settings of the whole process, and then puts them back


class _NoThreads(Exception):
    """A pool takes no work once the main thread has ended, or where no thread can be started."""


class _Pool(ThreadPoolExecutor):
    def submit(self, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(*args, **kwargs)
        except RuntimeError as error:
            raise _NoThreads from error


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


@contextmanager
def _forgetting_failures(precompilation: Precompilation) -> Iterator[None]:
    """Triton 3.8 keeps the future of a failed compile in the kernel's place, and each launch would raise its error."""
    import triton

    try:
        yield
    finally:
        for kernel in precompilation.kernels:
            caches = kernel.device_caches.values() if isinstance(kernel, triton.JITFunction) else ()
            for variants, *_ in list(caches):
                for key, variant in list(variants.items()):
                    if isinstance(variant, triton.FutureKernel):
                        del variants[key]


def _compile(body: Callable[..., Any], args: Sequence[Any]) -> None:
    import triton

    precompilation = Precompilation()
    with (
        warnings.catch_warnings(),  # Triton 3.6's threads would leave their filters behind
        _without_collector(),
        _forgetting_failures(precompilation),
        suppress(_NoThreads),
        _Pool() as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
        launching_through(precompilation),
    ):
        body(*map(_without_data, args))


def precompile_op(body: Callable[..., Any], args: Sequence[Any]) -> None:
    """Once for all calls that differ only in sizes and numbers. A launch compiles what this missed, or says why not."""
    kind = body, *map(_kind, args)
    with _one_at_a_time:
        if kind not in precompiled:
            precompiled.add(kind)
            Context().run(_compile, body, args)  # Triton's mode does not nest, and 3.6 leaves it on if interrupted
