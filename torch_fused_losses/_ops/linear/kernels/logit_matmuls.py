"""The matmul that makes logits, with an epilogue for their statistics and one for their gradient.

Tokens are compacted, and a launch covers the live ones among the `capacity` positions from `first` on. The first of
them is `hidden_row` of `hidden`.
"""

import triton
import triton.language as tl

from ...common.kernels.constants import ARGMAX, DOT, MASS, MAX, MOMENT, SUM_EXP
from ...common.kernels.tiles import (
    argmax_key,
    as_operand,
    exp,
    finite,
    first_column,
    load_coefficients,
    logit_gradient,
    shift_for,
    soft_label,
)
from ...common.kernels.transform import apply_transform, times_slope
from .matmul import TILE, live_rows, matmul_tile, tile_position, write_tile

# This leaves half of bf16's exponent range for the sum over tiles and for its reciprocal.
LARGEST_SUM = tl.constexpr(2.0**63)


@triton.jit
def raw_logits(
    hidden,
    linear_weight,
    linear_bias,
    sampled,
    hidden_row,
    position,
    column,
    width,
    classes,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    raw = matmul_tile(
        hidden, linear_weight, hidden_row, column, 0, 0, tl.cdiv(width, DEPTH), False, True, COLUMNS, DEPTH, PRECISION
    )
    columns = column + tl.arange(0, COLUMNS)
    dot_scale, positive_keys, negative_keys = sampled
    if dot_scale is not None:
        raw = tl.fma(raw, tl.load(dot_scale).to(tl.float32), 0.0)  # as in `apply_transform`
    if linear_bias is not None:
        raw += tl.load(linear_bias + columns, columns < classes, other=0.0).to(tl.float32)[None, :]
    if positive_keys is not None:
        own = tl.load(positive_keys + position + tl.arange(0, TILE))
        raw = tl.where(own[:, None] == tl.load(negative_keys + columns, columns < classes)[None, :], -float("inf"), raw)
    return raw


@triton.jit
def soft_label_sums(z, probabilities, at, live, class_weight, column, classes, smoothing):
    """Each row's sums of `q` and of `q * z`."""
    columns = column + tl.arange(0, z.shape[1])
    if probabilities is None:
        # `q` stays a vector, since a second tile would not fit the registers.
        q = soft_label(None, 0, class_weight, columns, columns < classes, classes, smoothing)
        mass, dot = tl.zeros((TILE,), tl.float32) + tl.sum(q), tl.sum(z * q[None, :], 1)
    else:
        mask = live[:, None] & (columns < classes)[None, :]
        q = soft_label(probabilities, at[:, None], class_weight, columns[None, :], mask, classes, smoothing)
        mass, dot = tl.sum(q, 1), tl.sum(z * q, 1)
    return mass, dot


@triton.jit(do_not_specialize=["first", "hidden_row"])
def logit_statistics(
    hidden,
    linear_weight,
    linear_bias,
    sampled,
    targets,
    probabilities,
    class_weight,
    transform,
    inverse_temperature,
    count,
    partials,
    exponentials,
    shifts,
    retry_count,
    raised_shifts,
    saved_logits,
    mean_partials,
    square_partials,
    first,
    hidden_row,
    capacity,
    width,
    classes,
    probability_stride,
    smoothing,
    SOFT_LABEL: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    WITH_ARGMAX: tl.constexpr,
    EXACT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Write each tile's partial statistics and, given `exponentials`, `exp(z - shifts)` times the transform's slope.

    If a shift proves too low, `retry_count` becomes the count of this chunk and those before it. `raised_shifts`
    grow to the rows' maxima. `saved_logits` receives `z` less the tile's max. The last two tables receive the tile's
    share of the mean of `z`, and its sum of squared exponentials.
    """
    rows = live_rows(count, first, capacity)
    row_tiles, column_tiles = tl.cdiv(rows, TILE), tl.cdiv(classes, COLUMNS)
    field = tl.cast(capacity, tl.int64) * column_tiles
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = tile_position(tile, row_tiles, column_tiles, GROUP)
        row, column = row_tile * TILE, column_tile * COLUMNS
        raw = raw_logits(
            hidden,
            linear_weight,
            linear_bias,
            sampled,
            hidden_row + row,
            first + row,
            column,
            width,
            classes,
            COLUMNS,
            DEPTH,
            PRECISION,
        )

        # Loaded first, so that they arrive while the matmul's last steps run.
        local = row + tl.arange(0, TILE)
        target = tl.load(targets + first + local)
        if exponentials is not None:
            shift = tl.load(shifts + first + local)
        lane = tl.arange(0, COLUMNS)[None, :]
        inverse = (
            None
            if inverse_temperature is None
            else tl.load(inverse_temperature + first + local, local < rows, other=1.0)[:, None]
        )
        z = apply_transform(raw, transform, inverse, EXACT)
        if SOFT_LABEL:
            mass, dot = soft_label_sums(
                z,
                probabilities,
                (first + local).to(tl.int64) * probability_stride,
                local < rows,
                class_weight,
                column,
                classes,
                smoothing,
            )
        out, is_last = partials + tl.cast(capacity, tl.int64) * column_tile + local, column_tile == column_tiles - 1
        if mean_partials is not None:
            # Past the last class the logits are zero, and the transform keeps them so. A mask would spill registers.
            tl.store(mean_partials + tl.cast(capacity, tl.int64) * column_tile + local, tl.sum(z, 1) / classes)
        # A branch on the matmul's result would stop the main loop from overlapping its steps.
        if exponentials is not None and not WITH_ARGMAX and COLUMNS <= 128:
            # Few narrow tiles hold a target. On wide ones, asking costs more than it saves.
            centred = z - shift[:, None]
            if is_last | (tl.min((target - column).to(tl.uint32, bitcast=True)) < COLUMNS):
                is_other = (lane != (target - column)[:, None]) & (lane < classes - column)
                centred = tl.where(is_other, centred, -float("inf"))
        else:
            z = tl.where(lane != (target - column)[:, None], z, -float("inf"))
            if is_last:
                z = tl.where(lane < classes - column, z, -float("inf"))
            if WITH_ARGMAX:
                z = argmax_key(z)
            row_max = tl.max(z, 1)
            if exponentials is None:
                shift = shift_for(row_max)
            if WITH_ARGMAX:
                tl.store(out + ARGMAX * field, (column + first_column(z, row_max, lane)).to(tl.float32, bitcast=True))
            centred = z - shift[:, None]
        if saved_logits is not None:
            write_tile(saved_logits, first + row, column, centred, PIECES, False)
        if SOFT_LABEL:
            tl.store(out + MASS * field, mass)
            tl.store(out + DOT * field, dot - mass * shift)
        e = exp(centred)
        total = tl.sum(e, 1)
        if WITH_ENTROPY:
            tl.store(out + MOMENT * field, tl.sum(e * finite(centred), 1))
        if square_partials is not None:
            tl.store(square_partials + tl.cast(capacity, tl.int64) * column_tile + local, tl.sum(e * e, 1))
        if exponentials is not None:
            e = times_slope(e, z, transform, inverse, True)
            write_tile(exponentials, row, column, as_operand(e, PRECISION), PIECES, False)
        tl.store(out + SUM_EXP * field, total)
        if (shifts is None and raised_shifts is None) or WITH_ARGMAX:
            tl.store(out + MAX * field, row_max)
        if retry_count is not None:
            tl.store(retry_count + tl.zeros_like(local), first + rows, ~(total <= LARGEST_SUM))
        if raised_shifts is not None:
            tl.atomic_max(raised_shifts + first + local, row_max, sem="relaxed")


@triton.jit(do_not_specialize=["first", "hidden_row", "tokens"])
def logit_gradients(
    hidden,
    linear_weight,
    linear_bias,
    sampled,
    targets,
    probabilities,
    class_weight,
    transform,
    inverse_temperature,
    count,
    rows,
    factors,
    entropy_rates,
    out,
    probability_gradient,
    scale_partials,
    first,
    hidden_row,
    capacity,
    tokens,
    first_class,
    block_classes,
    width,
    classes,
    probability_stride,
    smoothing,
    SOFT_LABEL: tl.constexpr,
    EXACT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Rebuild the logits of `block_classes` classes and write their gradient. What describes rows is compacted."""
    live_count = live_rows(count, first, capacity)
    row_tiles, column_tiles = tl.cdiv(live_count, TILE), tl.cdiv(block_classes, COLUMNS)
    grad_scale = tl.zeros((TILE,), tl.float32)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = tile_position(tile, row_tiles, column_tiles, GROUP)
        row, column = row_tile * TILE, first_class + column_tile * COLUMNS
        raw = raw_logits(
            hidden,
            linear_weight,
            linear_bias,
            sampled,
            hidden_row + row,
            first + row,
            column,
            width,
            classes,
            COLUMNS,
            DEPTH,
            PRECISION,
        )

        local = row + tl.arange(0, TILE)
        live, position = local < live_count, first + local
        factor = tl.load(factors + position, live, other=0.0)
        target, columns, mask = tl.load(targets + position), tl.arange(0, COLUMNS)[None, :], None
        if SOFT_LABEL or scale_partials is not None:
            columns += column
            mask = live[:, None] & (columns < classes)
        else:
            # No mask is needed, since the store drops the columns past the last class. Constant ones cost no additions.
            target -= column
        inverse = (
            None if inverse_temperature is None else tl.load(inverse_temperature + position, live, other=1.0)[:, None]
        )
        coefficients = load_coefficients(rows, entropy_rates, tokens, position, live, target, factor)
        gradient, tile_grad_scale = logit_gradient(
            coefficients,
            raw,
            columns,
            mask,
            probabilities,
            position.to(tl.int64)[:, None] * probability_stride,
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
        if scale_partials is not None:
            grad_scale += tile_grad_scale
        write_tile(out, row, column_tile * COLUMNS, as_operand(gradient, PRECISION), PIECES, False)
    if scale_partials is not None:
        mine = scale_partials + tl.program_id(0)
        tl.atomic_add(mine, tl.sum(grad_scale), sem="relaxed")
