"""What becomes of a fused optimizer's buffers when their module is moved, cast or emptied."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops.common.dtypes import statistics_dtype
from .._ops.embedding_bag.spec import STATES

STATE_NAMES = tuple(name for names in STATES.values() for name in names)
_BUFFERS = (*STATE_NAMES, "lr", "step", "_updates")


@torch.no_grad()
def _carried_over(name: str, before: Tensor, after: Tensor) -> Tensor:
    """The values of `before`, on the device of `after`."""
    dtype = statistics_dtype(after) if before.is_floating_point() else before.dtype
    if before.is_meta:  # a state can start anew, but a lost learning rate must make the next call raise
        return before if name == "lr" else torch.zeros_like(after, dtype=dtype)
    if name == "lr" and after.device == before.device:  # the caller may share it with a schedule
        return before
    if after.dtype != dtype:
        return before.to(after.device, dtype)
    return after if after is before else after.copy_(before)


class KeepsOptimizerState(torch.nn.Module):
    """A cast to 16 bits would flush its sums of squares, and after `to_empty` no checkpoint would restore `lr`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            name = next((name for name in _BUFFERS if self._buffers.get(name) is tensor), None)
            return fn(tensor) if name is None else _carried_over(name, tensor, fn(tensor))

        return super()._apply(convert, recurse)
