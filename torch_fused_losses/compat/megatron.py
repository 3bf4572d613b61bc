"""The two vocabulary-parallel losses of Megatron-Core 0.21."""

import sys

import torch.distributed as dist
from torch import Tensor

from .._runtime.checks import IDS, check_tensor
from ..functional._shards import Group, group_size
from ..functional._unreduced import unreduced

__all__ = ["fused_vocab_parallel_cross_entropy", "vocab_parallel_cross_entropy"]


def _tensor_parallel_group() -> Group | None:
    if not dist.is_initialized():
        return None
    if "megatron.core.parallel_state" not in sys.modules:
        raise ValueError(
            "tp_group=None means Megatron's tensor-parallel group, but Megatron is not in use: pass tp_group"
        )
    return sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_group()


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: Group | None = None,
    batch_invariant_tp_shards: int | None = None,
) -> Tensor:
    """The unreduced float32 loss of `(..., V / ranks)` logits.

    Nothing is ignored: a target out of range, -100 included, counts as the row's largest logit held constant.

    Args:
        target: Global class ids, `(...)`.
        label_smoothing: The share of the label that is spread over the classes other than the target.
        tp_group: The group over which the classes are sharded equally; by default Megatron's tensor-parallel group.
        batch_invariant_tp_shards: Has no effect.
    """
    logits, group = vocab_parallel_logits, _tensor_parallel_group() if tp_group is None else tp_group
    check_tensor("vocab_parallel_logits", logits)
    check_tensor("target", target, logits, IDS)
    if logits.dim() == 0 or target.shape != logits.shape[:-1]:
        raise ValueError(f"target must have shape {tuple(logits.shape[:-1])}, got {tuple(target.shape)}")
    if not label_smoothing < 1:
        raise AssertionError(f"label_smoothing must be below 1, got {label_smoothing}")
    classes = int(logits.shape[-1]) * group_size(group)
    smoothing = max(label_smoothing, 0.0) * classes / max(classes - 1, 1)
    return unreduced(logits, target[..., None], None, group, label_smoothing=smoothing, strays=True)[0]


def fused_vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor, target: Tensor, tp_group: Group | None, batch_invariant_tp_shards: int | None = None
) -> Tensor:
    """`vocab_parallel_cross_entropy` without smoothing."""
    return vocab_parallel_cross_entropy(vocab_parallel_logits, target, 0.0, tp_group, batch_invariant_tp_shards)
