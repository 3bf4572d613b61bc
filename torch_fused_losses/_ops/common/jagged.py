"""Rearranging ids that lie in runs of unequal length, with shapes that the host knows and no wait for the device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .kept import kept_on_device


class Batch(NamedTuple):
    """What a collection of bags is called with."""

    values: Tensor
    lengths: Tensor
    weights: Tensor | None


@kept_on_device
def _kept(numbers: tuple[int, ...]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def constants(numbers: tuple[int, ...], like: Tensor) -> Tensor:
    """On the device of `like`. As a module's buffer, DDP would overwrite them and `to_empty` would lose them."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=like.device)
    return _kept(numbers, like.device)


def starts_of(sizes: Tensor) -> Tensor:
    """Of runs that follow one another along the last dimension."""
    return sizes.cumsum(-1) - sizes


def runs_at(sizes: Tensor, places: int) -> Tensor:
    """The run that each place belongs to. Past the last run it is their number."""
    return torch.searchsorted(sizes.cumsum(0), torch.arange(places, device=sizes.device), right=True)


def sources_of(starts: Tensor, sizes: Tensor, runs: Tensor) -> Tensor:
    """Where each place reads, for runs that begin at `starts` to follow one another. Past them it reads itself."""
    return torch.arange(runs.shape[0], device=runs.device) + F.pad(starts - starts_of(sizes), (0, 1))[runs]


def pick_runs(
    values: Tensor, weights: Tensor | None, starts: Tensor, sizes: Tensor, places: int
) -> tuple[Tensor, Tensor | None]:
    """These runs one after another, padded to `places`. Even for runs that are out of bounds, nothing else is read."""
    sources = sources_of(starts, sizes, runs_at(sizes, places)).remainder(values.shape[0])
    return values.index_select(0, sources), None if weights is None else weights.index_select(0, sources)
