"""The plans fit the chips. This is a quick selection from `fit.py`, which tries every plan and each Triton."""

import itertools
import json
import typing

import fit
import pytest
from absent_gpu import SHARED_KIB, chip, run_script

from torch_fused_losses._ops.linear.kernels import plans

# For each chip, the calls that come closest to its limits.
TIGHTEST = {
    90: "bf16 aligned head of 1600, no options$",
    100: "(bf16 aligned head of 512|fp32 aligned head of 64), smoothing",
    120: "(bf16|tf32) aligned head of 64, probabilities",
}


def _tilings(capability):
    cases = itertools.product([(2, False), (4, False), (4, True)], range(64, 8193, 64), typing.get_args(plans.Epilogue))
    return [plans.matmul_tilings(chip(capability), size, *rest, tf32) for (size, tf32), *rest in cases]


@pytest.mark.parametrize("capability", TIGHTEST, ids="sm_{}".format)
def test_the_largest_products_fit(capability):
    lines = run_script("fit.py", "--json", "--chips", capability, "--calls", TIGHTEST[capability]).splitlines()
    needs = [*map(json.loads, lines)]
    assert {need["kernel"] for need in needs} >= {"logit_statistics", "input_gradient", "weight_gradient"}
    assert [fault for need in needs for fault in fit.excesses(need)] == []
    for need in needs:
        assert need["shared"] > 2**14 and (need["columns"] > 0) == chip(capability).has_tensor_memory, need


@pytest.mark.parametrize(
    ("change", "excess"),
    [
        ({}, None),
        ({"shared": 232449}, "232449 bytes of shared memory of 232448"),
        ({"columns": 800}, "800 columns of tensor memory of 512"),
        ({"threads": 2048}, "2048 threads of 1024"),
        ({"resident": 2, "shared": 115712, "columns": 256}, None),
        ({"resident": 2, "shared": 115713, "columns": 256}, "232450 bytes of shared memory of 232448"),
        ({"resident": 2, "shared": 0}, "1024 columns of tensor memory of 512"),
    ],
)
def test_the_sweep_notices_each_limit(change, excess):
    full = {"kernel": "", "call": "", "shared": 232448, "room": 232448, "columns": 512, "threads": 1024, "resident": 1}
    assert [fault.partition("needs ")[2] for fault in fit.excesses(full | change)] == ([excess] if excess else [])


@pytest.mark.parametrize("capability", sorted(SHARED_KIB.keys() - fit.CHIPS), ids="sm_{}".format)
def test_a_chip_outside_the_sweep_has_the_plans_of_one_inside(capability):
    sibling = {86: 89, 87: 80, 103: 100, 110: 100, 121: 120}[capability]
    assert _tilings(capability) == _tilings(sibling) and SHARED_KIB[capability] >= SHARED_KIB[sibling]


def test_blackwell_has_no_paired_programs_and_no_wide_gradients():
    """They fit only from Triton 3.9 on, so a compile with that one would not notice them."""
    assert {tiling.resident for three in _tilings(100) for tiling in three} == {1}
    assert max(tiling.columns for three in _tilings(100) for tiling in (three.input, three.weight)) == 128
