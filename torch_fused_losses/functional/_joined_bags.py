"""Several calls of `F.embedding_bag` as one of a collection. Only the backends call it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.common.jagged import pick_runs, starts_of
from .._runtime.torch_internals import assert_on_device
from . import _collection  # noqa: F401  registers the op
from ._public_ops import public_op


@torch.library.custom_op("fused_losses::_concatenate", mutates_args=())
def _concatenate(tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """All their elements, and how many each has. Inductor's own `cat` would launch a copy for each tensor."""
    sizes = [tensor.numel() for tensor in tensors]
    # The sizes are picked from a range on the device, since a CUDA graph cannot capture a copy from the host.
    numbers = torch.arange(max(sizes) + 1, device=tensors[0].device)
    return torch.cat([tensor.flatten() for tensor in tensors]), torch.stack([numbers[size] for size in sizes])


@_concatenate.register_fake
def _(tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    return torch.cat([tensor.flatten() for tensor in tensors]), tensors[0].new_empty(len(tensors), dtype=torch.int64)


def _note_shapes(ctx: Any, inputs: tuple[list[Tensor]], output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.shapes = [tensor.shape for tensor in inputs[0]]


def _split(ctx: Any, gradient: Tensor | None, _: Any) -> list[Tensor | None]:
    if gradient is None:
        return [None] * len(ctx.shapes)
    parts = gradient.split([math.prod(shape) for shape in ctx.shapes])
    return [part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True)]


_concatenate.register_autograd(_split, setup_context=_note_shapes)


def _lengths(offsets: list[Tensor], sizes: Tensor, has_end: bool) -> Tensor:
    """Bad offsets must fail here. As lengths, they would hand one table's ids to the next."""
    bounds = _concatenate(offsets)[0].view(len(offsets), -1).long()
    bounds = bounds if has_end else torch.cat([bounds, sizes[:, None]], 1)
    lengths = bounds.diff()
    assert_on_device(
        (bounds[:, 0] == 0).all() & (bounds[:, 1:] >= bounds[:, :-1]).all() & (bounds[:, -1] <= sizes).all(),
        "torch_fused_losses: offsets must start at 0, never decrease, and end within input",
    )
    return lengths


class _Results(torch.autograd.Function):
    """Copies the results. Backward notes in `reached` which of them get a gradient."""

    @staticmethod
    def forward(ctx: Any, reached: set[int], *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.reached = reached
        # The program may view each result, or change it in place. Inductor fuses these copies into their readers.
        return tuple(part.clone(memory_format=torch.contiguous_format) for part in parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.reached.clear()
        ctx.reached.update(call for call, gradient in enumerate(gradients) if gradient is not None)
        return None, *gradients


class _Operands(torch.autograd.Function):
    """`read` has each call's operand. One that no reached call reads gets None, as in eager, and not zeros."""

    @staticmethod
    def forward(ctx: Any, reached: set[int], read: Sequence[int], *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.reached, ctx.read = reached, read
        return operands

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        used = {ctx.read[call] for call in ctx.reached}
        return None, None, *(gradient if number in used else None for number, gradient in enumerate(gradients))


def _joined_bags(
    tables: list[Tensor],
    features: list[int],
    modes: str,
    inputs: list[Tensor],
    offsets: list[Tensor],
    per_sample_weights: list[Tensor],
    include_last_offset: bool,
    split: bool,
) -> list[Tensor]:
    """Each call's result, or without `split` one tensor that has them side by side.

    The lists after `tables` have an entry for each call. The last two are empty if the calls have no such thing.
    """
    reached = set[int]()
    if split:
        tables = [*_Operands.apply(reached, features, *tables)]
        if per_sample_weights:
            per_sample_weights = [*_Operands.apply(reached, range(len(features)), *per_sample_weights)]
    values, sizes = _concatenate(inputs)
    weights = _concatenate(per_sample_weights)[0] if per_sample_weights else None
    if not offsets:
        batch = inputs[0].shape[0]
        lengths = (sizes // batch)[:, None].expand(-1, batch)
    else:
        lengths = _lengths(offsets, sizes, include_last_offset)
        if include_last_offset:  # each input may end in ids that belong to no bag
            values, weights = pick_runs(values, weights, starts_of(sizes), lengths.sum(1), values.shape[0])
    pooled = torch.ops.fused_losses.embedding_bag_collection(tables, features, values, lengths, weights, modes)
    if not split:
        return [pooled]
    return [*_Results.apply(reached, *pooled.split([tables[table].shape[1] for table in features], 1))]


public_op(
    "_joined_bags",
    "(Tensor[] tables, int[] features, str modes, Tensor[] inputs, Tensor[] offsets, Tensor[] per_sample_weights, "
    "bool include_last_offset, bool split) -> Tensor[]",
    _joined_bags,
)
