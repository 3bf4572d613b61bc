"""The ranking losses: their objective, and the launches. Nothing here loops, so torch.compile can trace them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...._runtime import chips
from ...._runtime.launch import launch
from ...common.kernels.constants import (
    ENTROPY,
    LOG_PROB,
    LOG_SUM,
    LOSS,
    RATE,
    SAMPLE_WEIGHT,
    SHIFT,
    TARGET_GRADIENT,
    TARGET_WEIGHT,
)
from ...common.kernels.objective import Reduction, log1p, store_losses
from ...common.kernels.plans import VECTOR, RowTiling, cdiv, most_row_splits, row_splits, row_tiling
from ...common.kernels.splits import merge_maxima, merge_sums
from ...common.kernels.tiles import exp, shift_for
from ...common.spec import Forward, GradCoefficients
from ...common.transform import LogitTransform
from ...cross_entropy.kernels.launches import row_plan
from ...cross_entropy.kernels.row_kernels import row_statistics
from ..spec import Ranking
from .negatives import score_gradients, sigmoid, softplus, sum_negatives


@triton.jit(do_not_specialize=["tokens", "splits"])
def ranking_objective(
    partials,
    positives,
    weight,
    rows,
    losses,
    block_sums,
    tokens,
    splits,
    width,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present, stride = row < tokens, tl.cast(tokens, tl.int64)
    positive = tl.load(positives + row, present, other=0.0).to(tl.float32)
    mine, field, zeros = partials + row, stride * splits, tl.zeros((ROWS,), tl.float32)
    shift = zeros
    if KIND == "softmax":
        shift = shift_for(tl.maximum(merge_maxima(mine, field, stride, splits, present, SPLITS), positive))
    others = merge_sums(mine, field, stride, splits, present, shift, KIND != "softmax", False, False, SPLITS)[0]
    if KIND == "softmax":
        centred = positive - shift
        total = others + exp(centred)
        loss = tl.where(centred == 0.0, log1p(others), tl.log(total)) - centred
        rate, grad_positive = 1.0 / total, -others / total
    elif KIND == "hinge":
        active = merge_sums(mine + field, field, stride, splits, present, shift, True, False, False, SPLITS)[0]
        loss, rate, grad_positive = others, zeros + 1.0, -active
    else:
        rate = tl.div_rn(zeros + 1.0, zeros + tl.cast(width, tl.float32))
        loss, grad_positive = softplus(-positive) + rate * others, -sigmoid(-positive)

    share = zeros + 1.0 if weight is None else tl.load(weight + row, present, other=0.0).to(tl.float32)
    tl.store(rows + SHIFT * stride + row, shift, present)
    tl.store(rows + RATE * stride + row, share * rate, present)
    tl.store(rows + TARGET_GRADIENT * stride + row, share * grad_positive, present)
    tl.store(rows + SAMPLE_WEIGHT * stride + row, share, present)
    tl.store(rows + LOSS * stride + row, loss, present)
    tl.store(rows + TARGET_WEIGHT * stride + row, 1.0, present)
    tl.store(rows + LOG_SUM * stride + row, 0.0, present)
    tl.store(rows + LOG_PROB * stride + row, 0.0, present)
    tl.store(rows + ENTROPY * stride + row, 0.0, present)
    store_losses(losses, block_sums, row, present, present, share * loss, share, tl.program_id(0), tokens)


def _tiling(width: int, strides: tuple[int, ...]) -> tuple[int, RowTiling]:
    """The `UNIT` of `score_tile`, and tiles that hold whole bytes of bits."""
    unit = next(u for u in (VECTOR, 4, 2, 1) if all(statically_known_true(n % u == 0) for n in (width, strides[0])))
    return unit, row_tiling(max(width, 8), statically_known_true(strides[1] <= 1))


def _softmax_partials(negatives: Tensor) -> tuple[Tensor, int]:
    width = negatives.shape[1]
    _, tokens, strides, layout, tiling, blocks, _, splits = row_plan(negatives, width)
    partials = negatives.new_empty((2, splits, tokens), dtype=torch.float32)
    launch(
        row_statistics,
        (blocks, splits),
        logits=negatives,
        ids=None,
        probabilities=None,
        class_weight=None,
        partials=partials,
        target_logits=None,
        inner=tokens,
        tokens=tokens,
        outer_stride=strides.outer,
        inner_stride=strides.inner,
        class_stride=strides.classes,
        width=width,
        classes=width,
        ignore_index=0,
        smoothing=None,
        SOFT_LABEL=False,
        WITH_ENTROPY=False,
        WITH_ARGMAX=False,
        EXACT=True,
        LAYOUT=layout,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
        **LogitTransform()._asdict(),
    )
    return partials, most_row_splits(width, tiling)


def _summed_partials(negatives: Tensor, positives: Tensor, request: Ranking, bits: Tensor | None) -> tuple[Tensor, int]:
    tokens, width = negatives.shape
    unit, tiling = _tiling(width, negatives.stride())
    blocks = cdiv(tokens, tiling.rows)
    splits = row_splits(blocks, width, tiling, chips.chip_of(negatives.device))
    partials = negatives.new_empty((2, splits, tokens), dtype=torch.float32)
    launch(
        sum_negatives,
        (blocks, splits),
        negatives=negatives,
        positives=positives,
        partials=partials,
        bits=bits,
        tokens=tokens,
        width=width,
        row_stride=negatives.stride(0),
        stride=negatives.stride(1),
        margin=request.margin,
        KIND=request.kind,
        UNIT=unit,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
    )
    return partials, most_row_splits(width, tiling)


def forward(
    negatives: Tensor, positives: Tensor, weight: Tensor | None, request: Ranking, bits: Tensor | None
) -> Forward:
    tokens, width = negatives.shape
    if request.kind == "softmax":
        partials, most_splits = _softmax_partials(negatives)
    else:
        partials, most_splits = _summed_partials(negatives, positives, request, bits)
    reduction = Reduction(negatives, tokens, request.reduction, most_splits)
    launch(
        ranking_objective,
        (cdiv(tokens, reduction.block_rows),),
        partials=partials,
        positives=positives,
        weight=weight,
        rows=reduction.forward.rows,
        losses=reduction.losses,
        block_sums=reduction.block_sums,
        tokens=tokens,
        splits=partials.shape[1],
        width=width,
        KIND=request.kind,
        ROWS=reduction.block_rows,
        SPLITS=reduction.block_splits,
        num_warps=reduction.warps,
    )
    return reduction.finish()


def backward(
    source: Tensor, coefficients: GradCoefficients, request: Ranking, grad_negatives: Tensor, grad_positives: Tensor
) -> None:
    tokens, width = grad_negatives.shape
    row_stride, column_stride = (grad_negatives if request.kind == "hinge" else source).stride()
    unit, tiling = _tiling(width, (row_stride, column_stride))
    launch(
        score_gradients,
        (cdiv(tokens, tiling.rows) * cdiv(width, tiling.columns),),
        out=grad_negatives,
        grad_positives=grad_positives,
        source=source,
        rows=coefficients.rows,
        grad_output=coefficients.grad_output,
        divisor=coefficients.divisor,
        tokens=tokens,
        width=width,
        row_stride=row_stride,
        stride=column_stride,
        KIND=request.kind,
        PER_ROW=coefficients.grad_output.dim() > 0,
        UNIT=unit,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
    )
