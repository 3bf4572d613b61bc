"""A compiled backward scales the gradients of forward in their own memory, by one of two routes."""

import pytest
import reference
import torch
import torch._functorch.config
from cases import arguments, loss

from torch_fused_losses._ops.linear import finishing_ops

each_route = pytest.mark.parametrize("size", [16, 160], ids=["narrow", "wide"])


@pytest.fixture(autouse=True)
def routes_of_a_gpu(monkeypatch, where, size):
    if where == "cpu":
        monkeypatch.setattr(finishing_ops, "_may_race_in_place", lambda _: size < 128)


def shifted(function):
    """The shift's gradient sums those of both operands, which Inductor may join with their scaling."""

    def call(input, linear_weight, shift, **rest):
        return function(input=input + shift, linear_weight=linear_weight + shift, **rest)

    return call


def operands(where, size):
    shift = (0.1 * torch.randn(size, device=where)).requires_grad_()
    return arguments(where, rows=(size + 14,), hidden=size, bias=True) | {"shift": shift}


@each_route
@pytest.mark.parametrize("dynamic", [False, True])
def test_sums_that_follow(where, size, dynamic):
    compiled = torch.compile(shifted(loss), fullgraph=True, dynamic=dynamic)
    reference.assert_matches(compiled, operands(where, size), shifted(reference.loss), any_size=True)


@each_route
def test_a_retained_graph_scales_them_once_each_time(where, size):
    """Also once Inductor's cache holds a backward that overwrites them."""
    made, upstream = operands(where, size), torch.tensor(3.0, device=where)
    learned = [made[name] for name in ("input", "linear_weight", "linear_bias", "shift")]
    expected = torch.autograd.grad(shifted(reference.loss)(**made), learned, upstream)
    for retains in (False, True):
        torch.compiler.reset()
        with torch._functorch.config.patch(donated_buffer=not retains):  # as PyTorch's error advises
            output = torch.compile(shifted(loss), fullgraph=True)(**made)
            for _ in range(1 + retains):
                found = torch.autograd.grad(output, learned, upstream, retain_graph=retains)
                torch.testing.assert_close(found, expected)
