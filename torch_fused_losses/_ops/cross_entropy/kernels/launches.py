"""The statistics and the gradient of logits in memory. Nothing here loops, so torch.compile can trace the launches."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime import chips
from ...._runtime.launch import launch
from ...._runtime.sizes import sym_max
from ...common.kernels import plans
from ...common.kernels.entries import write_entries
from ...common.kernels.objective import Objective
from ...common.kernels.plans import VECTOR, cdiv, most_row_splits, row_splits, row_tiling, three_strides
from ...common.kernels.splits import write_shard_stats
from ...common.loss import Loss
from ...common.spec import Forward, GradCoefficients, Gradients, ShardStats, partial_fields
from .row_kernels import row_gradient, row_statistics


class RowPlan(NamedTuple):
    inner: int
    tokens: int
    strides: plans.LogitStrides
    layout: str
    tiling: plans.RowTiling
    row_blocks: int
    column_blocks: int
    splits: int


def row_plan(logits: Tensor, length: int) -> RowPlan:
    """For reading the first `length` columns of each row."""
    (outer, inner), strides = (1, *logits.shape)[-3:-1], three_strides(logits.stride())
    layout = "strided"
    if strides.classes == 1:
        layout = "ragged" if any(size % VECTOR for size in (strides.outer, strides.inner, length)) else "aligned"
    if layout == "ragged":  # the ends of a row need no room in a tile
        length = sym_max(1, length // VECTOR * VECTOR)
    tiling = row_tiling(length, layout != "strided", layout == "ragged")
    blocks = outer * cdiv(inner, tiling.rows)
    splits = row_splits(blocks, length, tiling, chips.chip_of(logits.device))
    return RowPlan(inner, outer * inner, strides, layout, tiling, blocks, cdiv(length, tiling.columns), splits)


def _exact_tanh(logits: Tensor, loss: Loss) -> bool:
    """Whether a row's own result, or a float32 gradient, could show the hardware tanh's error."""
    wide_gradient = (
        logits.dtype == torch.float32 or loss.transform.logit_scale is not None or loss.target.is_floating_point()
    )
    is_by_token = (
        loss.reduction == "none" or loss.sample_weight is not None or loss.transform.inverse_temperature is not None
    )
    return wide_gradient or is_by_token


def _partials(logits: Tensor, loss: Loss, entropy: bool, argmax: bool) -> tuple[Tensor, Tensor, int]:
    """The `Partial` table, the targets' z, and the most splits that any number of such rows would get."""
    inner, tokens, strides, layout, tiling, blocks, _, splits = row_plan(logits, loss.classes)
    partials = logits.new_empty((partial_fields(loss, entropy or argmax), splits, tokens), dtype=torch.float32)
    target_logits = logits.new_empty(tokens, dtype=torch.float32)
    launch(
        row_statistics,
        (blocks, splits),
        logits=logits,
        ids=loss.ids,
        probabilities=loss.probabilities,
        class_weight=loss.class_weight,
        partials=partials,
        target_logits=target_logits,
        inner=inner,
        tokens=tokens,
        outer_stride=strides.outer,
        inner_stride=strides.inner,
        class_stride=strides.classes,
        width=logits.shape[-1],
        classes=loss.classes,
        ignore_index=loss.ignore_index,
        **loss.transform._asdict(),
        smoothing=loss.label_smoothing,
        SOFT_LABEL=loss.has_soft_label,
        WITH_ENTROPY=entropy,
        WITH_ARGMAX=argmax,
        EXACT=_exact_tanh(logits, loss),
        LAYOUT=layout,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
    )
    return partials, target_logits, most_row_splits(loss.classes, tiling)


def forward(logits: Tensor, loss: Loss, entropy: bool, argmax: Tensor | None) -> Forward:
    partials, target_logits, most_splits = _partials(logits, loss, entropy, argmax is not None)
    tokens = target_logits.shape[0]
    objective = Objective(loss, logits, tokens, most_splits=most_splits, entropy=entropy, argmax=argmax)
    objective.add(partials, target_logits)
    return objective.finish()


def shard_stats(logits: Tensor, loss: Loss, entropy: bool, argmax: bool, out: ShardStats) -> None:
    partials, target_logits, most_splits = _partials(logits, loss, entropy, argmax)
    write_shard_stats(partials, target_logits, loss, entropy, argmax, out, most_splits=most_splits)


def backward(logits: Tensor, loss: Loss, coefficients: GradCoefficients, out: Gradients) -> None:
    assert out.input is not None
    width, out_strides = logits.shape[-1], three_strides(out.input.stride())
    inner, tokens, strides, layout, tiling, blocks, column_blocks, _ = row_plan(logits, width)
    programs = blocks * column_blocks
    scale_partials = None if out.logit_scale is None else coefficients.rows.new_empty(programs)
    launch(
        row_gradient,
        (programs,),
        logits=logits,
        ids=loss.ids,
        probabilities=loss.probabilities,
        class_weight=loss.class_weight,
        rows=coefficients.rows,
        grad_output=coefficients.grad_output,
        divisor=coefficients.divisor,
        entropy_rates=coefficients.entropy_rate,
        out=out.input,
        probability_gradient=out.target,
        scale_partials=scale_partials,
        inner=inner,
        tokens=tokens,
        outer_stride=strides.outer,
        inner_stride=strides.inner,
        class_stride=strides.classes,
        out_outer_stride=out_strides.outer,
        out_inner_stride=out_strides.inner,
        out_class_stride=out_strides.classes,
        width=width,
        classes=loss.classes,
        ignore_index=loss.ignore_index,
        **loss.transform._asdict(),
        smoothing=loss.label_smoothing,
        SOFT_LABEL=loss.has_soft_label,
        EXACT=_exact_tanh(logits, loss),
        PER_ROW=coefficients.grad_output.dim() > 0,
        LAYOUT=layout,
        ALIKE=bool(strides == out_strides),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
    )
    write_entries(coefficients, out.input, loss.classes)
    if out.logit_scale is not None and scale_partials is not None:
        out.logit_scale.copy_(scale_partials.sum())
