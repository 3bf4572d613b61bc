"""What the 8-bit op takes. Its results are those of the exact one."""

from typing import NamedTuple

from ..linear.spec import LinearArgs


class Fp8Args(NamedTuple):
    linear: LinearArgs  # whose schedule computes all the gradients in forward
    fp8_logits: bool  # or else only the gradients' matmuls have 8 bits
