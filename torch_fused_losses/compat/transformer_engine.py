"""`transformer_engine.pytorch.parallel_cross_entropy`, as of TransformerEngine 2.21."""

import warnings

import torch
from torch import Tensor

from .._ops.common.options import check_smoothing
from .._runtime.checks import check_tensor
from ..functional._shards import Group, group_size
from ..functional._unreduced import unreduced

__all__ = ["parallel_cross_entropy"]


@torch.compiler.assume_constant_result  # so that it runs while tracing, and breaks no graph
def _warn(message: str) -> None:
    warnings.warn(message, FutureWarning, stacklevel=3)


def _check(inp: Tensor, target: Tensor, overwrite_input: bool) -> None:
    check_tensor("inp", inp)
    check_tensor("target", target, inp, (torch.int64,))
    if inp.dim() != 3 or inp.numel() == 0:
        raise ValueError(f"inp must have three dimensions, none of them empty, got shape {tuple(inp.shape)}")
    if target.numel() != inp.shape[0] * inp.shape[1]:
        raise ValueError(f"target must hold one id for each of inp's {tuple(inp.shape[:2])} rows, got {target.numel()}")
    if overwrite_input and not inp.is_contiguous():
        raise ValueError("overwrite_input needs a contiguous inp")


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Group | None = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
    return_argmax: bool = False,
    _input: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The float32 loss of `(A, B, V / ranks)` logits. A target out of range gives an infinite one.

    Args:
        target: `A * B` global class ids, in any shape.
        reduce_loss: Return the mean over the rows that are not ignored, with shape `(1,)`, and not an `(A, B)` tensor.
        dist_process_group: The group over which the classes are sharded equally, if they are.
        is_cg_capturable: Deprecated. The loss can always be captured.
        overwrite_input: Let backward write the gradient over `inp`.
        return_argmax: Also return every row's most likely class, ignored or not.
        _input: A deprecated name for `inp`.
    """
    if is_cg_capturable:
        _warn("is_cg_capturable is deprecated and has no effect: the loss can always be captured in a CUDA graph")
    if _input is not None:
        _warn("_input is deprecated: pass the logits as inp")
        inp = _input
    _check(inp, target, overwrite_input)
    target = target.reshape(inp.shape[:2])
    ignored = target == ignore_idx
    loss, argmax, _ = unreduced(
        inp,
        target[..., None],
        ignored,
        dist_process_group,
        label_smoothing=check_smoothing(label_smoothing),
        strays=True,
        argmax=return_argmax,
        overwrite_input=overwrite_input,
    )
    stray = ((target < 0) | (target >= inp.shape[2] * group_size(dist_process_group))) & ~ignored
    loss = loss + torch.where(stray, torch.inf, 0.0).to(loss.dtype)
    if reduce_loss:
        loss = (loss.sum() / (~ignored).sum().clamp(min=1))[None]
    return (loss, argmax) if return_argmax else loss
