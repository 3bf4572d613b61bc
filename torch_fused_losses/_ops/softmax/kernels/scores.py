"""The softmax of scaled, biased and masked scores."""

import triton
import triton.language as tl

from ...common.kernels.tiles import exp, shift_for
from .walk import CHANGING, offsets_in, outer_strides, place_rows, regrouped, row_offsets, walk, within


@triton.jit
def any_of_vector(keep):
    vectors = tl.max(tl.reshape(keep.to(tl.int32), (keep.shape[0], keep.shape[1] // 8, 8)), 2)
    repeated = tl.broadcast_to(vectors[:, :, None], (keep.shape[0], keep.shape[1] // 8, 8))
    return tl.max_constancy(tl.reshape(repeated, keep.shape) != 0, [1, 8])


@triton.jit
def read_scores(sources, tile, LAYOUT: tl.constexpr, EVICTION: tl.constexpr):
    """An excluded key's score is -inf, and a vector of such keys is not read."""
    input, input_rows, input_stride, mask, mask_rows, mask_stride, bias, bias_rows, bias_stride, band, scale = sources
    allowed, wanted = within(tile, band, 1), within(tile, band, 1 if LAYOUT == "strided" else 8)
    if mask is not None:
        keep = tl.load(mask + offsets_in(mask_rows, mask_stride, tile, LAYOUT == "aligned"), wanted, other=0)
        if mask.dtype.element_ty == tl.int1:
            allowed &= keep
            wanted = keep if LAYOUT == "strided" else any_of_vector(keep)
    at = input + offsets_in(input_rows, input_stride, tile, LAYOUT != "strided")
    z = tl.load(at, wanted, other=0.0, eviction_policy=EVICTION).to(tl.float32)
    if scale is not None:
        # As in `apply_transform`: an ordinary product would be contracted into `z - max`.
        z = tl.fma(z, tl.cast(scale, tl.float32), 0.0)
    if bias is not None:
        at = bias + offsets_in(bias_rows, bias_stride, tile, LAYOUT == "aligned")
        z += tl.load(at, wanted, other=0.0).to(tl.float32)
    if mask is not None:
        if mask.dtype.element_ty != tl.int1:
            z += keep.to(tl.float32)
    return tl.where(allowed, z, -float("inf"))


@triton.jit
def add_scores(state, values, LOG: tl.constexpr, LAYOUT: tl.constexpr):
    """The online softmax: a new max rescales the total so far by `exp(old_max - row_max)`."""
    old_max, total = state
    z = regrouped(values, state, LAYOUT)
    row_max = tl.maximum(old_max, tl.max(z, 1))
    shift = shift_for(row_max)
    return row_max, total * exp(old_max - shift) + tl.sum(exp(z - shift[:, None]), 1)


@triton.jit
def write_probabilities(targets, tile, z, state, LOG: tl.constexpr, LAYOUT: tl.constexpr, EVICTION: tl.constexpr):
    out, rows, stride, if_no_keys = targets
    row_max, total = state
    _, _, exists = tile
    centred = z - shift_for(row_max)[:, None]
    if LOG:
        result = centred - tl.log(total)[:, None]
    else:
        result = exp(centred) * tl.where(total == 0.0, if_no_keys, 1.0 / total)[:, None]
    tl.store(out + offsets_in(rows, stride, tile, LAYOUT != "strided"), result, exists, eviction_policy=EVICTION)


@triton.jit(do_not_specialize=[*CHANGING, *outer_strides("input", "out", "mask", "bias")])
def softmax_rows(
    input,
    out,
    mask,
    bias,
    partials,
    size1,
    size2,
    run,
    length,
    query_step,
    lowest,
    highest,
    scale,
    input0,
    input1,
    input2,
    input3,
    input_stride,
    out0,
    out1,
    out2,
    out3,
    out_stride,
    mask0,
    mask1,
    mask2,
    mask3,
    mask_stride,
    bias0,
    bias1,
    bias2,
    bias3,
    bias_stride,
    ZEROS: tl.constexpr,
    LOG: tl.constexpr,
    PASS: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN_UNIT: tl.constexpr,
    KEY_UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARES: tl.constexpr,
):
    """`out` may be the input. `ZEROS` says what a row without a finite score gives."""
    place, present = place_rows(size1, size2, run, ROWS, RUN_UNIT)
    band = (place[3] * query_step, lowest, highest, length)
    rows = row_offsets(place, out0, out1, out2, out3, RUN_UNIT, KEY_UNIT)
    sources = (
        input,
        row_offsets(place, input0, input1, input2, input3, RUN_UNIT, KEY_UNIT),
        input_stride,
        mask,
        row_offsets(place, mask0, mask1, mask2, mask3, 1, KEY_UNIT),
        mask_stride,
        bias,
        row_offsets(place, bias0, bias1, bias2, bias3, 1, KEY_UNIT),
        bias_stride,
        band,
        scale,
    )
    targets = (out, rows, out_stride, 0.0 if ZEROS else float("nan"))
    walk(
        read_scores,
        add_scores,
        write_probabilities,
        sources,
        targets,
        partials,
        rows,
        present,
        length // KEY_UNIT * KEY_UNIT,
        -float("inf"),
        LOG,
        PASS,
        LAYOUT,
        COLUMNS,
        SHARES,
    )
