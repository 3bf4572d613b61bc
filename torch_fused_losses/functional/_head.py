"""Checking the output layer that the linear functions take."""

import math

import torch
from torch import Tensor

from .._loss import Head
from . import _options

WORKSPACE_BYTES = 2**30


def _autocast(tensor: Tensor) -> Tensor:
    # The op cannot register an autocast rule, which would fix one dtype for good.
    device = tensor.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def checked_head(input: Tensor, weight: Tensor, bias: Tensor | None) -> Head:
    """Cast as autocast asks, with the input as (N, D)."""
    _options.check_tensor("input", input)
    _options.check_tensor("linear_weight", weight, input)
    if input.dim() == 0:
        raise ValueError("input must have a hidden dimension, got a 0-d tensor")
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        hint = "; pass its transpose" if weight.dim() == 2 and weight.shape[0] == input.shape[-1] else ""
        raise ValueError(
            f"linear_weight must have shape (classes, {input.shape[-1]}) for input {tuple(input.shape)}, "
            f"got {tuple(weight.shape)}{hint}"
        )
    if bias is not None:
        _options.check_tensor("linear_bias", bias, input)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"linear_bias must have shape ({weight.shape[0]},), got {tuple(bias.shape)}")
    head = Head(_autocast(input), _autocast(weight), None if bias is None else _autocast(bias))
    for name, tensor in (("linear_weight", head.weight), ("linear_bias", head.bias)):
        if tensor is not None and tensor.dtype != head.input.dtype:
            raise TypeError(
                f"{name} is {tensor.dtype} and input is {head.input.dtype}; cast one, or use torch.autocast"
            )
    if input.dim() != 2:
        head = head._replace(input=head.input.reshape(math.prod(input.shape[:-1]), input.shape[-1]))
    return head


def checked_workspace(workspace_bytes: int) -> int:
    if (workspace_bytes := _options.check_integer("workspace_bytes", workspace_bytes)) <= 0:
        raise ValueError(f"workspace_bytes must be positive, got {workspace_bytes}")
    return workspace_bytes
