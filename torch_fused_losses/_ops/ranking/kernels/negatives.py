"""The ranking losses' passes over the (P, N) scores of the negatives."""

import triton
import triton.language as tl

from ...common.kernels.constants import RATE, SHIFT, TARGET_GRADIENT
from ...common.kernels.tiles import exp


@triton.jit
def softplus(x):
    # log1p(e) is 2 atanh(s). The hardware's logarithm would lose a small e, and the exact one is too slow.
    e = exp(-tl.abs(x))
    s = e / (2.0 + e)
    square, series = s * s, 2.0 / 13
    for power in tl.static_range(11, 0, -2):
        series = series * square + 2.0 / power
    return tl.maximum(x, 0.0) + s * series


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + exp(-x))


@triton.jit
def score_tile(row, present, first, row_stride, stride, width, UNIT: tl.constexpr, COLUMNS: tl.constexpr):
    """Offsets, and which exist. `UNIT` divides the row stride and the width."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    at = (row * row_stride // UNIT * UNIT)[:, None] + columns.to(tl.int64) * stride
    return at, present[:, None] & (columns < width // UNIT * UNIT)


@triton.jit
def byte_tile(row, present, first, width, COLUMNS: tl.constexpr):
    """As `score_tile`, for the bits that say which hinges are active."""
    length = tl.cdiv(width, 8)
    return score_tile(row, present, first // 8, length, 1, length, 1, COLUMNS // 8)


@triton.jit(do_not_specialize=["tokens"])
def sum_negatives(
    negatives,
    positives,
    partials,
    bits,
    tokens,
    width,
    row_stride,
    stride,
    margin,
    KIND: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Grid: (row blocks, splits). The partials' two fields are the sum of the terms and the count of active hinges."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = row < tokens
    positive = tl.load(positives + row, present, other=0.0).to(tl.float32)[:, None]
    total, count = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.int32)
    for number in range(split, tl.cdiv(width, COLUMNS), splits):
        at, inside = score_tile(row, present, number * COLUMNS, row_stride, stride, width, UNIT, COLUMNS)
        z = tl.load(negatives + at, inside, other=-float("inf")).to(tl.float32)
        if KIND == "logistic":
            total += tl.sum(softplus(z), 1)
        else:
            violation = (z - positive) + tl.cast(margin, tl.float32)
            total += tl.sum(tl.where(inside & ~(violation < 0.0), violation, 0.0), 1)
            active = (violation >= 0.0).to(tl.int32)
            count += tl.sum(active, 1)
            if bits is not None:
                packed = tl.sum(tl.reshape(active, (ROWS, COLUMNS // 8, 8)) << tl.arange(0, 8)[None, None, :], 2)
                at, inside = byte_tile(row, present, number * COLUMNS, width, COLUMNS)
                tl.store(bits + at, packed.to(tl.uint8), inside)
    out = partials + tl.cast(tokens, tl.int64) * split + row
    tl.store(out, total, present)
    tl.store(out + tl.cast(tokens, tl.int64) * splits, count.to(tl.float32), present)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["grad_output"])
def score_gradients(
    out,
    grad_positives,
    source,
    rows,
    grad_output,
    divisor,
    tokens,
    width,
    row_stride,
    stride,
    KIND: tl.constexpr,
    PER_ROW: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Grid: (row blocks x column blocks,). `source` is the scores or the hinges' bits, and `out` is contiguous."""
    column_blocks = tl.cdiv(width, COLUMNS)
    first = tl.program_id(0) % column_blocks * COLUMNS
    row = (tl.program_id(0) // column_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present, field = row < tokens, tl.cast(tokens, tl.int64)
    if KIND == "hinge":
        at, inside = byte_tile(row, present, first, width, COLUMNS)
        packed = tl.load(source + at, inside, other=0).to(tl.int32)
        slopes = tl.reshape((packed[:, :, None] >> tl.arange(0, 8)[None, None, :]) & 1, (ROWS, COLUMNS)).to(tl.float32)
    else:
        at, inside = score_tile(row, present, first, row_stride, stride, width, UNIT, COLUMNS)
        z = tl.load(source + at, inside, other=0.0).to(tl.float32)
        if KIND == "logistic":
            slopes = sigmoid(z)
        else:
            slopes = exp(z - tl.load(rows + SHIFT * field + row, present, other=0.0)[:, None])
    factor = (tl.load(grad_output + row, present, other=0.0) if PER_ROW else tl.load(grad_output)) / tl.load(divisor)
    rate = tl.load(rows + RATE * field + row, present, other=0.0) * factor
    at, inside = score_tile(row, present, first, width, 1, width, UNIT, COLUMNS)
    tl.store(out + at, slopes * rate[:, None], inside)
    if first == 0:
        tl.store(grad_positives + row, tl.load(rows + TARGET_GRADIENT * field + row, present) * factor, present)
