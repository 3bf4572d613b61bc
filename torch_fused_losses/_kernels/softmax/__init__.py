"""Launching the softmax's kernels. Nothing here loops over data, so torch.compile can trace the launches."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._launch import Eagerly, Launch
from ..._softmax import Softmax
from .. import plans as chips
from . import plans
from .gradients import softmax_gradients
from .layout import Layout, broadcast_strides, layout_of
from .scores import softmax_rows


def _make_plan(
    operands: tuple[Any, ...], dim: int, banded: bool, itemsize: int, backward: bool, device: torch.device
) -> tuple[Layout, plans.Schedule] | None:
    shape = operands[0][0]
    layout = layout_of(shape, dim, banded, [each and broadcast_strides(len(shape), *each) for each in operands])
    if layout is None:
        return None
    # The ends of a ragged row need no room in the tile.
    length = shape[dim] // chips.VECTOR * chips.VECTOR if layout.kind == "ragged" else shape[dim]
    sizes = torch.sym_max(length, chips.VECTOR) if layout.kind == "ragged" else length, layout.sizes[-1], layout.runs
    return layout, plans.schedule(*sizes, itemsize, layout.adjacent, backward, chips.chip_of(device))


_remembered_plan = functools.lru_cache(1024)(_make_plan)


def _run(
    kernel: Any,
    operands: list[Any],
    dense: list[Tensor | None],
    request: Softmax,
    flags: tuple[bool, ...],
    launch: Launch,
) -> None:
    """`operands` are what is read, what is written, and what broadcasts. `dense` are laid out as the second."""
    read, written = operands[:2]
    described = tuple([None if tensor is None else (tensor.shape, tensor.stride()) for tensor in operands])
    itemsize = max(read.itemsize, written.itemsize)
    plan = (_remembered_plan if launch is Eagerly else _make_plan)(
        described, request.dim, request.is_banded, itemsize, kernel is softmax_gradients, read.device
    )
    if plan is None:
        copies = [None if tensor is None else tensor.expand(read.shape).contiguous() for tensor in operands]
        return _run(kernel, [copies[0], written, *copies[2:]], dense, request, flags, launch)

    layout, (rows, columns, warps, held, row_blocks, splits) = plan
    partials, passes = None, ["held"]
    if not held:
        partials = read.new_empty(2 * splits * row_blocks * rows, dtype=torch.float32)
        passes = ["streamed"] if statically_known_true(splits == 1) else ["partial", "streamed"]
    for name in passes:
        # With a symbolic row count, the partial pass is in the graph even when nothing is split.
        programs = (
            torch.sym_min(row_blocks, chips.chip_of(read.device).multiprocessors) if name == "partial" else row_blocks
        )
        launch(kernel)[(programs, splits)](
            *operands, *dense, partials, *layout.sizes[1:], read.shape[request.dim], layout.query_step,
            request.lowest, request.highest, None if request.scale == 1 else request.scale,
            *(stride for strides in layout.strides for stride in strides),
            *flags, request.log, name, layout.kind, layout.run_unit, rows, columns, num_warps=warps,
        )  # fmt: skip


def forward(input: Tensor, request: Softmax, out: Tensor, launch: Launch) -> None:
    _run(softmax_rows, [input, out, request.mask, request.bias], [], request, (request.excludes_keys,), launch)


def backward(
    upstream: Tensor, result: Tensor, request: Softmax, out: Tensor, unscaled: Tensor | None, launch: Launch
) -> None:
    _run(softmax_gradients, [upstream, out], [result.contiguous(), unscaled], request, (), launch)
