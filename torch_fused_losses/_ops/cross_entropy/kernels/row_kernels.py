"""The two kernels over rows of logits in memory: one takes their statistics, and one writes their gradient."""

import triton
import triton.language as tl

from ...common.kernels.constants import ARGMAX, DOT, MASS, MAX, MOMENT, SUM_EXP
from ...common.kernels.rows import locate_rows, row_body, row_ends, tile_count
from ...common.kernels.tiles import (
    argmax_key,
    exp,
    finite,
    first_column,
    load_coefficients,
    load_ids,
    logit_gradient,
    shift_for,
    soft_label,
)
from ...common.kernels.transform import apply_transform


@triton.jit
def body_tile(logits, start, lead, body, live, first, class_stride, COLUMNS: tl.constexpr):
    """Raw logits from column `first` of each body on: (values, offset, lanes, mask), with columns `offset + lanes`."""
    lanes = tl.arange(0, COLUMNS)[None, :]
    lane = (0 * lead + first)[:, None] + lanes
    mask = (lane < body[:, None]) & live[:, None]
    return (
        tl.load(logits + start[:, None] + lane.to(tl.int64) * class_stride, mask, other=0.0),
        lead + first,
        lanes,
        mask,
    )


@triton.jit
def without_target(tile, target, transform, inverse, EXACT: tl.constexpr):
    raw, offset, lanes, mask = tile
    z = apply_transform(raw.to(tl.float32), transform, inverse, EXACT)
    return z, tl.where(mask & (lanes != (target - offset)[:, None]), z, -float("inf"))


@triton.jit
def search(found, tile, target, transform, inverse, EXACT: tl.constexpr):
    """Add a tile to the largest key `found` so far and its lowest column."""
    key, best = found
    _, offset, lanes, _ = tile
    _, others = without_target(tile, target, transform, inverse, EXACT)
    keys = argmax_key(others)
    tile_key = tl.max(keys, 1)
    column = offset + first_column(keys, tile_key, lanes)
    return tl.maximum(key, tile_key), tl.where((tile_key > key) | ((tile_key == key) & (column < best)), column, best)


@triton.jit
def absorb(
    state,
    tile,
    target,
    probabilities,
    at,
    class_weight,
    transform,
    classes,
    inverse,
    smoothing,
    SOFT_LABEL: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    EXACT: tl.constexpr,
):
    """Add a tile to the running statistics, which are those of `Partial`.

    They are sums over `c = z - shift`. A new max moves the shift, so each earlier `c` grows by `gap`::

        sum of exp(c)        becomes    decay * total                       with decay = exp(gap)
        sum of c * exp(c)    becomes    decay * (moment + gap * total)
        sum of q * c         becomes    dot + gap * mass
    """
    total, row_max, moment, mass, dot = state
    _, offset, lanes, mask = tile
    z, others = without_target(tile, target, transform, inverse, EXACT)
    new_max = tl.maximum(row_max, tl.max(others, 1))
    shift = shift_for(new_max)
    centred = others - shift[:, None]
    e, decay, gap = exp(centred), exp(row_max - shift), shift_for(row_max) - shift
    if WITH_ENTROPY:
        moment = decay * moment + decay * total * gap + tl.sum(e * finite(centred), 1)
    total = total * decay + tl.sum(e, 1)
    if SOFT_LABEL:
        q = soft_label(probabilities, at, class_weight, offset[:, None] + lanes, mask, classes, smoothing)
        dot += mass * gap + tl.sum(q * (z - shift[:, None]), 1)
        mass += tl.sum(q, 1)
    return total, new_max, moment, mass, dot


@triton.jit(do_not_specialize=["inner", "tokens", "outer_stride"])
def row_statistics(
    logits,
    ids,
    probabilities,
    class_weight,
    logit_scale,
    inverse_temperature,
    softcap,
    partials,
    target_logits,
    inner,
    tokens,
    outer_stride,
    inner_stride,
    class_stride,
    width,
    classes,
    ignore_index,
    smoothing,
    SOFT_LABEL: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    WITH_ARGMAX: tl.constexpr,
    EXACT: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Grid: (row blocks, splits). The splits of a row take turns at its tiles."""
    transform = (logit_scale, softcap)
    split, splits = tl.program_id(1), tl.num_programs(1)
    outer, index, row = locate_rows(tl.program_id(0), inner, ROWS)
    present = index < inner
    target, live = load_ids(ids, row, present, ignore_index, classes)
    base = outer * outer_stride + index * inner_stride
    start, lead, body = row_body(base, classes, LAYOUT)
    at = (row * width)[:, None]
    inverse = None if inverse_temperature is None else tl.load(inverse_temperature + row, present, other=1.0)[:, None]

    zeros = tl.zeros((ROWS,), tl.float32)
    state = (zeros, zeros - float("inf"), zeros, zeros, zeros)
    found = (zeros - float("inf"), tl.full((ROWS,), 2**31 - 1, tl.int32))
    if LAYOUT == "ragged":
        ends, exist = row_ends(lead, body, classes)
        exist = exist & live[:, None] & (split == 0)
        end_tile = (tl.load(logits + base[:, None] + ends, exist, other=0.0), 0 * lead, ends, exist)
        state = absorb(
            state,
            end_tile,
            target,
            probabilities,
            at,
            class_weight,
            transform,
            classes,
            inverse,
            smoothing,
            SOFT_LABEL,
            WITH_ENTROPY,
            EXACT,
        )
        if WITH_ARGMAX:
            found = search(found, end_tile, target, transform, inverse, EXACT)
    record, record_max = 0 * lead + split, zeros - float("inf")
    for number in range(split, tile_count(classes, LAYOUT, COLUMNS), splits):
        tile, total = body_tile(logits, start, lead, body, live, number * COLUMNS, class_stride, COLUMNS), state[0]
        state = absorb(
            state,
            tile,
            target,
            probabilities,
            at,
            class_weight,
            transform,
            classes,
            inverse,
            smoothing,
            SOFT_LABEL,
            WITH_ENTROPY,
            EXACT,
        )
        if WITH_ARGMAX:
            # Only note which tile has the max or the first NaN: reading it again costs less than searching them all.
            tile_max = tl.max(without_target(tile, target, transform, inverse, EXACT)[1], 1)
            record = tl.where((total == total) & ((tile_max > record_max) | (state[0] != state[0])), number, record)
            record_max = tl.maximum(record_max, tile_max)
    if WITH_ARGMAX:
        # In pieces, so that the search needs no more registers than the loop.
        PIECE: tl.constexpr = min(COLUMNS, 256)
        for first in tl.range(0, COLUMNS, PIECE):
            piece = body_tile(logits, start, lead, body, live, record * COLUMNS + first, class_stride, PIECE)
            found = search(found, piece, target, transform, inverse, EXACT)

    total, row_max, moment, mass, dot = state
    key, best = found
    field = tl.cast(tokens, tl.int64) * splits
    out = partials + tl.cast(tokens, tl.int64) * split + row
    tl.store(out + SUM_EXP * field, total, present)
    tl.store(out + MAX * field, key if WITH_ARGMAX else row_max, present)
    if WITH_ENTROPY:
        tl.store(out + MOMENT * field, moment, present)
    if WITH_ARGMAX:
        tl.store(out + ARGMAX * field, best.to(tl.float32, bitcast=True), present)
    if SOFT_LABEL:
        tl.store(out + MASS * field, mass, present)
        tl.store(out + DOT * field, dot, present)
    if target_logits is not None:
        if split == 0:
            target_logit = tl.load(logits + base + target.to(tl.int64) * class_stride, target >= 0, other=0.0)
            own_inverse = None if inverse_temperature is None else tl.reshape(inverse, (ROWS,))
            tl.store(
                target_logits + row,
                apply_transform(target_logit.to(tl.float32), transform, own_inverse, EXACT),
                present,
            )


@triton.jit(do_not_specialize=["inner", "tokens", "outer_stride", "out_outer_stride"])
def row_gradient(
    logits,
    ids,
    probabilities,
    class_weight,
    logit_scale,
    inverse_temperature,
    softcap,
    rows,
    grad_output,
    divisor,
    entropy_rates,
    out,
    probability_gradient,
    scale_partials,
    inner,
    tokens,
    outer_stride,
    inner_stride,
    class_stride,
    out_outer_stride,
    out_inner_stride,
    out_class_stride,
    width,
    classes,
    ignore_index,
    smoothing,
    SOFT_LABEL: tl.constexpr,
    EXACT: tl.constexpr,
    PER_ROW: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALIKE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Grid: (row blocks x column blocks,). `ALIKE` says that `out` has the logits' strides; it may be the logits."""
    transform = (logit_scale, softcap)
    column_blocks = tile_count(width, LAYOUT, COLUMNS)
    first = tl.program_id(0) % column_blocks * COLUMNS
    outer, index, row = locate_rows(tl.program_id(0) // column_blocks, inner, ROWS)
    present = index < inner
    base = outer * outer_stride + index * inner_stride
    start, lead, body = row_body(base, width, LAYOUT)
    lane = first + tl.arange(0, COLUMNS)[None, :]
    inside = (lane < body[:, None]) & present[:, None]
    # Read before the target is known: waiting to skip ignored rows would slow all the others.
    raw = tl.load(logits + start[:, None] + lane.to(tl.int64) * class_stride, inside, other=0.0)

    target, live = load_ids(ids, row, present, ignore_index, classes)
    factor = (tl.load(grad_output + row, present, other=0.0) if PER_ROW else tl.load(grad_output)) / tl.load(divisor)
    coefficients = load_coefficients(rows, entropy_rates, tokens, row, present, target, factor)
    at = (row * width)[:, None]
    inverse = None if inverse_temperature is None else tl.load(inverse_temperature + row, present, other=1.0)[:, None]
    if ALIKE:
        out_base, out_start = base, start
    else:
        out_base = outer * out_outer_stride + index * out_inner_stride
        out_start = out_base + lead.to(tl.int64) * out_class_stride
        if LAYOUT == "aligned":  # then so is a dense copy
            out_start = out_start // 8 * 8

    columns = lead[:, None] + lane
    gradient, grad_scale = logit_gradient(
        coefficients,
        raw.to(tl.float32),
        columns,
        inside & live[:, None] & (columns < classes),
        probabilities,
        at,
        class_weight,
        transform,
        probability_gradient,
        classes,
        inverse,
        smoothing,
        SOFT_LABEL,
        entropy_rates is not None,
        EXACT,
    )
    tl.store(out + out_start[:, None] + lane.to(tl.int64) * out_class_stride, gradient, inside)
    if LAYOUT == "ragged":
        if first == 0:
            ends, exist = row_ends(lead, body, width)
            exist &= present[:, None]
            at_ends = tl.load(logits + base[:, None] + ends, exist, other=0.0).to(tl.float32)
            end_gradient, ends_grad_scale = logit_gradient(
                coefficients,
                at_ends,
                ends,
                exist & live[:, None] & (ends < classes),
                probabilities,
                at,
                class_weight,
                transform,
                probability_gradient,
                classes,
                inverse,
                smoothing,
                SOFT_LABEL,
                entropy_rates is not None,
                EXACT,
            )
            # Several threads may read one element of so small a tile, and one of them is about to overwrite it.
            tl.debug_barrier()
            tl.store(out + out_base[:, None] + ends.to(tl.int64) * out_class_stride, end_gradient, exist)
            grad_scale += ends_grad_scale
    if scale_partials is not None:
        tl.store(scale_partials + tl.program_id(0), tl.sum(grad_scale))
