"""The backward pass of the linear ops, a chunk of tokens at a time."""

import torch
from torch import Tensor

from .._loss import Gradients, Head, Kept, Loss, Pullback, Sampled, statistics_dtype
from . import chunks
from .linear import Sums, logit_chunks


def backward(
    head: Head, loss: Loss, pullback: Pullback, kept: Kept | None, workspace_bytes: int, out: Gradients, of_input: bool,
    sampled: Sampled | None = None,
) -> Tensor | None:  # fmt: skip
    if of_input and out.input is None:
        out = out._replace(input=head.input.new_empty(head.input.shape))
    sums = Sums(head, loss.classes, out)
    with torch.autocast(head.input.device.type, enabled=False):
        for index, part, hidden, values in logit_chunks(head, loss, workspace_bytes, kept, sampled):
            if kept is None or kept.peaks is not None:
                values = chunks.gradient(values, part, chunks.of_tokens(pullback, index), index, out)
            sums.add(index, hidden, values.to(statistics_dtype(values)))
    sums.finish()
    return out.input
