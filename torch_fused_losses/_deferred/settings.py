"""What `fuse` was asked for, as each fused layer holds it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.nn import Module

from .._chains.passes import Need

ATTRIBUTE = "_fused_losses_settings"
_REMEMBERED_CALLS = 4  # so that a step may call its head a few times, each with other uses


class LaterUse(NamedTuple):
    need: Need
    has_other_tokens: bool  # than the first use


@dataclass
class Settings:
    """The layers of one head share it."""

    workspace_bytes: int
    always: bool
    precision: str
    has_warned: bool = False
    backwards: int = 0  # it grows whenever a gradient reaches the head
    _later_uses: dict[bool, deque[set[LaterUse]]] = field(default_factory=dict)  # by gradient mode

    def __post_init__(self) -> None:
        self.key = f"{self.workspace_bytes} {self.always} {self.precision}"  # what a compiled graph depends on

    def expect(self, grad_mode: bool, this_time: set[LaterUse]) -> frozenset[LaterUse]:
        """What has lately followed the first use of the logits. `this_time` is remembered as it fills."""
        recent = self._later_uses.setdefault(grad_mode, deque(maxlen=_REMEMBERED_CALLS))
        expected = frozenset[LaterUse]().union(*recent)
        recent.append(this_time)
        return expected

    def count_backward(self, _: Any) -> None:
        self.backwards += 1


def settings_of(layer: Module) -> Settings | None:
    return getattr(layer, ATTRIBUTE, None)


def is_fused(model: Any) -> bool:
    return isinstance(model, Module) and any(map(settings_of, model.modules()))
