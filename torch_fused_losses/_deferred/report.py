"""Telling the user what became of a fused model's logits."""

import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

import torch

from .._chains.findings import Finding, Obstacle
from .._ops.fp8.choice import stay_exact
from .settings import Settings

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")

# While `explain` has set this, it is told each finding, and nothing warns.
observer: ContextVar[Callable[[Finding], None] | None] = ContextVar("observer", default=None)


def _users_line() -> str:
    frame: FrameType = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def fused(pattern: str, op: str) -> None:
    if observe := observer.get():
        observe(Finding(_users_line(), pattern, op, None, None, False))


def warn_once(settings: Settings, obstacle: Obstacle, location: str) -> None:
    if not settings.has_warned:
        settings.has_warned = True
        message = f"this fused model computes its full logits after all: {obstacle.reason}. {obstacle.remedy}."
        file, _, line = location.rpartition(":")
        warnings.warn_explicit(message, UserWarning, file, int(line) if line.isdecimal() else 0)


def not_fused(settings: Settings, obstacle: Obstacle, trains: bool, has_fused_loss: bool = False) -> None:
    """Only training warns, since evaluation that reads the logits is meant to."""
    if trains and not has_fused_loss:
        stay_exact(settings.precision, f"the output layer is not fused: {obstacle.reason}")
    if observe := observer.get():
        observe(Finding(_users_line(), "the output layer", None, obstacle.reason, obstacle.remedy, False))
    elif trains and obstacle.costly and not settings.has_warned:
        warn_once(settings, obstacle, _users_line())
