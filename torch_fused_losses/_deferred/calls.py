"""A call of a PyTorch function on a deferred tensor, as the rules read it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._chains.signatures import bind
from .chain import Chain
from .conditions import autocast_dtype
from .internals import tree_map_only

_OPERATORS = {"__getitem__": "getitem", "__rmul__": "mul", "__radd__": "add", "__truediv__": "div", "__idiv__": "div_"}
_result_dtypes: dict[tuple[Any, ...], torch.dtype] = {}


def functions_named(names: Iterable[str]) -> dict[Any, str]:
    """Each of PyTorch's functions, methods and properties of these names, as `__torch_function__` is given it."""
    spellings = {name: name for name in names}
    spellings |= {operator: name for operator, name in _OPERATORS.items() if name in spellings}
    found = {}
    for spelling, name in spellings.items():
        for namespace in (Tensor, torch, F, torch.special):
            if (each := getattr(namespace, spelling, None)) is not None:
                found[each if callable(each) or namespace is not Tensor else each.__get__] = name
    return found


class Call(NamedTuple):
    """`function(the deferred tensor, *rest, **kwargs)`. Among the other arguments, a deferred one is its `Chain`."""

    name: str
    function: Callable[..., Any]
    chain: Chain
    rest: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, probe: Tensor) -> Any:
        rest, kwargs = tree_map_only(Chain, lambda chain: chain.like, (self.rest, self.kwargs))
        return self.function(probe, *rest, **kwargs)

    def bind(self, names: str, **defaults: Any) -> dict[str, Any] | None:
        return bind(self.rest, self.kwargs, names, defaults)

    def other(self) -> Any:
        """The second operand of a binary operation that has no further option."""
        return (self.bind("other") or {}).get("other")

    def result_dtype(self) -> torch.dtype:
        """Autocast has rules of its own for each device, so the call is tried once there, on single elements."""

        def described(value: Any) -> Any:
            tensor = value.like if isinstance(value, Chain) else value
            if isinstance(tensor, Tensor):
                return tensor.dtype, tensor.dim()
            return value if isinstance(value, torch.dtype) else type(value)

        def tiny(value: Chain | Tensor) -> Tensor:
            tensor = value.like if isinstance(value, Chain) else value
            return torch.zeros([1] * tensor.dim(), dtype=tensor.dtype, device=device)

        device, arguments = self.chain.device, (self.chain, *self.rest)
        key = self.function, device.type, autocast_dtype(device), *self.kwargs
        key += tuple(map(described, (*arguments, *self.kwargs.values())))
        if key not in _result_dtypes:
            args, kwargs = tree_map_only((Chain, Tensor), tiny, (arguments, self.kwargs))
            _result_dtypes[key] = self.function(*args, **kwargs).dtype
        return _result_dtypes[key]
