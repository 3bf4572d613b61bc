"""Probabilities of zero, masked tokens, and what a call leaves alone."""

import subprocess
import sys

import pytest
import torch
from distilling import BETAS, arguments, assert_matches, formula
from helpers import each_mode, traced
from reference import results

import torch_fused_losses as tfl
from torch_fused_losses._runtime.launch_cache import CALLS_BEFORE_RECORDING

each_beta = pytest.mark.parametrize("beta", BETAS.values(), ids=BETAS)
each_schedule = pytest.mark.parametrize("reduction", ["mean", "none"])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def ruling_out(made, *biases, value=-torch.inf):
    """Whole tiles of classes, and some single ones."""
    for name in biases:
        made[name].detach()[:290], made[name].detach()[300::7] = value, value
    return made


@each_dtype
@pytest.mark.parametrize(
    ("beta", "biases"),
    [
        *[(beta, ("linear_bias", "teacher_bias")) for beta in BETAS.values()],
        *[(beta, ("teacher_bias",)) for beta in (0.0, 0.3)],
        *[(beta, ("linear_bias",)) for beta in (1.0, 0.3)],
    ],
    ids=str,
)
@pytest.mark.parametrize("value", [-torch.inf, -1e30])
def test_classes_that_a_model_rules_out(device, dtype, beta, biases, value):
    found = assert_matches(ruling_out(arguments(device, dtype, width=400, beta=beta, bias=True), *biases, value=value))
    assert all(each.isfinite().all() for each in found.values())


@each_dtype
@pytest.mark.parametrize(("beta", "bias"), [(0.0, "linear_bias"), (1.0, "teacher_bias")])
def test_a_kl_divergence_that_is_truly_infinite(device, dtype, beta, bias):
    made = ruling_out(arguments(device, dtype, width=400, beta=beta, bias=True), bias)
    assert tfl.linear_divergence(**made) == formula(**made) == torch.inf


@each_dtype
@pytest.mark.parametrize(("beta", "bias"), [(0.0, "linear_bias"), (1.0, "teacher_bias")])
@pytest.mark.parametrize("value", [-6e4, -1e5, -1e9])
def test_a_finite_mask_keeps_a_kl_divergence_finite(device, dtype, beta, bias, value):
    made = ruling_out(arguments(device, dtype, width=400, beta=beta, bias=True), bias, value=value)
    assert all(each.isfinite().all() for each in assert_matches(made).values())


@each_beta
@each_dtype
def test_probabilities_that_underflow(device, dtype, beta):
    """Nearly every row is certain of one class, so the gradients rest on the few that are not."""
    made = arguments(device, dtype, beta=beta, logit_scale=100.0, teacher_logit_scale=100.0)
    found = assert_matches(made, any_size=True)
    assert all(each.isfinite().all() for each in found.values())


@each_beta
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["input", "teacher_input"])
def test_a_bad_hidden_state_spoils_its_own_token(device, beta, name, value):
    made = arguments(device, torch.bfloat16, (5,), beta=beta, reduction="none", masked=None)
    made[name].detach()[2, 3] = value
    found, is_bad = results(tfl.linear_divergence, made), torch.arange(5, device=device) == 2
    assert torch.equal(found["output"].isnan(), is_bad) and torch.equal(found["input"].isnan().any(1), is_bad)


@each_beta
@each_schedule
def test_masked_tokens_may_hold_anything(device, beta, reduction):
    options = {"temperature": "by token", "sample_weight": True, "logit_scale": "learned", "bias": True}
    made = arguments(device, beta=beta, reduction=reduction, **options)
    expected = results(tfl.linear_divergence, made)
    for name in ("input", "teacher_input", "temperature", "sample_weight"):
        made[name].detach()[~made["mask"]] = torch.nan
    torch.testing.assert_close(results(tfl.linear_divergence, made), expected, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [(5,), (0,), (2, 0)], ids=str)
@pytest.mark.parametrize(("reduction", "value"), [("mean", torch.nan), ("sum", 0.0), ("none", 0.0)])
def test_no_token_is_kept(device, rows, reduction, value):
    found = results(tfl.linear_divergence, arguments(device, rows=rows, masked=1, reduction=reduction, bias=True))
    output = found.pop("output")
    torch.testing.assert_close(
        output, torch.full(rows if reduction == "none" else (), value).to(output), equal_nan=True
    )
    assert not any(each.any() for each in found.values())


def test_one_token_without_a_token_dimension(device):
    assert assert_matches(arguments(device, rows=(), masked=0, reduction="none"))["output"].shape == ()


def test_a_teacher_that_is_only_a_bias(device):
    made = arguments(device, bias=True)
    assert_matches(made | {name: made[name][:, :0] for name in ("teacher_input", "teacher_weight")})


def test_a_learned_scale_of_zero(device):
    made = arguments(device, bias=True, logit_scale="learned")
    made["logit_scale"].detach().zero_()
    assert assert_matches(made)["logit_scale"] != 0


def test_a_learned_scales_gradient_may_exceed_float16(device):
    made = arguments(device, torch.float16, bias=True, logit_scale="learned", normalizer=2.0**-10)
    assert assert_matches(made | {"sample_weight": torch.full((37,), 2.0, device=device)})["logit_scale"].isfinite()
    assert results(tfl.linear_divergence, made)["logit_scale"] > torch.finfo(torch.float16).max


def test_a_learned_scale_beside_classes_that_are_ruled_out(device):
    made = arguments(device, width=400, bias=True, logit_scale="learned")
    expected = results(formula, ruling_out(made, "linear_bias", "teacher_bias", value=-1e4))
    torch.testing.assert_close(
        results(tfl.linear_divergence, ruling_out(made, "linear_bias", "teacher_bias")), expected
    )


@each_schedule
def test_the_teacher_gets_no_gradient(device, reduction):
    made = arguments(device, bias=True, reduction=reduction, teacher_logit_scale=torch.tensor(0.9, device=device))
    teachers = [each.requires_grad_() for name, each in made.items() if name.startswith("teacher")]
    tfl.linear_divergence(**made).sum().backward()
    assert made["input"].grad.any() and [each.grad for each in teachers] == [None] * 4


@each_schedule
def test_a_teacher_that_ran_in_inference_mode(device, reduction):
    made = arguments(device, rows=(3, 4), reduction=reduction, sample_weight=True, logit_scale="learned")
    with torch.inference_mode():
        theirs = {name: made[name].clone() for name in ("teacher_input", "mask")}
    tfl.linear_divergence(**made | theirs).sum().backward()
    assert torch.equal(made["input"].grad, results(tfl.linear_divergence, made)["input"])


@each_mode
@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("name", ["teacher_weight", "teacher_bias", "teacher_input"])
def test_a_teacher_that_changes_before_backward(name, through_data, compiled):
    """As a moving average does, or a CUDA graph's next replay. Only a backward that multiplies again needs it."""
    made = arguments("cpu", bias=True)
    expected = results(tfl.linear_divergence, made)["input"]
    reduced, by_token = (traced(tfl.linear_divergence, compiled)(**made, reduction=each) for each in ("mean", "none"))
    (made[name].data if through_data else made[name]).mul_(0.5)
    assert torch.equal(torch.autograd.grad(reduced, made["input"])[0], expected)
    with pytest.raises(RuntimeError, match=r"update the teacher after backward|modified by an inplace operation"):
        by_token.sum().backward()


@each_schedule
def test_backward_twice_replays_and_unchanged_inputs(device, reduction):
    made = arguments(device, torch.bfloat16, beta=0.5, bias=True, sample_weight=True, reduction=reduction)
    tensors = {name: each for name, each in made.items() if torch.is_tensor(each)}
    before, learned = {name: each.clone() for name, each in tensors.items()}, [made["input"], made["linear_weight"]]
    found = []
    for _ in range(CALLS_BEFORE_RECORDING + 2):
        value = tfl.linear_divergence(**made).mul_(3).sum()
        found += [(value, torch.autograd.grad(value, learned, retain_graph=keep)) for keep in (True, False)]
    torch.testing.assert_close(found, [found[0]] * len(found), rtol=0, atol=0)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)


def test_a_replay_follows_the_precision_of_a_float32_teacher(kernel_device, allow_tf32):
    made = arguments(kernel_device, torch.bfloat16, teacher_dtype=torch.float32, reduction="none")
    *_, replayed = (tfl.linear_divergence(**made) for _ in range(CALLS_BEFORE_RECORDING + 2))
    allow_tf32()
    assert not torch.equal(tfl.linear_divergence(**made), replayed)


CHANGED_TEACHER_SCRIPT = """
import torch, torch_fused_losses as tfl
x, w, teacher_x, teacher_w = torch.randn(4, 8, 16, device="cuda")
values = tfl.linear_divergence(x, w.requires_grad_(), teacher_x, teacher_w, reduction="none")
teacher_w.data += 1
values.sum().backward()
print(w.grad.sum().item())
"""


@pytest.mark.gpu
def test_a_teacher_changed_behind_autograd_trips_a_device_assert():
    finished = subprocess.run([sys.executable, "-c", CHANGED_TEACHER_SCRIPT], capture_output=True, text=True)
    assert finished.returncode != 0 and "update the teacher after backward" in finished.stdout + finished.stderr
