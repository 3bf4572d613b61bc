"""Launching the softmax's kernels. Nothing here loops over data, so torch.compile can trace the launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._launch import launch
from ..._softmax import Softmax
from .. import plans as chips
from ..plans import VECTOR
from . import plans
from .gradients import softmax_gradients
from .layout import broadcast_strides, layout_of
from .scores import softmax_rows


class _Plan(NamedTuple):
    """What a launch needs besides the tensors and the request."""

    passes: tuple[tuple[str, tuple[int, int]], ...]  # each with its grid
    partials: int | None  # how many
    numbers: tuple[Any, ...]  # the kernels' arguments from `size1` to `query_step`
    strides: tuple[int, ...]
    tiling: tuple[Any, ...]  # from `LAYOUT` on
    warps: int


def _plan(
    operands: tuple[Any, ...], dim: int, banded: bool, itemsize: int, backward: bool, device: torch.device
) -> _Plan | None:
    """`operands` are shapes and strides. None if the rows have too many dimensions."""
    shape, chip = operands[0][0], chips.chip_of(device)
    layout = layout_of(shape, dim, banded, [each and broadcast_strides(len(shape), *each) for each in operands])
    if layout is None:
        return None
    # The ends of a ragged row need no room in a tile.
    length = shape[dim] // VECTOR * VECTOR if layout.kind == "ragged" else shape[dim]
    rows, columns, warps, held, row_blocks, splits = plans.schedule(
        length, layout.sizes[-1], layout.runs, itemsize, layout.adjacent, backward, chip
    )
    passes, partials, shares = [("held" if held else "streamed", (row_blocks, splits))], None, 1
    if not held:
        partials = 2 * splits * row_blocks * rows
    # Shares must follow the way in which Triton spreads threads over the tile, or 3.6 sums across the wrong warps.
    if not held and (rows == 1 or layout.across):
        shares = min(columns, 32 * warps * VECTOR // rows) // (1 if layout.kind == "strided" else VECTOR)
    if not statically_known_true(splits == 1):
        # A graph for any row count has this pass even when nothing is split, and then it should be small.
        passes.insert(0, ("partial", (torch.sym_min(row_blocks, chip.multiprocessors), splits)))
    return _Plan(
        tuple(passes), partials, (*layout.sizes[1:], shape[dim], layout.query_step), sum(layout.strides, ()),
        (layout.kind, layout.run_unit, rows, columns, shares), warps,
    )  # fmt: skip


def _run(kernel: Any, operands: list[Any], dense: list[Any], request: Softmax, flags: list[bool]) -> None:
    """`operands` are what is read, what is written, and what broadcasts. `dense` are laid out as the second."""
    read, written = operands[:2]
    described = tuple([None if tensor is None else (tensor.shape, tensor.stride()) for tensor in operands])
    itemsize = max(read.itemsize, written.itemsize)
    plan = _plan(described, request.dim, request.is_banded, itemsize, kernel is softmax_gradients, read.device)
    if plan is None:
        copies = [None if tensor is None else tensor.expand(read.shape).contiguous() for tensor in operands]
        return _run(kernel, [copies[0], written, *copies[2:]], dense, request, flags)
    partials = None if plan.partials is None else read.new_empty(plan.partials, dtype=torch.float32)
    for name, grid in plan.passes:
        launch(kernel)[grid](
            *operands, *dense, partials, *plan.numbers, request.lowest, request.highest,
            None if request.scale == 1 else request.scale, *plan.strides, *flags, name, *plan.tiling,
            num_warps=plan.warps,
        )  # fmt: skip


def forward(input: Tensor, request: Softmax, out: Tensor) -> None:
    operands = [input, out, request.mask, request.bias]
    _run(softmax_rows, operands, [], request, [request.excludes_keys, request.log])


def backward(upstream: Tensor, result: Tensor, request: Softmax, out: Tensor, unscaled: Tensor | None) -> None:
    _run(softmax_gradients, [upstream, out], [result.contiguous(), unscaled], request, [request.log])
