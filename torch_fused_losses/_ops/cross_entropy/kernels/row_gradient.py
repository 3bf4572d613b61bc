"""The pass that writes the gradient of logits in memory."""

import triton
import triton.language as tl

from ...common.kernels.rows import locate_rows, row_body, row_ends, tile_count
from ...common.kernels.tiles import load_coefficients, load_ids, logit_gradient


@triton.jit(do_not_specialize=["inner", "tokens", "outer_stride", "out_outer_stride"])
def row_gradient(
    logits,
    ids,
    probabilities,
    class_weight,
    scale,
    inverse_temperatures,
    rows,
    grad_output,
    divisor,
    slopes,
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
    softcap,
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
    coefficients = load_coefficients(rows, slopes, tokens, row, present, target, factor)
    at = (row * width)[:, None]
    inverse = None if inverse_temperatures is None else tl.load(inverse_temperatures + row, present, other=1.0)[:, None]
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
        scale,
        probability_gradient,
        classes,
        softcap,
        inverse,
        smoothing,
        SOFT_LABEL,
        slopes is not None,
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
                scale,
                probability_gradient,
                classes,
                softcap,
                inverse,
                smoothing,
                SOFT_LABEL,
                slopes is not None,
                EXACT,
            )
            # Several threads may read one element of so small a tile, and one of them is about to overwrite it.
            tl.debug_barrier()
            tl.store(out + out_base[:, None] + ends.to(tl.int64) * out_class_stride, end_gradient, exist)
            grad_scale += ends_grad_scale
    if scale_partials is not None:
        tl.store(scale_partials + tl.program_id(0), tl.sum(grad_scale))
