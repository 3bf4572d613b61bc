"""Moving the live tokens to the front and their gradients back, with the count known only to the device."""

import triton
import triton.language as tl

from ...common.kernels.tiles import as_operand, load_ids
from ...common.kernels.transform import apply_transform
from .matmul import TILE, live_rows


@triton.jit(do_not_specialize=["tokens"])
def partition_tokens(ids, order, count, zero, one, tokens, ignore_index, BLOCK: tl.constexpr):
    """`order` lists the live tokens in their order, then the ignored ones. Each program counts all before its own.

    It also fills two constants, which spares them launches of their own.
    """
    share = tl.cdiv(tl.cdiv(tokens, BLOCK), tl.num_programs(0)) * BLOCK
    start, counts = tl.program_id(0) * share, tl.zeros((BLOCK,), tl.int32)
    for first in range(0, tl.minimum(start, tokens), BLOCK):
        token = first + tl.arange(0, BLOCK)
        counts += load_ids(ids, token, token < tokens, ignore_index, 0)[1].to(tl.int32)
    live_before = tl.sum(counts)
    for first in range(start, tl.minimum(start + share, tokens), BLOCK):
        token = first + tl.arange(0, BLOCK)
        present = token < tokens
        _, live = load_ids(ids, token, present, ignore_index, 0)
        rank = live_before + tl.cumsum(live.to(tl.int32), 0)
        tl.store(order + tl.where(live, rank - 1, tokens - 1 - (token - rank)), token, present)
        live_before += tl.sum(live.to(tl.int32))
    tl.store(count, live_before, tl.program_id(0) == tl.num_programs(0) - 1)
    tl.store(zero, 0, tl.program_id(0) == 0)
    tl.store(one, 1.0, tl.program_id(0) == 0)


@triton.jit(do_not_specialize=["first"])
def gather_tokens(
    source,
    linear_weight,
    linear_bias,
    ids,
    positives,
    transform,
    inverse_temperature,
    order,
    count,
    hidden,
    targets,
    target_logits,
    shifts,
    first,
    source_row_stride,
    source_stride,
    weight_row_stride,
    weight_stride,
    hidden_stride,
    width,
    classes,
    ignore_index,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Copy the live tokens' hidden states and targets from position `first` on, and take their targets' logits.

    The rest of the last tile becomes zero, with an infinite logit so that its exponentials are zero too.
    """
    live_count = tl.load(count)
    if first + tl.program_id(0) * ROWS < tl.cdiv(live_count, TILE) * TILE:
        local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        position = first + local
        live = position < live_count
        token = tl.load(order + position, live, other=0).to(tl.int64)
        target, _ = load_ids(ids, token, live, ignore_index, classes)
        tl.store(targets + position, target)
        products = tl.zeros((ROWS, COLUMNS), tl.float32)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)[None, :]
            inside, wide = columns < width, columns.to(tl.int64)
            x = tl.load(
                source + token[:, None] * source_row_stride + wide * source_stride, inside & live[:, None], other=0.0
            )
            tl.store(hidden + local[:, None] * hidden_stride + columns, as_operand(x, PRECISION), inside)
            if target_logits is not None:
                at = linear_weight + target.to(tl.int64)[:, None] * weight_row_stride + wide * weight_stride
                products += x.to(tl.float32) * tl.load(at, inside & (target >= 0)[:, None], other=0.0).to(tl.float32)
        if target_logits is not None:
            raw = tl.sum(products, 1)
            if linear_bias is not None:
                raw += tl.load(linear_bias + target, target >= 0, other=0.0).to(tl.float32)
            inverse = None if inverse_temperature is None else tl.load(inverse_temperature + token, live, other=1.0)
            z = apply_transform(raw, transform, inverse, source.dtype.element_ty == tl.float32)
            if positives is not None:  # a sampled head's target is none of its classes
                z = tl.load(positives + position, live, other=0.0)
            tl.store(target_logits + position, tl.where(live, z, float("inf")))
            tl.store(shifts + position, tl.where(live, z, float("inf")))


@triton.jit(do_not_specialize=["first", "tokens", "sum_row"])
def scatter_gradient(
    sums,
    split_count,
    factors,
    order,
    count,
    out,
    first,
    capacity,
    tokens,
    sum_row,
    sum_stride,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Add up a chunk's splits, scale each row, and write it to its token; ignored tokens get zeros."""
    rows = live_rows(count, first, capacity)
    local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, present, inside = local < rows, first + local < tokens, columns < width
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for split in range(tl.load(split_count)):
        row = sum_row + split * tl.cdiv(rows, TILE) * TILE + local
        total += tl.load(sums + row * sum_stride + columns, live & inside, other=0.0)
    if factors is not None:
        total *= tl.load(factors + first + local, live, other=0.0)
    token = tl.load(order + first + local, present, other=0).to(tl.int64)
    tl.store(out + token * width + columns, total, present & inside)
