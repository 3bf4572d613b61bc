"""The 8-bit kernels against their emulation and float64, with each option, layout and way of cutting the work."""

import pytest
import reference
import torch
from cases import OPTIONS
from eight_bits import PRECISIONS, WITH_FP8, assert_follows_the_recipe, changed, emulated, forced, small
from reference import relative_error, results

import torch_fused_losses as tfl
from torch_fused_losses._runtime import chips

pytestmark = pytest.mark.usefixtures("any_chunk_pays")
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


@pytest.fixture
def plans(kernel_device):
    from torch_fused_losses._ops.fp8.kernels import plans

    return plans


@pytest.mark.parametrize(("name", "precision"), [(name, PRECISIONS[i % 2]) for i, name in enumerate(WITH_FP8)])
def test_each_option(kernel_device, name, precision):
    """A common offset in both operands makes what is added back for the centres as large as what is rounded."""
    made = small(kernel_device, (100,), bias=True, **OPTIONS[name])
    changed(made, input=lambda x: x.add_(1), linear_weight=lambda w: w.add_(0.03))
    assert_follows_the_recipe(precision, made, allowed=0.06)  # a few classes have most of the probability


@each_precision
@pytest.mark.parametrize("trained", ["input", "linear_weight", "linear_bias"])
def test_one_trained_operand(kernel_device, precision, trained):
    made = small(
        kernel_device, (100,), bias=True, label_smoothing=0.3, reduction="none" if trained == "input" else "sum"
    )
    made = {name: each.detach() if name != trained and torch.is_tensor(each) else each for name, each in made.items()}
    ours, _ = assert_follows_the_recipe(precision, made)
    assert ours.keys() == {"output", trained}


@each_precision
def test_several_chunks_launches_and_parts(kernel_device, plans, monkeypatch, precision):
    """The last chunk has no live token."""
    monkeypatch.setattr(plans, "LONGEST_SUM", 128)
    monkeypatch.setattr(plans, "RESCALED_TOKENS", 128)
    monkeypatch.setattr(plans, "chunk_plan", lambda *_: plans.ChunkPlan(256, 512, "targets apart"))
    made = small(kernel_device, (600,), 400, 40, bias=True, ignored=0.3, temperature="by token", label_smoothing=0.1)
    assert_follows_the_recipe(precision, made)


@each_precision
def test_wide_tiles(kernel_device, precision):
    made = small(kernel_device, (40,), 300, 3200 if precision == "fp8" else 1600, softcap=5.0)
    assert_follows_the_recipe(precision, made)


@each_precision
def test_odd_sizes_and_strides(kernel_device, precision):
    made = small(kernel_device, (2, 33), 257, 67, bias=True)
    for name in ("input", "linear_weight"):
        made[name] = made[name].detach().mT.contiguous().mT.requires_grad_()
    assert_follows_the_recipe(precision, made | {"target": made["target"].int()})


def test_without_tensor_descriptors(kernel_device, monkeypatch):
    ada = chips.chip_of(torch.device(kernel_device))._replace(shared_bytes=99 * 1024, has_tma=False)
    monkeypatch.setattr(chips, "chip_of", lambda _: ada)
    assert_follows_the_recipe("fp8", small(kernel_device))


@each_precision
def test_statistics(device, precision):
    made = small(device, bias=True, entropy=True, argmax=True)
    _, stats = forced(precision, tfl.linear_cross_entropy_with_stats)(**made)
    _, emulation = emulated(precision, tfl.linear_cross_entropy_with_stats)(**made)
    x, w, b = (made[name].detach().double() for name in ("input", "linear_weight", "linear_bias"))
    exact = reference.token_stats(x, made["target"], w, linear_bias=b, entropy=True, argmax=True)
    for name in ("log_prob", "lse", "entropy"):
        assert relative_error(getattr(stats, name), getattr(exact, name)) < (0.02 if precision == "fp8" else 1e-5)
        assert relative_error(getattr(stats, name), getattr(emulation, name).double()) < 1e-3
    logits = x @ w.T + b
    missed = (logits.amax(1) - logits.gather(1, stats.argmax[:, None])[:, 0])[made["target"] >= 0]
    assert missed.max() <= (0.3 if precision == "fp8" else 0)


def test_a_tied_weight_under_autocast(device):
    table, ids = (torch.randn(301, 72, device=device) / 6).requires_grad_(), torch.randint(301, (101,), device=device)

    def step(function, **options):
        with torch.autocast(device, torch.bfloat16, **options):
            value = function(input=4 * table[ids[:-1]].roll(1, 1), linear_weight=table, target=ids[1:])
        return torch.autograd.grad(value, table)[0]

    ours, exact = step(forced("fp8")), step(reference.loss, enabled=False)
    assert ours.dtype == torch.float32 and 0.004 < relative_error(ours, exact.double()) < 0.03


def test_results_repeat_when_replayed_and_inputs_stay(kernel_device):
    made = small(kernel_device, (60,), 200, 24, bias=True, label_smoothing=0.1)
    before = {name: each.clone() for name, each in made.items() if torch.is_tensor(each)}
    first, other = results(forced("fp8"), made), small(kernel_device, (60,), 200, 24, bias=True, label_smoothing=0.1)
    for _ in range(2):  # the second is recorded
        results(forced("fp8"), other)
    torch.testing.assert_close(results(forced("fp8"), made), first, rtol=0, atol=0)
    torch.testing.assert_close({name: made[name] for name in before}, before, rtol=0, atol=0)


def test_backward_twice_and_under_a_loss_scale(device):
    made = small(device, (60,))
    value, operands = forced("fp8")(**made), (made["input"], made["linear_weight"])
    plain = torch.autograd.grad(value, operands, retain_graph=True)
    scaled = torch.autograd.grad(value * 2.0**40, operands)
    torch.testing.assert_close([each / 2.0**40 for each in scaled], list(plain), rtol=0, atol=0)
