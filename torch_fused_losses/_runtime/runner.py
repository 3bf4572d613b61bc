"""Running an op's body on real tensors: through the gate, and then on the kernels or the fallback."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.library import wrap_triton

from .gate import Gate
from .launch import launching_through
from .launch_cache import run_or_replay
from .placement import warn_of_fallback, why_no_kernels, why_not_on_gpu
from .spec import Results, Spec
from .torch_internals import current_gpu

Passes = TypeVar("Passes")


class Implementations(Generic[Passes]):
    """A family's passes, written twice: in Triton and in PyTorch. Each is a module that mypy checks against `Passes`.

    `kernels` is a function that imports its module, so that Triton loads only once a tensor needs it.
    """

    def __init__(self, kernels: Callable[[], Passes], fallback: Passes) -> None:
        self.kernels, self.fallback = kernels, fallback


def on_kernel_device(tensor: Tensor) -> bool:
    return tensor.is_cuda


def runs_kernels(tensor: Tensor) -> bool:
    is_supported = on_kernel_device(tensor) and tensor.dtype != torch.float64 and tensor.numel() > 0
    return is_supported and why_not_on_gpu(tensor.get_device()) is None


def _warn_if_kernels_are_expected(tensor: Tensor) -> None:
    is_gpu = on_kernel_device(tensor)
    if is_gpu or not tensor.is_cpu:
        if reason := why_not_on_gpu(tensor.get_device()) if is_gpu else why_no_kernels(tensor.device):
            warn_of_fallback(reason)


class Runner:
    """Takes flat `arguments` without lists, and returns packed results. The first tensor decides where the op runs."""

    def __init__(
        self,
        name: str,
        implementations: Implementations[Any],
        body: Callable[[Any, Any], Any],
        arguments: Spec[Any],
        results: Results[Any],
    ) -> None:
        self._implementations, self._body, self._results = implementations, body, results
        self.arguments, self.gate = arguments, Gate(name, arguments.leaves)
        self._any_length = tuple(position for position, leaf in enumerate(arguments.leaves) if leaf.has_any_length)

    def _with(self, passes: Any, flat: Sequence[Any]) -> Any:
        return self._results.pack(self._body(passes, self.arguments.unflatten(flat)), like=flat[0])

    def _on_kernels(self, *flat: Any) -> Any:
        return self._with(self._implementations.kernels(), flat)

    def trace(self, flat: Sequence[Any]) -> Any:
        """Put the kernels' launches into the graph that is being traced."""
        with launching_through(wrap_triton):
            return self._on_kernels(*self.gate.admit_traced(flat))

    def run(self, flat: Sequence[Any], is_empty: bool) -> Any:
        admitted = self.gate.admit(flat)
        first = admitted[0]
        if is_empty or not runs_kernels(first):
            _warn_if_kernels_are_expected(first)
            packed = self._with(self._implementations.fallback, admitted)
        elif (device := first.get_device()) < 0 or device == current_gpu():
            packed = run_or_replay(self._on_kernels, admitted, self._any_length)
        else:
            with torch.cuda.device(device):
                packed = run_or_replay(self._on_kernels, admitted, self._any_length)
        if self.gate.written:
            self.gate.write_back(flat, admitted)
        return packed
