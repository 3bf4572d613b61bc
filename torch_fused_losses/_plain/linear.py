"""Linear + cross entropy, a chunk of tokens at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .._loss import (
    Forward,
    Gradients,
    Head,
    Kept,
    Loss,
    Pullback,
    Row,
    Sampled,
    Summary,
    statistics_dtype,
    with_positive,
)
from .._objective import live_rows, reduce_rows
from . import chunks


def _sampled_logits(head: Head, sampled: Sampled, index: Tensor, hidden: Tensor) -> Tensor:
    """With the positives as the last column."""
    z = F.linear(hidden, head.weight).to(sampled.positives.dtype)
    if sampled.scale is not None:
        z *= sampled.scale
    if head.bias is not None:
        z += head.bias
    if sampled.positive_ids is not None and sampled.negative_ids is not None:
        z.masked_fill_(sampled.positive_ids[index, None] == sampled.negative_ids, -torch.inf)
    return torch.cat([z, sampled.positives[index, None]], 1)


def logit_chunks(
    head: Head, loss: Loss, workspace_bytes: int, kept: Kept | None = None, sampled: Sampled | None = None
) -> Iterator[tuple[Tensor, Loss, Tensor, Tensor]]:
    """Row numbers, the loss on those rows, their hidden states, and their logits or what is `kept` of them."""
    bias = None if head.bias is None else head.bias[: loss.classes]
    for index, part in chunks.chunks(loss if sampled is None else with_positive(loss), head.input, workspace_bytes):
        hidden = head.input[index].where(live_rows(part)[:, None], 0)
        if sampled is not None:
            yield index, part, hidden, _sampled_logits(head, sampled, index, hidden)
        elif kept is None:
            yield index, part, hidden, F.linear(hidden, head.weight[: loss.classes], bias)
        else:
            yield index, part, hidden, kept.values[index, : loss.classes]


class Sums:
    """The head's gradients, summed over chunks in at least fp32."""

    def __init__(self, head: Head, classes: int, out: Gradients) -> None:
        self.head_weight, self.classes, self.out = head.weight[:classes], classes, out
        self.weight, self.bias = (
            None if t is None else t.zero_().to(statistics_dtype(t)) for t in (out.weight, out.bias)
        )
        if out.input is not None:
            self.head_weight = self.head_weight.to(out.input.zero_().dtype)

    def add(self, index: Tensor, hidden: Tensor, gradient: Tensor) -> None:
        gradient = gradient[:, : self.classes]
        if self.out.input is not None:
            self.out.input[index] = gradient.to(self.head_weight.dtype) @ self.head_weight
        if self.weight is not None:
            self.weight[: self.classes].addmm_(gradient.T, hidden.to(gradient.dtype))
        if self.bias is not None:
            self.bias[: self.classes] += gradient.sum(0)

    def finish(self) -> None:
        for out, total in ((self.out.weight, self.weight), (self.out.bias, self.bias)):
            if out is not None and total is not None:
                out.copy_(total)


def forward(
    head: Head, loss: Loss, entropy: bool, argmax: Tensor | None, workspace_bytes: int, sampled: Sampled | None = None
) -> Forward:
    return forward_with_gradients(head, loss, entropy, argmax, workspace_bytes, Gradients(), sampled)


def forward_with_gradients(
    head: Head, loss: Loss, entropy: bool, argmax: Tensor | None, workspace_bytes: int, out: Gradients,
    sampled: Sampled | None = None,
) -> Forward:  # fmt: skip
    if sampled is None:
        chunks.check_ids(loss)
    rows = head.input.new_zeros((len(Row), len(head.input)), dtype=statistics_dtype(head.input))
    if argmax is not None:
        argmax.zero_()
    sums, one = Sums(head, loss.classes, out), rows.new_ones(())
    with torch.autocast(head.input.device.type, enabled=False):
        for index, part, hidden, raw in logit_chunks(head, loss, workspace_bytes, sampled=sampled):
            rows[:, index] = described = chunks.describe(raw, part, entropy)
            if argmax is not None:
                argmax[index] = chunks.argmax(raw, part)
            if any(gradient is not None for gradient in out):
                sums.add(index, hidden, chunks.gradient(raw, part, Pullback(described, one, one), index, out))
    sums.finish()
    return reduce_rows(rows, loss.reduction)


def summarise(
    head: Head, loss: Loss, entropy: bool, argmax: bool, workspace_bytes: int, out: Summary, kept: Kept | None
) -> None:
    chunks.clear(out)
    if kept is not None and kept.peaks is not None:
        kept.peaks.zero_()
    with torch.autocast(head.input.device.type, enabled=False):
        for index, part, _, raw in logit_chunks(head, loss, workspace_bytes):
            chunks.summarise(raw, part, entropy, argmax, index, out)
            if kept is not None:
                kept.values[index, : loss.classes] = raw
