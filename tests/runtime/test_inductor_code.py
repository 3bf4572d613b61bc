"""Inductor's code for each inlined op launches our kernels, and they compile from it. See `inductor_code.py`."""

import json

from absent_gpu import run_script

# The kernels of forward, those that backward adds, and the ops that stay opaque.
EXPECTED = {
    "logits": ("row_statistics row_objective", "row_gradient", ""),
    "overwritten logits": ("row_statistics row_objective reduce_blocks", "row_gradient", ""),
    "statistics": (
        "pick_likeliest row_statistics row_objective",
        "grad_coefficient_rows grad_coefficient_entries row_gradient store_entries",
        "",
    ),
    "head": ("", "", "_linear_cross_entropy"),
    # Inductor's own kernel would scale these in place, and could race.
    "narrow head": ("", "", "_linear_cross_entropy _rescale_"),
    "head of any width": ("", "", "_linear_cross_entropy _rescale_"),
    "narrow weight": ("", "", "_linear_cross_entropy _rescale_"),
    "head of few tokens": ("", "", "_linear_cross_entropy _rescale_ _multiply_factors"),
    "head of no tokens": ("", "", "_linear_cross_entropy"),
    "sampled": ("", "scaled_copy", "_sampled_softmax"),
    "statistics of a head": (
        "gathered_dots pick_likeliest",
        "grad_coefficient_rows grad_coefficient_entries",
        "_linear_token_stats _linear_cross_entropy_backward",
    ),
    "support": (
        "mark_members",
        "",
        "_support_dots _support_normalise _support_normalise_backward _support_dots_backward",
    ),
    "support of logits": (
        "mark_members",
        "",
        "_support_columns _support_normalise _support_normalise_backward _support_columns_backward",
    ),
    "bags": ("pool_pieces pool_bags", "locate_lookups clear_other_rows sum_runs lookup_dots", ""),
    "maxima of bags": ("pool_pieces pool_bags", "locate_maxima clear_other_rows sum_runs", ""),
    "softmax": ("softmax_rows", "softmax_gradients", ""),
    "ranking": ("sum_negatives ranking_objective reduce_blocks", "score_gradients", ""),
}


def test_inductor_generates_code_for_each_inlined_op():
    found = json.loads(run_script("inductor_code.py"))
    steps = found["steps"]
    assert steps.keys() == EXPECTED.keys()
    assert {op for step in steps.values() for op in step["inlined"]} == set(found["inlinable"])
    for name, step in steps.items():
        forward, backward = step["forward"], step["backward"]
        of_forward, of_backward, opaque = (set(names.split()) for names in EXPECTED[name])
        # The partitioner may move a kernel that needs no upstream gradient to forward.
        assert {*forward["launches"], *backward["launches"]} == of_forward | of_backward, name
        assert of_forward <= set(forward["launches"]) and bool(of_backward) == bool(
            of_backward & set(backward["launches"])
        ), name
        assert {*forward["calls"], *backward["calls"]} == opaque, name
