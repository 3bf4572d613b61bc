"""Values that would overflow or flush under one scale for a tensor, and those that are not finite."""

import pytest
import reference
import torch
from cases import loss
from eight_bits import PRECISIONS, assert_follows_the_recipe, changed, forced, small, unseen_row_errors
from reference import relative_error, results

pytestmark = [pytest.mark.usefixtures("any_chunk_pays"), pytest.mark.parametrize("precision", PRECISIONS)]


def tiny(device, **options):
    return small(device, (100,), 250, 48, **{"ignored": 0.0} | options)


EXTREMES = {
    "a zero weight": dict(linear_weight=lambda w: w.zero_()),
    "zero hidden states": dict(input=lambda x: x.zero_()),
    "equal rows": dict(linear_weight=lambda w: w.copy_(w[0].clone())),
    "constant columns": dict(input=lambda x: x[:, 0].fill_(300), linear_weight=lambda w: w[:, :2].fill_(0.01)),
    "unbalanced columns": dict(input=lambda x: x[:, 0].mul_(1e4), linear_weight=lambda w: w[:, 0].mul_(1e-4)),
    "unbalanced operands": dict(input=lambda x: x.mul_(1e-12), linear_weight=lambda w: w.mul_(1e12)),
    "a sparse column": dict(input=lambda x: x[1:, 0].zero_(), linear_weight=lambda w: w[1:, 1].zero_()),
    "masked classes": dict(linear_bias=lambda b: b[128:].fill_(-torch.inf), target=lambda y: y.remainder_(128)),
    "a huge loss": dict(linear_bias=lambda b: b[:20].sub_(3e4), target=lambda y: y.remainder_(20)),
    "confident tokens": dict(linear_bias=lambda b: b[7].add_(25), target=lambda y: y.fill_(7)),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_extremes(kernel_device, precision, name):
    made = changed(tiny(kernel_device, bias=True), **EXTREMES[name])
    if name == "equal rows":  # the input's gradient is zero, but for rounding
        made["input"] = made["input"].detach()
    # Where the targets have all the probability or none, only rounded terms are left.
    assert_follows_the_recipe(precision, made, allowed=0.08 if name == "confident tokens" else None)


@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_sample_weights_of_any_size(kernel_device, precision, size):
    made = tiny(kernel_device, reduction="sum", sample_weight=size * torch.randn(100, device=kernel_device))
    assert_follows_the_recipe(precision, made)


def test_each_token_keeps_its_precision_beside_heavier_ones(device, precision):
    made = tiny(device, reduction="sum", sample_weight=torch.logspace(-12, 0, 100, device=device))
    ours, exact = results(forced(precision), made), results(reference.loss, made, dtype=torch.float64)
    assert ((ours["input"] - exact["input"]).norm(dim=1) / exact["input"].norm(dim=1)).max() < 0.12


def test_an_outlying_token_spoils_no_other(device, precision):
    """It still decides the gradients of its target and of the class that it predicts."""
    made = changed(tiny(device), input=lambda x: x[5].mul_(1e5))
    ours, exact = results(forced(precision), made), results(reference.loss, made, dtype=torch.float64)
    assert relative_error(ours["input"][6:], exact["input"][6:]) < 0.045
    assert unseen_row_errors(ours["linear_weight"], exact["linear_weight"], made["target"]).median() < 0.1


def test_an_outlying_class_spoils_no_other(device, precision):
    made = changed(
        tiny(device, bias=True),
        linear_weight=lambda w: w[249].mul_(1e6),
        linear_bias=lambda b: b[249].fill_(-1e9),
        target=lambda y: y.remainder_(249),
    )
    assert_follows_the_recipe(precision, made)


def test_rare_classes_are_not_flushed(device, precision):
    """Some among likely ones have a probability near 1e-8, and a whole tile of them one near 1e-20."""
    made = changed(
        tiny(device, bias=True),
        linear_bias=lambda b: (b[100:128].sub_(12), b[128:].sub_(40)),
        target=lambda y: y.remainder_(100),
    )
    ours, exact = results(forced(precision), made), results(reference.loss, made, dtype=torch.float64)
    errors = (ours["linear_weight"] - exact["linear_weight"]).norm(dim=1) / exact["linear_weight"].norm(dim=1)
    assert max(errors[100:128].median(), errors[128:].median()) < 0.1 and errors[100:].max() < 0.5


def test_ignored_tokens_may_hold_anything(device, precision):
    made = tiny(device, ignored=0.6, label_smoothing=0.1)
    clean = results(forced(precision), made)
    changed(made, input=lambda x: x.masked_fill_(made["target"][:, None] < 0, torch.nan))
    torch.testing.assert_close(results(forced(precision), made), clean, rtol=0, atol=0)
    assert not clean["input"][made["target"] < 0].any()


def test_no_live_token(device, precision):
    ours = results(forced(precision), tiny(device, ignored=1.0, bias=True))
    assert ours.pop("output").isnan() and not any(each.any() for each in ours.values())


@pytest.mark.parametrize(("tokens", "classes"), [(1, 250), (5, 1)])
def test_one_token_or_one_class(device, precision, tokens, classes):
    assert_follows_the_recipe(precision, small(device, (tokens,), classes, 48, ignored=0.0), allowed=0.08)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["input", "linear_weight", "linear_bias"])
def test_what_is_not_finite_reaches_the_results(device, precision, name, value):
    """Exactly the rows that the exact op spoils. The class is none of the frequent ones."""
    made = changed(tiny(device, bias=True), target=lambda y: y.remainder_(90))
    changed(made, **{name: lambda each: each[99].view(-1)[:1].fill_(value)})
    ours, exact = results(forced(precision), made), results(loss, made)
    assert not ours["output"].isfinite()
    for each in ("input", "linear_weight"):
        assert torch.equal(ours[each].isfinite().all(1), exact[each].isfinite().all(1)), each
