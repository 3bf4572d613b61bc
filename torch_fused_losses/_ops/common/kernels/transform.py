"""`LogitTransform` in Triton, for one tile of logits.

These functions take its fields as one tuple, `transform`, and each row's `inverse` temperature beside it, since a
kernel must load that with its own row numbers. Most kernels get the tuple from `as_argument`. Inductor cannot pass
a tuple, so a kernel that it inlines has a parameter for each field, and makes the tuple itself.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..transform import LogitTransform


def as_argument(transform: LogitTransform) -> tuple[Any, ...]:
    return transform.logit_scale, transform.softcap


@triton.jit
def tanh(x, EXACT: tl.constexpr):
    # The hardware's tanh is one instruction, with an error far below a 16-bit logit's rounding.
    if EXACT:
        y = libdevice.tanh(x)
    else:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return y


@triton.jit
def apply_transform(raw, transform, inverse, EXACT: tl.constexpr):
    """`z`, from float32 raw logits."""
    logit_scale, softcap = transform
    z = raw
    if logit_scale is not None:
        # An ordinary product would be contracted into a later `z - max`, which then misses zero by |z| / 2**24.
        z = tl.fma(z, tl.load(logit_scale).to(tl.float32), 0.0)
    if softcap is not None:
        cap = tl.cast(softcap, tl.float32)
        z = cap * tanh(z * (1.0 / cap), EXACT)
    if inverse is not None:
        z = tl.fma(z, inverse, 0.0)
    return z


@triton.jit
def times_slope(gradient, z, transform, inverse, MASKED: tl.constexpr, EXACT: tl.constexpr = False):
    """Times the part of the derivative that differs from class to class. `MASKED` says that `z` may hold -inf.

    `EXACT` costs two more instructions. It is for a divergence, whose gradient may rest on classes close to the cap.
    """
    _, softcap = transform
    if softcap is not None:
        bound = tl.cast(softcap, tl.float32)
        if inverse is not None:
            bound *= inverse
        inside = tl.maximum(z, -bound) if MASKED else z
        if EXACT:
            gap = (bound - tl.abs(inside)) * (1.0 / bound)  # subtracted first, so that no new rounding is magnified
            gradient *= gap * (2.0 - gap)
        else:
            unit = inside * (1.0 / bound)
            gradient *= 1.0 - unit * unit
    return gradient


@triton.jit
def grad_scaled(grad_z, z, transform, inverse):
    """From the gradient of `z` to that of the scaled logits."""
    gradient = times_slope(grad_z, z, transform, inverse, False)
    if inverse is not None:
        gradient *= inverse
    return gradient


@triton.jit
def times_scale(gradient, transform):
    """From the gradient of the scaled logits to that of the raw ones."""
    logit_scale, _ = transform
    if logit_scale is not None:
        gradient *= tl.load(logit_scale).to(tl.float32)
    return gradient
