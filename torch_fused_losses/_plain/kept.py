"""From a shard's kept logits to their gradient."""

from torch import Tensor

from .._loss import Gradients, Head, Kept, Loss, Pullback
from . import chunks


def gradient(head: Head, loss: Loss, pullback: Pullback, kept: Kept, out: Tensor) -> None:
    for index, part in chunks.chunks(loss, out, chunks.WORKSPACE_BYTES):
        raw, rows = kept.values[index, : loss.classes], chunks.of_tokens(pullback, index)
        out[index, : loss.classes] = chunks.gradient(raw, part, rows, index, Gradients()).to(out.dtype)
