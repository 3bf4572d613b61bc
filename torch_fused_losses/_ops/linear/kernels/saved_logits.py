"""Keeping the logits in forward, and the pass that turns them into their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.entries import write_entries
from ...common.kernels.plans import cdiv
from ...common.kernels.tiles import as_operand, load_coefficients, load_ids, scaled_logit_gradient, shift_for
from ...common.kernels.transform import as_argument, times_scale
from ...common.loss import Loss
from ...common.spec import GradCoefficients
from .. import spec
from ..spec import Head, SavedLogits
from .head import LiveTokens
from .matmul import TILE, live_rows

RUN = tl.constexpr(spec.RUN)

_RUNS = 16  # for each program, which is one warp


def centred_logits(saved_logits: SavedLogits, classes: int) -> Tensor:
    return (saved_logits.values.view(torch.float16) if saved_logits.values.itemsize == 2 else saved_logits.values)[
        :, :classes
    ]


@triton.jit(do_not_specialize=["first"])
def copy_maxima(
    out, maxima, target_logits, count, first, capacity, tiles, stride, SPANS: tl.constexpr, BLOCK: tl.constexpr
):
    """Grid: (blocks of rows, blocks of spans). A tile has `SPANS` spans. A row of `out` ends in its target's z."""
    local = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, span = local < live_rows(count, first, capacity), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows, mask = out + (first + local) * stride, live[:, None] & (span < tiles * SPANS)
    tl.store(
        rows[:, None] + span, tl.load(maxima + (span // SPANS).to(tl.int64) * capacity + local[:, None], mask), mask
    )
    tl.store(rows + stride - 1, tl.load(target_logits + first + local, live), live & (tl.program_id(1) == 0))


def save_maxima(head: LiveTokens, saved_logits: SavedLogits, maxima: Tensor, first: int) -> None:
    """From a chunk's (tiles, positions) maxima. By span, so that backward need not know which tiles forward had."""
    assert saved_logits.maxima is not None
    (tiles, capacity), spans = maxima.shape, head.tilings.logits.columns // SavedLogits.span(saved_logits.values)
    launch(
        copy_maxima,
        (capacity // 32, cdiv(tiles * spans, 32)),
        out=saved_logits.maxima,
        maxima=maxima,
        target_logits=head.target_logits,
        count=head.count,
        first=first,
        capacity=capacity,
        tiles=tiles,
        stride=saved_logits.maxima.shape[1],
        SPANS=spans,
        BLOCK=32,
    )


@triton.jit(do_not_specialize=["first", "tokens"])
def saved_logit_gradients(
    out,
    values,
    maxima,
    order,
    count,
    ids,
    probabilities,
    class_weight,
    transform,
    inverse_temperature,
    rows,
    grad_output,
    divisor,
    entropy_rates,
    first,
    tokens,
    first_class,
    block_classes,
    out_stride,
    stride,
    maxima_stride,
    classes,
    probability_stride,
    ignore_index,
    smoothing,
    SOFT_LABEL: tl.constexpr,
    HAS_SLOPE: tl.constexpr,
    PER_ROW: tl.constexpr,
    PRECISION: tl.constexpr,
    RUNS: tl.constexpr,
    SPAN: tl.constexpr,
):
    """Grid: (rows x column blocks,). A program's tile is some runs of one row. Strides are whole runs."""
    column_blocks = tl.cdiv(block_classes, RUNS * RUN)
    local = (tl.program_id(0) // column_blocks).to(tl.int64)
    live_count = tl.load(count)
    # The matmuls read whole tiles of rows, so the rest of the last one becomes zero.
    if first + local < tl.cdiv(live_count, TILE) * TILE:
        position = first + local + tl.arange(0, 1)
        live = position < live_count
        run = tl.program_id(0) % column_blocks * RUNS + tl.arange(0, RUNS)
        block_columns = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
        columns, inside = first_class + block_columns, run * RUN < block_classes
        centred = tl.load(values + position[:, None] * stride + columns, (inside & live)[:, None], other=0.0)
        row_maxima = maxima + position * maxima_stride
        run_maxima = tl.load(row_maxima + (first_class + run * RUN) // SPAN, inside & live, other=0.0)
        z = centred.to(tl.float32) + shift_for(run_maxima)[:, None]

        token = tl.load(order + position, live, other=0).to(tl.int64)
        target, _ = load_ids(ids, token, live, ignore_index, classes)
        if HAS_SLOPE:  # the target's z was saved apart
            z = tl.where(
                columns == target[:, None], tl.load(row_maxima + maxima_stride - 1, live, other=0.0)[:, None], z
            )
        factor = (tl.load(grad_output + token, live, other=0.0) if PER_ROW else tl.load(grad_output)) / tl.load(divisor)
        inverse = (
            None if inverse_temperature is None else tl.load(inverse_temperature + token, live, other=1.0)[:, None]
        )
        gradient = scaled_logit_gradient(
            load_coefficients(rows, entropy_rates, tokens, token, live, target, factor),
            z,
            columns,
            live[:, None] & (block_columns < block_classes),
            probabilities,
            token[:, None] * probability_stride,
            class_weight,
            None,
            classes,
            transform,
            inverse,
            smoothing,
            SOFT_LABEL,
            entropy_rates is not None,
        )
        gradient = times_scale(gradient, transform)
        tl.store(out + local * out_stride + block_columns, as_operand(gradient, PRECISION), inside[:, None])


def write_block(
    head: LiveTokens,
    saved_logits: SavedLogits,
    coefficients: GradCoefficients,
    block: Tensor,
    first: int,
    first_class: int,
) -> None:
    """The logits' gradient from position `first` and `first_class` on, but for the entries of K ids."""
    assert saved_logits.maxima is not None
    loss = head.loss
    programs = len(block) * cdiv(block.shape[1], _RUNS * spec.RUN)
    launch(
        saved_logit_gradients,
        (programs,),
        out=block,
        values=centred_logits(saved_logits, loss.classes),
        maxima=saved_logits.maxima,
        order=head.order,
        count=head.count,
        ids=loss.ids,
        probabilities=loss.probabilities,
        class_weight=loss.class_weight,
        transform=as_argument(loss.transform),
        inverse_temperature=loss.transform.inverse_temperature,
        rows=coefficients.rows,
        grad_output=coefficients.grad_output,
        divisor=coefficients.divisor,
        entropy_rates=coefficients.entropy_rate,
        first=first,
        tokens=head.tokens,
        first_class=first_class,
        block_classes=block.shape[1],
        out_stride=block.stride(0),
        stride=saved_logits.values.shape[1],
        maxima_stride=saved_logits.maxima.shape[1],
        classes=loss.classes,
        probability_stride=head.probability_stride,
        ignore_index=loss.ignore_index,
        smoothing=loss.label_smoothing,
        SOFT_LABEL=loss.has_soft_label,
        HAS_SLOPE=loss.transform.has_slope,
        PER_ROW=coefficients.grad_output.dim() > 0,
        PRECISION=head.precision,
        RUNS=_RUNS,
        SPAN=SavedLogits.span(saved_logits.values),
        num_warps=1,
    )


def grad_saved_logits(
    head: Head, loss: Loss, coefficients: GradCoefficients, saved_logits: SavedLogits, out: Tensor
) -> None:
    live, block = LiveTokens(head, loss), out[:, : loss.classes]
    write_block(live, saved_logits, coefficients, block, 0, 0)
    write_entries(coefficients, block, loss.classes, live.order, precision=live.precision)
