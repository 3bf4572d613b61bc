"""A weight's gradient that is summed in 16 bits, and a backward whose sums do not all fit the workspace."""

import pytest
import reference
import torch
from cases import OPTIONS, arguments, loss
from reference import assert_matches, relative_error, results

import torch_fused_losses as tfl
from benchmarks.errors import trained_like


@pytest.fixture
def force(monkeypatch, any_chunk_pays):
    """A function that sets the plan of the forward pass, with chunks of one tile."""
    from torch_fused_losses._ops.linear.kernels import forward_gradients, memory_plans, targets_apart

    def force(weight_sum, frequent=20):
        plan = weight_sum and memory_plans.ChunkPlan(128, 128, weight_sum)
        monkeypatch.setattr(forward_gradients, "chunk_plan", lambda *_: plan)
        monkeypatch.setattr(targets_apart, "FREQUENT_CLASSES", frequent)

    return force


@pytest.mark.parametrize("options", ["mean", "smoothing", "z-loss", "normalizer", "padding", "capped temperatures"])
def test_targets_apart(kernel_device, force, options):
    force("targets apart")
    made = arguments(kernel_device, torch.bfloat16, (700,), 150, 24, bias=True, ignored=0.1, **OPTIONS[options])
    made["target"][::3] = 7
    assert_matches(loss, made)


@pytest.mark.parametrize("weight_sum", ["narrow", None])
def test_the_other_sums(kernel_device, force, weight_sum):
    force(weight_sum)
    assert_matches(loss, arguments(kernel_device, torch.bfloat16, (380,), 150, 24, bias=True, **OPTIONS["softcap"]))


@pytest.mark.parametrize(
    ("ignored", "frequent"), [(0.7, 20), (1, 20), (0, 1024)], ids=["few live", "none", "all frequent"]
)
def test_targets_apart_at_the_edges(kernel_device, force, ignored, frequent):
    force("targets apart", frequent)
    made = arguments(kernel_device, torch.bfloat16, (520,), 150, 24, ignored=ignored, reduction="sum")
    made["input"] = made["input"].detach().T.contiguous().T
    assert_matches(loss, made)


def test_a_chip_without_descriptors_adds_in_16_bits(kernel_device, force, monkeypatch):
    from torch_fused_losses._runtime import chips

    monkeypatch.setattr(chips, "chip_of", lambda _: chips.Chip(3, 99 * 1024, has_tma=False))
    force("targets apart")
    assert_matches(loss, arguments(kernel_device, torch.bfloat16, (520,), 150, 24, ignored=0))


def test_a_sampled_head_has_no_targets_to_keep_apart(kernel_device, force):
    force("targets apart")
    operands = [torch.randn(rows, 16, device=kernel_device).bfloat16().requires_grad_() for rows in (520, 520, 90)]
    ours, exact = (
        torch.autograd.grad(tfl.sampled_softmax_loss(*[each.to(dtype) for each in operands]), operands[2])[0]
        for dtype in (torch.bfloat16, torch.float64)
    )
    assert relative_error(ours, exact.double()) < 2**-7


def test_both_steps_are_needed_on_rows_like_a_trained_models(kernel_device, force):
    tokens, classes = (6144, 8192) if kernel_device == "cuda" else (2048, 256)
    hidden, weight, target = trained_like(tokens, 32, classes, kernel_device)
    made = {"input": hidden, "linear_weight": weight.requires_grad_(), "target": target}
    exact, errors = results(reference.loss, made, dtype=torch.float64)["linear_weight"], {}
    for name, plan in {"both": ("targets apart", 64), "first": ("targets apart", 1), "neither": ("narrow",)}.items():
        force(*plan)
        errors[name] = relative_error(results(loss, made)["linear_weight"], exact)
    eager = relative_error(results(reference.loss, made)["linear_weight"], exact)
    assert errors["both"] < min(2 * eager, errors["first"], errors["neither"])


@pytest.mark.parametrize(
    "options", [{"reduction": "none", "bias": True}, OPTIONS["everything"]], ids=["per token", "everything"]
)
def test_the_inputs_sums_may_borrow_the_weights_gradient(kernel_device, monkeypatch, options):
    from torch_fused_losses._ops.linear.kernels import backward_passes, memory_plans

    def plan(sizes, workspace_bytes, grad_input, *_):
        return memory_plans.RecomputePlan(128, 512, 128, 256, 2, (sizes.classes - 256) * grad_input)

    monkeypatch.setattr(backward_passes, "recompute_plan", plan)
    assert_matches(
        loss, arguments(kernel_device, torch.bfloat16, (140,), 790, 64, ignored=0.05, workspace_bytes=1, **options)
    )


def test_results_repeat_and_backward_can_run_twice(kernel_device, force):
    force("targets apart")
    made = arguments(kernel_device, torch.bfloat16, (520,), 150, 24, ignored=0)
    operands, upstream = (made["input"], made["linear_weight"]), torch.tensor(0.3, device=kernel_device)
    value = loss(**made)
    runs = [torch.autograd.grad(value, operands, upstream, retain_graph=again) for again in (True, False)]
    runs += [torch.autograd.grad(loss(**made), operands, upstream) for _ in range(3 if kernel_device == "cuda" else 0)]
    assert all(all(map(torch.equal, runs[0], other)) for other in runs[1:])


@pytest.mark.parametrize(
    "options", [{"reduction": "none"}, OPTIONS["everything"], {"ids": (3,)}], ids=["per token", "everything", "ids"]
)
@pytest.mark.parametrize(("classes", "summed", "frozen"), [(256, 1, False), (256, 1, True), (512, 0, False)])
def test_input_gradients_whose_sums_do_not_all_fit(kernel_device, monkeypatch, options, classes, summed, frozen):
    from torch_fused_losses._ops.linear.kernels import backward_passes, memory_plans

    plan = memory_plans.RecomputePlan(128, classes, 128, 128, summed)
    monkeypatch.setattr(backward_passes, "recompute_plan", lambda *_: plan)
    made = arguments(kernel_device, torch.bfloat16, (300,), 301, 24, ignored=0.05, workspace_bytes=1, **options)
    made["linear_weight"].requires_grad_(not frozen)
    assert_matches(loss, made)
