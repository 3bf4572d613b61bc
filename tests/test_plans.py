"""Launch plans, swept over shapes that no other test could afford to run."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_fused_losses._kernels import plans

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
CHIPS = [plans.Chip(128, 99 * 1024, False), plans.Chip(108, 163 * 1024, False), plans.Chip(132, 227 * 1024, True)]
TOKENS = [1, 127, 128, 129, 4097, 16384, 2**20]
CLASSES = [1, 2, 255, 257, 1000, 50257, 262144]


@pytest.mark.parametrize("chip", CHIPS)
def test_row_plans_leave_no_split_without_a_tile(chip):
    for tokens, classes, adjacent in itertools.product(TOKENS, CLASSES, [False, True]):
        tiling = plans.row_tiling(classes, adjacent)
        splits = plans.row_splits(plans.cdiv(tokens, tiling.rows), classes, tiling, chip)
        assert 1 <= splits <= plans.cdiv(classes, tiling.columns)
        assert plans.TILE_ROWS % plans.objective_tiling(splits)[0] == 0


@pytest.mark.parametrize("chip", CHIPS)
def test_recomputed_blocks_fit_the_workspace(chip):
    sizes = itertools.product(TOKENS, CLASSES, [1, 64, 768, 8192], [2, 4], [2**24, 2**27, 2**30])
    for tokens, classes, hidden, itemsize, workspace in sizes:
        tilings = plans.gemm_tilings(chip, itemsize, hidden, False)
        plan = plans.recompute_plan(tokens, hidden, classes, itemsize, workspace, tilings, chip)
        assert plan.tokens % 128 == 0 and plan.classes % 256 == 0
        assert 0 < plan.tokens * plan.classes * itemsize <= workspace
        assert plan.sum_rows >= plan.tokens


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU compiles the kernels for itself")
@pytest.mark.parametrize("capability", SHARED_KIB, ids="sm_{}".format)
def test_the_kernels_compile_and_fit_the_chip(capability):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        Path(__file__).with_name("ahead_of_time.py"),
        str(capability),
        str(SHARED_KIB[capability]),
    ]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    products = {"logit_statistics", "logit_gradients", "input_gradient", "weight_gradient"}
    streaming = products | {"row_statistics", "row_gradient", "chosen_products"}
    assert {kernel["kernel"] for kernel in kernels} >= streaming
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024, kernel
        assert kernel["tensor_cores"] == (kernel["kernel"] in products), kernel
        if kernel["kernel"] in streaming and kernel["call"] != "odd hidden size":
            assert kernel["vector_loads"], kernel
