"""Checks of one argument, whose errors name it."""

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
IDS = (torch.int64, torch.int32, torch.uint8)


def check_tensor(name: str, value: object, like: Tensor | None = None, dtypes: Sequence[torch.dtype] = FLOATS) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.is_nested:
        raise TypeError(f"{name} is a nested tensor; pass {name}.values(), which has a row for each token")
    if value.dtype not in dtypes:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} has dtype {value.dtype}; convert it to one of {names}")
    if like is not None and value.device != like.device:
        raise ValueError(
            f"{name} is on {value.device} and the first argument on {like.device}; move them to one device"
        )


def check_integer(name: str, value: Any) -> int:
    if type(value) in (int, torch.SymInt):
        return value
    if isinstance(value, bool | Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    return operator.index(value)


def check_number(name: str, value: Any) -> float:
    if type(value) is not float and (isinstance(value, Tensor) or not hasattr(value, "__float__")):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def check_shape(name: str, tensor: Tensor, shape: Sequence[int], each: str) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must hold one value per {each}, shape {tuple(shape)}, got {tuple(tensor.shape)}")


def check_scalar(name: str, value: Tensor) -> None:
    if value.dim() != 0:
        raise ValueError(f"{name} must be a number or a 0-d tensor, got shape {tuple(value.shape)}")


def as_scalar(name: str, value: Tensor) -> Tensor:
    """A tensor of one element, such as `DataParallel` scatters, as a 0-d one."""
    if value.dim() == 0:
        return value
    if value.numel() != 1:
        raise ValueError(f"{name} must be a number or a tensor of one element, got shape {tuple(value.shape)}")
    return value.reshape(())


def warn_if_rounded(name: str, value: Tensor, instead: str) -> None:
    if value.is_floating_point() and value.itemsize == 2:
        warnings.warn(
            f"{name} is {value.dtype}, which may have rounded it. FSDP's mixed-precision policy casts every "
            f"floating-point tensor that a module is called with: pass {instead}",
            stacklevel=2,
        )
