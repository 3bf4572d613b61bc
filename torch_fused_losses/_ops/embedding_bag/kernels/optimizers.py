"""The arithmetic of an optimizer's step, for the kernel that finishes a row's gradient."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..spec import MIXERS, Update

FIRST_MIXER, SECOND_MIXER = map(tl.constexpr, MIXERS)
_OPTIONAL = "lr", "state", "squares", "averages", "betas", "number", "decay", "seed"


def as_arguments(update: Update | None, table: Tensor) -> dict[str, Any]:
    """Those of `sum_runs`. What a rule has no use for is None."""
    arguments: dict[str, Any] = dict.fromkeys(_OPTIONAL)
    if update is None:
        return arguments | {"eps": 0.0}
    rule = update.rule
    arguments |= {"lr": update.lr, "state" if rule.is_rowwise else "squares": update.state, "decay": rule.decay or None}
    if update.averages is not None:
        logs = [math.log(max(beta, 1e-30)) for beta in (rule.beta1, rule.beta2)]
        betas = 1 - rule.beta1, 1 - rule.beta2, *logs  # float32 would lose these differences
        arguments |= {"averages": update.averages, "betas": betas, "number": update.number}
    if update.rounds_at_random(table):
        arguments |= {"seed": rule.seed, "number": update.number}
    return arguments | {"eps": rule.eps}


@triton.jit
def bias_correction(betas, number):
    """Adam's. In float32, the first steps' differences from 1 would keep few digits."""
    steps = tl.load(number).to(tl.float64)
    first, second = 1 - tl.exp(steps * betas[2]), 1 - tl.exp(steps * betas[3])
    return tl.div_rn(tl.sqrt_rn(second.to(tl.float32)), first.to(tl.float32))


@triton.jit
def mix(bits):
    bits = tl.mul(bits ^ bits >> 16, FIRST_MIXER, sanitize_overflow=False)
    bits = tl.mul(bits ^ bits >> 15, SECOND_MIXER, sanitize_overflow=False)
    return bits ^ bits >> 15


@triton.jit
def step_noise(seed, number):
    return mix(mix(tl.load(number).to(tl.uint32)) ^ tl.cast(seed, tl.uint32))


@triton.jit
def round_at_random(exact, dtype: tl.constexpr, noise, key, columns):
    """To either neighbour, with the odds that make the mean exact. Unlike added bits, that also serves subnormals."""
    drawn = mix(tl.add(mix(noise ^ key.to(tl.uint32)), columns.to(tl.uint32), sanitize_overflow=False))
    uniform, rounded = (drawn >> 8).to(tl.float32) * 2.0**-24, exact.to(dtype)
    nearest, bits = rounded.to(tl.float32), rounded.to(tl.int16, bitcast=True)
    bits += tl.where(tl.abs(exact) > tl.abs(nearest), 1, -1).to(tl.int16)
    other = bits.to(dtype, bitcast=True).to(tl.float32)
    return tl.where(uniform * tl.abs(other - nearest) < tl.abs(exact - nearest), other, nearest)
