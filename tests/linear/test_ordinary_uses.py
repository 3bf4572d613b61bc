"""Arguments in the forms that other libraries hand over."""

import pytest
import reference
import torch
import torch.nn.functional as F
from cases import EVERY_SCHEDULE, arguments, loss
from helpers import each_mode, traced
from reference import assert_matches, results

import torch_fused_losses as tfl


@each_mode
@pytest.mark.parametrize("name", ["normalizer", "logit_scale"])
def test_a_tensor_of_one_element_counts_as_a_number(device, name, compiled):
    made = arguments(device, hidden=8, **{name: "learned"})
    found = results(traced(loss, compiled), made | {name: made[name].view(1, 1)})
    expected = results(loss, made)
    torch.testing.assert_close(found, expected | {name: expected[name].view(1, 1)})


@each_mode
def test_the_defaults_of_pytorchs_linear_cross_entropy(device, compiled):
    made = arguments(device, hidden=8)
    found = traced(tfl.linear_cross_entropy, compiled)(**made, ignore_index=None, options=None)
    torch.testing.assert_close(found, reference.loss(**made))


@pytest.mark.parametrize("softcap", [1e29, 1e31, 3e38, 1e39, 1e300])
@pytest.mark.parametrize("schedule", EVERY_SCHEDULE)
def test_a_huge_cap_is_no_cap(device, schedule, softcap):
    made = arguments(device, rows=(9,), width=41, **EVERY_SCHEDULE[schedule])
    assert_matches(lambda **made: loss(**made, softcap=softcap), made, any_size=True)


def quantized(kind, weight):
    """The weight as torchao stores it, and the product that torchao computes with it."""
    quantization = pytest.importorskip("torchao.quantization")
    if kind == "nf4":
        stored = quantization.to_nf4(weight, 16, 16)
    elif kind == "float8":
        stored = quantization.Float8Tensor.from_hp(weight)
    else:
        factors = torch.rand(weight.shape[1], device=weight.device) + 0.5 if kind == "scaled int8" else None
        stored = quantization.Int8Tensor.from_hp(weight, quantization.PerRow(), act_pre_scale=factors)
    return stored, F.linear(torch.eye(weight.shape[1], device=weight.device), stored).T


@each_mode
@pytest.mark.parametrize("kind", ["int8", "scaled int8", "float8", "nf4"])
@pytest.mark.parametrize("ids", [None, ()], ids=["loss", "statistics"])
def test_a_frozen_quantized_head(device, kind, ids, compiled):
    made = arguments(device, width=64, hidden=32, ids=ids)
    stored, plain = quantized(kind, made.pop("linear_weight").detach())
    found = results(traced(lambda **made: loss(**made, linear_weight=stored), compiled), made)
    torch.testing.assert_close(found, results(reference.loss, made | {"linear_weight": plain}))


def test_a_quantized_head_that_would_be_trained_is_refused():
    made = arguments("cpu", width=64, hidden=32)
    made["linear_weight"] = quantized("int8", made["linear_weight"].detach())[0].requires_grad_()
    with pytest.raises(ValueError, match="a quantized linear_weight gets no gradient"):
        loss(**made)
