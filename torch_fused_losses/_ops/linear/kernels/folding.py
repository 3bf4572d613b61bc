"""Making a chunk of exponentials stand for the logits' gradient, without another pass over it.

A row's gradient is one factor times its exponentials, but for the target's slot, which is rewritten. The factor
goes into the hidden states for the weight gradient, and onto the rows of the input gradient.
"""

import triton
import triton.language as tl

from ...common.kernels.constants import RATE, SAMPLE_WEIGHT, TARGET_GRADIENT
from ...common.kernels.tiles import as_operand, soft_label
from ...common.kernels.transform import times_scale, times_slope
from .matmul import live_rows


@triton.jit(do_not_specialize=["first", "tokens"])
def fold_factors(
    exponentials,
    hidden,
    targets,
    target_logits,
    transform,
    inverse_temperature,
    rows,
    order,
    count,
    factors,
    first,
    capacity,
    tokens,
    stride,
    hidden_stride,
    width,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, position = local < live_rows(count, first, capacity), first + local
    row = rows + tl.load(order + position, live, other=0)
    rate = tl.load(row + RATE * tl.cast(tokens, tl.int64), live, other=0.0)
    wanted = tl.load(row + TARGET_GRADIENT * tl.cast(tokens, tl.int64), live, other=0.0)
    inverse = None if inverse_temperature is None else tl.load(inverse_temperature + position, live, other=1.0)
    wanted = times_slope(wanted, tl.load(target_logits + position, live, other=0.0), transform, inverse, False)
    slot = as_operand(tl.where(rate == 0.0, 0.0, wanted / rate), PRECISION).to(exponentials.dtype.element_ty)
    target = tl.load(targets + position, live, other=-1)
    tl.store(exponentials + local * stride + target, slot, target >= 0)
    # The target's entry is the row's largest: let the factor take up its rounding.
    factor = tl.where((target >= 0) & (tl.abs(slot.to(tl.float32)) > 1e-30), wanted / slot.to(tl.float32), rate)
    factor = times_scale(factor, transform)
    if inverse_temperature is not None:
        factor *= inverse
    tl.store(factors + position, factor, live)
    if hidden is not None:
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)[None, :]
            at, mask = hidden + position[:, None] * hidden_stride + columns, live[:, None] & (columns < width)
            tl.store(at, as_operand(tl.load(at, mask).to(tl.float32) * factor[:, None], PRECISION), mask)


@triton.jit(do_not_specialize=["first", "tokens"])
def subtract_smoothing(
    exponentials,
    class_weight,
    rows,
    order,
    count,
    first,
    capacity,
    tokens,
    stride,
    classes,
    smoothing,
    PRECISION: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Label smoothing is no multiple of the exponentials, so it alone costs a pass. Grid: (rows, column blocks)."""
    local = tl.program_id(0).to(tl.int64)
    if local < live_rows(count, first, capacity):
        row = rows + tl.load(order + first + local)
        rate = tl.load(row + RATE * tl.cast(tokens, tl.int64))
        share = tl.where(rate == 0.0, 0.0, tl.load(row + SAMPLE_WEIGHT * tl.cast(tokens, tl.int64)) / rate)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        q = soft_label(None, 0, class_weight, columns, columns < classes, classes, smoothing)
        at = exponentials + local * stride + columns
        tl.store(at, as_operand(tl.load(at, columns < stride).to(tl.float32) - share * q, PRECISION), columns < stride)
