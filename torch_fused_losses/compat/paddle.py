"""The model-parallel cross entropy of Paddle 3.3."""

import torch
import torch.distributed as dist
from torch import Tensor

from .._runtime.checks import check_tensor
from ..functional._shards import Group, group_size, is_outside, process_group
from ..functional._unreduced import unreduced
from ._attributes import derived

__all__ = ["ParallelCrossEntropy", "_c_softmax_with_cross_entropy"]


def _or_world(group: Group | None) -> Group | None:
    return dist.group.WORLD if group is None and dist.is_initialized() else group


def _c_softmax_with_cross_entropy(
    logits: Tensor, label: Tensor, group: Group | None = None, return_softmax: bool = False, ignore_index: int = -100
) -> Tensor | tuple[Tensor, Tensor] | None:
    """The unreduced loss of `(..., V / ranks)` logits, with shape `(..., 1)` and their dtype.

    Args:
        label: Global class ids, `(...)`, or `(..., C)` for the mean loss over C labels a row.
        group: The group over which the classes are sharded equally; by default the world. Others' ranks get `None`.
        return_softmax: Also return this rank's columns of every row's softmax. It has no gradient.
        ignore_index: A row with such a label has no loss and no gradient.
    """
    if is_outside(group):
        return None
    group = _or_world(group)
    check_tensor("logits", logits)
    check_tensor("label", label, logits, (torch.int64, torch.int32))
    labels = label[..., None] if label.dim() < logits.dim() else label
    if logits.dim() == 0 or labels.dim() != logits.dim() or labels.shape[:-1] != logits.shape[:-1]:
        raise ValueError(
            f"label must have shape {tuple(logits.shape[:-1])}, or one more dimension for several labels a row, "
            f"got {tuple(label.shape)}"
        )
    classes = logits.shape[-1] * group_size(group)
    if not 1 <= labels.shape[-1] <= classes:
        raise ValueError(f"a row must have between 1 and {classes} labels, got {labels.shape[-1]}")
    ignored = (labels == ignore_index).any(-1)
    loss, _, softmax = unreduced(logits, labels, ignored, group, softmax=return_softmax, ignore_index=ignore_index)
    loss = loss[..., None].to(logits.dtype)
    return (loss, softmax) if return_softmax else loss


class ParallelCrossEntropy(torch.nn.Module):
    """`_c_softmax_with_cross_entropy` as a module. Without fleet, `mp_group` defaults to the world."""

    def __init__(self, mp_group: Group | None = None, name: str | None = None, ignore_index: int = -100) -> None:
        super().__init__()
        self.model_parallel_group, self.name, self.ignore_index = mp_group, name, ignore_index

    @derived
    def rank(self) -> int:
        """This process's place in the group, or -1 outside it."""
        group = _or_world(self.model_parallel_group)
        return 0 if group is None else -1 if is_outside(group) else process_group(group).rank()

    @derived
    def world_size(self) -> int:
        """The group's size, or -1 outside it."""
        group = _or_world(self.model_parallel_group)
        return -1 if is_outside(group) else group_size(group)

    def forward(self, input: Tensor, label: Tensor) -> Tensor | tuple[Tensor, Tensor] | None:
        return _c_softmax_with_cross_entropy(input, label, self.model_parallel_group, ignore_index=self.ignore_index)
