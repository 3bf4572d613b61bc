"""The softmax's launch plan, at every row length."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

from torch_fused_losses._ops.common.kernels.plans import cdiv
from torch_fused_losses._ops.softmax.kernels.layout import layout_of
from torch_fused_losses._ops.softmax.kernels.plans import MOST_SPLITS, launch_plan, shares
from torch_fused_losses._runtime.chips import Chip

CHIP = Chip(132, 227 * 1024, True)
ROWS = [(0, 1), (1, 1), (8, 1), (133, 1), (2**20, 1), (2, 1000), (33, 7), (4096, 3)]  # in a run, and runs
KINDS = list(itertools.product([2, 4], [True, False], [False, True]))  # itemsize, adjacent, backward


def check(length, run, runs, itemsize, adjacent, backward):
    plan = rows, columns, warps, held, row_blocks, splits = launch_plan(
        length, run, runs, itemsize, adjacent, backward, CHIP
    )
    facts = length, run, runs, itemsize, adjacent, backward, plan
    assert rows.bit_count() == columns.bit_count() == warps.bit_count() == 1 and warps <= 32, facts
    assert row_blocks >= max(1, runs * cdiv(run, rows)) and 1 <= splits <= MOST_SPLITS, facts
    assert rows * columns <= 64 * 32 * warps, facts  # what a thread's registers hold
    assert held == (length <= columns) and columns < 2 * max(length, 1), facts
    # Each thread of each warp has a whole vector of real elements, in every split.
    assert warps == 1 or 32 * 8 * warps <= rows * min(length, columns), facts
    assert splits == 1 or (splits * columns <= length and row_blocks <= CHIP.multiprocessors), facts


def test_every_length(monkeypatch):
    """The other arguments take turns, and all of them are tried near each size at which a plan can change."""
    monkeypatch.setattr("torch.sym_max", max)  # the same on ints, and much quicker
    monkeypatch.setattr("torch.sym_min", min)
    others = [(*rows, *kind) for rows in ROWS for kind in KINDS]
    for length, rest in zip(range(2**20 + 1), itertools.cycle(others[1:])):
        check(length, *rest)
    edges = {times * 2**power + step for power in range(21) for times in (1, 3) for step in (-1, 0, 1)}
    for length, rest in itertools.product(edges, others):
        check(length, *rest)


def test_each_regime():
    def plan(length, rows):
        made = launch_plan(length, rows, 1, 2, True, False, CHIP)
        return made.rows > 1, made.held, made.splits > 1

    assert plan(128, 10**6) == (True, True, False)
    assert plan(4096, 10**5) == (False, True, False)
    assert plan(2**20, 1000) == (False, False, False)
    assert plan(2**20, 8) == (False, False, True)


def test_threads_keep_their_own_sums_only_where_the_operands_run_one_way():
    """Otherwise Triton 3.6 can sum across the wrong warps, which the interpreter would never show."""

    def threads(input):
        layout = layout_of(input.shape, 0, False, [input.stride(), input.contiguous().stride()])
        return shares(launch_plan(3000, 33, 1, 2, layout.adjacent, False, CHIP), layout)

    assert threads(torch.empty(3000, 33)) > 1
    assert threads(torch.empty(33, 3000).T) == 1


@pytest.mark.parametrize(
    ("length", "strides", "unit"),
    [(12, (12, 1), 4), (12, (14, 1), 2), (10, (16, 1), 2), (12, (13, 1), 1), (9, (12, 1), 1), (12, (24, 2), 1)],
)
def test_a_short_row_takes_the_widest_vector_that_all_operands_allow(length, strides, unit):
    dense = (length, 1)
    for operands in ([strides, dense, None], [dense, dense, strides]):
        assert layout_of((5, length), 1, False, operands).key_unit == unit
