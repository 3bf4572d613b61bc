"""Keeping a shard's logits in forward, and the pass that turns them into their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.entries import write_entries
from ...common.kernels.plans import cdiv
from ...common.kernels.tiles import as_operand, load_coefficients, load_ids, scaled_logit_gradient, shift_for
from ...common.options import Loss
from ...common.spec import Pullback
from .. import spec
from ..spec import Head, Kept
from .head import LiveTokens
from .matmul import TILE

RUN = tl.constexpr(spec.RUN)

_RUNS = 16  # for each program, which is one warp


def centred_logits(kept: Kept, classes: int) -> Tensor:
    return (kept.values.view(torch.float16) if kept.values.itemsize == 2 else kept.values)[:, :classes]


def keep_peaks(kept: Kept, peaks: Tensor, target_logits: Tensor, first: int, tile_columns: int) -> None:
    """From a chunk's (tiles, positions) peaks. By run, so that backward need not know which tiles forward had."""
    assert kept.peaks is not None
    rows, runs = kept.peaks[first : first + peaks.shape[1]], tile_columns // spec.RUN
    rows[:, : len(peaks) * runs].unflatten(1, (-1, runs)).copy_(peaks.T[: len(rows), :, None])
    rows[:, -1] = target_logits[first : first + len(rows)]


@triton.jit(do_not_specialize=["first", "tokens"])
def kept_gradient(
    out, values, peaks, order, count, ids, probabilities, weight, scale, inverses, rows, upstream, divisor, slopes,
    first, tokens, first_class, block_classes, out_stride, stride, peak_stride, classes, probability_stride,
    ignore_index, softcap, smoothing, SPREAD: tl.constexpr, PER_ROW: tl.constexpr, PRECISION: tl.constexpr,
    RUNS: tl.constexpr,
):  # fmt: skip
    """Grid: (rows x column blocks,). A program's tile is some runs of one row. Strides are whole runs."""
    column_blocks = tl.cdiv(block_classes, RUNS * RUN)
    local = (tl.program_id(0) // column_blocks).to(tl.int64)
    live_count = tl.load(count)
    # The GEMMs read whole tiles of rows, so the rest of the last one becomes zero.
    if first + local < tl.cdiv(live_count, TILE) * TILE:
        position = first + local + tl.arange(0, 1)
        live = position < live_count
        run = tl.program_id(0) % column_blocks * RUNS + tl.arange(0, RUNS)
        block_columns = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
        columns, inside = first_class + block_columns, run * RUN < block_classes
        centred = tl.load(values + position[:, None] * stride + columns, (inside & live)[:, None], other=0.0)
        row_peaks = peaks + position * peak_stride
        run_peaks = tl.load(row_peaks + first_class // RUN + run, inside & live, other=0.0)
        z = centred.to(tl.float32) + shift_for(run_peaks)[:, None]

        token = tl.load(order + position, live, other=0).to(tl.int64)
        target, _ = load_ids(ids, token, live, ignore_index, classes)
        if softcap is not None:  # for the cap's slope
            z = tl.where(columns == target[:, None], tl.load(row_peaks + peak_stride - 1, live, other=0.0)[:, None], z)
        factor = (tl.load(upstream + token, live, other=0.0) if PER_ROW else tl.load(upstream)) / tl.load(divisor)
        inverse = None if inverses is None else tl.load(inverses + token, live, other=1.0)[:, None]
        gradient = scaled_logit_gradient(
            load_coefficients(rows, slopes, tokens, token, live, target, factor), z, columns,
            live[:, None] & (block_columns < block_classes), probabilities, token[:, None] * probability_stride,
            weight, None, classes, softcap, inverse, smoothing, SPREAD, slopes is not None,
        )  # fmt: skip
        if scale is not None:
            gradient *= tl.load(scale).to(tl.float32)
        tl.store(out + local * out_stride + block_columns, as_operand(gradient, PRECISION), inside[:, None])


def write_block(head: LiveTokens, kept: Kept, pullback: Pullback, block: Tensor, first: int, first_class: int) -> None:
    """The logits' gradient from position `first` and `first_class` on, but for the entries of K ids."""
    assert kept.peaks is not None
    loss, (rows, upstream, divisor, slope) = head.loss, pullback[:4]
    programs = len(block) * cdiv(block.shape[1], _RUNS * spec.RUN)
    launch(kept_gradient)[(programs,)](
        block, centred_logits(kept, loss.classes), kept.peaks, head.order, head.count, loss.ids, loss.probabilities,
        loss.weight, loss.logit_scale, loss.inverse_temperature, rows, upstream, divisor, slope,
        first, head.tokens, first_class, block.shape[1], block.stride(0), kept.values.shape[1], kept.peaks.shape[1],
        loss.classes, head.probability_stride, loss.ignore_index, loss.softcap, loss.label_smoothing,
        loss.is_spread, upstream.dim() > 0, head.precision, _RUNS, num_warps=1,
    )  # fmt: skip


def kept_logits_gradient(operands: Head, loss: Loss, pullback: Pullback, kept: Kept, out: Tensor) -> None:
    head, block = LiveTokens(operands, loss), out[:, : loss.classes]
    write_block(head, kept, pullback, block, 0, 0)
    write_entries(pullback, block, loss.classes, head.order, precision=head.precision)
