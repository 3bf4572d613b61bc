"""How the body of an op starts a Triton kernel: `launch(kernel)[grid](*arguments)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

# `Eagerly`, or under torch.compile `torch.library.wrap_triton`, which makes the launch a node of the graph.
Launch = Callable[[Any], Any]

_SCALARS = frozenset((int, float, bool, str, type(None)))
_MOST_REMEMBERED = 4096
_runners: dict[tuple[Any, ...], Callable[..., None]] = {}


class Eagerly:
    """Launches at once, remembering what Triton chose for the same arguments before.

    Triton's own look-up takes longer than the kernels of a small loss run. The first argument must be a tensor.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._run, grid)

    def _run(self, grid: tuple[int, ...], *arguments: Any, num_warps: int = 4) -> None:
        facts = [id(self.kernel), grid, num_warps, arguments[0].get_device()]
        values = []
        for value in arguments:
            if type(value) in _SCALARS:
                facts.append(value)
            else:
                dtype, value = value.dtype, value.data_ptr()
                facts.append((dtype, value % 16))
            values.append(value)
        key = tuple(facts)
        if (runner := _runners.get(key)) is not None:
            runner(*values)
        elif (compiled := self.kernel[grid](*arguments, num_warps=num_warps)) is not None:  # None when interpreted
            if len(_runners) >= _MOST_REMEMBERED:
                _runners.clear()
            _runners[key] = compiled[(*grid, 1, 1)[:3]]
