"""`linear_divergence` against float64, with each option and in each schedule."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from distilling import BETAS, OPTIONS, arguments, assert_matches, formula
from helpers import each_mode, traced
from layouts import SAME_VALUES, laid_out
from reference import assert_as_accurate, relative_error, results

import torch_fused_losses as tfl
from torch_fused_losses._runtime import launch, launch_cache
from torch_fused_losses.functional._divergence import divergence_with_entropy

each_beta = pytest.mark.parametrize("beta", BETAS.values(), ids=BETAS)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@each_beta
@pytest.mark.parametrize("options", OPTIONS)
def test_each_option(device, options, beta):
    assert_matches(arguments(device, rows=(3, 7), beta=beta, **OPTIONS[options]))


def test_the_kl_divergences_are_those_of_pytorch():
    made = arguments("cpu", torch.float64, masked=None)
    student = F.linear(made["input"], made["linear_weight"]).log_softmax(1)
    teacher = F.linear(made["teacher_input"], made["teacher_weight"]).log_softmax(1)
    for beta, (approximate, true) in ((0, (student, teacher)), (1, (teacher, student))):
        expected = F.kl_div(approximate, true, reduction="batchmean", log_target=True)
        torch.testing.assert_close(tfl.linear_divergence(**made, beta=beta), expected, rtol=1e-13, atol=0)


@each_beta
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes(device, dtype, beta):
    assert_matches(arguments(device, dtype, beta=beta, bias=True, **OPTIONS["caps"]))


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str)
def test_a_teacher_of_another_dtype(device, dtypes):
    student, teacher = dtypes
    assert_matches(arguments(device, student, teacher_dtype=teacher, beta=0.5))


@pytest.mark.parametrize("beta", [1e-4, 1 - 1e-4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_mixture_that_is_nearly_one_model(device, dtype, beta):
    assert_matches(arguments(device, dtype, beta=beta))


@each_beta
@each_dtype
@pytest.mark.parametrize("sharpness", [0.05, 1, 6], ids=["flat", "usual", "confident"])
def test_a_student_close_to_its_teacher(device, dtype, beta, sharpness):
    distance = 1e-4 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    made = arguments(device, dtype, (64,), beta=beta, distance=distance, reduction="sum")
    # The sum is scaled up, as a loss scaler would for float16.
    assert_matches(made | {"temperature": 1 / sharpness, "sample_weight": torch.full((64,), 256.0, device=device)})


@each_beta
def test_a_tiny_float32_divergence_keeps_its_digits(device, beta):
    """The unfused formula's result is rounding noise here."""
    made = arguments(device, beta=beta, distance=1e-4, reduction="none", masked=None)
    exact = results(formula, made, dtype=torch.float64)["output"]
    assert relative_error(tfl.linear_divergence(**made), exact) < 0.01 < relative_error(formula(**made), exact)


@each_beta
@each_dtype
def test_equal_models_give_exactly_zero(device, dtype, beta):
    found = results(tfl.linear_divergence, arguments(device, dtype, beta=beta, distance=0, bias=True))
    assert not any(tensor.any() for tensor in found.values())


@each_beta
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_peaked_rows_with_a_common_mean(device, dtype, beta):
    made = arguments(device, dtype, (200,), 700, beta=beta, distance=0.2)
    with torch.no_grad():
        for hidden, weight in (("input", "linear_weight"), ("teacher_input", "teacher_weight")):
            made[hidden][:, :2], made[weight][:, 1] = 8, -10
            made[weight][:, 0] = -1.5 / 8 * torch.arange(1, 701).log()
    ours, rare = assert_matches(made), slice(350, None)
    eager, exact = results(formula, made), results(formula, made, dtype=torch.float64)
    found = results(tfl.linear_divergence, made), eager, exact
    assert_as_accurate("rare rows", *[each["linear_weight"][rare] for each in found], dtype)
    assert ours["linear_weight"][rare].all(1).any()


# Sizes and a workspace that lead to each way of cutting the work.
SCHEDULES = {
    "chunks of whole rows": {"rows": (300,), "width": 700, "workspace_bytes": 2**20},
    "blocks of classes": {"rows": (300,), "width": 700, "workspace_bytes": 2**12},
    "recomputed": {"rows": (300,), "width": 700, "reduction": "none"},
    "recomputed in pieces": {"rows": (700,), "width": 600, "reduction": "none", "workspace_bytes": 2**20},
    "rows of several splits": {"rows": (5,), "width": 8300},
    "odd sizes": {"rows": (129,), "width": 257, "hidden": 33, "teacher_hidden": 71},
    "one class": {"width": 1},
}


@pytest.mark.parametrize("beta", [0.0, 0.5])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule(device, schedule, beta):
    options = SCHEDULES[schedule] | {"temperature": "by token", "bias": True, "masked": 0.1}
    assert_matches(arguments(device, torch.bfloat16, beta=beta, **options))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", [["input"], ["linear_weight"], ["linear_weight", "linear_bias"]], ids=",".join)
def test_frozen_operands(device, frozen, reduction):
    made = arguments(device, beta=1.0, bias=True, reduction=reduction, sample_weight=True)
    assert not set(frozen) & assert_matches(made | {name: made[name].detach() for name in frozen}).keys()


@pytest.mark.parametrize("layout", SAME_VALUES)
def test_any_layout(device, layout):
    made = arguments(device, torch.bfloat16, beta=0.5, bias=True, sample_weight=True)
    assert_matches({name: laid_out(each, layout) if torch.is_tensor(each) else each for name, each in made.items()})


def test_tf32(kernel_device, allow_tf32):
    made = arguments(kernel_device, rows=(150,), beta=0.5, workspace_bytes=2**19)
    exact = results(formula, made, dtype=torch.float64)
    allow_tf32()
    for reduction in ("sum", "none"):
        found = results(lambda r=reduction, **made: tfl.linear_divergence(**made, reduction=r).sum(), made)
        for name in exact:
            assert 1e-7 < relative_error(found[name] / made["mask"].sum(), exact[name]) < 2e-3


def test_autocast_casts_both_heads(device):
    made = arguments(device, bias=True)
    with torch.autocast(device, torch.bfloat16):
        found = results(tfl.linear_divergence, made)
    expected = results(tfl.linear_divergence, made, dtype=torch.bfloat16)
    torch.testing.assert_close(found, {name: each.float() for name, each in expected.items()}, rtol=0, atol=0)


def test_float16_gradients_follow_the_loss_scale(device):
    made = arguments(device, torch.float16, width=3000, normalizer=2.0**20)
    scale = torch.tensor(2.0**24, device=device)
    found = [results(f, made, scale, dtype) for f, dtype in ((tfl.linear_divergence, None), (formula, torch.float64))]
    assert relative_error(*[each["linear_weight"] for each in found]) < 2e-3


@pytest.mark.parametrize("workspace_bytes", [2**12, 2**30])
@each_beta
@each_mode
def test_the_students_entropy(device, beta, workspace_bytes, compiled):
    made = arguments(device, rows=(3, 5), beta=beta, temperature=0.7, workspace_bytes=workspace_bytes)
    value, entropy = traced(divergence_with_entropy, compiled)(**made)
    probabilities = (F.linear(made["input"], made["linear_weight"]).double() / 0.7).softmax(-1)
    torch.testing.assert_close(entropy, (torch.special.entr(probabilities).sum(-1) * made["mask"]).float())
    assert torch.equal(value, tfl.linear_divergence(**made)) and not entropy.requires_grad


@pytest.mark.parametrize(
    ("options", "frozen", "matmuls"),
    [
        ({}, False, 4),
        ({"beta": 0.5}, False, 4),
        ({"reduction": "none"}, True, 3),
        ({"reduction": "none"}, False, 6),
        ({"dtype": torch.float16}, False, 6),
    ],
    ids=str,
)
def test_how_many_matmuls_a_step_takes(kernel_device, monkeypatch, options, frozen, matmuls):
    monkeypatch.setattr(launch_cache, "precompile_op", lambda *_: None)
    made, launched = arguments(kernel_device, **options), Counter()
    made["linear_weight"].requires_grad_(not frozen)
    with (
        torch.autograd.set_multithreading_enabled(False),
        launch.launching_through(lambda kernel: launched.update([kernel.__name__]) or kernel),
    ):
        results(tfl.linear_divergence, made)
    assert launched["centred_logits"] + launched["input_gradient"] + launched["weight_gradient"] == matmuls
