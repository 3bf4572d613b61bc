"""Making a chunk of exponentials stand for the logits' gradient, without another pass over it.

A row's gradient is one factor times its exponentials, but for the target's slot, which is rewritten. The factor
goes into the hidden states for the weight gradient, and onto the rows of the input gradient.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.constants import RATE, SAMPLE_WEIGHT, TARGET_GRADIENT
from ...common.kernels.plans import cdiv
from ...common.kernels.tiles import as_operand, soft_label
from ...common.kernels.transform import as_argument, times_scale, times_slope
from .head import CompactHead
from .matmul import live_rows


@triton.jit(do_not_specialize=["first", "tokens", "averages"])
def fold_factors(
    exponentials,
    hidden,
    targets,
    target_logits,
    transform,
    inverse_temperature,
    rows,
    order,
    count,
    factors,
    first,
    capacity,
    tokens,
    averages,
    stride,
    hidden_stride,
    width,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, position = local < live_rows(count, first, capacity), first + local
    row = rows + tl.load(order + position, live, other=0)
    rate = tl.load(row + RATE * tl.cast(tokens, tl.int64), live, other=0.0)
    wanted = tl.load(row + TARGET_GRADIENT * tl.cast(tokens, tl.int64), live, other=0.0)
    inverse = None if inverse_temperature is None else tl.load(inverse_temperature + position, live, other=1.0)
    wanted = times_slope(wanted, tl.load(target_logits + position, live, other=0.0), transform, inverse, False)
    slot = as_operand(tl.where(rate == 0.0, 0.0, wanted / rate), PRECISION).to(exponentials.dtype.element_ty)
    target = tl.load(targets + position, live, other=-1)
    tl.store(exponentials + local * stride + target, slot, target >= 0)
    # The target's entry is the row's largest: let the factor take up its rounding.
    factor = tl.where((target >= 0) & (tl.abs(slot.to(tl.float32)) > 1e-30), wanted / slot.to(tl.float32), rate)
    factor = times_scale(factor, transform)
    if inverse_temperature is not None:
        factor *= inverse
    factor = tl.div_rn(factor, tl.where(averages != 0, tl.load(count), 1).to(tl.float32))
    tl.store(factors + position, factor, live)
    if hidden is not None:
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)[None, :]
            at, mask = hidden + local[:, None] * hidden_stride + columns, live[:, None] & (columns < width)
            tl.store(at, as_operand(tl.load(at, mask).to(tl.float32) * factor[:, None], PRECISION), mask)


@triton.jit(do_not_specialize=["first", "tokens"])
def subtract_smoothing(
    exponentials,
    class_weight,
    rows,
    order,
    count,
    first,
    capacity,
    tokens,
    stride,
    classes,
    smoothing,
    PRECISION: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Label smoothing is no multiple of the exponentials, so it alone costs a pass. Grid: (rows, column blocks)."""
    local = tl.program_id(0).to(tl.int64)
    if local < live_rows(count, first, capacity):
        row = rows + tl.load(order + first + local)
        rate = tl.load(row + RATE * tl.cast(tokens, tl.int64))
        share = tl.where(rate == 0.0, 0.0, tl.load(row + SAMPLE_WEIGHT * tl.cast(tokens, tl.int64)) / rate)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        q = soft_label(None, 0, class_weight, columns, columns < classes, classes, smoothing)
        at = exponentials + local * stride + columns
        tl.store(at, as_operand(tl.load(at, columns < stride).to(tl.float32) - share * q, PRECISION), columns < stride)


def smooth(head: CompactHead, block: Tensor, rows: Tensor, first: int) -> None:
    launch(
        subtract_smoothing,
        (len(block), cdiv(head.loss.classes, 4096)),
        exponentials=block,
        class_weight=head.loss.class_weight,
        rows=rows,
        order=head.order,
        count=head.count,
        first=first,
        capacity=len(block),
        tokens=head.tokens,
        stride=block.stride(0),
        classes=head.loss.classes,
        smoothing=head.loss.label_smoothing,
        PRECISION=head.precision,
        COLUMNS=4096,
    )


def fold(head: CompactHead, block: Tensor, rows: Tensor, first: int, averages: bool, into_hidden: bool) -> None:
    """The head must hold just this chunk. With `averages`, the factors are divided by the number of live tokens."""
    launch(
        fold_factors,
        (len(block) // head.copy_rows,),
        exponentials=block,
        hidden=head.hidden if into_hidden else None,
        targets=head.targets,
        target_logits=head.target_logits,
        transform=as_argument(head.loss.transform),
        inverse_temperature=head.inverse_temperature,
        rows=rows,
        order=head.order,
        count=head.count,
        factors=head.factors,
        first=first,
        capacity=len(block),
        tokens=head.tokens,
        averages=int(averages),
        stride=block.stride(0),
        hidden_stride=head.hidden.stride(0),
        width=head.width,
        PRECISION=head.precision,
        ROWS=head.copy_rows,
        COLUMNS=head.copy_columns,
    )
