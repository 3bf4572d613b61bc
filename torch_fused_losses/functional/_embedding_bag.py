"""`embedding_bag`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._ops.embedding_bag import ops
from .._ops.embedding_bag.spec import MOST_LOOKUPS, NO_ROW, BagArgs, Bags, RenormArgs
from .._runtime.checks import check_integer, check_tensor
from .._runtime.torch_internals import is_exporting
from ._public_ops import public_op

INDICES = (torch.int64, torch.int32)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding_bag`, summed in float32, with a backward that repeats bit for bit in every mode.

    Args:
        input: Indices: a vector with `offsets`, a matrix with one bag a row, or a jagged nested tensor.
        weight: The table, `(rows, width)`.
        offsets: Where each bag of a vector starts, from 0 on.
        max_norm: First shrink the rows that are looked up to this norm, in place.
        norm_type: The order of that norm.
        scale_grad_by_freq: Divide each row's gradient by how often it is looked up.
        mode: "sum", "mean" or "max". An empty bag gives zeros.
        sparse: Give the table a sparse gradient. That breaks a compiled graph.
        per_sample_weights: Multiplies each lookup of a sum. It has `input`'s shape, and `weight`'s dtype or, with a
            16-bit table, float32.
        include_last_offset: The last offset ends the last bag. Indices after it are left out.
        padding_idx: Lookups of this row are left out of the result, the mean's divisor and the gradients.
    """
    input, offsets, per_sample_weights, include_last_offset = unnest(
        input, offsets, per_sample_weights, include_last_offset
    )
    arguments = (
        input,
        weight,
        offsets,
        max_norm,
        norm_type,
        scale_grad_by_freq,
        mode,
        sparse,
        per_sample_weights,
        include_last_offset,
        padding_idx,
    )
    if not torch.compiler.is_compiling():
        return _embedding_bag(*arguments)
    if sparse and is_trained(weight):
        return _outside_the_graph(*arguments)
    return torch.ops.fused_losses.embedding_bag(*arguments)


def is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad and torch.is_grad_enabled() and not is_exporting()


def unnest(
    input: Tensor, offsets: Tensor | None, weights: Tensor | None, has_end: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, bool]:
    """Jagged tensors as vectors with offsets."""
    nested: Any = input
    has_nested_weights = isinstance(weights, Tensor) and weights.is_nested
    if not (isinstance(input, Tensor) and input.is_nested):
        if has_nested_weights:
            raise ValueError("per_sample_weights may be nested only if input is")
        return input, offsets, weights, has_end
    if input.layout != torch.jagged or input.dim() != 2 or nested.lengths() is not None:
        raise ValueError("a nested input must be 2-D and contiguous, with layout=torch.jagged")
    if weights is not None and not (has_nested_weights and weights.shape == input.shape):
        raise ValueError("per_sample_weights must be nested like input, on the same offsets tensor")
    return input.values(), nested.offsets(), None if weights is None else weights.values(), True


def _checked_offsets(input: Tensor, offsets: Tensor | None, has_end: bool) -> tuple[Tensor, bool]:
    if input.dim() == 2:
        if offsets is not None:
            raise ValueError("a 2-D input has one bag a row, so offsets must be None")
        bags, length = input.shape
        if guard_or_false(length == 0):
            return input.new_zeros(bags), False
        return torch.arange(0, bags * length, length, device=input.device), False
    if input.dim() != 1:
        raise ValueError(f"input must be 1-D, with offsets, or 2-D, got shape {tuple(input.shape)}")
    if offsets is None:
        raise ValueError("a 1-D input needs offsets, which say where each bag starts")
    check_tensor("offsets", offsets, input, INDICES)
    if offsets.dim() != 1:
        raise ValueError(f"offsets must be 1-D, got shape {tuple(offsets.shape)}")
    if has_end and guard_or_false(offsets.shape[0] == 0):
        raise ValueError("with include_last_offset, offsets must hold at least the end of the last bag")
    return offsets, has_end


def _padding_row(padding_idx: int | None, rows: int) -> int:
    if padding_idx is None:
        return NO_ROW
    padding_idx = check_integer("padding_idx", padding_idx)
    if not -rows <= padding_idx < rows:
        raise RuntimeError(f"padding_idx must name one of the table's {rows} rows, got {padding_idx}")
    return padding_idx + rows if padding_idx < 0 else padding_idx


def check_counts(ids: Tensor, bags: Tensor) -> None:
    # A guard would narrow an exported program's sizes, and that program comes here again when it runs.
    if not is_exporting() and any(guard_or_false(each.numel() > MOST_LOOKUPS) for each in (ids, bags)):
        raise ValueError(f"one call takes at most {MOST_LOOKUPS} indices and as many bags: split the batch")


def check_weights(weights: Tensor, ids: Tensor, table: Tensor, mode: str, whose: str) -> None:
    dtypes = (table.dtype, torch.float32) if table.itemsize == 2 else (table.dtype,)
    check_tensor("per_sample_weights", weights, ids, dtypes)
    if weights.shape != ids.shape:
        raise ValueError(f"per_sample_weights must have {whose} shape {tuple(ids.shape)}, got {tuple(weights.shape)}")
    if mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode 'sum', got {mode!r}")


def checked_bags(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    by_frequency: bool,
    mode: str,
    weights: Tensor | None,
    has_end: bool,
    padding_idx: int | None,
) -> Bags:
    """The errors have the types of PyTorch's."""
    check_tensor("input", input, dtypes=INDICES)
    check_tensor("weight", weight, input)
    if weight.dim() != 2:
        raise ValueError(f"weight must be a table of shape (rows, width), got {tuple(weight.shape)}")
    offsets, has_end = _checked_offsets(input, offsets, has_end)
    check_counts(input, offsets)
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
    if mode == "max" and by_frequency:
        raise ValueError("scale_grad_by_freq needs mode 'sum' or 'mean', got 'max'")
    if weights is not None:
        check_weights(weights, input, weight, mode, "input's")
        weights = weights.flatten()
    padding = _padding_row(padding_idx, weight.shape[0])
    return Bags(input.flatten(), offsets, weights, mode, bool(has_end), padding, bool(by_frequency))


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    bags = checked_bags(
        input, weight, offsets, scale_grad_by_freq, mode, per_sample_weights, include_last_offset, padding_idx
    )
    if mode == "max" and sparse:
        raise ValueError("sparse gradients need mode 'sum' or 'mean', got 'max'")
    if max_norm is not None:
        if not 0 <= max_norm <= math.inf or not norm_type > 0:
            raise ValueError(
                f"max_norm must not be negative and norm_type must be positive, got {max_norm}, {norm_type}"
            )
        with torch.no_grad():
            ops.renorm_(RenormArgs(weight, float(max_norm), float(norm_type), bags))
    return ops.embedding_bag(BagArgs(weight, bool(sparse), bags)).values


_outside_the_graph = torch.compiler.disable(
    _embedding_bag, reason="a sparse gradient cannot be compiled; nn.EmbeddingBag.fuse_optimizer can"
)

public_op(
    "embedding_bag",
    "(Tensor input, Tensor weight, Tensor? offsets=None, float? max_norm=None, float norm_type=2.0, "
    "bool scale_grad_by_freq=False, str mode='mean', bool sparse=False, Tensor? per_sample_weights=None, "
    "bool include_last_offset=False, int? padding_idx=None) -> Tensor",
    _embedding_bag,
)
