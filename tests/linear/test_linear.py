"""What is particular to the fused output layer: chunks, frozen and tied weights, autocast and statistics."""

import itertools

import pytest
import reference
import torch
import torch.nn.functional as F
from cases import OPTIONS, arguments, loss
from helpers import Recorder
from reference import assert_as_accurate, assert_matches, relative_error, results

import torch_fused_losses as tfl
from torch_fused_losses._ops.linear import schedule
from torch_fused_losses._runtime import runner


@pytest.mark.parametrize("options", ["smoothing", "softcap"])
def test_gradients_in_forward_in_chunks(device, any_chunk_pays, options):
    made = arguments(device, torch.bfloat16, (520,), hidden=32, bias=True, workspace_bytes=90000, **OPTIONS[options])
    made["target"][128:256] = -100
    assert_matches(loss, made)


@pytest.mark.parametrize("options", ["padding", "softcap", "sample weights"])
@pytest.mark.parametrize("tokens", [1, 130])
def test_few_tokens_leave_the_weights_matmul_to_backward(kernel_device, tokens, options):
    made = arguments(kernel_device, torch.bfloat16, (tokens,), hidden=256, bias=True, ignored=0, **OPTIONS[options])
    made["target"][1::3] = -100
    with Recorder() as recorder:
        first = results(loss, made)
    assert "_multiply_factors" in [op.__name__.removesuffix(".default") for op, _ in recorder.calls]
    assert_matches(loss, made)
    value = loss(**made)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(value, made["linear_weight"], retain_graph=True)
        assert torch.equal(gradient, first["linear_weight"])


@pytest.mark.parametrize("options", ["padding", "softcap", "sample weights"])
def test_the_fallback_runs_a_graph_that_was_traced_for_factors(monkeypatch, options):
    monkeypatch.setattr(schedule, "_has_few_tokens", lambda *_: True)
    assert_matches(loss, arguments("cpu", torch.bfloat16, (130,), hidden=256, bias=True, **OPTIONS[options]))


def test_few_tokens_that_are_all_ignored(kernel_device):
    found = results(loss, arguments(kernel_device, torch.bfloat16, hidden=128, ignored=1))
    assert found["output"].isnan() and not found["input"].any() and not found["linear_weight"].any()


@pytest.mark.parametrize(("reduction", "workspace_bytes"), [("mean", 2**30), ("mean", 2**20), ("none", 2**30)])
@pytest.mark.parametrize("ignored", [0.1, 0.99])
def test_a_small_weights_gradient_is_split_over_the_tokens(kernel_device, reduction, workspace_bytes, ignored):
    from torch_fused_losses._ops.linear.kernels import plans
    from torch_fused_losses._runtime import chips

    chip = chips.chip_of(torch.device(kernel_device))
    assert plans.weight_splits(4608 * 2, 16, 3, plans.matmul_tilings(chip, 2, 16, "usual").weight, chip) > 1
    options = {"reduction": reduction, "workspace_bytes": workspace_bytes, "ignored": ignored, "bias": True}
    assert_matches(
        loss, arguments(kernel_device, torch.bfloat16, (16000 if reduction == "mean" else 9000,), 3, 16, **options)
    )


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none"}, {"label_smoothing": 0.9}, {"ids": (3,)}, {"group": True}], ids=",".join
)
def test_tf32_is_rounded_and_not_truncated(kernel_device, kernel_rank, any_chunk_pays, allow_tf32, options):
    """Truncating one operand would shrink a gradient by 3.5e-4."""
    options = {"group": kernel_rank} if "group" in options else options | {"workspace_bytes": 200000}
    made = arguments(kernel_device, rows=(270,), hidden=40, bias=True, **options)
    exact = results(reference.loss, made, dtype=torch.float64)
    allow_tf32()
    for name, value in results(loss, made).items():
        assert relative_error(value, exact[name]) < 2**-10, name
        assert abs((value * exact[name]).sum() / exact[name].square().sum() - 1) < 1e-4, name


def test_few_tokens_pass_opcheck(kernel_device):
    operands = [*arguments(kernel_device, torch.bfloat16, (20,), 50, 128).values()]
    torch.library.opcheck(torch.ops.fused_losses.linear_cross_entropy.default, operands)


def test_few_tokens_whose_count_depends_on_data(kernel_device, monkeypatch):
    monkeypatch.setattr(runner, "on_kernel_device", lambda _: True)  # also when traced, as on a GPU

    def of_some(input, linear_weight, target):
        some = (target >= 10).nonzero()[:, 0]
        return tfl.linear_cross_entropy(input[some], linear_weight, target[some])

    made = arguments(kernel_device, torch.bfloat16, (64,), 50, 128)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(of_some, fullgraph=True, backend="eager")(**made), of_some(**made))


def test_a_loss_of_hundreds_in_one_chunk_of_many(device, any_chunk_pays):
    made = arguments(device, torch.bfloat16, (400,), hidden=32, ignored=0, workspace_bytes=90000)
    made["input"].detach()[200] *= 64
    assert_matches(loss, made)


@pytest.mark.parametrize("options", ["none", "everything", "weighted probabilities"])
def test_recomputing_in_blocks_of_tokens_and_classes(device, options):
    assert_matches(
        loss, arguments(device, torch.bfloat16, (270,), 601, 32, bias=True, workspace_bytes=1, **OPTIONS[options])
    )


@pytest.mark.parametrize(("hidden", "width"), [(136, 5001), (512, 301), (1600, 301), (129, 301)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_each_tiling(device, hidden, width, reduction):
    assert_matches(loss, arguments(device, torch.bfloat16, (70,), width, hidden, reduction=reduction))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_chip_without_descriptors(kernel_device, any_chunk_pays, monkeypatch, reduction):
    from torch_fused_losses._runtime import chips

    monkeypatch.setattr(chips, "chip_of", lambda _: chips.Chip(3, 99 * 1024, has_tma=False))
    made = arguments(kernel_device, torch.bfloat16, (270,), hidden=48, reduction=reduction, workspace_bytes=90000)
    assert_matches(loss, made)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_errors_do_not_grow_with_the_chunk_count(device, any_chunk_pays, reduction):
    tokens, width = (8193, 8704) if device == "cuda" else (1537, 256)
    made = arguments(device, torch.bfloat16, (tokens,), width, 64, ignored=0, reduction=reduction)
    exact = results(reference.linear_cross_entropy, made, dtype=torch.float64)
    one, many = (results(loss, made | {"workspace_bytes": size}) for size in (2**30, 300 * width))
    for name in ("input", "linear_weight"):
        assert relative_error(many[name], exact[name]) < 1.1 * relative_error(one[name], exact[name])


def test_a_wide_sum_is_narrowed_in_place(kernel_device):
    from torch_fused_losses._ops.linear.kernels.gradient_sums import _WideSum

    values = torch.randn(20001, 3, device=kernel_device)
    total = _WideSum(torch.empty_like(values, dtype=torch.bfloat16))
    total.top.copy_(values[: total.top_rows])
    total.bottom.copy_(values[total.top_rows :])
    total.finish()
    assert torch.equal(total.out, values.bfloat16())


@pytest.mark.parametrize("learned", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_any_operands_frozen(device, learned, reduction):
    made = arguments(device, torch.bfloat16, hidden=32, bias=True, reduction=reduction)
    for name, flag in zip(("input", "linear_weight", "linear_bias"), learned, strict=True):
        made[name].requires_grad_(flag)
    assert_matches(loss, made)


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"ids": (3,)}], ids=",".join)
def test_a_float32_bias_is_not_rounded(device, options):
    """Rounding it to bfloat16 would lose all that it says."""
    made = arguments(device, torch.bfloat16, hidden=32, **options)
    made["linear_bias"] = (1000 + torch.randn(301, device=device)).requires_grad_()
    ours, exact = results(loss, made), results(reference.loss, made, dtype=torch.float64)
    assert ours["linear_bias"].dtype == torch.float32
    assert all(relative_error(ours[name], exact[name]) < 2**-6 for name in exact)


def test_tied_weights(device):
    table = torch.randn(11, 8, device=device, requires_grad=True)
    tokens, target = torch.randint(11, (2, 20), device=device)
    (expected,) = torch.autograd.grad(F.cross_entropy(F.linear(table[tokens], table), target), table)
    calls = []
    table.register_hook(calls.append)
    table.grad = torch.ones_like(table)
    tfl.linear_cross_entropy(table[tokens], table, target).backward()
    torch.testing.assert_close(table.grad, expected + 1)
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_autocast_with_float32_weights(device, dtype, bias):
    made = arguments(device, hidden=32, bias=bias)

    def autocast(function):
        return torch.autocast(device, dtype)(function)

    exact = results(reference.linear_cross_entropy, made, dtype=torch.float64)
    ours, eager = results(autocast(loss), made), results(autocast(reference.linear_cross_entropy), made)
    for name in exact:
        assert ours[name].dtype == torch.float32
        assert_as_accurate(name, ours[name], eager[name], exact[name], dtype)
    assert relative_error(ours["input"], exact["input"]) > 1e-5, "the products ran in float32"


def test_float16_gradients_are_scaled_before_they_are_rounded(device):
    # Unscaled, each logit's gradient is 2**-27, which float16 cannot hold.
    tokens, width = (4096, 32768) if device == "cuda" else (128, 256)
    weight = torch.zeros(width, 16, device=device, requires_grad=True)
    target = torch.zeros(tokens, dtype=torch.int64, device=device)
    with torch.autocast(device, torch.float16):
        value = tfl.linear_cross_entropy(torch.full((tokens, 16), 0.5, device=device), weight, target)
    torch.amp.GradScaler(device, 2.0**16).scale(value * (tokens * width / 2**27)).backward()
    torch.testing.assert_close(weight.grad[1:], torch.full_like(weight[1:], 0.5 * tokens * 2**-11))


def test_float16_overflow_reaches_the_scaler(device):
    made = arguments(device, hidden=32)
    weight, scaler = made["linear_weight"], torch.amp.GradScaler(device, 2.0**30)
    before = weight.clone()
    with torch.autocast(device, torch.float16):
        value = loss(**made)
    scaler.scale(value).backward()
    scaler.step(torch.optim.SGD([weight], lr=1))
    scaler.update()
    assert torch.equal(weight, before)
    assert scaler.get_scale() == 2.0**29


@pytest.mark.gpu
def test_float32_follows_the_tf32_setting(allow_tf32):
    made = arguments("cuda", rows=(256,), width=1024, hidden=256)
    exact = results(reference.linear_cross_entropy, made, dtype=torch.float64)["input"]
    assert relative_error(results(loss, made)["input"], exact) < 1e-6
    allow_tf32()
    ours, eager = (results(function, made)["input"] for function in (loss, reference.linear_cross_entropy))
    assert 1e-5 < relative_error(ours, exact) < 2 * relative_error(eager, exact)


@pytest.mark.parametrize("options", ["mean", "softcap", "everything", "probabilities"])
def test_statistics(device, options):
    made = arguments(device, rows=(3, 11), hidden=32, bias=True, **OPTIONS[options])
    assert_matches(lambda **made: tfl.linear_cross_entropy_with_stats(**made, entropy=True, argmax=True)[0], made)
    _, stats = tfl.linear_cross_entropy_with_stats(**made, entropy=True, argmax=True)
    logits = F.linear(*(made[name].double() for name in ("input", "linear_weight", "linear_bias")))
    z = reference.transformed(logits, made.get("logit_scale", 1), made.get("softcap"), made.get("vocab_size"))
    target, log_probs = made["target"], z.log_softmax(-1)
    live = True if target.is_floating_point() else target != -100
    expected = tfl.TokenStats(
        None
        if target.is_floating_point()
        else (live * log_probs.gather(-1, target.clamp(min=0)[..., None])[..., 0]).float(),
        (live * z.logsumexp(-1)).float(),
        (live * -(log_probs.exp() * log_probs).sum(-1)).float(),
        live * z.argmax(-1),
    )
    torch.testing.assert_close(stats, expected)
    assert not any(field.requires_grad for field in stats if field is not None)


def test_statistics_that_are_not_asked_for(device):
    _, stats = tfl.linear_cross_entropy_with_stats(**arguments(device, torch.bfloat16, hidden=32))
    assert stats.entropy is None and stats.argmax is None


@pytest.mark.parametrize("learning", [False, True])
def test_the_lowest_id_wins_a_tie(device, learning):
    bias = torch.full((600,), -20.0, device=device)
    bias[[40, 41, 500]] = 1
    zeros = torch.zeros(600, 32, device=device, requires_grad=learning)
    target = torch.tensor([0, 40, 41, 500], device=device)
    _, stats = tfl.linear_cross_entropy_with_stats(
        zeros[:4], zeros, target, linear_bias=bias, entropy=True, argmax=True
    )
    assert stats.argmax.tolist() == [40] * 4
    assert stats.entropy.tolist() == pytest.approx([1.0986] * 4, abs=1e-4)
