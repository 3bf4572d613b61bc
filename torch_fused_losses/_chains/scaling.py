"""A chain's constant factors and its `tanh`, as the options of a fused op."""

from fractions import Fraction
from typing import NamedTuple


class Scaling(NamedTuple):
    """`outer * tanh(inner * raw)`, or `inner * raw` while there is no `outer`.

    The factors are exact, so that dividing by a cap and multiplying by it leaves no scale.
    """

    inner: Fraction = Fraction(1)
    outer: Fraction | None = None

    def times(self, factor: float, divides: bool = False) -> "Scaling":
        exact = 1 / Fraction(factor) if divides else Fraction(factor)
        return Scaling(self.inner * exact) if self.outer is None else Scaling(self.inner, self.outer * exact)

    def tanh(self) -> "Scaling":
        assert self.outer is None
        return Scaling(self.inner, Fraction(1))

    @property
    def logit_scale(self) -> float:
        """`a * tanh(b * raw)` is the cap `|a|` on logits scaled by `a * b`."""
        return float(self.inner if self.outer is None else self.inner * self.outer)

    @property
    def softcap(self) -> float | None:
        return None if self.outer is None else float(abs(self.outer))
