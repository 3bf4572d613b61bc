"""Saving tensors for backward, and checking what comes back."""

from typing import Any

import torch
from torch import Tensor


def _kind(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def save_tensors(ctx: Any, *tensors: Any) -> None:
    ctx.save_for_backward(*tensors)
    ctx.kinds = [*map(_kind, tensors)]


def saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """What `save_tensors` kept. Kernels index each by the others' sizes, and autograd does not check that they fit."""
    _refuse_second_derivatives()
    tensors = ctx.saved_tensors
    for before, now in zip(ctx.kinds, map(_kind, tensors), strict=True):
        if before != now:
            was, has_become = ("{1} of shape {0} on {2}".format(tuple(k[0]), *k[1:]) for k in (before, now) if k)
            raise RuntimeError(
                f"a tensor that torch_fused_losses saved for backward was {was}, and is now {has_become}: "
                "do not replace its .data before backward, and have saved-tensor hooks unpack what they packed"
            )
    return tensors


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "torch_fused_losses has no second derivatives: call backward without create_graph=True, "
            "or use the unfused formula here"
        )
