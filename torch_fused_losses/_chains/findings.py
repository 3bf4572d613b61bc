"""What became of each loss."""

from dataclasses import dataclass
from typing import NamedTuple


class Obstacle(NamedTuple):
    """Why a loss, or the output layer before it, stays as it is."""

    reason: str
    remedy: str
    costly: bool = True  # False where fusing would gain nothing


class Outcome(NamedTuple):
    op: str | None = None
    obstacle: Obstacle | None = None
    dropped_logits: bool = False


@dataclass(frozen=True)
class Finding:
    """One loss that the backend recognised.

    Attributes:
        location: The call's `file:line`.
        pattern: What the program wrote, such as "log_softmax + gather".
        op: The function of this package that replaces it, or None if it was left alone.
        reason: Why the loss or its output layer was not fused, or None if both were.
        remedy: What would change that.
        dropped_logits: Whether the graph now returns None in place of the logits.
    """

    location: str
    pattern: str
    op: str | None
    reason: str | None
    remedy: str | None
    dropped_logits: bool

    def __str__(self) -> str:
        if self.op is None:
            return f"{self.location}: {self.pattern} is left alone: {self.reason}. {self.remedy}."
        dropped = ", and the returned logits are None" if self.dropped_logits else ""
        done = f"{self.location}: {self.pattern} becomes {self.op}{dropped}."
        return done if self.reason is None else f"{done} The output layer is not fused: {self.reason}. {self.remedy}."
