"""The matmul that makes logits, and stores their exponentials in 8 bits with a scale for each row of a tile."""

import triton
import triton.language as tl

from ...common.kernels.constants import ARGMAX, DOT, MASS, MAX, MOMENT, SUM_EXP
from ...common.kernels.tiles import argmax_key, finite, first_column, shift_for
from ...common.kernels.transform import apply_transform, times_slope
from ...linear.kernels.logit_matmuls import soft_label_sums
from ...linear.kernels.matmul import TILE, live_rows, matmul_tile, tile_position, write_tile
from .tiles import LOG2_E, lift


@triton.jit(do_not_specialize=["first"])
def fp8_exponentials(
    hidden,
    linear_weight,
    token_scales,
    weight_scale,
    token_offsets,
    class_offsets,
    masks,
    targets,
    target_logits,
    class_weight,
    transform,
    inverse_temperature,
    count,
    partials,
    slope_sums,
    out,
    first,
    capacity,
    splits,
    width,
    classes,
    smoothing,
    SOFT_LABEL: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    WITH_ARGMAX: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Fill the first of the `splits` of `partials`, and write `exp(z - max) * 2**lift` times the transform's slope.

    `masks` is minus infinity at the bfloat16 classes and the padding. Where neither a transform nor smoothing needs
    the raw logits, it holds the `class_offsets` too, and the `token_offsets` only move each row's max.
    """
    rows = live_rows(count, first, capacity)
    row_tiles, column_tiles = tl.cdiv(rows, TILE), tl.cdiv(classes, COLUMNS)
    field = tl.cast(capacity, tl.int64) * splits
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = tile_position(tile, row_tiles, column_tiles, GROUP)
        row, column = row_tile * TILE, column_tile * COLUMNS
        z = matmul_tile(
            hidden, linear_weight, row, column, 0, 0, tl.cdiv(width, DEPTH), False, True, COLUMNS, DEPTH, PRECISION
        )

        local, lane = row + tl.arange(0, TILE), tl.arange(0, COLUMNS)[None, :]
        target, target_logit = tl.load(targets + first + local), tl.load(target_logits + first + local)
        columns = column + tl.arange(0, COLUMNS)
        mask = tl.load(masks + columns)[None, :]  # a load in two dimensions would pull the tile into its layout
        if token_scales is not None:
            token_offset = tl.load(token_offsets + local)
            z *= (tl.load(token_scales + local) * tl.load(weight_scale))[:, None]
        inverse = (
            None
            if inverse_temperature is None
            else tl.load(inverse_temperature + first + local, local < rows, other=1.0)[:, None]
        )
        if class_offsets is not None:
            z += tl.load(class_offsets + columns)[None, :]
            if token_scales is not None:
                z += token_offset[:, None]
            z = apply_transform(z, transform, inverse, False)
        if SOFT_LABEL:
            mass, dot = soft_label_sums(z, None, 0, local < rows, class_weight, column, classes, smoothing)
        z += mask
        if COLUMNS > 128:
            z = tl.where(lane != (target - column)[:, None], z, -float("inf"))
        elif tl.min((target - column).to(tl.uint32, bitcast=True)) < COLUMNS:  # few narrow tiles hold a target
            z = tl.where(lane != (target - column)[:, None], z, -float("inf"))
        if WITH_ARGMAX:
            z = argmax_key(z)
        row_max, at = tl.max(z, 1), tl.cast(capacity, tl.int64) * column_tile + local
        if WITH_ARGMAX:
            best = tl.minimum(column + first_column(z, row_max, lane), classes - 1)
            tl.store(partials + at + ARGMAX * field, best.to(tl.float32, bitcast=True))
        centred, peak = z - shift_for(row_max)[:, None], row_max
        if token_scales is not None and class_offsets is None:
            peak += token_offset
        exponent = lift(peak, target_logit)
        e, undo = tl.exp2(centred * LOG2_E + exponent[:, None]), tl.exp2(-exponent)
        total = tl.sum(e, 1) * undo
        if WITH_ENTROPY:
            tl.store(partials + at + MOMENT * field, tl.sum(e * finite(centred), 1) * undo)
        if slope_sums is not None:
            e = times_slope(e, z, transform, inverse, True)
            tl.store(slope_sums + at, tl.sum(e, 1) * undo)
        write_tile(out, row, column, e, PIECES, False)
        tl.store(partials + at + SUM_EXP * field, total)
        tl.store(partials + at + MAX * field, peak)
        if SOFT_LABEL:
            tl.store(partials + at + MASS * field, mass)
            tl.store(partials + at + DOT * field, dot - mass * shift_for(row_max))
