"""Merging the splits of a `Partial` table: on the way to the loss, or into one split for the other shards."""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ..options import Loss
from ..spec import Summary
from .constants import ARGMAX, DOT, MASS, MOMENT, PEAK, TOTAL
from .plans import cdiv, objective_tiling
from .tiles import exp, load_ids, shift_for


@triton.jit
def merge_peaks(partials, field, stride, splits, live, SPLITS: tl.constexpr):
    peaks = tl.full((SPLITS, live.shape[0]), -float("inf"), tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        at = partials[None, :] + split * stride
        peaks = tl.maximum(peaks, tl.load(at + PEAK * field, (split < splits) & live[None, :], other=-float("inf")))
    return tl.max(peaks, 0)


@triton.jit
def merge_argmax(partials, field, stride, splits, live, peak, SPLITS: tl.constexpr):
    best = tl.full((SPLITS, live.shape[0]), 2**31 - 1, tl.int32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        at = partials[None, :] + split * stride
        mask = (split < splits) & live[None, :]
        mask &= tl.load(at + PEAK * field, mask, other=0.0) == peak[None, :]
        column = tl.load(at + ARGMAX * field, mask, other=0.0).to(tl.int32, bitcast=True)
        best = tl.where(mask, tl.minimum(best, column), best)
    return tl.min(best, 0)


@triton.jit
def merge_sums(
    partials, field, stride, splits, live, shift,
    SHIFTED: tl.constexpr, SPREAD: tl.constexpr, WITH_ENTROPY: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Each sum of `Partial` over all splits, relative to `shift`. `SHIFTED` says that they already are."""
    total = tl.zeros((SPLITS, live.shape[0]), tl.float32)
    moment, mass, dot = total, total, total
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        at = partials[None, :] + split * stride
        mask = (split < splits) & live[None, :]
        gap, decay = 0.0, 1.0
        if not SHIFTED:
            peak = tl.load(at + PEAK * field, mask, other=-float("inf"))
            gap, decay = shift_for(peak) - shift[None, :], exp(peak - shift[None, :])
        split_total = tl.load(at + TOTAL * field, mask, other=0.0)
        total += decay * split_total
        if WITH_ENTROPY:
            moment += decay * tl.load(at + MOMENT * field, mask, other=0.0) + decay * split_total * gap
        if SPREAD:
            split_mass = tl.load(at + MASS * field, mask, other=0.0)
            mass += split_mass
            dot += tl.load(at + DOT * field, mask, other=0.0) + split_mass * gap
    return tl.sum(total, 0), tl.sum(moment, 0), tl.sum(mass, 0), tl.sum(dot, 0)


@triton.jit(do_not_specialize=["first", "tokens", "splits", "split_stride"])
def merge_splits(
    partials, target_logits, order, ids, out, out_target_logits,
    first, tokens, splits, split_stride, classes, ignore_index, FIELDS: tl.constexpr,
    SPREAD: tl.constexpr, WITH_ENTROPY: tl.constexpr, WITH_ARGMAX: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Fill a `Summary` from position `first` on. `order` maps positions to tokens, if the live ones were moved."""
    local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    position = first + local
    present = position < tokens
    token = position if order is None else tl.load(order + position, present, other=0).to(tl.int64)
    target, live = load_ids(ids, token, present, ignore_index, classes)
    tl.store(out_target_logits + token, tl.load(target_logits + position, target >= 0, other=0.0), present)

    stride = tl.cast(split_stride, tl.int64)
    field, out_field = stride * splits, tl.cast(tokens, tl.int64)
    peak = merge_peaks(partials + local, field, stride, splits, live, SPLITS)
    total, moment, mass, dot = merge_sums(
        partials + local, field, stride, splits, live, shift_for(peak), False, SPREAD, WITH_ENTROPY, SPLITS
    )
    tl.store(out + TOTAL * out_field + token, total, present)
    tl.store(out + PEAK * out_field + token, peak, present)
    if FIELDS > ARGMAX:
        best = tl.zeros((ROWS,), tl.int32)
        if WITH_ARGMAX:
            best = tl.where(live, merge_argmax(partials + local, field, stride, splits, live, peak, SPLITS), 0)
        tl.store(out + MOMENT * out_field + token, moment, present)
        tl.store(out + ARGMAX * out_field + token, best.to(tl.float32, bitcast=True), present)
    if SPREAD:
        tl.store(out + MASS * out_field + token, mass, present)
        tl.store(out + DOT * out_field + token, dot, present)


def write_summary(
    partials: Tensor, target_logits: Tensor, loss: Loss, entropy: bool, argmax: bool, out: Summary,
    first: int = 0, order: Tensor | None = None, *, most_splits: int,
) -> None:  # fmt: skip
    fields, splits, capacity = partials.shape
    block_rows, block_splits, warps = objective_tiling(most_splits)
    launch(merge_splits)[(cdiv(capacity, block_rows),)](
        partials, target_logits, order, loss.ids, *out,
        first, len(out.target_logits), splits, capacity, loss.classes, loss.ignore_index, fields,
        loss.is_spread, entropy, argmax, block_rows, block_splits, num_warps=warps,
    )  # fmt: skip
