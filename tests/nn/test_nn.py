"""The modules."""

import copy

import pytest
import reference
import torch
import torch.nn.functional as F
from cases import arguments
from reference import assert_matches

import torch_fused_losses as tfl


def test_cross_entropy_loss_passes_on_every_option(device):
    fixed = {"dim": -1, "label_smoothing": 0.1, "z_loss": 0.01, "ignore_index": 3, "logit_scale": 0.7, "softcap": 5.0}
    made = arguments(device, rows=(3, 5), weight=True, vocab_size=True, sample_weight=True, normalizer=9.0, **fixed)

    def through_module(input, target, sample_weight, normalizer, **options):
        return tfl.nn.CrossEntropyLoss(**options)(input, target, sample_weight=sample_weight, normalizer=normalizer)

    assert_matches(through_module, made)


@pytest.mark.parametrize("own", [0.5, torch.tensor(0.5)], ids=["number", "tensor"])
def test_a_calls_temperature_replaces_the_modules(device, own):
    criterion, made = copy.deepcopy(tfl.nn.CrossEntropyLoss(temperature=own)).to(device), arguments(device)
    logits, target = made["input"], made["target"]
    by_token = torch.rand(len(target), device=device) + 0.5
    torch.testing.assert_close(criterion(logits, target), F.cross_entropy(logits * 2, target))
    expected = F.cross_entropy(logits / by_token[:, None], target)
    torch.testing.assert_close(criterion(logits, target, temperature=by_token), expected)


@pytest.mark.parametrize("option", ["temperature", "logit_scale"])
def test_a_checkpoint_restores_a_tensor_option_after_the_meta_device(option):
    stored = tfl.nn.CrossEntropyLoss(**{option: torch.tensor(0.5)}).state_dict()
    criterion = tfl.nn.CrossEntropyLoss(**{option: torch.tensor(0.5, device="meta")}).to_empty(device="cpu")
    criterion.load_state_dict(stored)
    assert [*stored] == [option] and getattr(criterion, option) == 0.5
    assert not tfl.nn.CrossEntropyLoss(**{option: 0.5}).state_dict()


def test_state_dicts_are_pytorchs():
    weight = torch.rand(5)
    for ours, theirs in [
        (tfl.nn.CrossEntropyLoss(torch.ones(5)), torch.nn.CrossEntropyLoss(weight)),
        (tfl.nn.CrossEntropyLoss(), torch.nn.CrossEntropyLoss()),
        (tfl.nn.LinearHead(3, 5), torch.nn.Linear(3, 5)),
    ]:
        ours.load_state_dict(theirs.state_dict())
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_tensor_scale_belongs_to_the_module():
    assert list(tfl.nn.CrossEntropyLoss(logit_scale=torch.tensor(2.0)).double().buffers()) == [2]
    assert list(tfl.nn.CrossEntropyLoss(logit_scale=torch.nn.Parameter(torch.tensor(2.0))).parameters()) == [2]


def test_linear_head_gives_logits_or_the_loss_and_runs_its_hooks(device):
    head, made = tfl.nn.LinearHead(32, 301, device=device), arguments(device, hidden=32)
    calls = []
    head.register_forward_pre_hook(lambda *_: calls.append("before"))
    head.register_forward_hook(lambda *_: calls.append("after"))
    value = head(made["input"], target=made["target"], z_loss=0.1)
    assert calls == ["before", "after"]
    torch.testing.assert_close(value, reference.cross_entropy(head(made["input"]), made["target"], z_loss=0.1))


def test_loss_options_without_a_target():
    with pytest.raises(TypeError, match="z_loss would only apply to the loss: pass target too"):
        tfl.nn.LinearHead(3, 5)(torch.zeros(3), z_loss=0.1)


class LowRankUpdate(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.up = torch.nn.Parameter(torch.randn(len(weight), 2, device=weight.device) / 4)
        self.down = torch.nn.Parameter(torch.randn(2, weight.shape[1], device=weight.device) / 4)

    def forward(self, weight):
        return weight + self.up @ self.down


def test_an_adapter_on_the_weight_trains(device):
    head, made = tfl.nn.LinearHead(32, 301, device=device).requires_grad_(False), arguments(device, hidden=32)
    adapter = LowRankUpdate(head.weight)
    torch.nn.utils.parametrize.register_parametrization(head, "weight", adapter)
    losses = head(made["input"], target=made["target"]), F.cross_entropy(head(made["input"]), made["target"])
    torch.testing.assert_close(*[(value, *torch.autograd.grad(value, [adapter.up, adapter.down])) for value in losses])
