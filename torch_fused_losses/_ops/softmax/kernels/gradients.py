"""The gradient of the scores, from the softmax's result."""

import triton
import triton.language as tl

from ...common.kernels.tiles import exp
from .walk import CHANGING, offsets_in, outer_strides, place_rows, regrouped, row_offsets, walk, within


@triton.jit
def read_results(sources, tile, LAYOUT: tl.constexpr, EVICTION: tl.constexpr):
    """The upstream gradient and the result. Both are zero outside a row's range of keys."""
    grad_output, grad_output_rows, grad_output_stride, result, rows, stride, band = sources
    wanted = within(tile, band, 1 if LAYOUT == "strided" else 8)
    at = grad_output + offsets_in(grad_output_rows, grad_output_stride, tile, LAYOUT != "strided")
    g = tl.load(at, wanted, other=0.0, eviction_policy=EVICTION)
    at = result + offsets_in(rows, stride, tile, LAYOUT != "strided")
    y = tl.load(at, wanted, other=0.0, eviction_policy=EVICTION)
    _, lowest, highest, _ = band
    if lowest is not None or highest is not None:
        g = tl.where(within(tile, band, 1), g, tl.zeros_like(g))
    return g, y


@triton.jit
def add_products(state, values, LOG: tl.constexpr, LAYOUT: tl.constexpr):
    """The total is the sum of `g * y`, or for a log-softmax of `g`. The max is not needed."""
    row_max, total = state
    g, y = values
    g = g.to(tl.float32)
    return row_max, total + tl.sum(regrouped(g if LOG else g * y.to(tl.float32), state, LAYOUT), 1)


@triton.jit
def write_score_gradients(
    targets, tile, values, state, LOG: tl.constexpr, LAYOUT: tl.constexpr, EVICTION: tl.constexpr
):
    out, unscaled, rows, stride, scale = targets
    _, _, exists = tile
    _, total = state
    g, y = values
    g, y, total = g.to(tl.float32), y.to(tl.float32), total[:, None]
    gradient = g - exp(y) * total if LOG else y * (g - total)
    at = offsets_in(rows, stride, tile, LAYOUT != "strided")
    if unscaled is not None:
        tl.store(unscaled + at, gradient, exists)
    if scale is not None:
        gradient *= tl.cast(scale, tl.float32)
    tl.store(out + at, gradient, exists, eviction_policy=EVICTION)


@triton.jit(do_not_specialize=[*CHANGING, *outer_strides("grad_output", "out")])
def softmax_gradients(
    grad_output,
    out,
    result,
    unscaled,
    partials,
    size1,
    size2,
    run,
    length,
    query_step,
    lowest,
    highest,
    scale,
    grad_output0,
    grad_output1,
    grad_output2,
    grad_output3,
    grad_output_stride,
    out0,
    out1,
    out2,
    out3,
    out_stride,
    LOG: tl.constexpr,
    PASS: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN_UNIT: tl.constexpr,
    KEY_UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARES: tl.constexpr,
):
    """`result` and `unscaled`, which receives the bias's gradient, have the strides of `out`."""
    place, present = place_rows(size1, size2, run, ROWS, RUN_UNIT)
    band = (place[3] * query_step, lowest, highest, length)
    rows = row_offsets(place, out0, out1, out2, out3, RUN_UNIT, KEY_UNIT)
    grad_output_rows = row_offsets(place, grad_output0, grad_output1, grad_output2, grad_output3, RUN_UNIT, KEY_UNIT)
    sources = (grad_output, grad_output_rows, grad_output_stride, result, rows, out_stride, band)
    targets = (out, unscaled, rows, out_stride, scale)
    walk(
        read_results,
        add_products,
        write_score_gradients,
        sources,
        targets,
        partials,
        rows,
        present,
        length // KEY_UNIT * KEY_UNIT,
        0.0,
        LOG,
        PASS,
        LAYOUT,
        COLUMNS,
        SHARES,
    )
