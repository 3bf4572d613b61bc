"""The losses on scores of positives and negatives, against float64 and by hand."""

import math

import formulas
import pytest
import torch
from cases import DTYPES
from formulas import learned
from layouts import LAYOUTS, laid_out
from reference import results
from score_cases import LOSSES, scores
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fused_losses as tfl

each_loss = pytest.mark.parametrize("name", LOSSES)


def check(name, upstream=None, **arguments):
    functions = getattr(tfl, name), getattr(formulas, name)
    return formulas.assert_matches(*functions, LOSSES[name] | arguments, upstream=upstream)


def by_hand(name, device, positives, negatives, weight=None, **options):
    made = {"pos_scores": positives, "neg_scores": negatives, "weight": weight}
    made = {k: torch.tensor(v, dtype=torch.float32, device=device).requires_grad_() for k, v in made.items() if v}
    return {key: value.tolist() for key, value in results(getattr(tfl, name), made | options).items()}


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [(37, 1, 0), (130, 7, 1), (9, 100, 2), (3, 1001, 0), (2, 2000, 1), (1, 9001, 1), (5, 30, 3)],
)
@each_loss
def test_widths(device, name, rows, width, dtype):
    check(name, **scores(device, rows, width, [*DTYPES, torch.float64][dtype]), reduction="none")


@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
@each_loss
def test_weights_and_reductions(device, name, reduction):
    check(name, **scores(device, 19, 50, weighted=True), reduction=reduction)


@each_loss
def test_wider_positives_and_a_boolean_weight(device, name):
    made = scores(device, 9, 40) | {"neg_scores": learned(9, 40, device=device, dtype=torch.bfloat16)}
    check(name, **made, weight=torch.arange(9, device=device) % 3 > 0, reduction="mean")


@pytest.mark.parametrize("frozen", ["pos_scores", "neg_scores"])
@each_loss
def test_one_side_frozen(device, name, frozen):
    made = scores(device, 9, 40, torch.bfloat16)
    check(name, **made | {frozen: made[frozen].detach()}, reduction="mean")


@pytest.mark.parametrize("layout", LAYOUTS)
@each_loss
def test_layouts(kernel_device, name, layout):
    made = scores(kernel_device, 11, 40, weighted=True) | {"upstream": torch.randn(11, device=kernel_device)}
    check(name, **{key: laid_out(tensor, layout) for key, tensor in made.items()}, reduction="none")


@each_loss
def test_expanded_scores_are_not_copied(kernel_device, name):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            with_negatives.extend(a.stride() for a in args if torch.is_tensor(a) and a.shape == (8, 64))
            return op(*args, **kwargs or {})

    with_negatives, negatives = [], torch.randn(64, device=kernel_device).expand(8, 64)
    with Sizes():
        getattr(tfl, name)(torch.zeros(8, device=kernel_device), negatives, **LOSSES[name])
    assert with_negatives == [(0, 1)]


def test_a_target_of_stride_zero(device):
    """As BigGraph once called cross entropy."""
    target = torch.zeros((), dtype=torch.long, device=device).expand(1000)
    input = torch.zeros(1000, 2, device=device, requires_grad=True)
    for loss in (tfl.cross_entropy(input, target), tfl.softmax_loss(input[:, 0], input[:, 1:], reduction="mean")):
        assert loss.item() == pytest.approx(math.log(2))
        expected = torch.tensor([-0.0005, 0.0005], device=device).expand(1000, 2)
        torch.testing.assert_close(torch.autograd.grad(loss, input)[0], expected, rtol=1e-6, atol=0)


def test_edge_weights(device):
    found = by_hand("softmax_loss", device, [0], [[0, 0]], [2])
    assert found["output"] == pytest.approx(2 * math.log(3))
    assert [*found["pos_scores"], *found["neg_scores"][0]] == pytest.approx([-4 / 3, 2 / 3, 2 / 3])
    for name, options in LOSSES.items():
        found = by_hand(name, device, [0], [[0, 0]], [0], **options)
        assert (found["output"], found["pos_scores"], found["neg_scores"]) == (0, [0], [[0, 0]])


@pytest.mark.parametrize("masked", [-1e9, -math.inf])
def test_masked_negatives(device, masked):
    assert by_hand("softmax_loss", device, [0], [[0, masked]])["output"] == pytest.approx(math.log(2))
    nothing = {"output": 0, "pos_scores": [0], "neg_scores": [[0, 0]]}
    assert by_hand("softmax_loss", device, [0], [[masked, masked]]) == nothing
    assert by_hand("ranking_loss", device, [0], [[masked, masked]], margin=1) == nothing
    # A masked negative still counts in the mean.
    assert by_hand("logistic_loss", device, [1e9], [[0, masked]])["output"] == pytest.approx(math.log(2) / 2)


@pytest.mark.parametrize(("rows", "width"), [(3, 0), (0, 3), (0, 0)])
@each_loss
def test_no_positives_or_no_negatives(device, name, rows, width):
    found = check(name, **scores(device, rows, width, weighted=True))
    assert (found["output"] == 0) == (name != "logistic_loss" or rows == 0)
    assert getattr(tfl, name)(**scores(device, rows, width), **LOSSES[name], reduction="mean").isnan() == (rows == 0)


def test_the_hinge_is_active_at_exactly_zero(device):
    found = by_hand("ranking_loss", device, [1], [[0.5, 0.25, 2]], margin=0.5)
    assert found == {"output": 1.5, "pos_scores": [-2], "neg_scores": [[1, 0, 1]]}


def test_huge_scores(device):
    found = by_hand("softmax_loss", device, [1e9, -1e9], [[1e9], [1e9]], reduction="none")
    assert found["output"] == pytest.approx([math.log(2), 2e9])
    assert (found["pos_scores"], found["neg_scores"]) == ([-0.5, -1], [[0.5], [1]])
    found = by_hand("logistic_loss", device, [1e9, -1e9], [[-1e9], [1e9]], reduction="none")
    assert found == {"output": [0, 2e9], "pos_scores": [0, -1], "neg_scores": [[0], [1]]}


@pytest.mark.parametrize(("name", "expected"), [("softmax_loss", math.exp(-40)), ("logistic_loss", 2 * math.exp(-20))])
def test_a_tiny_loss_keeps_its_digits(device, name, expected):
    assert by_hand(name, device, [20], [[-20]])["output"] == pytest.approx(expected, rel=1e-5, abs=0)


@each_loss
def test_a_nan_stays_in_its_row(device, name):
    positives, negatives = torch.zeros(3, device=device), torch.zeros(3, 20, device=device)
    positives[0] = negatives[1, 17] = torch.nan
    losses = getattr(tfl, name)(positives, negatives, **LOSSES[name], reduction="none")
    assert losses.isnan().tolist() == [True, True, False]


@each_loss
def test_the_fallback_in_chunks(monkeypatch, name):
    monkeypatch.setattr("torch_fused_losses._ops.common.slices._ELEMENTS", 150)
    check(name, **scores("cpu", 19, 50, weighted=True), reduction="mean")


@pytest.mark.gpu
@each_loss
def test_offsets_past_two_to_the_31(name):
    positives = torch.zeros(16385, device="cuda")
    negatives = torch.zeros(16385, 131072, device="cuda", dtype=torch.bfloat16)
    last = {"pos_scores": positives[-1:], "neg_scores": negatives[-1:].normal_().clone().requires_grad_()}
    made = {"pos_scores": positives, "neg_scores": negatives.requires_grad_(), "reduction": "none"} | LOSSES[name]
    found = {key: value[-1:] for key, value in results(getattr(tfl, name), made).items()}
    torch.testing.assert_close(found, results(getattr(formulas, name), made | last), rtol=0.01, atol=0)
