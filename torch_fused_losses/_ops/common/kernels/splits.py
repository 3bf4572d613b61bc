"""Merging the splits of a `Partial` table: on the way to the loss, or into one split for the other shards."""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ..loss import Loss
from ..spec import ShardStats
from .constants import ARGMAX, DOT, MASS, MAX, MOMENT, SUM_EXP
from .plans import cdiv, objective_tiling
from .tiles import exp, load_ids, shift_for


@triton.jit
def merge_maxima(partials, field, stride, splits, live, SPLITS: tl.constexpr):
    maxima = tl.full((SPLITS, live.shape[0]), -float("inf"), tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        at = partials[None, :] + split * stride
        maxima = tl.maximum(maxima, tl.load(at + MAX * field, (split < splits) & live[None, :], other=-float("inf")))
    return tl.max(maxima, 0)


@triton.jit
def merge_argmax(partials, field, stride, splits, live, row_max, SPLITS: tl.constexpr):
    best = tl.full((SPLITS, live.shape[0]), 2**31 - 1, tl.int32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        at = partials[None, :] + split * stride
        mask = (split < splits) & live[None, :]
        mask &= tl.load(at + MAX * field, mask, other=0.0) == row_max[None, :]
        column = tl.load(at + ARGMAX * field, mask, other=0.0).to(tl.int32, bitcast=True)
        best = tl.where(mask, tl.minimum(best, column), best)
    return tl.min(best, 0)


@triton.jit
def merge_sums(
    partials,
    field,
    stride,
    splits,
    live,
    shift,
    SHIFTED: tl.constexpr,
    SOFT_LABEL: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Each sum of `Partial` over all splits, relative to `shift`. `SHIFTED` says that they already are."""
    total = tl.zeros((SPLITS, live.shape[0]), tl.float32)
    moment, mass, dot = total, total, total
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        at = partials[None, :] + split * stride
        mask = (split < splits) & live[None, :]
        gap, decay = 0.0, 1.0
        if not SHIFTED:
            row_max = tl.load(at + MAX * field, mask, other=-float("inf"))
            gap, decay = shift_for(row_max) - shift[None, :], exp(row_max - shift[None, :])
        split_total = tl.load(at + SUM_EXP * field, mask, other=0.0)
        total += decay * split_total
        if WITH_ENTROPY:
            moment += decay * tl.load(at + MOMENT * field, mask, other=0.0) + decay * split_total * gap
        if SOFT_LABEL:
            split_mass = tl.load(at + MASS * field, mask, other=0.0)
            mass += split_mass
            dot += tl.load(at + DOT * field, mask, other=0.0) + split_mass * gap
    return tl.sum(total, 0), tl.sum(moment, 0), tl.sum(mass, 0), tl.sum(dot, 0)


@triton.jit(do_not_specialize=["first", "tokens", "splits", "split_stride"])
def merge_splits(
    partials,
    target_logits,
    order,
    ids,
    out,
    out_target_logits,
    first,
    tokens,
    splits,
    split_stride,
    classes,
    ignore_index,
    FIELDS: tl.constexpr,
    SOFT_LABEL: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    WITH_ARGMAX: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Fill a `ShardStats` from position `first` on. `order` maps positions to tokens, if the live ones were moved."""
    local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    position = first + local
    present = position < tokens
    token = position if order is None else tl.load(order + position, present, other=0).to(tl.int64)
    target, live = load_ids(ids, token, present, ignore_index, classes)
    tl.store(out_target_logits + token, tl.load(target_logits + position, target >= 0, other=0.0), present)

    stride = tl.cast(split_stride, tl.int64)
    field, out_field = stride * splits, tl.cast(tokens, tl.int64)
    row_max = merge_maxima(partials + local, field, stride, splits, live, SPLITS)
    total, moment, mass, dot = merge_sums(
        partials + local, field, stride, splits, live, shift_for(row_max), False, SOFT_LABEL, WITH_ENTROPY, SPLITS
    )
    tl.store(out + SUM_EXP * out_field + token, total, present)
    tl.store(out + MAX * out_field + token, row_max, present)
    if FIELDS > ARGMAX:
        best = tl.zeros((ROWS,), tl.int32)
        if WITH_ARGMAX:
            best = tl.where(live, merge_argmax(partials + local, field, stride, splits, live, row_max, SPLITS), 0)
        tl.store(out + MOMENT * out_field + token, moment, present)
        tl.store(out + ARGMAX * out_field + token, best.to(tl.float32, bitcast=True), present)
    if SOFT_LABEL:
        tl.store(out + MASS * out_field + token, mass, present)
        tl.store(out + DOT * out_field + token, dot, present)


def write_shard_stats(
    partials: Tensor,
    target_logits: Tensor,
    loss: Loss,
    entropy: bool,
    argmax: bool,
    out: ShardStats,
    first: int = 0,
    order: Tensor | None = None,
    *,
    most_splits: int,
) -> None:
    fields, splits, capacity = partials.shape
    block_rows, block_splits, warps = objective_tiling(most_splits)
    launch(
        merge_splits,
        (cdiv(capacity, block_rows),),
        partials=partials,
        target_logits=target_logits,
        order=order,
        ids=loss.ids,
        out=out.partials,
        out_target_logits=out.target_logits,
        first=first,
        tokens=len(out.target_logits),
        splits=splits,
        split_stride=capacity,
        classes=loss.classes,
        ignore_index=loss.ignore_index,
        FIELDS=fields,
        SOFT_LABEL=loss.has_soft_label,
        WITH_ENTROPY=entropy,
        WITH_ARGMAX=argmax,
        ROWS=block_rows,
        SPLITS=block_splits,
        num_warps=warps,
    )
