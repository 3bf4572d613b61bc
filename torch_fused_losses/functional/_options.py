"""Checking the options that the functions share, and passing them through the public ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._ops.common.options import Loss
from .._ops.common.spec import statistics_dtype
from .._runtime.checks import (
    FLOATS,
    IDS,
    as_scalar,
    check_integer,
    check_number,
    check_shape,
    check_tensor,
    warn_if_rounded,
)
from .._runtime.checks import check_scalar as check_scalar
from .._runtime.torch_internals import reshape_as_new
from ._logit_options import checked_logit_options

NO_ID = -(2**31)  # as `ignore_index`, it ignores nothing

GROUP_SCHEMA = "str? group_name=None, int group_rank=0, int group_size=1"
_SHARD_SCHEMA = f"SymInt? vocab_start=None, {GROUP_SCHEMA}"
# An op's argument has one type, so the options that take a number or a tensor have a name for each.
OPTIONS_SCHEMA = (
    "str reduction='mean', float label_smoothing=0.0, Tensor? sample_weight=None, float z_loss=0.0, "
    "Scalar? normalizer=None, int ignore_index=-100, float logit_scale=1.0, float? softcap=None, "
    f"SymInt? vocab_size=None, Tensor? normalizer_tensor=None, Tensor? logit_scale_tensor=None, {_SHARD_SCHEMA}"
)
TEMPERATURE_SCHEMA = "float temperature=1.0, Tensor? temperature_tensor=None"  # last, after the released arguments
LOGIT_OPTIONS_SCHEMA = (
    "int ignore_index=-100, float logit_scale=1.0, float? softcap=None, SymInt? vocab_size=None, "
    f"Tensor? logit_scale_tensor=None, {_SHARD_SCHEMA}"
)
_EITHER = ("normalizer", "logit_scale", "temperature")

_library = torch.library.Library("fused_losses", "FRAGMENT")


def public_op(name: str, schema: str, function: Callable[..., Any]) -> None:
    """Offer `function` as `torch.ops.fused_losses.<name>`, which torch.compile looks into and torch.export keeps."""

    def composite(*args: Any, **options: Any) -> Any:
        for option in _EITHER:
            tensor = options.pop(f"{option}_tensor", None)
            if tensor is not None:
                if option in options:
                    raise ValueError(f"pass either {option} or {option}_tensor, not both")
                options[option] = tensor
        return function(*args, **options)

    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, composite, "CompositeImplicitAutograd")


def op_options(options: dict[str, Any]) -> dict[str, Any]:
    """As a public op takes them."""
    given = {name: value for name, value in options.items() if value is not None or name != "ignore_index"}
    return {f"{k}_tensor" if k in _EITHER and isinstance(v, Tensor) else k: v for k, v in given.items()}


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


def checked_classes(vocab_size: int | None, width: int) -> int:
    if width == 0:
        raise ValueError("there are no classes: the class dimension must not be empty")
    classes = width if vocab_size is None else check_integer("vocab_size", vocab_size)
    if not 1 <= classes <= width:
        raise ValueError(f"vocab_size must be between 1 and the {width} columns of logits, got {classes}")
    return classes


def check_smoothing(label_smoothing: float) -> float:
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    return label_smoothing


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def checked_row_weight(name: str, weight: Tensor | None, like: Tensor, row_shape: Sequence[int]) -> Tensor | None:
    if weight is None:
        return None
    check_tensor(name, weight, like, (*FLOATS, *IDS, torch.bool))
    check_shape(name, weight, row_shape, "row")
    return weight if weight.is_floating_point() else weight.to(statistics_dtype(like))


def _check_class_weight(weight: Tensor, like: Tensor, classes: int, width: int) -> None:
    check_tensor("weight", weight, like)
    if weight.shape != (classes,) and weight.shape != (width,):
        raise ValueError(f"weight must hold one value per class, shape ({classes},), got {tuple(weight.shape)}")
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("the class weight has no gradient here: pass weight.detach(), or use sample_weight")


def _check_normalizer(normalizer: float | Tensor, like: Tensor, reduction: str) -> None:
    if reduction != "mean":
        raise ValueError(f"normalizer replaces the mean's divisor, so reduction must be 'mean', got {reduction!r}")
    if isinstance(normalizer, Tensor):
        check_tensor(
            "normalizer", as_scalar("normalizer", normalizer), None if normalizer.is_cpu else like, IDS + FLOATS
        )
        warn_if_rounded("normalizer", normalizer, "a number or an integer tensor")
    elif not isinstance(normalizer, torch.SymInt | torch.SymFloat):  # reading one would compile a graph for each value
        check_number("normalizer", normalizer)


def checked_loss(
    like: Tensor,
    row_shape: Sequence[int],
    width: int,
    target: Tensor,
    weight: Tensor | None,
    *,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    sample_weight: Tensor | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
) -> Loss:
    """The request for rows of `width` logits, on all ranks. The caller has checked the target, and calls `finish`."""
    check_reduction(reduction)
    classes = checked_classes(vocab_size, width)
    label_smoothing, z_loss = check_number("label_smoothing", label_smoothing), check_number("z_loss", z_loss)
    check_smoothing(label_smoothing)
    if z_loss < 0:
        raise ValueError(f"z_loss must not be negative, got {z_loss}")
    ignore_index = -100 if ignore_index is None else check_integer("ignore_index", ignore_index)
    if target.is_floating_point() and ignore_index >= 0:
        raise ValueError("ignore_index needs class ids as the target; with probabilities, use sample_weight")
    if weight is not None:
        _check_class_weight(weight, like, classes, width)
    sample_weight = checked_row_weight("sample_weight", sample_weight, like, row_shape)
    if normalizer is not None:
        _check_normalizer(normalizer, like, reduction)
        reduction = "sum"
    logit_options = checked_logit_options(like, row_shape, target, ignore_index, logit_scale, softcap, temperature)
    return Loss(
        target, weight, sample_weight, *logit_options, ignore_index, classes, label_smoothing, z_loss, reduction
    )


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
