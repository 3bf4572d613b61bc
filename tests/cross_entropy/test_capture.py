"""On a GPU the host never waits, so a step replays as a CUDA graph."""

import copy
import subprocess
import sys

import pytest
import torch
from capture import assert_replays_without_a_skip, assert_the_host_never_waits
from cases import EVERY_SCHEDULE, OPTIONS, arguments, loss
from reference import results

import torch_fused_losses as tfl

pytestmark = pytest.mark.gpu
each_schedule = pytest.mark.parametrize("schedule", EVERY_SCHEDULE)


def batch(schedule, ignored, **options):
    return arguments("cuda", torch.bfloat16, (300,), ignored=ignored, **EVERY_SCHEDULE[schedule], **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        *(OPTIONS[name] for name in ("mean", "scale", "everything", "learned normalizer", "weighted probabilities")),
        {"ids": (), "entropy": True, "argmax": True, "logit_scale": 0.7},
        {"ids": (5,), "entropy": True, **OPTIONS["learned scale"]},
    ],
    ids=",".join,
)
@pytest.mark.parametrize("hidden", [None, 80])
def test_the_host_never_waits(hidden, options, dtype):
    assert_the_host_never_waits(arguments("cuda", dtype, hidden=hidden, bias=True, **options))


@each_schedule
def test_a_captured_step_follows_new_data(schedule):
    static, upstream = batch(schedule, 0.2), torch.ones((), device="cuda")
    results(loss, static, upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = results(loss, static, upstream)
    for ignored, size in [(0.9, 1), (1.0, 1), (0.0, 100), (0.5, 1)]:
        for name, value in batch(schedule, ignored).items():
            if isinstance(value, torch.Tensor):
                static[name].detach().copy_(value.detach() * size if name == "input" else value.detach())
        upstream.normal_()
        for _ in range(2):
            graph.replay()
            torch.testing.assert_close(outputs, results(loss, static, upstream), rtol=0, atol=0, equal_nan=True)


@each_schedule
@pytest.mark.parametrize("dynamic", [False, True])
def test_reduce_overhead_skips_no_graph(schedule, dynamic):
    assert_replays_without_a_skip(lambda ignored: batch(schedule, ignored), dynamic=dynamic)


def test_a_whole_step_with_its_optimizer_is_one_graph():
    def trainer(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, capturable=True)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                value = model[1](model[0](tokens), target=target)
            value.backward()
            optimizer.step()
            return value.detach()

        return step

    def new_batch(ignored):
        tokens.random_(301)
        target.copy_(((tokens + 1) % 301).masked_fill(torch.rand(300, device="cuda") < ignored, -100))

    tokens, target = torch.zeros(2, 300, dtype=torch.int64, device="cuda")
    model = torch.nn.Sequential(torch.nn.Embedding(301, 32), tfl.nn.LinearHead(32, 301)).cuda()
    eager_step, captured_step = trainer(copy.deepcopy(model)), trainer(model)
    new_batch(0)
    first = eager_step()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        captured_step()
    with torch.cuda.graph(graph, stream=stream):
        value = captured_step()
    for step in range(30):
        new_batch(step % 4 / 4)
        graph.replay()
        torch.testing.assert_close(value, eager_step(), rtol=1e-3, atol=0)
    assert value < first / 2


@each_schedule
def test_a_side_stream(schedule):
    made = batch(schedule, 0.2)
    expected, side = results(loss, made), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        late = torch.zeros_like(made["input"])
        torch.cuda._sleep(10**8)  # a kernel on another stream would run ahead and read zeros
        found = results(loss, made | {"input": late.copy_(made["input"].detach()).requires_grad_()})
    side.synchronize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@each_schedule
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(schedule):
    made = batch(schedule, 0.2)
    moved = {name: value.to("cuda:1") if isinstance(value, torch.Tensor) else value for name, value in made.items()}
    torch.testing.assert_close(results(loss, moved), results(loss, made), check_device=False)


@pytest.mark.parametrize("hidden", [None, 32])
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"ids": (3,), "entropy": True}], ids=",".join)
def test_a_new_token_count_compiles_no_kernel(monkeypatch, hidden, options):
    import triton

    def step(tokens):
        results(loss, arguments("cuda", torch.bfloat16, (tokens,), hidden=hidden, **options))

    step(7)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for tokens in (1, 8, 129, 1000, 4096, 4097):
        step(tokens)
    assert compiled == []


BAD_TARGET_SCRIPT = """
import torch, torch_fused_losses as tfl
x, target = torch.zeros(4, 4, device="cuda", requires_grad=True), torch.tensor([0, 1, 2, {target}], device="cuda")
print({call}.item())
"""


@pytest.mark.parametrize(
    ("call", "target"),
    [
        ("tfl.cross_entropy(x, target)", 4),
        ("torch.compile(tfl.cross_entropy, fullgraph=True)(x, target)", -1),
        ("tfl.linear_cross_entropy(x.bfloat16(), x.bfloat16(), target)", 2**32),
        ("tfl.cross_entropy(x.double(), target)", 4),
        ("tfl.token_stats(x, target.expand(4, 4)).lse.sum()", 4),
        ("tfl.linear_token_stats(x.bfloat16(), x.bfloat16(), target.expand(4, 4)).lse.sum()", -1),
    ],
)
def test_a_target_out_of_range_trips_a_device_assert(call, target):
    script = BAD_TARGET_SCRIPT.format(call=call, target=target)
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode != 0
    assert "a target or index is neither a class id nor ignore_index" in finished.stdout + finished.stderr
