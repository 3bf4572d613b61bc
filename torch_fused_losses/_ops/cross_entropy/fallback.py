"""The statistics and the gradient of logits in memory."""

import torch
from torch import Tensor

from ..common import fallback as chunks
from ..common.dtypes import statistics_dtype
from ..common.loss import Loss
from ..common.objective import live_rows, reduce_rows
from ..common.spec import Forward, GradCoefficients, Gradients, Row, ShardStats


def _select(logits: Tensor, index: Tensor, classes: int) -> tuple[Tensor | slice, ...]:
    rows = (index,) if logits.dim() == 2 else (index // logits.shape[1], index % logits.shape[1])
    return (*rows, slice(classes))


def forward(logits: Tensor, loss: Loss, entropy: bool, argmax: Tensor | None) -> Forward:
    chunks.check_ids(loss)
    rows = logits.new_zeros((len(Row), logits.shape[:-1].numel()), dtype=statistics_dtype(logits))
    if argmax is not None:
        argmax.zero_()
    for index, part in chunks.chunks(loss, logits, chunks.WORKSPACE_BYTES):
        raw = logits[_select(logits, index, loss.classes)]
        rows[:, index] = chunks.describe(raw, part, entropy)
        if argmax is not None:
            argmax[index] = chunks.argmax(raw, part)
    return reduce_rows(rows, loss.reduction)


def shard_stats(logits: Tensor, loss: Loss, entropy: bool, argmax: bool, out: ShardStats) -> None:
    chunks.clear(out)
    for index, part in chunks.chunks(loss, logits, chunks.WORKSPACE_BYTES):
        chunks.shard_stats(logits[_select(logits, index, loss.classes)], part, entropy, argmax, index, out)


def backward(logits: Tensor, loss: Loss, coefficients: GradCoefficients, out: Gradients) -> None:
    assert out.input is not None
    for index, part in chunks.chunks(loss, logits, chunks.WORKSPACE_BYTES):
        where = _select(logits, index, loss.classes)
        gradient = chunks.gradient(logits[where], part, chunks.select_rows(coefficients, index), index, out)
        out.input[where] = gradient.to(logits.dtype)
    out.input[..., loss.classes :] = 0
    if loss.ids is not None and logits.is_cpu:
        out.input[torch.nonzero(~live_rows(loss), as_tuple=True)] = 0
