"""Launching the softmax's kernels. Nothing here loops over data, so torch.compile can trace the launches."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...._runtime import chips
from ...._runtime.launch import can_precompile, launch, precompile
from ...._runtime.sizes import sym_min
from ...common.kernels.plans import VECTOR
from ..spec import Softmax
from . import plans
from .gradients import softmax_gradients
from .layout import broadcast_strides, layout_of
from .scores import softmax_rows


def _run(kernel: Any, operands: dict[str, Any], request: Softmax, **others: Any) -> None:
    """`operands` are the kernel's strided tensors: first what it reads, then `out`, and then what broadcasts."""
    read, written, *_ = operands.values()
    shape, chip = read.shape, chips.chip_of(read.device)
    strides = [
        None if each is None else broadcast_strides(len(shape), each.shape, each.stride()) for each in operands.values()
    ]
    layout = layout_of(shape, request.dim, request.is_banded, strides)
    if layout is None:
        copies = {
            name: None if each is None else each.expand(shape).contiguous()
            for name, each in operands.items()
            if name != "out"
        }
        return _run(kernel, operands | copies, request, **others)

    # The ends of a ragged row need no room in a tile.
    length, itemsize = shape[request.dim], max(read.itemsize, written.itemsize)
    rows, columns, warps, held, row_blocks, splits = plan = plans.launch_plan(
        length // VECTOR * VECTOR if layout.kind == "ragged" else length,
        layout.run,
        layout.runs,
        itemsize,
        layout.adjacent,
        kernel is softmax_gradients,
        chip,
    )
    partials = None if held else read.new_empty(2 * splits * row_blocks * rows, dtype=torch.float32)

    _, size1, size2, run = layout.sizes
    arguments = dict(
        **operands,
        **others,
        partials=partials,
        size1=size1,
        size2=size2,
        run=run,
        length=length,
        query_step=layout.query_step,
        lowest=request.lowest,
        highest=request.highest,
        scale=None if request.scale == 1 else request.scale,
        LOG=request.log,
        LAYOUT=layout.kind,
        RUN_UNIT=layout.run_unit,
        KEY_UNIT=layout.key_unit,
        ROWS=rows,
        COLUMNS=columns,
        SHARES=plans.shares(plan, layout),
        num_warps=warps,
    )
    for name, (*row_strides, key_stride) in zip(operands, layout.strides, strict=True):
        arguments |= {f"{name}{dimension}": stride for dimension, stride in enumerate(row_strides)}
        arguments[f"{name}_stride"] = key_stride

    if not statically_known_true(splits == 1):
        # A graph for any row count has this pass even when nothing is split, and then it should be small.
        launch(kernel, (sym_min(row_blocks, chip.multiprocessors), splits), **arguments, PASS="partial")
    elif not held and can_precompile():
        precompile(kernel, **arguments, PASS="partial")
    launch(kernel, (row_blocks, splits), **arguments, PASS="held" if held else "streamed")


def forward(input: Tensor, request: Softmax, out: Tensor) -> None:
    operands = dict(input=input, out=out, mask=request.mask, bias=request.bias)
    _run(softmax_rows, operands, request, ZEROS=request.excludes_keys)


def backward(grad_output: Tensor, result: Tensor, request: Softmax, out: Tensor, unscaled: Tensor | None) -> None:
    """`result` and `unscaled` are laid out as `out`."""
    _run(softmax_gradients, dict(grad_output=grad_output, out=out), request, result=result, unscaled=unscaled)
