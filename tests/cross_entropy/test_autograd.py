"""The ops leave their inputs alone and behave under everything that autograd offers."""

import pytest
import reference
import torch
from cases import EVERY_SCHEDULE, OPTIONS, SCHEDULES, arguments, loss
from reference import assert_matches, results
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

each_schedule = pytest.mark.parametrize("schedule", EVERY_SCHEDULE)


def leaves(made):
    return [value for value in made.values() if getattr(value, "requires_grad", False)]


@each_schedule
def test_backward_twice(device, schedule):
    made = arguments(device, torch.bfloat16, **EVERY_SCHEDULE[schedule])
    value = loss(**made)
    first = torch.autograd.grad(value, leaves(made), torch.tensor(2.0, device=device), retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    second = torch.autograd.grad(value, leaves(made), torch.tensor(3.0, device=device))
    torch.testing.assert_close(list(first), kept, rtol=0, atol=0)
    for doubled, tripled in zip(first, second, strict=True):
        assert reference.relative_error(tripled, 1.5 * doubled.double()) < 0.01


@each_schedule
def test_inputs_are_unchanged_and_may_be_used_again(device, schedule):
    made = arguments(device, **EVERY_SCHEDULE[schedule])
    before = {name: value.clone() for name, value in made.items() if isinstance(value, torch.Tensor)}

    def reusing(function):
        def step(input, **rest):
            squashed = input.tanh()
            return function(input=squashed, **rest) + function(input=input, **rest) + squashed.square().mean()

        return step

    torch.testing.assert_close(results(reusing(loss), made), results(reusing(reference.loss), made))
    torch.testing.assert_close({name: made[name] for name in before}, before, rtol=0, atol=0)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_loss_may_be_changed_in_place(device, schedule):
    made = arguments(device, sample_weight=True, **EVERY_SCHEDULE[schedule])
    assert_matches(lambda **made: loss(**made).mul_(4).div_(4), made)


@each_schedule
def test_results_repeat_bit_for_bit(device, schedule):
    options = OPTIONS["sample weights" if schedule in SCHEDULES else "learned scale"]
    made = arguments(device, torch.bfloat16, (300 if device == "cuda" else 130,), **EVERY_SCHEDULE[schedule], **options)
    torch.testing.assert_close(results(loss, made), results(loss, made), rtol=0, atol=0)


@each_schedule
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, schedule, reentrant):
    made = arguments(device, **EVERY_SCHEDULE[schedule])
    expected = results(loss, made)
    checkpoint(lambda input: loss(**made | {"input": input}), made["input"], use_reentrant=reentrant).backward()
    del expected["output"]
    torch.testing.assert_close({name: made[name].grad for name in expected}, expected, rtol=0, atol=0)


@each_schedule
def test_second_derivatives_raise(device, schedule):
    made = arguments(device, **EVERY_SCHEDULE[schedule])
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(loss(**made), made["input"], create_graph=True)


@pytest.mark.parametrize("options", ["sample weights", "learned scale", "probabilities"])
@pytest.mark.parametrize("hidden", [None, 32])
def test_only_an_option_requires_a_gradient(device, options, hidden):
    made = arguments(device, hidden=hidden, **OPTIONS[options])
    assert_matches(loss, made | {name: made[name].detach() for name in ("input", "linear_weight") if name in made})


@pytest.mark.parametrize("options", ["mean", "everything"])
@pytest.mark.parametrize("width", [1104, 1101])
def test_overwrite_input(device, options, width):
    made = arguments(device, torch.bfloat16, (3, 5), width, **OPTIONS[options])
    expected = results(loss, made)["input"]
    logits = made["input"].clone()
    value = loss(**made | {"input": logits}, overwrite_input=True).sum()
    assert torch.equal(logits, made["input"])
    value.backward(retain_graph=True)
    assert torch.equal(made["input"].grad, expected)
    assert torch.equal(logits, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_overwriting_logits_that_backward_still_needs_raises(device):
    made = arguments(device)
    value = tfl.cross_entropy(made["input"].tanh(), made["target"], overwrite_input=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()
