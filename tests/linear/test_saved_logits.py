"""Logits that fit the workspace wait for backward, which turns them into their gradient in place."""

import pytest
import torch
from cases import OPTIONS, arguments, loss
from reference import assert_matches

from torch_fused_losses._ops.linear import schedule
from torch_fused_losses._runtime import runner

CALLS = {
    "per token": (torch.bfloat16, {"reduction": "none", "bias": True}),
    "float16": (torch.float16, OPTIONS["sample weights"]),
    "float32": (torch.float32, {"reduction": "none", **OPTIONS["capped temperatures"]}),
    "smoothed and capped": (torch.bfloat16, {"softcap": 3.0, **OPTIONS["padding"]}),
    "statistics": (torch.bfloat16, {"ids": (3,), "entropy": True}),
}


@pytest.fixture
def logit_matmuls(monkeypatch, kernel_device):
    """A list of the matmuls that make logits, by their kernels."""
    from torch_fused_losses._ops.linear.kernels import backward_passes, forward_passes
    from torch_fused_losses._runtime import launch, launch_cache

    launched = []

    def noting(kernel, grid, **arguments):
        launched.extend([kernel.__name__] * (not arguments["count"].is_meta))
        launch.launch(kernel, grid, **arguments)

    for module in (forward_passes, backward_passes):
        monkeypatch.setattr(module, "launch", noting)
    monkeypatch.setattr(launch_cache, "CALLS_BEFORE_RECORDING", None)
    return launched


@pytest.mark.parametrize("name", CALLS)
def test_they_take_three_matmuls(kernel_device, logit_matmuls, name):
    dtype, options = CALLS[name]
    made = arguments(kernel_device, dtype, (150,), 301, 32, **options)
    loss(**made).sum().backward()
    assert logit_matmuls == ["logit_statistics"]
    assert_matches(loss, made)


def test_one_token_too_many_takes_four(kernel_device, logit_matmuls):
    for tokens in (100, 101):
        made = arguments(kernel_device, torch.float16, (tokens,), 256, 32, workspace_bytes=100 * 256 * 2)
        loss(**made).backward()
    assert logit_matmuls == ["logit_statistics", "logit_statistics", "logit_gradients"]


@pytest.mark.parametrize("name", ["per token", "statistics"])
def test_backward_can_run_again_with_the_same_bits(kernel_device, name):
    dtype, options = CALLS[name]
    made = arguments(kernel_device, dtype, (40,), 301, 32, **options)
    value, operands = loss(**made).sum(), (made["input"], made["linear_weight"])
    first, *others = [torch.autograd.grad(value, operands, retain_graph=again) for again in (True, True, False)]
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.fixture
def traced_as_on_a_gpu(monkeypatch, kernel_device):
    monkeypatch.setattr(schedule, "runs_kernels", lambda _: True)
    assert runner.runs_kernels(torch.ones(1, device=kernel_device))
    return "inductor" if kernel_device == "cuda" else "aot_eager"


def test_two_calls_may_come_to_share_them(kernel_device):
    """A compiler merges equal calls. Here a hook does, by giving the second what the first has saved."""
    made, kept = arguments(kernel_device, torch.float16, (40,), 301, 32, reduction="none"), {}

    def twice(**made):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.setdefault(t.shape, t) if t.shape == (40, 320) else t, lambda t: t
        ):
            return loss(**made) + loss(**made).square()

    ours = torch.autograd.grad(twice(**made).sum(), made["input"])
    assert kept
    assert torch.equal(*ours, *torch.autograd.grad((loss(**made) + loss(**made).square()).sum(), made["input"]))


@pytest.mark.parametrize("name", ["per token", "statistics"])
def test_one_graph_serves_the_counts_that_fit_and_those_that_do_not(
    kernel_device, traced_as_on_a_gpu, logit_matmuls, name
):
    (dtype, options), graphs = CALLS[name], torch._dynamo.utils.counters["stats"]
    compiled, before = torch.compile(loss, backend=traced_as_on_a_gpu, fullgraph=True), graphs["unique_graphs"]
    for tokens in (40, 70, 50):
        made = arguments(kernel_device, dtype, (tokens,), 256, 32, workspace_bytes=60 * 256 * 2, **options)
        for key in made.keys() & {"input", "target", "index"}:
            torch._dynamo.mark_dynamic(made[key], 0)
        logit_matmuls.clear()
        ours = torch.autograd.grad(compiled(**made).sum(), made["linear_weight"])
        assert ("logit_gradients" in logit_matmuls) == (tokens > 60)
        torch.testing.assert_close(ours, torch.autograd.grad(loss(**made).sum(), made["linear_weight"]))
    assert graphs["unique_graphs"] == before + 1


def test_inductor_takes_them_with_every_size_symbolic(where, monkeypatch):
    monkeypatch.setattr(schedule, "runs_kernels", lambda _: True)  # the fallback can run what was traced for a GPU
    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for tokens in (40, 70):
        assert_matches(compiled, arguments(where, torch.float16, (tokens,), 256, 32, workspace_bytes=60 * 256 * 2))


def test_none_are_saved_of_a_count_that_depends_on_data(monkeypatch):
    monkeypatch.setattr(schedule, "runs_kernels", lambda _: True)

    def of_some(input, linear_weight, target):
        return loss(input=input[(some := target >= 0)], linear_weight=linear_weight, target=target[some])

    assert_matches(
        torch.compile(of_some, backend="aot_eager", fullgraph=True), arguments("cpu", torch.float16, hidden=32)
    )


@pytest.mark.parametrize("name", ["float16", "statistics"])
def test_opcheck(kernel_device, traced_as_on_a_gpu, name):
    dtype, options = CALLS[name]
    made = arguments(kernel_device, dtype, (20,), 50, 32, **options)
    op = torch.ops.fused_losses.linear_token_stats if "index" in made else torch.ops.fused_losses.linear_cross_entropy
    torch.library.opcheck(op.default, [made.pop(key) for key in list(made)[:3]], made)
