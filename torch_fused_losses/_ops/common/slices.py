"""Cutting tensors of any rank into chunks of whole rows."""

import itertools
import math
from collections.abc import Iterator, Sequence

_ELEMENTS = 2**21


def row_slices(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Indices for all but the last dimension. Each selects a bounded number of elements, or else one row."""
    steps = [max(1, _ELEMENTS // max(1, math.prod(shape[d + 1 :]))) for d in range(len(shape) - 1)]
    ranges = (
        [slice(first, first + step) for first in range(0, size, step)] for size, step in zip(shape, steps, strict=False)
    )
    return itertools.product(*ranges)
