"""Cross entropy on logits in memory."""

import torch
from torch import Tensor

from .._launch import Launch
from .._loss import Forward, Gradients, Loss, Row, statistics_dtype
from .._objective import live_rows, reduce_rows
from . import chunks

_WORKSPACE_BYTES = 2**26


def _select(logits: Tensor, index: Tensor, classes: int) -> tuple[Tensor | slice, ...]:
    rows = (index,) if logits.dim() == 2 else (index // logits.shape[1], index % logits.shape[1])
    return (*rows, slice(classes))


def forward(logits: Tensor, loss: Loss, launch: Launch) -> Forward:
    chunks.check_ids(loss)
    rows = logits.new_zeros((len(Row), logits.shape[:-1].numel()), dtype=statistics_dtype(logits))
    for index, part in chunks.chunks(loss, logits, _WORKSPACE_BYTES):
        rows[:, index] = chunks.describe(logits[_select(logits, index, loss.classes)], part)
    return reduce_rows(rows, loss.reduction)


def backward(
    logits: Tensor, loss: Loss, rows: Tensor, upstream: Tensor, divisor: Tensor, out: Gradients, launch: Launch
) -> None:
    assert out.input is not None
    factors = (upstream / divisor).expand(rows.shape[1])
    for index, part in chunks.chunks(loss, logits, _WORKSPACE_BYTES):
        where = _select(logits, index, loss.classes)
        gradient = chunks.gradient(logits[where], part, rows[:, index], factors[index], index, out)
        out.input[where] = gradient.to(logits.dtype)
    out.input[..., loss.classes :] = 0
    if loss.ids is not None and logits.is_cpu:
        out.input[torch.nonzero(~live_rows(loss), as_tuple=True)] = 0
