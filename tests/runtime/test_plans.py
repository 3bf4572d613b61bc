"""Launch plans, swept over shapes that no other test could afford to run."""

import itertools
import json
from functools import partial

import fit
import pytest
from absent_gpu import SHARED_KIB, chip, run_script
from expecttest import assert_expected_inline

from torch_fused_losses._ops.common.kernels import plans as row_plans
from torch_fused_losses._ops.common.spec import TILE_ROWS
from torch_fused_losses._ops.linear.kernels import memory_plans, plans

CHIPS = [chip(89)._replace(multiprocessors=128), chip(80)._replace(multiprocessors=108), chip(90), chip(100)]
TOKENS = [1, 127, 128, 129, 4097, 16384, 2**20]
CLASSES = [1, 2, 255, 257, 1000, 50257, 262144]


@pytest.mark.parametrize("chip", CHIPS)
def test_row_plans_leave_no_split_without_a_tile(chip):
    for tokens, classes, adjacent in itertools.product(TOKENS, CLASSES, [False, True]):
        tiling = row_plans.row_tiling(classes, adjacent)
        splits = row_plans.row_splits(row_plans.cdiv(tokens, tiling.rows), classes, tiling, chip)
        assert 1 <= splits <= row_plans.cdiv(classes, tiling.columns)
        assert TILE_ROWS % row_plans.objective_tiling(splits)[0] == 0


@pytest.mark.parametrize("chip", CHIPS)
def test_recomputed_blocks_fit_the_workspace(chip):
    calls = itertools.product(TOKENS, CLASSES, [1, 64, 768, 8192], [2, 4], [2**24, 2**27, 2**30])
    for tokens, classes, hidden, itemsize, workspace in calls:
        tilings = plans.matmul_tilings(chip, itemsize, hidden, "usual")
        sizes = memory_plans.Sizes(tokens, hidden, classes, itemsize, tilings, chip)
        plan = memory_plans.recompute_plan(sizes, workspace, True, True, tokens * hidden * itemsize)
        assert plan.tokens % 128 == 0 and plan.classes % 256 == 0
        assert 0 < plan.tokens * plan.classes * itemsize <= workspace + plan.goes_by_token * 2**25
        assert plan.sum_rows >= plan.tokens


ahead_of_time = partial(run_script, "ahead_of_time.py")


def test_torch_compile_sees_kernels_write_only_their_outputs():
    """It would copy any other argument, or skip the CUDA graph."""
    assert_expected_inline(
        ahead_of_time("writes"),
        """\
pick_likeliest: gaps gathered_ids gathered_logits targets
row_statistics: partials target_logits
row_objective: argmax block_sums losses rows
grad_coefficient_rows: entropy_rates grad_scale out
grad_coefficient_entries: entries
row_gradient: out probability_gradient scale_partials
store_entries: out
gathered_dots: out
reduce_blocks: divisor value
scaled_copy: out
pool_pieces: piece_facts piece_values piece_winners
pool_bags: counts out out_winners
locate_lookups: factors keys owners
clear_other_rows: out
sum_runs: edge_keys edge_sums out
lookup_dots: out
locate_maxima: keys owners places
softmax_rows: out partials
softmax_gradients: out partials unscaled
sum_negatives: bits partials
ranking_objective: block_sums rows
score_gradients: grad_positives out
mark_members: ids places
""",
    )


def test_the_caller_compiles_only_what_the_pool_cannot():
    assert_expected_inline(
        ahead_of_time("threads"),
        """\
none: pool pool
compiles fail in the pool: caller caller
the pool is closed: caller caller
""",
    )


def test_a_first_call_precompiles_all_that_any_token_count_needs():
    lines = ahead_of_time("counts").splitlines()
    assert lines and [line for line in lines if not line.endswith("then none")] == []


@pytest.mark.parametrize("capability", [80, 89, 90, 100], ids="sm_{}".format)
def test_the_kernels_compile_and_fit_the_chip(capability):
    pytest.importorskip("triton")
    from torch_fused_losses._ops.embedding_bag.kernels.tiles import STRIPE_AXIS

    # sm_89 differs from sm_80 only in the matmuls' tiles.
    calls = ["gradients in forward", "float32", "reverse KL"] if capability == 89 else []
    kernels = [json.loads(line) for line in ahead_of_time(capability, *calls).splitlines()]
    matmuls = {"logit_statistics", "logit_gradients", "input_gradient", "weight_gradient", "centred_logits"}
    streaming = matmuls | {"compare_logits", "row_statistics", "row_gradient", "gathered_dots", "saved_logit_gradients"}
    streaming |= {
        "pool_pieces",
        "pool_bags",
        "sum_runs",
        "lookup_dots",
        "lookup_gradients",
        "shrink_rows",
        "pool_members",
    }
    streaming |= {"softmax_rows", "softmax_gradients", "sum_negatives", "score_gradients"}
    assert {kernel["kernel"] for kernel in kernels} >= (matmuls if calls else streaming)
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024, kernel
        assert (kernel["tensor_memory_columns"] or 0) <= fit.TENSOR_MEMORY_COLUMNS, kernel
        assert kernel["tensor_cores"] == (kernel["kernel"] in matmuls), kernel
        if kernel["kernel"] in streaming and kernel["call"] not in ("odd hidden size", "scores of one", "bags of one"):
            has_16_bits = kernel["call"] in ("weighted bags", "16-bit tables", "support")
            is_narrow = has_16_bits and kernel["narrow_vector_loads"]  # four elements
            reads_bits = (kernel["call"], kernel["kernel"]) == ("hinges", "score_gradients")
            # Without descriptors, TF32 operands are transposed, and odd classes masked, an element at a time.
            transposes = kernel["call"] == "TF32" and capability < 90 and kernel["kernel"].endswith("_gradient")
            assert kernel["vector_loads"] or is_narrow or reads_bits or transposes, kernel
        if kernel["kernel"] == "sum_runs":
            assert kernel["most_carried"] == 1, "Triton 3.8 fails at random on a loop that carries its indices"
        if kernel["kernel"] in ("pool_bags", "sum_runs") and kernel["call"] == "bags with an optimizer":
            assert {threads[STRIPE_AXIS.value] for threads in kernel["threads"]} == {"1"}, "a thread holds its stripes"
