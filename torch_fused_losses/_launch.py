"""How the body of an op starts a Triton kernel: `launch(kernel)[grid](*arguments)`."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

# `Eagerly`, or under torch.compile `torch.library.wrap_triton`, which makes the launch a node of the graph.
Launch = Callable[[Any], Any]
Plan = TypeVar("Plan")

_SCALARS = frozenset((int, float, bool, str, type(None)))
_MOST_REMEMBERED = 4096
_runners: dict[tuple[Any, ...], Callable[..., None]] = {}


@cache
def _tensor_places(kinds: tuple[type, ...]) -> tuple[int, ...]:
    return tuple(place for place, kind in enumerate(kinds) if kind not in _SCALARS)


class Eagerly:
    """Launches at once, remembering what Triton chose for the same arguments before.

    Triton's own look-up takes longer than the kernels of a small loss run. The first argument must be a tensor.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._run, grid)

    def _run(self, grid: tuple[int, ...], *arguments: Any, num_warps: int = 4) -> None:
        kinds, values, facts = tuple(map(type, arguments)), list(arguments), list(arguments)
        for place in _tensor_places(kinds):
            tensor = arguments[place]
            values[place] = address = tensor.data_ptr()
            facts[place] = tensor.dtype, address % 16
        key = (id(self.kernel), grid, num_warps, arguments[0].get_device(), *facts)
        if (runner := _runners.get(key)) is not None:
            runner(*values)
        elif (compiled := self.kernel[grid](*arguments, num_warps=num_warps)) is not None:  # None when interpreted
            if len(_runners) >= _MOST_REMEMBERED:
                _runners.clear()
            _runners[key] = compiled[(*grid, 1, 1)[:3]]


def planner(make: Callable[..., Plan]) -> Callable[..., Plan]:
    """`make` with a `Launch` as its first argument, so that eager calls can remember their plans.

    Traced sizes may be symbolic, and those cannot be hashed.
    """
    remembered = lru_cache(1024)(make)
    return lambda launch, *facts: (remembered if launch is Eagerly else make)(*facts)
