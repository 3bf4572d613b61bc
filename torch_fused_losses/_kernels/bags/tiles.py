"""Where a program's tile lies, and which bag holds a lookup."""

import triton
import triton.language as tl


@triton.jit
def aligned(size, ALIGN: tl.constexpr):
    """The same number, in a form that shows the compiler its alignment."""
    return size // ALIGN * ALIGN


@triton.jit
def place(width, ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows, its columns, and which of the columns exist."""
    blocks = tl.cdiv(width, COLUMNS)
    rows = tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, columns < aligned(width, ALIGN)


@triton.jit
def element(rows, columns, row_stride, stride, ALIGN: tl.constexpr):
    return rows.to(tl.int64) * aligned(row_stride, ALIGN) + columns.to(tl.int64) * stride


@triton.jit
def find_bag(offsets, marks, position):
    """The last of the `marks` offsets that is not past each position. In range even if they are not sorted."""
    bag, candidates = tl.zeros(position.shape, tl.int32), tl.cast(marks, tl.int32)
    while candidates > 1:
        half = candidates // 2
        bag = tl.where(tl.load(offsets + bag + half) <= position, bag + half, bag)
        candidates -= half
    return bag
