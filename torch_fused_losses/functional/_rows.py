"""From the tokens as a caller shaped them to the rows that the ops take, and back."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._ops.common.loss import Loss
from .._runtime.checks import FLOATS, IDS, as_scalar, check_integer, check_tensor
from .._runtime.torch_internals import reshape_as_new


def check_target(target: Tensor, like: Tensor) -> None:
    check_tensor("target", target, like, IDS + FLOATS)


def check_index(index: Tensor, like: Tensor, row_shape: tuple[int, ...]) -> None:
    check_tensor("index", index, like, IDS)
    if index.dim() > like.dim() or index.shape[: len(row_shape)] != row_shape:
        raise ValueError(
            f"index must have shape {row_shape}, or one more dimension for several ids a token, "
            f"got {tuple(index.shape)}"
        )
    if index.dim() == like.dim() and index.shape[-1] == 0:
        raise ValueError(f"index must hold at least one id a token, got shape {tuple(index.shape)}")


def class_dimension(name: str, tensor: Tensor, dim: int) -> int:
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have a class dimension, got a 0-d tensor")
    dim = check_integer("dim", dim)
    if tensor.dim() == 1 and dim == 1:
        return 0
    if not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(f"dim must name one of {name}'s {tensor.dim()} dimensions, got {dim}")
    return dim % tensor.dim()


def kernel_row_shape(logits: Tensor) -> tuple[int, ...]:
    """One row dimension if that needs no copy, else two: enough for `logits[:, :-1]` and for images."""
    rows = logits.shape[:-1]
    if len(rows) < 2 or guard_or_false(logits.stride(0) == math.prod(rows[1:]) * logits.stride(-2)):
        return (math.prod(rows),)
    return rows[0], math.prod(rows[1:])


def reshape_rows(loss: Loss, shape: Sequence[int]) -> Loss:
    return loss._replace(
        target=loss.target.reshape(shape if loss.probabilities is None else (*shape, loss.target.shape[-1])),
        sample_weight=None if loss.sample_weight is None else loss.sample_weight.reshape(shape),
    )


def finish(value: Tensor, loss: Loss, row_shape: Sequence[int], normalizer: float | Tensor | None) -> Tensor:
    if loss.reduction == "none":
        return value if len(row_shape) == 1 else reshape_as_new(value, row_shape)
    if isinstance(normalizer, Tensor):
        normalizer = as_scalar("normalizer", normalizer)
    return value if normalizer is None else (value / normalizer).to(value.dtype)
