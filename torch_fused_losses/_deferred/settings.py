"""What `fuse` was asked for, as each fused layer holds it."""

from dataclasses import dataclass
from typing import Any

from torch.nn import Module

ATTRIBUTE = "_fused_losses_settings"


@dataclass
class Settings:
    """The layers of one head share it."""

    workspace_bytes: int
    always: bool
    has_warned: bool = False
    backwards: int = 0  # it grows whenever a gradient reaches the head

    def count_backward(self, _: Any) -> None:
        self.backwards += 1


def settings_of(layer: Module) -> Settings | None:
    return getattr(layer, ATTRIBUTE, None)


def is_fused(model: Any) -> bool:
    return isinstance(model, Module) and any(map(settings_of, model.modules()))
