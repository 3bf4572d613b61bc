"""The logits of K ids a token, from the output layer."""

from torch import Tensor

from .._launch import Launch
from .._loss import Head


def logits(
    head: Head, index: Tensor, classes: int, ignore_index: int, workspace_bytes: int, out: Tensor, launch: Launch
) -> None:
    size = max(1, workspace_bytes // max(1, index.shape[1] * head.input.shape[1] * head.input.itemsize))
    for first in range(0, len(index), size):
        tokens = slice(first, first + size)
        ids = index[tokens].clamp(0, classes - 1)
        rows, hidden = head.weight[ids], head.input[tokens, :, None]
        out[tokens] = (rows.bmm(hidden) if head.bias is None else head.bias[ids, None].baddbmm(rows, hidden))[..., 0]
        del rows
