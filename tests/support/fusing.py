"""Running a program on an output layer's logits, fused and as it is."""

import copy
import warnings
from contextlib import contextmanager

import torch
from reference import assert_as_accurate
from torch import nn

import torch_fused_losses as tfl
from torch_fused_losses._deferred import report

B, T, D, V = 3, 5, 16, 41


class Model(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.body, self.head = nn.Linear(D, D), nn.Linear(D, V, bias=bias)
        self.offset, self.scale = nn.Parameter(torch.randn(V)), nn.Parameter(torch.tensor(1.3))
        self.head.weight.detach().mul_(4)

    def forward(self, x):
        return self.head(self.body(x))


def batch(device, dtype=torch.float32):
    labels = torch.randint(V - 4, (B, T)).masked_fill(torch.rand(B, T) < 0.25, -100)
    return torch.randn(B, T, D).to(device, dtype), labels.to(device)


@contextmanager
def findings():
    """What becomes of the logits meanwhile: each op that is called, and None for each time they are computed."""
    found = []
    token = report.observer.set(lambda finding: found.append(finding.op))
    try:
        yield found
    finally:
        report.observer.reset(token)


def outcome(program, model, x, labels):
    """The results of `program(model, x, labels)`, and the gradients of a random blend of them."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    torch.manual_seed(1)
    results = program(model, x, labels)
    results = [each.clone() for each in (results if isinstance(results, tuple) else [results])]
    random = torch.Generator().manual_seed(2)
    terms = [(each * torch.randn(each.shape, generator=random).to(each.device)).sum() for each in results]
    if any(term.requires_grad for term in terms):
        sum(terms).backward()
    gradients = {name: each.grad for name, each in [("x", x), *model.named_parameters()] if each.grad is not None}
    return {f"result {number}": each.detach() for number, each in enumerate(results)} | gradients


def assert_same_outcome(ours, eager, exact, dtype):
    assert ours.keys() == eager.keys()
    for name, value in ours.items():
        assert (value.shape, value.dtype) == (eager[name].shape, eager[name].dtype), name
        if value.is_floating_point():
            assert_as_accurate(name, value, eager[name], exact[name].double(), dtype)
        else:
            assert ((value == eager[name]) | (value == exact[name])).all(), name


def compare(program, device, dtype=torch.float32, model=None, precision=None, earlier_calls=0):
    """Hold the fused model to the unfused one's accuracy, and return its `findings`."""
    model, (x, labels) = (model or Model()).to(device, dtype), batch(device, dtype)
    eager = outcome(program, model, x, labels)
    exact = outcome(program, copy.deepcopy(model).double(), x.double(), labels)
    fused = tfl.fuse(copy.deepcopy(model), always=True)
    for _ in range(earlier_calls):
        program(fused, x, labels)
    with findings() as found, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "this fused model")  # from a GPU's backward, whose thread has no `findings`
        ours = outcome(program, fused, x, labels)
    assert_same_outcome(ours, eager, exact, precision or dtype)
    return found


def llama(**changes):
    import transformers

    sizes = dict(vocab_size=V, hidden_size=D, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | {"initializer_range": 0.3} | changes))


def text(device="cpu", rows=(B, T)):
    ids = torch.randint(3, V, rows)
    return {"input_ids": ids.to(device), "labels": ids.masked_fill(torch.rand(rows) < 0.25, -100).to(device)}


def loss_and_gradients(model, inputs):
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None
    }
