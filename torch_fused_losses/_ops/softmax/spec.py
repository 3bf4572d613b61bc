"""What the layers of `softmax` and `log_softmax` hand one another."""

from typing import NamedTuple

from torch import Tensor


class Softmax(NamedTuple):
    """A checked request. The ops take these fields as their last arguments, in this order."""

    mask: Tensor | None  # boolean or additive; like the bias, it broadcasts to the input
    bias: Tensor | None
    dim: int  # not negative
    scale: float
    lowest: int | None  # query q keeps the keys from q + lowest to q + highest
    highest: int | None
    log: bool

    @property
    def is_banded(self) -> bool:
        return self.lowest is not None or self.highest is not None

    @property
    def excludes_keys(self) -> bool:
        """Whether a row without a finite score gives zeros, and not PyTorch's NaN."""
        return self.is_banded or self.mask is not None or self.bias is not None


SOFTMAX_SCHEMA = "Tensor? mask, Tensor? bias, int dim, float scale, SymInt? lowest, SymInt? highest, bool log"
