"""The functions of the logits that keep their shape, and how one leads to the next."""

from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    LOGITS = auto()
    LOG_PROBS = auto()
    PROBS = auto()
    PROBS_TIMES_LOGITS = auto()
    PROBS_TIMES_LOG_PROBS = auto()
    # These take a student's logits and a teacher's, and `divergence.py` leads to them.
    LOG_RATIO = auto()  # the student's log-probs less the teacher's
    FORWARD_KL_TERMS = auto()
    REVERSE_KL_TERMS = auto()


_ENTROPY_TERMS = {
    frozenset((Kind.PROBS, Kind.LOGITS)): Kind.PROBS_TIMES_LOGITS,
    frozenset((Kind.PROBS, Kind.LOG_PROBS)): Kind.PROBS_TIMES_LOG_PROBS,
}


class Form(NamedTuple):
    """`factor * kind(logits)`. A step that leads to no form gives None."""

    kind: Kind = Kind.LOGITS
    factor: float = 1.0  # 1 for `LOGITS`, whose factors are in their `Scaling`

    @property
    def is_logits(self) -> bool:
        return self.kind is Kind.LOGITS

    def scaled(self, number: float, divides: bool) -> "Form":
        assert not self.is_logits
        return Form(self.kind, self.factor / number if divides else self.factor * number)

    def normalised(self, name: str) -> "Form | None":
        """After "softmax" or "log_softmax"."""
        return Form(Kind.PROBS if name == "softmax" else Kind.LOG_PROBS) if self.is_logits else None

    def exp(self) -> "Form | None":
        return Form(Kind.PROBS) if self == Form(Kind.LOG_PROBS) else None

    def times(self, other: "Form") -> "Form | None":
        """For two forms of the same logits."""
        kind = _ENTROPY_TERMS.get(frozenset((self.kind, other.kind)))
        return None if kind is None else Form(kind, self.factor * other.factor)
