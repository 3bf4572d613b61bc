"""K ids a token: their logits from the output layer, and the one that becomes the target."""

import torch
from torch import Tensor

from .._loss import Chosen, Head, Loss
from .._objective import transform


def logits(head: Head, loss: Loss, workspace_bytes: int, out: Tensor) -> None:
    if loss.classes == 0:  # an empty shard
        out.zero_()
        return
    size = max(1, workspace_bytes // max(1, out.shape[1] * head.input.shape[1] * head.input.itemsize))
    with torch.autocast(head.input.device.type, enabled=False):
        for first in range(0, len(out), size):
            tokens = slice(first, first + size)
            ids = loss.target[tokens].clamp(0, loss.classes - 1)
            rows, hidden = head.weight[ids], head.input[tokens, :, None]
            raw = rows.bmm(hidden) if head.bias is None else head.bias[ids, None].baddbmm(rows, hidden)
            out[tokens] = raw[..., 0]
            del rows


def choose(raw: Tensor, loss: Loss, target: Tensor, out: Chosen) -> None:
    index, z = loss.target, transform(raw, loss)
    masked = index == loss.ignore_index
    rank = z.nan_to_num().masked_fill((index < 0) | (index >= loss.classes), torch.inf)
    place = rank.masked_fill(masked, -torch.inf).argmax(1, keepdim=True)
    top = z.gather(1, place)
    target.copy_(index.gather(1, place)[:, 0])
    out.ids.copy_(torch.where(masked, target[:, None], index))
    out.logits.copy_(torch.where(masked, raw.gather(1, place), raw))
    out.gaps.copy_(torch.where(masked | (z == top), 0, z - top))
