"""Cross entropy on logits in memory. Nothing here loops, so torch.compile can trace the launches."""

import torch
from torch import Tensor

from .._launch import Launch
from .._loss import Forward, Gradients, Loss
from . import plans
from .objective import Objective
from .plans import VECTOR, cdiv
from .rows import row_gradient, row_statistics


def _rows(logits: Tensor) -> tuple[int, int]:
    return (1, logits.shape[0]) if logits.dim() == 2 else (logits.shape[0], logits.shape[1])


def _strides(logits: Tensor) -> tuple[int, ...]:
    return (0, *logits.stride()) if logits.dim() == 2 else logits.stride()


def _layout(strides: tuple[int, ...], length: int) -> str:
    if strides[2] != 1:
        return "strided"
    return "ragged" if strides[0] % VECTOR or strides[1] % VECTOR or length % VECTOR else "aligned"


def forward(logits: Tensor, loss: Loss, launch: Launch) -> Forward:
    (outer, inner), strides, width = _rows(logits), _strides(logits), logits.shape[-1]
    tokens, layout = outer * inner, _layout(strides, loss.classes)
    tiling = plans.row_tiling(loss.classes, layout != "strided")
    blocks = outer * cdiv(inner, tiling.rows)
    splits = plans.row_splits(blocks, loss.classes, tiling, plans.chip_of(logits.device))
    partials = logits.new_empty((plans.partial_fields(loss), splits, tokens), dtype=torch.float32)
    target_logits = logits.new_empty(tokens, dtype=torch.float32)
    launch(row_statistics)[(blocks, splits)](
        logits, loss.ids, loss.probabilities, loss.weight, loss.logit_scale, partials, target_logits,
        inner, tokens, *strides, width, loss.classes, loss.ignore_index, loss.softcap, loss.label_smoothing,
        loss.is_spread, layout, tiling.rows, tiling.columns, num_warps=tiling.warps,
    )  # fmt: skip
    objective = Objective(loss, logits, tokens, most_splits=plans.most_row_splits(loss.classes, tiling), launch=launch)
    objective.add(partials, target_logits)
    return objective.finish()


def backward(
    logits: Tensor, loss: Loss, rows: Tensor, upstream: Tensor, divisor: Tensor, out: Gradients,
    launch: Launch,
) -> None:  # fmt: skip
    assert out.input is not None
    (outer, inner), strides, out_strides, width = _rows(logits), _strides(logits), _strides(out.input), logits.shape[-1]
    layout = _layout(strides, width)
    tiling = plans.row_tiling(width, layout != "strided")
    programs = outer * cdiv(inner, tiling.rows) * cdiv(width, tiling.columns)
    scale_partials = None if out.logit_scale is None else rows.new_empty(programs)
    launch(row_gradient)[(programs,)](
        logits, loss.ids, loss.probabilities, loss.weight, loss.logit_scale, rows, upstream, divisor,
        out.input, out.target, scale_partials,
        inner, outer * inner, *strides, *out_strides, width, loss.classes, loss.ignore_index, loss.softcap,
        loss.label_smoothing, loss.is_spread, loss.reduction == "none", layout, bool(strides == out_strides),
        tiling.rows, tiling.columns, num_warps=tiling.warps,
    )  # fmt: skip
    if out.logit_scale is not None and scale_partials is not None:
        out.logit_scale.copy_(scale_partials.sum())
