"""float32 `per_sample_weights` with a 16-bit table."""

import pytest
import torch
from bags import arguments, assert_matches, exact_results, upstream_for
from helpers import Recorder, each_mode, traced

import torch_fused_losses as tfl

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def mixed(device, dtype, **options):
    made = arguments(device, dtype, mode="sum", **options)
    return made | {"per_sample_weights": torch.randn(made["input"].shape).to(device).requires_grad_()}


@each_dtype
def test_a_small_case(device, dtype):
    table = torch.tensor([[1, 2], [3, 4]], dtype=dtype, device=device)
    ids, weights = torch.tensor([[0, 1]], device=device), torch.tensor([[0.5, 2]], device=device)
    found = tfl.embedding_bag(ids, table, mode="sum", per_sample_weights=weights)
    assert found.dtype == dtype and found.tolist() == [[6.5, 9]]


@each_dtype
@pytest.mark.parametrize("fused", [False, True])
def test_the_weights_are_not_rounded(device, dtype, fused):
    """In 16 bits these two would cancel."""
    module = tfl.nn.EmbeddingBag.from_pretrained(torch.ones(1, 1, dtype=dtype, device=device), False, mode="sum")
    module = module.fuse_optimizer("sgd", 2.0**11) if fused else module
    weights = torch.tensor([[1 + 2**-12, -1]], device=device)
    found = module(torch.tensor([[0, 0]], device=device), per_sample_weights=weights)
    found.backward()
    assert found.item() == 2**-12
    assert module.weight.item() == 0.5 if fused else module.weight.grad.item() == 2**-12


@each_dtype
@pytest.mark.parametrize("options", [{"padding_idx": 2}, {"sparse": True}, {"lengths": (0, 0)}], ids=",".join)
def test_gradients(device, dtype, options):
    assert_matches(tfl.embedding_bag, mixed(device, dtype, **options))


def test_compiled(where):
    made = mixed(where, torch.bfloat16)
    assert_matches(torch.compile(tfl.embedding_bag, fullgraph=True), made)


@each_mode
def test_with_a_fused_optimizer(device, compiled):
    made = mixed(device, torch.float16)
    upstream, weights = upstream_for(made), made["per_sample_weights"]
    exact = exact_results(upstream, **made)
    module = tfl.nn.EmbeddingBag.from_pretrained(made["weight"].detach().clone(), mode="sum").fuse_optimizer("sgd", 0.5)
    traced(module, compiled)(made["input"], made["offsets"], weights).backward(upstream)
    torch.testing.assert_close(weights.grad, exact["per_sample_weights"].to(weights))
    torch.testing.assert_close(module.weight, (made["weight"].detach().cpu() - exact["weight"] / 2).to(module.weight))


@pytest.mark.parametrize("fused", [False, True])
def test_the_fake_gradient_has_the_weights_dtype(where, fused):
    made, module = mixed(where, torch.float16), tfl.nn.EmbeddingBag(11, 20, mode="sum", device=where).half()
    module = module.fuse_optimizer("sgd", 0.5) if fused else module
    with Recorder() as recorder:
        module(made["input"], made["offsets"], made["per_sample_weights"]).sum().backward()
    if fused:
        module._updates.zero_()
    backward, args = recorder.calls[1]
    args = [value.detach() if isinstance(value, torch.Tensor) else value for value in args]
    torch.library.opcheck(backward, args, test_utils=["test_faketensor"])
