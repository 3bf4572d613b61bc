"""Partial statistics to loss. `../objective.py` holds the same formulas in PyTorch; here they cost two launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ..loss import Loss
from ..spec import Forward
from .constants import ENTROPY, LOG_PROB, LOG_SUM, LOSS, RATE, SAMPLE_WEIGHT, SHIFT, TARGET_GRADIENT, TARGET_WEIGHT
from .plans import cdiv, objective_tiling
from .splits import merge_argmax, merge_maxima, merge_sums
from .tiles import argmax_key, by_class, exp, finite, load_ids, shift_for


@triton.jit
def log1p(x):
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def store_losses(losses, block_sums, token, present, live, weighted, shares, block, tokens):
    """Each row's loss, or else the block's part of their sum and of the mean's divisor."""
    if losses is not None:
        tl.store(losses + token, tl.where(live, weighted, 0.0), present)
    else:
        exists = block * token.shape[0] < tokens
        tl.store(block_sums + 2 * block, tl.sum(tl.where(live, weighted, 0.0)), exists)
        tl.store(block_sums + 2 * block + 1, tl.sum(tl.where(live, shares, 0.0)), exists)


# Triton keeps a device assert only in a debug build.
@triton.jit(do_not_specialize=["first", "tokens", "splits", "split_stride"], debug=True)
def row_objective(
    partials,
    target_logits,
    shifts,
    order,
    ids,
    class_weight,
    sample_weight,
    rows,
    losses,
    block_sums,
    argmax,
    first,
    tokens,
    splits,
    split_stride,
    classes,
    ignore_index,
    smoothing,
    z_loss,
    SOFT_LABEL: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    STRAYS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Finish the rows from position `first` on. `order` maps positions to tokens, if the live ones were moved.

    With `STRAYS`, a target out of range is no error: it counts as the row's maximum, held constant.
    """
    local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    position = first + local
    present = position < tokens
    token = position
    if order is not None:
        token = tl.load(order + position, present, other=0).to(tl.int64)
    target, live = load_ids(ids, token, present, ignore_index, classes)

    # `hard` is the label's weight on the target id. Probability targets have no such id.
    target_logit = tl.full((ROWS,), -float("inf"), tl.float32)
    target_weight = tl.full((ROWS,), 1.0, tl.float32)
    hard = tl.zeros((ROWS,), tl.float32)
    own_soft_label = hard
    if ids is not None:
        if STRAYS:
            target_logit = tl.load(target_logits + position, target >= 0, other=-float("inf"))
        else:
            valid = (target >= 0) | ~live
            tl.device_assert(valid, "torch_fused_losses: a target or index is neither a class id nor ignore_index")
            # The NaN is for builds that drop asserts.
            target_logit = tl.where(valid, tl.load(target_logits + position, live, other=0.0), float("nan"))
        target_weight = by_class(target_weight, class_weight, target, classes)
        amount = tl.cast(smoothing, tl.float32)
        hard, own_soft_label = target_weight * (1.0 - amount), target_weight * (amount / classes)

    stride = tl.cast(split_stride, tl.int64)
    field = stride * splits
    if shifts is None or argmax is not None:
        row_max = merge_maxima(partials + local, field, stride, splits, live, SPLITS)
    if shifts is None:
        shift = shift_for(tl.maximum(row_max, target_logit))
    else:
        shift = tl.load(shifts + position, live, other=0.0)
    others, moment, mass, dot = merge_sums(
        partials + local, field, stride, splits, live, shift, shifts is not None, SOFT_LABEL, WITH_ENTROPY, SPLITS
    )

    centred = target_logit - shift
    own = exp(centred)
    total = others + own
    log_sum = tl.where(centred == 0.0, log1p(others), tl.log(total))
    lse = shift + log_sum
    if STRAYS:
        centred = tl.where(target >= 0, centred, 0.0)
    loss = tl.zeros((ROWS,), tl.float32)
    if ids is not None:
        loss += hard * (log_sum - centred)
    if SOFT_LABEL:
        loss += mass * log_sum - dot
    soft = mass  # the factor on the softmax, apart from `hard`
    if z_loss is not None:
        penalty = tl.cast(z_loss, tl.float32) * lse
        loss += penalty * lse
        soft += 2.0 * penalty
    # z-loss can cancel the factor, and the target's gradient is later divided by it: stop at its rounding error.
    least = tl.abs(hard + mass) * 2.0**-24
    factor = tl.where(tl.abs(hard + soft) < least, least, hard + soft)

    share = tl.full((ROWS,), 1.0, tl.float32)
    if sample_weight is not None:
        share = tl.load(sample_weight + token, live, other=0.0).to(tl.float32)
    out, row_field = rows + token, tl.cast(tokens, tl.int64)
    tl.store(out + SHIFT * row_field, tl.where(live, shift, 0.0), present)
    tl.store(out + RATE * row_field, tl.where(live, share * factor / total, 0.0), present)
    target_gradient = share * (soft * (own / total) - hard * (others / total) - own_soft_label)
    tl.store(out + TARGET_GRADIENT * row_field, tl.where(live, target_gradient, 0.0), present)
    tl.store(out + SAMPLE_WEIGHT * row_field, tl.where(live, share, 0.0), present)
    tl.store(out + LOG_SUM * row_field, tl.where(live, log_sum, 0.0), present)
    tl.store(out + LOSS * row_field, tl.where(live, loss, 0.0), present)
    tl.store(out + TARGET_WEIGHT * row_field, tl.where(live, target_weight, 0.0), present)
    tl.store(out + LOG_PROB * row_field, tl.where(live & (ids is not None), centred - log_sum, 0.0), present)
    entropy = tl.zeros((ROWS,), tl.float32)
    if WITH_ENTROPY:
        entropy = log_sum - (moment + own * finite(centred)) / total
    tl.store(out + ENTROPY * row_field, tl.where(live, entropy, 0.0), present)

    if argmax is not None:
        best = merge_argmax(partials + local, field, stride, splits, live, row_max, SPLITS)
        key = argmax_key(target_logit)
        wins = (target >= 0) & ((key > row_max) | ((key == row_max) & (target < best)))
        tl.store(argmax + token, tl.where(live, tl.where(wins, target, best), 0), present)

    block = first // ROWS + tl.program_id(0)
    store_losses(losses, block_sums, token, present, live, share * loss, share * target_weight, block, tokens)


@triton.jit(do_not_specialize=["blocks"])
def reduce_blocks(block_sums, value, divisor, blocks, MEAN: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    count = total
    for first in range(0, blocks, BLOCK):
        block = first + tl.arange(0, BLOCK)
        total += tl.load(block_sums + 2 * block, block < blocks, other=0.0)
        count += tl.load(block_sums + 2 * block + 1, block < blocks, other=0.0)
    by = tl.sum(count) if MEAN else 1.0
    tl.store(value, tl.div_rn(tl.sum(total), by))
    tl.store(divisor, by)


class Reduction:
    """A `Forward` for `store_losses` to fill."""

    def __init__(self, like: Tensor, tokens: int, reduction: str, most_splits: int) -> None:
        self.tokens, self.is_mean = tokens, reduction == "mean"
        self.block_rows, self.block_splits, self.warps = objective_tiling(most_splits)
        self.forward = Forward.empty(like, tokens, reduction)
        self.losses, self.block_sums = None, None
        if reduction == "none":
            self.losses = self.forward.value
        else:
            self.block_sums = like.new_empty(2 * cdiv(tokens, self.block_rows), dtype=torch.float32)

    def finish(self) -> Forward:
        value, divisor, _ = self.forward
        if self.block_sums is None:
            divisor.fill_(1)
        else:
            blocks = cdiv(self.tokens, self.block_rows)
            launch(
                reduce_blocks,
                (1,),
                block_sums=self.block_sums,
                value=value,
                divisor=divisor,
                blocks=blocks,
                MEAN=self.is_mean,
                BLOCK=1024,
            )
        return self.forward


class Objective(Reduction):
    """Turns partial statistics into a `Forward`, for all rows at once or chunk by chunk."""

    def __init__(
        self,
        loss: Loss,
        like: Tensor,
        tokens: int,
        *,
        most_splits: int,
        entropy: bool = False,
        argmax: Tensor | None = None,
        strays: bool = False,
    ) -> None:
        super().__init__(like, tokens, loss.reduction, most_splits)
        self.loss, self.entropy, self.argmax, self.strays = loss, entropy, argmax, strays

    def add(
        self,
        partials: Tensor,
        target_logits: Tensor,
        first: int = 0,
        order: Tensor | None = None,
        shifts: Tensor | None = None,
    ) -> None:
        """`shifts` is what the sums are relative to, if not each split's own max."""
        loss, (_, splits, capacity) = self.loss, partials.shape
        launch(
            row_objective,
            (cdiv(capacity, self.block_rows),),
            partials=partials,
            target_logits=target_logits,
            shifts=shifts,
            order=order,
            ids=loss.ids,
            class_weight=loss.class_weight,
            sample_weight=loss.sample_weight,
            rows=self.forward.rows,
            losses=self.losses,
            block_sums=self.block_sums,
            argmax=self.argmax,
            first=first,
            tokens=self.tokens,
            splits=splits,
            split_stride=capacity,
            classes=loss.classes,
            ignore_index=loss.ignore_index,
            smoothing=loss.label_smoothing,
            z_loss=loss.z_loss or None,
            SOFT_LABEL=loss.has_soft_label,
            WITH_ENTROPY=self.entropy,
            STRAYS=self.strays,
            ROWS=self.block_rows,
            SPLITS=self.block_splits,
            num_warps=self.warps,
        )
