"""What the 8-bit kernels share: scales that are powers of two, and transposing bytes."""

import triton
import triton.language as tl

from ...linear.kernels.matmul import TILE
from .. import recipe

LEAST_NORMAL = tl.constexpr(recipe.LEAST_NORMAL)
LOG2_E = tl.constexpr(1.4426950408889634)
_TOP_EXPONENT, _WIDEST_GAP = tl.constexpr(recipe.TOP_EXPONENT), tl.constexpr(recipe.WIDEST_GAP)
_PACKING = "{ .reg .b16 low, high; CONVERT low, $2, $1; CONVERT high, $4, $3; mov.b32 $0, {low, high}; }"
_E4M3, _E5M2 = (tl.constexpr(_PACKING.replace("CONVERT", f"cvt.rn.satfinite.{x}x2.f32")) for x in ("e4m3", "e5m2"))


@triton.jit
def power_of_two(magnitude):
    return (magnitude.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def lift(peak, target_logit):
    """The base-2 logarithm of what a tile stores for its `peak`.

    It is a whole number apart from the peak's gap to the target. So all the tiles of a token differ by powers of two,
    and logits that equal the target's, as under a weight of zero, are not rounded at all.
    """
    gap = (peak - target_logit) * LOG2_E
    gap = tl.where(tl.abs(gap) < _WIDEST_GAP, gap, 0.0)
    return gap - tl.ceil(gap) + _TOP_EXPONENT


@triton.jit
def quarter_rows(top, QUARTER: tl.constexpr):
    """Every fourth row of a tile."""
    return top + 4 * tl.arange(0, TILE // 4) + QUARTER


@triton.jit
def as_words(quarters, IS_E5M2: tl.constexpr):
    """Four float32 tiles as the four bytes of each word, the first lowest.

    Packing them with shifts would use each converted pair twice, which the ptxas of CUDA 12.8 can miscompile.
    """
    return tl.inline_asm_elementwise(_E5M2 if IS_E5M2 else _E4M3, "=r,f,f,f,f", quarters, tl.int32, True, 1)


@triton.jit
def store_transposed(out, stride, top, columns, quarters, mask, IS_E5M2: tl.constexpr):
    """Round the `quarter_rows` of a tile, and transpose them as words. `out` and its `stride` count words."""
    at = out + columns.to(tl.int64)[:, None] * stride + (top // 4 + tl.arange(0, TILE // 4))[None, :]
    tl.store(at, as_words(quarters, IS_E5M2).T, mask)
