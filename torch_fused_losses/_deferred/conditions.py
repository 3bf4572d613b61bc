"""The state under which a call was made, so that it can be made later in the same way."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from .._runtime.training_internals import saved_tensor_hooks
from .internals import without_saved_tensor_hooks


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class Conditions(NamedTuple):
    device: torch.device
    grad_mode: bool
    inference_mode: bool
    autocast: torch.dtype | None
    stream: Any
    hooks: Any  # on saved tensors, as activation checkpointing sets them

    @staticmethod
    def now(device: torch.device) -> "Conditions":
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_dtype(device)
        return Conditions(device, *modes, _stream(device), saved_tensor_hooks())

    def allow_deferring(self) -> bool:
        """Not on another stream, nor in a checkpoint that began later: its repeat might find the logits computed."""
        return _stream(self.device) == self.stream and saved_tensor_hooks() in (None, self.hooks)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """A checkpoint that began later must not see what is saved, since its repeat would find the logits computed."""
        reader = _stream(self.device)
        with (
            torch.inference_mode(self.inference_mode),
            torch.set_grad_enabled(self.grad_mode),
            torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None),
            nullcontext() if saved_tensor_hooks() == self.hooks else without_saved_tensor_hooks(),
        ):
            if reader == self.stream:
                yield
            else:
                with torch.cuda.stream(self.stream):
                    yield
                reader.wait_stream(self.stream)
