"""A `LinearHead` inside a wrapper gives the loss or raises. It never gives logits, and never skips the wrapper."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers import each_mode, messages_of

import torch_fused_losses as tfl

WIDTH, CLASSES = 16, 32
REFUSED = "an adapter wraps this LinearHead"


def batch(device):
    return torch.randn(5, WIDTH, device=device), torch.randint(CLASSES, (5,), device=device)


def assert_gives_loss(head, device, logits_of=None):
    hidden, target = batch(device)
    expected = F.cross_entropy((logits_of or head)(hidden).double(), target)
    torch.testing.assert_close(head(hidden, target=target), expected.float())


def assert_refuses(head, device):
    hidden, target = batch(device)
    assert head(hidden).shape == (5, CLASSES)
    with pytest.raises(RuntimeError, match=REFUSED):
        head(hidden, target=target)


class Adds(torch.nn.Module):
    """As LoRA wraps a layer: all arguments go to it, and the update is added to what it returns."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer, self.update = base_layer, torch.nn.Linear(WIDTH, CLASSES)

    def forward(self, x, *args, **kwargs):
        return self.base_layer(x, *args, **kwargs) + self.update(x)


class NeverCalls(Adds):
    def forward(self, x, *args, **kwargs):
        return F.linear(x, self.base_layer.weight + self.update.weight)


class DropsKeywords(Adds):
    def forward(self, x, *args, **kwargs):
        return self.base_layer(x)


def listed(wrapper):
    torch.nn.ModuleList(wrapper.modules())  # which gives the head another parent
    return wrapper


EVENTS = {
    "as made": lambda wrapper: wrapper,
    "listed": listed,
    "copied": lambda wrapper: copy.deepcopy(listed(wrapper)),
    "pickled": lambda wrapper: pickle.loads(pickle.dumps(listed(wrapper))),
    "wrapped again": lambda wrapper: DropsKeywords(listed(wrapper)),
    "compiled": lambda wrapper: torch.compile(listed(wrapper), backend="eager"),
}


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("kind", [Adds, NeverCalls, DropsKeywords])
def test_a_wrapper_refuses_a_target(where, kind, event):
    assert_refuses(EVENTS[event](kind(tfl.nn.LinearHead(WIDTH, CLASSES))).to(where), where)


def test_a_call_that_skips_the_wrappers_hooks_is_refused(where):
    assert_refuses(Adds(tfl.nn.LinearHead(WIDTH, CLASSES)).to(where).forward, where)


def test_a_wrapper_that_takes_the_target_itself_is_left_alone(where):
    class Model(Adds):
        def forward(self, x, target=None):
            return super().forward(x) if target is None else tfl.cross_entropy(super().forward(x), target)

    assert_gives_loss(Model(tfl.nn.LinearHead(WIDTH, CLASSES)).to(where), where)


@each_mode
def test_a_hook_may_change_the_loss_but_not_into_logits(where, compiled):
    head, update = tfl.nn.LinearHead(WIDTH, CLASSES, device=where), torch.nn.Linear(WIDTH, CLASSES, device=where)
    head.register_forward_hook(lambda _, args, output: output.clone())
    assert_gives_loss(torch.compile(head, backend="eager", fullgraph=True, disable=not compiled), where)
    torch.compiler.reset()
    head.register_forward_hook(lambda _, args, output: output + update(args[0]))
    hidden, target = batch(where)
    with pytest.raises(RuntimeError, match="a hook or a patch on this LinearHead turned its loss into logits"):
        torch.compile(head, backend="eager", disable=not compiled)(hidden, target=target)


def test_as_many_losses_as_classes_are_not_taken_for_logits(where):
    head = tfl.nn.LinearHead(WIDTH, 5, device=where)
    hidden, target = batch(where)[0], torch.arange(5, device=where)
    expected = F.cross_entropy(head(hidden).double(), target, reduction="none")
    torch.testing.assert_close(head(input=hidden, target=target, reduction="none"), expected.float())


def test_the_message():
    hidden, target = batch("cpu")
    assert_expected_inline(
        messages_of([lambda: Adds(tfl.nn.LinearHead(WIDTH, CLASSES))(hidden, target=target)], RuntimeError),
        """RuntimeError: an adapter wraps this LinearHead and would return logits in place of the loss: take the logits with head(x) and pass them to cross_entropy, or adapt the weight with torch.nn.utils.parametrize""",
    )


def with_peft(device, config, **options):
    """The model, after a step on what PEFT trains, so that a skipped adapter shows."""
    peft = pytest.importorskip("peft")
    layers = {"body": torch.nn.Linear(WIDTH, WIDTH), "head": tfl.nn.LinearHead(WIDTH, CLASSES)}
    model = peft.get_peft_model(torch.nn.ModuleDict(layers).to(device), getattr(peft, config)(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().add_(torch.randn_like(parameter) / 8)
    return model


TUNERS = {
    "LoRA": ("LoraConfig", {}),
    "DoRA": ("LoraConfig", {"use_dora": True}),
    "IA3": ("IA3Config", {"feedforward_modules": []}),
    "LoHa": ("LoHaConfig", {}),
    "OFT": ("OFTConfig", {"oft_block_size": 4}),
    "tokens": ("TrainableTokensConfig", {"token_indices": [1, 7]}),
    "tokens beside LoRA": ("LoraConfig", {"target_modules": ["body"], "trainable_token_indices": {"head": [1, 7]}}),
}


@pytest.mark.parametrize("tuner", TUNERS)
def test_peft_refuses_a_target_until_it_is_merged_and_unloaded(where, tuner):
    config, options = TUNERS[tuner]
    model = with_peft(where, config, **{"target_modules": ["head"]} | options)
    for name, parameter in model.head.named_parameters():
        if "tokens" in tuner and name.endswith("bias"):
            parameter.detach().zero_()  # before 0.22, PEFT's own forward leaves it out
    assert_refuses(model.head, where)
    assert_refuses(listed(model.head), where)
    assert_refuses(adapted := copy.deepcopy(model.head), where)
    assert_gives_loss(model.merge_and_unload().head, where, logits_of=adapted)


def test_modules_to_save_gives_the_loss_of_the_copy_in_use(where):
    model = with_peft(where, "LoraConfig", target_modules=["body"], modules_to_save=["head"])
    trained, original = model.head.modules_to_save["default"], model.head.original_module
    assert_gives_loss(model.head, where, logits_of=trained)
    with model.disable_adapter():
        assert_gives_loss(model.head, where, logits_of=original)
    assert_gives_loss(model.merge_and_unload().head, where, logits_of=trained)
