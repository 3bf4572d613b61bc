"""How a kernel finds its rows of logits in memory.

Logits are (outer, inner, width) with any strides. Where classes are adjacent, a row is read as a body of aligned
vectors and, if rows are ragged, up to seven elements at each end.
"""

import triton
import triton.language as tl


@triton.jit
def locate_rows(block, inner, ROWS: tl.constexpr):
    """A program's rows, which share one outer index: that index, their inner ones, and their flat ones."""
    blocks = tl.cdiv(inner, ROWS)
    outer = (block // blocks).to(tl.int64)
    index = (block % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return outer, index, outer * inner + index


@triton.jit
def row_body(base, length, LAYOUT: tl.constexpr):
    """The offset, first column and length of each row's body, in forms that show the compiler their alignment."""
    start = base
    lead = tl.zeros(base.shape, tl.int32)
    body = lead + tl.cast(length, tl.int32)
    if LAYOUT != "strided":
        start = (base + 7) // 8 * 8
        if LAYOUT == "ragged":
            lead = tl.minimum((start - base).to(tl.int32), body)
        body = (body - lead) // 8 * 8
    return start, lead, body


@triton.jit
def tile_count(length, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr):
    """Enough for the longest body, and one even if there is none."""
    return tl.cdiv(length if LAYOUT == "strided" else tl.maximum(length // 8 * 8, 1), COLUMNS)


@triton.jit
def row_ends(lead, body, length):
    """The columns before and after the body, and which of them exist."""
    lane = tl.arange(0, 16)[None, :]
    columns = tl.where(lane < 8, lane, (lead + body)[:, None] + lane - 8)
    return columns, tl.where(lane < 8, lane < lead[:, None], columns < length)
