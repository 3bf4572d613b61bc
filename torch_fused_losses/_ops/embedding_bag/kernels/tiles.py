"""Where a program's tile lies, and a binary search."""

import triton
import triton.language as tl

# Of two axes that are not contiguous, Triton 3.6 spreads the first over the threads, and later versions the second.
STRIPE_AXIS = tl.constexpr(1 if triton.__version__.startswith("3.6") else 0)


@triton.jit
def aligned(size, ALIGN: tl.constexpr):
    """The same number, in a form that shows the compiler its alignment."""
    return size // ALIGN * ALIGN


@triton.jit
def place(width, ALIGN: tl.constexpr, STRIPES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows, its columns, and which of the columns exist.

    All rows take one block of columns before the next, so that what they share of it stays in the cache.
    """
    programs = tl.num_programs(0) // tl.cdiv(width, STRIPES * COLUMNS)
    rows = tl.program_id(0) % programs * ROWS + tl.expand_dims(tl.arange(0, ROWS)[:, None], STRIPE_AXIS)
    stripes = tl.program_id(0) // programs * STRIPES + tl.expand_dims(tl.arange(0, STRIPES)[:, None], 1 - STRIPE_AXIS)
    columns = tl.max_contiguous(stripes * COLUMNS + tl.arange(0, COLUMNS)[None, None, :], [1, 1, ALIGN])
    return rows, columns, columns < aligned(width, ALIGN)


@triton.jit
def element(rows, columns, row_stride, stride, ALIGN: tl.constexpr):
    return rows.to(tl.int64) * aligned(row_stride, ALIGN) + columns.to(tl.int64) * stride


@triton.jit
def load_aligned(at, ALIGN: tl.constexpr):
    """A multiple of `ALIGN`, which is 1, 2 or 4. Two shifts show the compiler that, for less than a division."""
    return tl.load(at) >> ALIGN // 2 << ALIGN // 2


@triton.jit
def search(ascending, count, wanted):
    """The last place that holds no more than each wanted value, or else 0. In range even if the order is wrong."""
    found = tl.zeros(wanted.shape, tl.int32)
    if count > 1:  # Inductor makes a count of 1 a constant, and Triton 3.6 crashes on a loop that never runs
        candidates = tl.cast(count, tl.int32)
        while candidates > 1:
            half = candidates // 2
            found = tl.where(tl.load(ascending + found + half) <= wanted, found + half, found)
            candidates -= half
    return found
