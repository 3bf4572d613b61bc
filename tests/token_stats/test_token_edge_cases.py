"""Log-probs and entropy derived by hand, for inputs on which similar libraries go wrong."""

import math

import pytest
import torch
from cases import arguments, stats
from helpers import assert_equals

import torch_fused_losses as tfl

INF = math.inf
LN2 = math.log(2)


def through_bias(logits, index, **options):
    """The fused statistics of one row of logits, which may be infinite."""
    zeros = logits.new_zeros(logits.shape[1], 16)
    return tfl.linear_token_stats(zeros[:1], zeros, index, linear_bias=logits[0], **options)


each_form = pytest.mark.parametrize("form", [tfl.token_stats, through_bias], ids=["logits", "linear"])


def run(form, device, row, ids, dtype=torch.float32, **options):
    """One token's statistics, and a function from upstream gradients by name to the row's gradient."""
    logits = torch.as_tensor(row, dtype=dtype, device=device)[None].requires_grad_()
    found = form(logits, torch.tensor([ids], device=device), entropy=True, argmax=True, **options)

    def gradient(**upstream):
        total = sum((getattr(found, name) * torch.tensor(g, device=device)).sum() for name, g in upstream.items())
        return torch.autograd.grad(total, logits, retain_graph=True)[0][0].float().cpu()

    return tfl.TokenStats(*(field[0].tolist() for field in found)), gradient


@each_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tail_lanes(device, form, dtype):
    found, _ = run(form, device, [-20] * 1003, 1002, dtype)
    assert found == pytest.approx((-math.log(1003), math.log(1003) - 20, math.log(1003), 0))


@each_form
@pytest.mark.parametrize("temperature", [1, 0.7])
def test_the_entropy_gradient(device, form, temperature):
    # The probabilities are 1/4, 1/4 and 1/2.
    found, gradient = run(form, device, [0, 0, temperature * LN2], 0, logit_scale=1 / temperature)
    assert found == pytest.approx((-2 * LN2, 2 * LN2, 1.5 * LN2, 2))
    of_entropy, of_log_prob = torch.tensor([[LN2 / 8, LN2 / 8, -LN2 / 4], [0.75, -0.25, -0.5]]) / temperature
    assert_equals(gradient(entropy=1), of_entropy.tolist(), rtol=1e-5)
    assert_equals(gradient(log_prob=1), of_log_prob.tolist(), rtol=1e-5)
    assert_equals(gradient(log_prob=2, entropy=-3), (2 * of_log_prob - 3 * of_entropy).tolist(), rtol=1e-5)
    assert_equals(gradient(lse=temperature), [0.25, 0.25, 0.5], rtol=1e-5)


@pytest.mark.parametrize("hidden", [None, 32])
def test_the_order_of_two_calls_does_not_matter(device, hidden):
    made = arguments(device, torch.bfloat16, hidden=hidden, ids=())

    def in_order(*names):
        values = {name: getattr(stats(**made, entropy=name == "entropy"), name) for name in names}
        return {name: (value, *torch.autograd.grad(value.sum(), made["input"])) for name, value in values.items()}

    torch.testing.assert_close(in_order("log_prob", "entropy"), in_order("entropy", "log_prob"), rtol=0, atol=0)


@each_form
def test_repeated_and_masked_ids(device, form):
    found, gradient = run(form, device, [0, 0, LN2], [0, -100, 2, 0, 0])
    assert found.log_prob == pytest.approx([-2 * LN2, 0, -LN2, -2 * LN2, -2 * LN2])
    # Ids 0 and 2 get 1 + 2 + 4 and 1 of the total of 8.
    assert_equals(gradient(log_prob=[1, 100, 1, 2, 4]), [7 - 2, -2, 1 - 4])


@each_form
@pytest.mark.parametrize("mask", [-INF, torch.finfo(torch.float32).min])
def test_masked_classes_add_no_entropy(device, form, mask):
    row = torch.full((2100,), mask)
    row[[1500, 2099]] = 3
    found, gradient = run(form, device, row, [1500, 7])
    assert found.log_prob == pytest.approx([-LN2, mask])
    assert found[1:] == pytest.approx((3 + LN2, LN2, 1500))
    expected = torch.zeros(2100)
    expected[[7, 1500, 2099]] = torch.tensor([1, 0.5, -1.5])
    torch.testing.assert_close(gradient(log_prob=[2, 1], entropy=1e3), expected, rtol=0, atol=1e-4)


@each_form
def test_every_chosen_id_is_impossible(device, form):
    found, gradient = run(form, device, [-INF, 0, 0, -INF], [-100, 3, 0])
    assert found.log_prob == [0, -INF, -INF]
    assert found[1:] == pytest.approx((LN2, LN2, 1))
    assert_equals(gradient(log_prob=[1, 1, 1], entropy=1), [1, -1, -1, 1])


@each_form
@pytest.mark.parametrize("ids", [3, [0, 3]], ids=str)
def test_a_confident_prediction(device, form, ids):
    p = math.exp(-30)
    found, gradient = run(form, device, [0, 0, 0, 30], ids, torch.bfloat16)
    assert found.log_prob == pytest.approx(-3 * p if ids == 3 else [-30, -3 * p], rel=1e-4, abs=0)
    assert found.entropy == pytest.approx(93 * p, rel=1e-4, abs=0)
    assert_equals(gradient(log_prob=1 if ids == 3 else [0, 1]), [-p, -p, -p, 3 * p], rtol=0.01)
    assert_equals(gradient(entropy=1), [30 * p] * 3 + [-90 * p], rtol=0.01)


@each_form
def test_huge_logits(device, form):
    found, gradient = run(form, device, [1e8, 1e8], [1, 0])
    assert [*found.log_prob, found.entropy] == pytest.approx([-LN2, -LN2, LN2])
    assert_equals(gradient(log_prob=[1, 0], entropy=1), [-0.5, 0.5])


@pytest.mark.parametrize("hidden", [None, 80])
def test_a_temperature_near_zero(device, hidden):
    made = arguments(device, hidden=hidden, ids=(2,), ignored=0, logit_scale=1e12, entropy=True, argmax=True)
    made["index"][:, 1] = stats(**made).argmax
    found = stats(**made)
    assert not found.log_prob[:, 1].any() and not found.entropy.any()


@each_form
def test_nan_is_not_hidden(device, form):
    found, gradient = run(form, device, [0, math.nan, 0], [0, 2])
    assert all(map(math.isnan, [*found.log_prob, found.lse, found.entropy]))
    assert found.argmax == 1
    assert gradient(entropy=1).isnan().all()


@pytest.mark.parametrize("width", [9000, 9003])
def test_the_lowest_id_wins_a_tie(device, width):
    logits = torch.zeros(4, width, device=device)
    logits[:, [1500, 1501, 4700, width - 1]] = 1
    index = torch.tensor([0, 1500, 1501, width - 1], device=device)
    assert tfl.token_stats(logits, index, argmax=True).argmax.tolist() == [1500] * 4


@pytest.mark.parametrize("value", [1, math.nan])
def test_the_argmax_is_found_at_each_end_of_a_ragged_row(device, value):
    places = torch.tensor([0, 0, 1, 1500, 4095, 8200, 9001, 9002], device=device)
    logits = torch.zeros(8, 9003, device=device).scatter(1, places[:, None], value)
    logits[:-1, -1] = 1
    assert torch.equal(tfl.token_stats(logits, 0 * places + 77, argmax=True).argmax, places)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    logits = torch.zeros(16385, 131072, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    logits.detach()[-1, 9] = 1
    found = tfl.token_stats(logits, torch.tensor([7, 9], device="cuda").expand(16385, 2), argmax=True)
    (gradient,) = torch.autograd.grad(found.log_prob.sum(), logits)
    assert found.log_prob[-1].tolist() == pytest.approx([-11.784, -10.784], abs=1e-3)
    assert found.argmax[-1] == 9
    assert gradient[-1, 7:10].tolist() == [1, -(2.0**-16), 1]
