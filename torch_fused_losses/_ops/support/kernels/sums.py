"""The head's gradients as an embedding bag: the weight is the table, a token a bag, and `grad_raw` the bags' weights.

The input's gradient is that bag's forward, and the weight's is its backward with the hidden states as the upstream
gradient. That backward cuts the sorted ids into equal slices, so a class in every support costs no more than any other.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...embedding_bag.kernels import lookups, plans, runs
from ...embedding_bag.kernels.pooling import add_lookups, empty_pool
from ...embedding_bag.kernels.tiles import element, place
from ...embedding_bag.spec import NO_ROW, Bags, RowGradients
from ..spec import DotArgs
from .members import EMPTY


@triton.jit(do_not_specialize=["tokens", "classes"])
def pool_members(
    linear_weight,
    ids,
    grad_raw,
    out,
    tokens,
    slots,
    classes,
    width,
    row_stride,
    stride,
    ALIGN: tl.constexpr,
    STRIPES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
):
    """The bag's walk. These bags are equally long, so they need no pieces, and an empty slot is no error."""
    token, columns, inside = place(width, ALIGN, STRIPES, ROWS, COLUMNS)
    present, layout = token < tokens, (classes, row_stride, stride, EMPTY)
    start = tl.where(present, token, 0) * slots
    end, pool = tl.where(present, start + slots, 0), empty_pool(token, columns, False)
    pool = add_lookups(pool, linear_weight, ids, grad_raw, layout, start, end, columns, inside, False, ALIGN, STEPS)
    tl.store(out + element(token, columns, width, 1, ALIGN), pool[0], present & inside)


def sum_by_token(dots: DotArgs, grad_raw: Tensor, out: Tensor) -> None:
    weight, (tokens, slots) = dots.head.linear_weight, dots.ids.shape
    tiling, width = plans.walk_tiling(weight), weight.shape[1]
    launch(
        pool_members,
        tiling.programs(tokens, width),
        linear_weight=weight,
        ids=dots.ids,
        grad_raw=grad_raw,
        out=out,
        tokens=tokens,
        slots=slots,
        classes=dots.classes,
        width=width,
        row_stride=weight.stride(0),
        stride=weight.stride(1),
        **tiling.arguments(),
    )


def sum_by_class(dots: DotArgs, grad_raw: Tensor, grad_weight: Tensor | None, grad_bias: Tensor | None) -> None:
    hidden, (tokens, slots) = dots.head.input, dots.ids.shape
    offsets = torch.arange(0, tokens * slots, slots, dtype=torch.int32, device=hidden.device)
    bags = Bags(dots.ids.view(-1), offsets, grad_raw.view(-1), "sum", has_end=False, padding=NO_ROW, by_frequency=False)
    entries = runs.sort_lookups(RowGradients(hidden, lookups.locate(hidden, dots.classes, bags, None), None, False))
    if grad_weight is not None:
        runs.clear_unused_rows(entries, bags.lookups, grad_weight)
        step = plans.columns_within(dots.workspace_bytes)
        for first in range(0, hidden.shape[1], step):
            columns = slice(first, first + step)
            runs.sum_levels(entries._replace(source=hidden[:, columns]), bags.lookups, grad_weight[:, columns], None)
    if grad_bias is not None:
        ones = hidden.new_ones((tokens, 1))
        runs.sum_levels(entries._replace(source=ones), bags.lookups, grad_bias.zero_()[:, None], None)
