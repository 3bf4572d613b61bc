"""Reading a call's arguments by name, whether it is a node of a graph or a call on deferred logits."""

from collections.abc import Mapping, Sequence
from typing import Any

# Of `cross_entropy` and `nll_loss`, after their input.
LOSS_PARAMETERS = "target weight size_average ignore_index reduce reduction label_smoothing"
LOSS_DEFAULTS = dict(
    weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean", label_smoothing=0.0
)


def bind(args: Sequence[Any], kwargs: Mapping[str, Any], names: str, defaults: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by name, or None if they do not fit the signature, as when there is an `out`."""
    parameters = names.split()
    given = {**defaults, **dict(zip(parameters, args, strict=False)), **kwargs}
    return given if len(args) <= len(parameters) and given.keys() == set(parameters) else None
