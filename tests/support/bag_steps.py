"""A table with a fused optimizer, and its steps against the float64 formula."""

import contextlib

import pytest
import torch
from bags import arguments, exact_results, upstream_for

import torch_fused_losses as tfl

EPS = 1e-3  # large enough to show


def fused(device, kind="rowwise_adagrad", rows=30, width=20, **options):
    return tfl.nn.EmbeddingBag(rows, width, device=device, **options).fuse_optimizer(kind, 0.5, EPS)


def batch(module, **options):
    made = arguments(module.weight.device, module.weight.dtype, rows=len(module.weight), **options)
    return made | {"weight": module.weight.detach().clone(), "mode": module.mode, "padding_idx": module.padding_idx}


def look_up(module, made):
    return module(made["input"], made["offsets"], made.get("per_sample_weights"))


@contextlib.contextmanager
def refused(message, *modules):
    """The block raises, and leaves each module's parameters and buffers as they were."""

    def tensors():
        return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]

    before = [tensor.detach().clone() for tensor in tensors()]
    with pytest.raises((RuntimeError, ValueError), match=message):
        yield
    torch.testing.assert_close(tensors(), before, rtol=0, atol=0)


def assert_steps(module, call=None, steps=2, **options):
    """Each step against the float64 formula. Rows that were not looked up keep their bits."""
    for _ in range(steps):
        made, lr = batch(module, **options), module.lr.item()
        upstream = upstream_for(made)
        exact = exact_results(upstream, **made, scale_grad_by_freq=module.scale_grad_by_freq)
        step = exact["weight"]
        if module.adagrad_sum is not None:
            sums = module.adagrad_sum.double().cpu() + step.square().mean(1)
            step = step / (sums.sqrt()[:, None] + EPS)
        torch.compiler.cudagraph_mark_step_begin()
        output = look_up(module if call is None else call, made)
        assert torch.equal(module.weight, made["weight"]), "forward changed the table"
        output.backward(upstream)

        found, exact["weight"] = {"output": output, "weight": module.weight}, made["weight"].cpu() - lr * step
        if "per_sample_weights" in made:
            found["per_sample_weights"] = made["per_sample_weights"].grad
        for name, value in found.items():
            torch.testing.assert_close(value, exact[name].to(value))
        if module.adagrad_sum is not None:
            torch.testing.assert_close(module.adagrad_sum, sums.to(module.adagrad_sum))
        untouched = (~step.any(1)).to(module.weight.device)
        assert torch.equal(module.weight[untouched], made["weight"][untouched]) and module.weight.grad is None
        module.lr.mul_(0.5)
