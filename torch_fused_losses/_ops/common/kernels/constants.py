"""What kernels share with the host, as Triton constants: above all the field numbers of the two tables."""

import triton.language as tl

from .. import spec
from ..spec import Partial, Row

LEAST_EXPONENT = tl.constexpr(spec.LEAST_EXPONENT)

SHIFT = tl.constexpr(Row.SHIFT.value)
RATE = tl.constexpr(Row.RATE.value)
TARGET_GRADIENT = tl.constexpr(Row.TARGET_GRADIENT.value)
SAMPLE_WEIGHT = tl.constexpr(Row.SAMPLE_WEIGHT.value)
LOG_SUM = tl.constexpr(Row.LOG_SUM.value)
LOSS = tl.constexpr(Row.LOSS.value)
TARGET_WEIGHT = tl.constexpr(Row.TARGET_WEIGHT.value)
LOG_PROB = tl.constexpr(Row.LOG_PROB.value)
ENTROPY = tl.constexpr(Row.ENTROPY.value)

SUM_EXP = tl.constexpr(Partial.SUM_EXP.value)
MAX = tl.constexpr(Partial.MAX.value)
MOMENT = tl.constexpr(Partial.MOMENT.value)
ARGMAX = tl.constexpr(Partial.ARGMAX.value)
MASS = tl.constexpr(Partial.MASS.value)
DOT = tl.constexpr(Partial.DOT.value)
