"""Values derived by hand, for inputs on which similar libraries go wrong."""

import math

import pytest
import torch
from cases import arguments, loss
from helpers import assert_equals
from reference import assert_matches, relative_error, results

import torch_fused_losses as tfl

INF = math.inf
LN2 = math.log(2)


def through_identity_head(logits, target, **options):
    """The fused loss on exactly these logits: one-hot hidden states pick them out of the weight."""
    hidden = torch.eye(len(logits), 16, dtype=logits.dtype, device=logits.device)
    weight = torch.nn.functional.pad(logits.T, (0, 16 - len(logits)))
    return tfl.linear_cross_entropy(hidden, weight, target, **options)


def through_bias(logits, target, **options):
    """The fused loss on one row of logits, which may be infinite."""
    zeros = logits.new_zeros(logits.shape[1], 16)
    return tfl.linear_cross_entropy(zeros[:1], zeros, target, linear_bias=logits[0], **options)


def recomputed(form):
    return lambda *args, **options: form(*args, workspace_bytes=1, **options)


ONE_ROW_FORMS = {
    "logits": tfl.cross_entropy,
    "gradients in forward": through_bias,
    "recomputed": recomputed(through_bias),
}
FORMS = {
    **ONE_ROW_FORMS,
    "gradients in forward": through_identity_head,
    "recomputed": recomputed(through_identity_head),
}


def run(function, device, logits, target, dtype=torch.float32, **options):
    logits = torch.as_tensor(logits, dtype=dtype, device=device).requires_grad_()
    value = function(logits, torch.tensor(target, device=device), **options)
    value.sum().backward()
    return value.tolist(), logits.grad.float().cpu()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("reduction", "expected"), [("none", [0, 0]), ("sum", 0), ("mean", math.nan)])
def test_all_targets_ignored(device, form, reduction, expected):
    value, gradient = run(FORMS[form], device, torch.randn(2, 4), [-100, -100], reduction=reduction)
    assert value == pytest.approx(expected, nan_ok=True)
    assert not gradient.any()


@pytest.mark.parametrize("form", FORMS)
def test_all_targets_ignored_with_a_normalizer_of_zero(device, form):
    _, gradient = run(FORMS[form], device, torch.randn(2, 4), [-100, -100], normalizer=torch.tensor(0, device=device))
    assert not gradient.any()


@pytest.mark.parametrize("hidden", [None, 32])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_rows_may_hold_anything(device, hidden, reduction):
    made = arguments(device, hidden=hidden, reduction=reduction)
    clean = results(loss, made)
    made["input"].detach()[made["target"] == -100] = math.nan
    torch.testing.assert_close(results(loss, made), clean, rtol=0, atol=0)


@pytest.mark.parametrize("form", ONE_ROW_FORMS)
def test_minus_infinity(device, form):
    value, gradient = run(ONE_ROW_FORMS[form], device, [[0, -INF, 0]], [0])
    assert value == pytest.approx(LN2)
    assert_equals(gradient, [[-0.5, 0, 0.5]])
    value, gradient = run(ONE_ROW_FORMS[form], device, [[0, -INF, 0]], [1])
    assert value == INF
    assert_equals(gradient, [[0.5, -1, 0.5]])


@pytest.mark.parametrize("form", ["logits", "gradients in forward"])
def test_whole_tiles_of_minus_infinity(device, form):
    width = 100000 if form == "logits" or device == "cuda" else 2000
    logits = torch.full((1, width), -INF)
    logits[0, width // 2] = 3
    value, gradient = run(ONE_ROW_FORMS[form], device, logits, [width // 2])
    assert value == 0
    assert not gradient.any()


def test_a_row_of_minus_infinity_spoils_only_itself(device):
    value, gradient = run(tfl.cross_entropy, device, [[-INF, -INF], [0, 0]], [0, 0], reduction="none")
    assert value == pytest.approx([math.nan, LN2], nan_ok=True)
    assert gradient[0].isnan().all()
    assert_equals(gradient[1], [-0.5, 0.5])


@pytest.mark.parametrize("form", ONE_ROW_FORMS)
@pytest.mark.parametrize("poison", [math.nan, INF])
def test_nan_and_infinity_are_not_hidden(device, form, poison):
    value, gradient = run(ONE_ROW_FORMS[form], device, [[0, poison, 0]], [0])
    assert math.isnan(value)
    assert gradient.isnan().any()


@pytest.mark.parametrize("form", ONE_ROW_FORMS)
def test_huge_logits(device, form):
    value, gradient = run(ONE_ROW_FORMS[form], device, [[1e8, 1e8]], [0])
    assert value == pytest.approx(LN2)
    assert_equals(gradient, [[-0.5, 0.5]])
    value, gradient = run(ONE_ROW_FORMS[form], device, [[1.1, 2.3]], [1], logit_scale=1e14)
    assert value == 0
    assert not gradient.any()
    value, gradient = run(ONE_ROW_FORMS[form], device, [[60000, -60000]], [1], torch.float16)
    assert value == 120000
    assert_equals(gradient, [[1, -1]])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("margin", [8, 30])
def test_confident_predictions(device, form, margin):
    rest = 3 * math.exp(-margin)
    value, gradient = run(FORMS[form], device, [[0, 0, 0, margin]], [3], torch.bfloat16)
    assert value == pytest.approx(math.log1p(rest), rel=1e-4, abs=0)
    assert_equals(gradient, [[rest / 3 / (1 + rest)] * 3 + [-rest / (1 + rest)]], rtol=0.01)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("gap", [40, 48, 200])
def test_logits_far_above_the_targets(device, form, gap):
    logits = torch.zeros(2, 600)
    logits[0, [1, 599]] = gap
    value, gradient = run(FORMS[form], device, logits, [0, 0], torch.bfloat16, reduction="sum")
    assert value == pytest.approx(gap + LN2 + math.log(600))
    assert_equals(gradient[0, [0, 1, 599]], [-1, 0.5, 0.5], rtol=0.01)
    assert_equals(gradient[1, :2], [1 / 600 - 1, 1 / 600], rtol=0.01)


@pytest.mark.parametrize("form", FORMS)
def test_z_loss_that_cancels_the_softmax_term(device, form):
    # The log-sum-exp is -1, so the softmax's factor is 1 + 2 * 0.5 * -1.
    value, gradient = run(FORMS[form], device, [[-1, -200]], [1], z_loss=0.5)
    assert value == pytest.approx(199.5)
    torch.testing.assert_close(gradient, torch.tensor([[0.0, -1.0]]))


@pytest.mark.parametrize("form", FORMS)
def test_zero_weights(device, form):
    weights = {
        "weight": torch.tensor([0.0, 2.0], device=device),
        "sample_weight": torch.tensor([1, 0, 1], device=device),
    }
    value, gradient = run(FORMS[form], device, torch.zeros(3, 2), [0, 1, 1], **weights)
    assert value == pytest.approx(LN2)
    assert_equals(gradient, [[0, 0], [0, 0], [0.5, -0.5]])


def test_a_float16_mean_whose_sum_overflows(device):
    logits = torch.zeros(20000, 1000 if device == "cuda" else 32, dtype=torch.float16, device=device)
    value = tfl.cross_entropy(logits, torch.zeros(20000, dtype=torch.int64, device=device))
    assert value.item() == pytest.approx(math.log(logits.shape[1]))


@pytest.mark.parametrize("hidden", [None, 32])
@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_gradient_accumulation(device, hidden, kind):
    made = arguments(device, rows=(6,), hidden=hidden)
    made["target"] = torch.tensor([5, -100, -100, 1, 2, 3], device=device)

    def accumulated(input, target, **rest):
        parts = (slice(3), slice(3, 6))
        return sum(loss(input=input[part], target=target[part], normalizer=kind(4), **rest) for part in parts)

    assert_matches(accumulated, made)


def test_uneven_upstream_gradients(device):
    hidden, weight = torch.tensor([[1.0], [2.0]], device=device), torch.zeros(2, 1, device=device, requires_grad=True)
    losses = tfl.linear_cross_entropy(hidden, weight, torch.tensor([0, 1], device=device), reduction="none")
    losses.backward(torch.tensor([0.0, 3.0], device=device))
    assert_equals(weight.grad.cpu(), [[3], [-3]])


@pytest.mark.parametrize("hidden", [None, 8])
@pytest.mark.parametrize(("reduction", "expected"), [("none", []), ("sum", 0), ("mean", math.nan)])
def test_empty_batch(device, hidden, reduction, expected):
    found = results(loss, arguments(device, rows=(0,), hidden=hidden, bias=True, reduction=reduction))
    assert found.pop("output").tolist() == pytest.approx(expected, nan_ok=True)
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.parametrize("form", FORMS)
def test_one_class(device, form):
    value, gradient = run(FORMS[form], device, [[3.0], [-2.0]], [0, 0])
    assert value == 0
    assert not gradient.any()


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    logits = torch.zeros(16385, 131072, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    losses = tfl.cross_entropy(logits, torch.full((16385,), 7, device="cuda"), reduction="none", overwrite_input=True)
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    assert losses[-1].item() == pytest.approx(11.784, abs=1e-3)
    expected = torch.full((131072,), 2.0**-17, device="cuda", dtype=torch.float64)
    expected[7] -= 1
    assert relative_error(gradient[-1, 8:], expected[8:]) == 0
    assert gradient[-1, 7] == -1


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_workspace_past_two_to_the_31(reduction):
    hidden = torch.ones(16512, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = torch.zeros(131072, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    target = torch.zeros(16512, dtype=torch.int64, device="cuda")
    target[-1] = 7
    value = tfl.linear_cross_entropy(hidden, weight, target, reduction=reduction, workspace_bytes=2**33).sum()
    value.backward()
    assert value.item() / 16512 == pytest.approx(11.784, abs=1e-3)
    assert weight.grad[[7, -1], 0].tolist() == pytest.approx([16512 / 131072 - 1, 16512 / 131072], rel=0.01)
