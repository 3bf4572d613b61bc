"""From exponentials with a scale for each row of a tile to the operands of the gradients' matmuls.

A matmul allows no scale along its inner dimension. So the input's gets one for each token, and the weight's one for
each tile of classes::

    G = factor[token] * by_token                                    by_token = weight[tile, token] * stored
    G = factor[token] / magnitude[token] * scale[tile] * by_class   by_class = by_token * magnitude[token] / scale[tile]

Weights, magnitudes and scales are powers of two. `factor / magnitude` goes into the hidden states before they are
rounded, and also takes each of their rows to the top of e4m3's range.
"""

from enum import IntEnum

import triton
import triton.language as tl

from ...common.kernels.constants import RATE, SAMPLE_WEIGHT, SHIFT, TARGET_GRADIENT
from ...common.kernels.tiles import by_class, exp, shift_for
from ...common.kernels.transform import times_scale, times_slope
from ...linear.kernels.matmul import TILE, live_rows
from ...linear.kernels.targets_apart import NO_KEY
from .tiles import LEAST_NORMAL, LOG2_E, lift, power_of_two, quarter_rows, store_transposed


class Token(IntEnum):
    """The fields of a chunk's ``(len(Token), chunk)`` table. All but the first are zero where no token is live."""

    DIVISOR = 0  # magnitude / factor
    TOP = 1  # the largest `z` among the 8-bit classes but the target
    FACTOR = 2
    MAGNITUDE = 3
    TOTAL = 4  # of the gradient that the exponentials stand for
    SHARE = 5  # the factor on the soft label


DIVISOR, TOP, FACTOR, MAGNITUDE, TOTAL, SHARE = (tl.constexpr(each.value) for each in Token)


@triton.jit(do_not_specialize=["first", "tokens", "averages"])
def weigh_tokens(
    maxima,
    sums,
    rows,
    order,
    count,
    targets,
    bf16_targets,
    target_logits,
    class_weight,
    transform,
    inverse_temperature,
    hidden_scales,
    table,
    keys,
    terms,
    first,
    capacity,
    tokens,
    averages,
    splits,
    classes,
    smoothing,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Fill the `Token` table, and by position each target that is an 8-bit class, with its entry of the gradient."""
    local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, position = local < live_rows(count, first, capacity), first + local
    row, field = rows + tl.load(order + position, live, other=0), tl.cast(tokens, tl.int64)
    shift = tl.load(row + SHIFT * field, live, other=0.0)
    tops = tl.full((SPLITS, ROWS), -float("inf"), tl.float32)
    totals = tl.zeros((SPLITS, ROWS), tl.float32)
    for start in range(0, splits, SPLITS):
        split = start + tl.arange(0, SPLITS)[:, None]
        at, mask = split.to(tl.int64) * capacity + local[None, :], (split < splits) & live[None, :]
        peak = tl.load(maxima + at, mask, other=-float("inf"))
        tops = tl.maximum(tops, peak)
        totals += exp(peak - shift[None, :]) * tl.load(sums + at, mask, other=0.0)

    upstream = times_scale(tl.where(live, 1.0, 0.0), transform)
    inverse = None if inverse_temperature is None else tl.load(inverse_temperature + position, live, other=1.0)
    if inverse_temperature is not None:
        upstream *= inverse
    upstream = tl.where(live, tl.div_rn(upstream, tl.where(averages != 0, tl.load(count), 1).to(tl.float32)), 0.0)
    rate = tl.load(row + RATE * field, live, other=0.0) * upstream
    share = tl.load(row + SAMPLE_WEIGHT * field, live, other=0.0) * upstream
    top, target_logit = tl.max(tops, 0), tl.load(target_logits + position, live, other=0.0)
    factor = rate * tl.exp2((top - shift) * LOG2_E - lift(top, target_logit))
    if hidden_scales is not None:
        magnitude = tl.load(hidden_scales + local, live, other=0.0) * 2.0 * power_of_two(tl.abs(factor))
        magnitude = tl.where(magnitude < LEAST_NORMAL, LEAST_NORMAL, magnitude)
        tl.store(table + DIVISOR * capacity + local, tl.div_rn(magnitude, factor))
        tl.store(table + MAGNITUDE * capacity + local, tl.where(live, magnitude, 0.0))
    tl.store(table + TOP * capacity + local, top)
    tl.store(table + FACTOR * capacity + local, factor)
    tl.store(table + TOTAL * capacity + local, rate * tl.sum(totals, 0))
    tl.store(table + SHARE * capacity + local, share)

    target = tl.load(targets + position, live, other=-1)
    has_term = (target >= 0) & (tl.load(bf16_targets + position, live, other=0) < 0)
    term = tl.load(row + TARGET_GRADIENT * field, live, other=0.0) * upstream
    term = times_slope(term, target_logit, transform, inverse, False)
    # Smoothing is subtracted at all the 8-bit classes, and the target's entry has its share already.
    term += by_class(share * (tl.cast(smoothing, tl.float32) / classes), class_weight, target, classes)
    tl.store(terms + position, tl.where(has_term, term, 0.0), position < tokens)
    tl.store(keys + position, tl.where(has_term, target, NO_KEY), position < tokens)


@triton.jit(do_not_specialize=["first"])
def weigh_tiles(maxima, table, target_logits, count, scales, first, capacity, BLOCK: tl.constexpr):
    """Turn a tile of classes' `maxima` into its weights, and find its scale."""
    rows, largest = live_rows(count, first, capacity), tl.full((BLOCK,), LEAST_NORMAL, tl.float32)
    for start in range(0, rows, BLOCK):
        local = start + tl.arange(0, BLOCK)
        at, present = maxima + tl.program_id(0).to(tl.int64) * capacity + local, local < tl.cdiv(rows, TILE) * TILE
        peak, top = tl.load(at, present, other=0.0), tl.load(table + TOP * capacity + local, present, other=0.0)
        target_logit = tl.load(target_logits + first + local, present, other=0.0)
        weight = tl.exp2((peak - shift_for(top)) * LOG2_E + lift(top, target_logit) - lift(peak, target_logit))
        weight = tl.where(local < rows, weight, 0.0)
        tl.store(at, weight, present)
        if scales is not None:
            largest = tl.maximum(largest, weight * tl.load(table + MAGNITUDE * capacity + local, present, other=0.0))
    if scales is not None:
        tl.store(scales + tl.program_id(0), power_of_two(1.5 * tl.max(largest)))  # a weight may be a hair too low


@triton.jit
def load_quarter(stored, weights, table, top, columns, capacity, stride, QUARTER: tl.constexpr):
    rows = quarter_rows(top, QUARTER)[:, None]
    at = stored + rows.to(tl.int64) * stride + columns[None, :]
    factor, magnitude = tl.load(table + FACTOR * capacity + rows), tl.load(table + MAGNITUDE * capacity + rows)
    return at, tl.load(at).to(tl.float32) * tl.load(weights + rows), factor, magnitude


@triton.jit(do_not_specialize=["first"])
def rescale_exponentials(
    stored,
    transposed,
    weights,
    table,
    scales,
    count,
    class_sums,
    first,
    capacity,
    stride,
    IN_PLACE: tl.constexpr,
    SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """Write `by_token` in place and `by_class` transposed, and sum `G` over the tokens. Grid: (class tiles, parts).

    The sums are taken before any entry is flushed, so even the rarest class gets its bias's and its centre's share.
    """
    columns, span = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(0) // (SPAN // TILE)
    start, weights = tl.program_id(1) * TOKENS, weights + span.to(tl.int64) * capacity
    end = tl.minimum(live_rows(count, first, capacity), start + TOKENS)
    if transposed is not None:
        inverse_scale = tl.div_rn(1.0, tl.load(scales + span))
    totals = tl.zeros((TILE // 4, TILE), tl.float32)
    for top in range(start, end, TILE):
        # All the loads go first, since none may pass a store. Triton's own pipelining would read them byte by byte.
        quarters = [load_quarter(stored, weights, table, top, columns, capacity, stride, each) for each in (0, 1, 2, 3)]
        for quarter in tl.static_range(4):
            at, values, factor, _ = quarters[quarter]
            if IN_PLACE:
                tl.store(at, values)
            if class_sums is not None:
                totals += values * factor
        if transposed is not None:
            by_class = [each[1] * (each[3] * inverse_scale) for each in quarters]
            store_transposed(transposed, capacity // 4, top, columns, by_class, None, True)
    if class_sums is not None:
        tl.store(class_sums + tl.program_id(1).to(tl.int64) * stride + columns, tl.sum(totals, 0))
