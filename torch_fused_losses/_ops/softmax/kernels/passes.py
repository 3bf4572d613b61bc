"""Launching the softmax's kernels. Nothing here loops over data, so torch.compile can trace the launches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...._runtime import chips
from ...._runtime.launch import launch, precompile
from ...common.kernels.plans import VECTOR
from ..spec import Softmax
from . import plans
from .gradients import softmax_gradients
from .layout import broadcast_strides, layout_of
from .scores import softmax_rows


def _run(kernel: Any, operands: list[Any], dense: list[Any], request: Softmax, flags: list[bool]) -> None:
    """`operands` are what is read, what is written, and what broadcasts. `dense` are laid out as the second."""
    read, written = operands[:2]
    shape, chip = read.shape, chips.chip_of(read.device)
    strides = [None if each is None else broadcast_strides(len(shape), each.shape, each.stride()) for each in operands]
    layout = layout_of(shape, request.dim, request.is_banded, strides)
    if layout is None:
        copies = [None if tensor is None else tensor.expand(shape).contiguous() for tensor in operands]
        return _run(kernel, [copies[0], written, *copies[2:]], dense, request, flags)

    # The ends of a ragged row need no room in a tile.
    length, itemsize = shape[request.dim], max(read.itemsize, written.itemsize)
    rows, columns, warps, held, row_blocks, splits = schedule = plans.schedule(
        length // VECTOR * VECTOR if layout.kind == "ragged" else length,
        layout.sizes[-1],
        layout.runs,
        itemsize,
        layout.adjacent,
        kernel is softmax_gradients,
        chip,
    )
    partials = None if held else read.new_empty(2 * splits * row_blocks * rows, dtype=torch.float32)

    def run_pass(start: Callable[..., Any], name: str) -> None:
        start(
            *operands,
            *dense,
            partials,
            *layout.sizes[1:],
            length,
            layout.query_step,
            request.lowest,
            request.highest,
            None if request.scale == 1 else request.scale,
            *sum(layout.strides, ()),
            *flags,
            name,
            layout.kind,
            layout.run_unit,
            layout.key_unit,
            rows,
            columns,
            plans.shares(schedule, layout),
            num_warps=warps,
        )

    if not statically_known_true(splits == 1):
        # A graph for any row count has this pass even when nothing is split, and then it should be small.
        run_pass(launch(kernel)[torch.sym_min(row_blocks, chip.multiprocessors), splits], "partial")
    elif not held and (compile_only := precompile(kernel)):
        run_pass(compile_only, "partial")
    run_pass(launch(kernel)[row_blocks, splits], "held" if held else "streamed")


def forward(input: Tensor, request: Softmax, out: Tensor) -> None:
    operands = [input, out, request.mask, request.bias]
    _run(softmax_rows, operands, [], request, [request.excludes_keys, request.log])


def backward(grad_output: Tensor, result: Tensor, request: Softmax, out: Tensor, unscaled: Tensor | None) -> None:
    _run(softmax_gradients, [grad_output, out], [result, unscaled], request, [request.log])
