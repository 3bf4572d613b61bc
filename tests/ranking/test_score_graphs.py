"""What the softmax and the ranking losses promise under autograd, torch.compile, export and CUDA graphs."""

import io
from functools import partial

import pytest
import torch
from capture import assert_two_graph_launches, host_never_waits
from expecttest import assert_expected_inline
from formulas import learned
from helpers import Recorder
from layouts import LAYOUTS, laid_out
from reference import results
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

ops = torch.ops.fused_losses


def attention(device, rows):
    return {
        "input": learned(2, rows, 72, device=device),
        "mask": torch.rand(2, 1, 72, device=device) < 0.8,
        "bias": learned(72, device=device),
    }


def rows_of(width):
    return lambda device, rows: {"input": learned(rows, width, device=device, dtype=torch.bfloat16)}


def scores(device, rows):
    made = {"pos_scores": learned(rows, device=device), "neg_scores": learned(rows, 50, device=device)}
    return made | {"weight": torch.rand(rows, device=device, requires_grad=True)}


def embeddings(device, rows):
    made = {
        name: learned(size, 16, device=device, spread=0.5)
        for name, size in (("query", rows), ("positive", rows), ("negatives", 60))
    }
    return made | {
        "negative_log_q": learned(60, device=device),
        "positive_ids": torch.randint(20, (rows,), device=device),
        "negative_ids": torch.randint(20, (60,), device=device),
        "logit_scale": torch.tensor(1.5, device=device, requires_grad=True),
    }


CALLS = {
    "softmax": (lambda **made: tfl.softmax(**made, scale=0.5, causal=True, window=40, query_offset=30), attention),
    "log_softmax": (lambda input: tfl.log_softmax(input, dtype=torch.float32), rows_of(75)),
    "softmax_loss": (lambda **made: tfl.softmax_loss(**made, reduction="mean"), scores),
    "ranking_loss": (lambda **made: tfl.ranking_loss(**made, margin=0.5), scores),
    "logistic_loss": (lambda **made: tfl.logistic_loss(**made, reduction="none"), scores),
    "sampled_softmax_loss": (lambda **made: tfl.sampled_softmax_loss(**made), embeddings),
    "recomputed": (lambda **made: tfl.sampled_softmax_loss(**made, workspace_bytes=2**17), embeddings),
}
ON_A_GPU = CALLS | {
    "short rows": (lambda input: tfl.softmax(input), rows_of(12)),
    "long rows": (lambda input: tfl.softmax(input), rows_of(70001)),
    "first dim": (lambda input: tfl.softmax(input.T, 0), rows_of(3000)),
}
each_call = pytest.mark.parametrize("name", CALLS)
each_call_on_a_gpu = pytest.mark.parametrize("name", ON_A_GPU)


def assert_same(function, expected, made):
    upstream = torch.randn_like(expected(**made))
    torch.testing.assert_close(results(function, made, upstream), results(expected, made, upstream))


def assert_one_graph(function, device, batches):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for made in batches:
            assert_same(compiled, function, made)
    return compiled


def test_public_schemas():
    assert_expected_inline(
        "\n".join(str(getattr(ops, name).default._schema) for name in list(CALLS)[:6]),
        """\
fused_losses::softmax(Tensor input, int dim=-1, *, ScalarType? dtype=None, float scale=1., Tensor? mask=None, Tensor? bias=None, bool causal=False, SymInt? window=None, SymInt query_offset=0) -> Tensor
fused_losses::log_softmax(Tensor input, int dim=-1, *, ScalarType? dtype=None) -> Tensor
fused_losses::softmax_loss(Tensor pos_scores, Tensor neg_scores, Tensor? weight=None, *, str reduction="sum") -> Tensor
fused_losses::ranking_loss(Tensor pos_scores, Tensor neg_scores, Tensor? weight=None, *, float margin, str reduction="sum") -> Tensor
fused_losses::logistic_loss(Tensor pos_scores, Tensor neg_scores, Tensor? weight=None, *, str reduction="sum") -> Tensor
fused_losses::sampled_softmax_loss(Tensor query, Tensor positive, Tensor negatives, Tensor? weight=None, *, Tensor? positive_log_q=None, Tensor? negative_log_q=None, Tensor? positive_ids=None, Tensor? negative_ids=None, float logit_scale=1., str reduction="mean", int workspace_bytes=1073741824, Tensor? logit_scale_tensor=None) -> Tensor""",
    )


@each_call
def test_backward_twice_and_no_input_changed(device, name):
    function, make = CALLS[name]
    made = make(device, 7)
    before, leaves = {k: v.detach().clone() for k, v in made.items()}, [v for v in made.values() if v.requires_grad]
    output = function(**made)
    upstream = torch.randn_like(output)
    first, second = (torch.autograd.grad(output, leaves, n * upstream, retain_graph=True) for n in (1, 2))
    torch.testing.assert_close([2 * gradient for gradient in first], list(second), rtol=0, atol=0)
    torch.testing.assert_close(made, before, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(output, leaves, upstream, create_graph=True)


@pytest.mark.parametrize("reentrant", [False, True])
@each_call
def test_activation_checkpointing(where, name, reentrant):
    function, make = CALLS[name]
    made = make(where, 7)
    output = checkpoint(
        lambda *given: function(**dict(zip(made, given, strict=True))), *made.values(), use_reentrant=reentrant
    )
    output.backward(upstream := torch.randn_like(output))
    found = {"output": output.detach()} | {k: v.grad for k, v in made.items() if v.requires_grad}
    torch.testing.assert_close(found, results(function, made, upstream), rtol=0, atol=0)


@each_call
def test_the_internal_ops_pass_opcheck(where, name):
    function, make = CALLS[name]
    with Recorder() as recorder:
        function(**make(where, 7)).sum().backward()
    (forward, args), *others = recorder.calls
    torch.library.opcheck(
        forward, [a.detach().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in args]
    )
    assert others
    for op, args in dict(others).items():
        torch.library.opcheck(op, [a.detach() if torch.is_tensor(a) else a for a in args])


@pytest.mark.parametrize("name", list(CALLS)[:6])
def test_the_public_ops_pass_opcheck(where, name):
    made = CALLS[name][1](where, 7) | ({"margin": 0.5} if name == "ranking_loss" else {})
    if "logit_scale" in made:
        made["logit_scale_tensor"] = made.pop("logit_scale")
    positional = [made.pop(a.name) for a in getattr(ops, name).default._schema.arguments[:3] if a.name in made]
    torch.library.opcheck(getattr(ops, name).default, positional, made)


@each_call
def test_meta_tensors(name):
    function, make = CALLS[name]
    found, expected = (results(function, make(device, 7)) for device in ("meta", "cpu"))
    assert [(t.shape, t.dtype) for t in found.values()] == [(t.shape, t.dtype) for t in expected.values()]


@each_call_on_a_gpu
def test_one_graph_serves_every_row_count(where, name):
    function, make = ON_A_GPU[name]
    counts = (7, 8, 129, 1000, 4097) if where == "cuda" else (7, 8, 129)
    compiled = assert_one_graph(function, where, [make(where, rows) for rows in counts])
    assert_same(compiled, function, make(where, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in ON_A_GPU if name not in ("first dim", "recomputed")])
def test_inlined_kernels_serve_every_row_count(name):
    """Only the rows are dynamic here: a dynamic row length leaves the op opaque."""
    function, make = ON_A_GPU[name]
    compiled = torch.compile(function, fullgraph=True)
    for rows in (5, 6):
        results(compiled, make("cuda", rows))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (7, 8, 129, 1000, 4097):
            assert_same(compiled, function, make("cuda", rows))


def test_one_graph_serves_a_growing_cache_of_keys(where):
    def decode(input, mask):
        return tfl.softmax(input, mask=mask, causal=True, window=50, query_offset=input.shape[-1] - input.shape[-2])

    def step(keys):
        return {"input": learned(2, 3, 4, keys, device=where), "mask": torch.rand(2, 1, 1, keys, device=where) < 0.8}

    assert_one_graph(decode, where, map(step, (5, 17, 75, 80, 1025, 40000)))


def test_one_graph_serves_every_batch_of_in_batch_negatives(where):
    def losses(query, items):
        scores, ids = query @ items.T, torch.arange(len(items), device=where)
        sampled = tfl.sampled_softmax_loss(query, items, items, positive_ids=ids, negative_ids=ids)
        return sampled + tfl.softmax_loss(scores.diagonal(), scores, reduction="mean")

    def batch(rows):
        return {name: learned(rows, 16, device=where, spread=0.5) for name in ("query", "items")}

    assert_one_graph(losses, where, map(batch, (7, 33, 300, 1100)))


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_any_number_of_negatives(strict):
    class InBatch(torch.nn.Module):
        def forward(self, query, items):
            return tfl.sampled_softmax_loss(query, items, items)

    rows, (query, items, *_) = {0: torch.export.Dim("rows")}, embeddings("cpu", 9).values()
    program = torch.export.export(InBatch(), (query, items), dynamic_shapes=(rows, rows), strict=strict)
    torch.testing.assert_close(program.module()(query[:5], items[:5]), InBatch()(query[:5], items[:5]))


class Model(torch.nn.Module):
    def forward(self, made):
        return [function(**made[name]) for name, (function, _) in CALLS.items()]


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_public_names(where, strict):
    def inputs(rows):
        return {name: make(where, rows) for name, (_, make) in CALLS.items()}

    rows = torch.export.Dim("rows")
    shapes = {
        name: {key: {d: rows for d, size in enumerate(tensor.shape) if size == 9} for key, tensor in made.items()}
        for name, made in inputs(9).items()
    }
    program = torch.export.export(Model(), (inputs(9),), dynamic_shapes=(shapes,), strict=strict)
    names = [str(node.target) for node in program.graph.nodes if "fused_losses" in str(node.target)]
    assert names == [f"fused_losses.{name}.default" for name in [*list(CALLS)[:6], "sampled_softmax_loss"]]
    torch.export.save(program, stored := io.BytesIO())
    made = inputs(50)
    torch.testing.assert_close(torch.export.load(stored).module()(made), Model()(made))


@pytest.mark.parametrize(("name", "frozen"), [("ranking_loss", "neg_scores"), ("sampled_softmax_loss", "negatives")])
def test_a_trace_made_with_a_frozen_operand_refuses_to_train_it(name, frozen):
    function, make = CALLS[name]
    made = make("cpu", 7)
    traced = make_fx(lambda made: function(**made))(made | {frozen: made[frozen].detach()})
    with pytest.raises(RuntimeError, match="trace it again"):
        traced(made).backward()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["softmax", "ranking_loss"])
def test_compiled_layouts(name, layout):
    function, make = CALLS[name]
    made = {key: laid_out(tensor, layout) for key, tensor in make("cuda", 16).items()}
    torch.testing.assert_close(results(torch.compile(function, fullgraph=True), made), results(function, made))


@pytest.mark.gpu
def test_operands_that_the_graph_computes():
    def attend(input, mask, bias):
        kept, added = (~mask).expand(input.shape), (2 * bias)[1:].expand(1, 71)
        probabilities = tfl.softmax(input.sin()[..., 1:], mask=kept[..., :-1], bias=added)
        return tfl.softmax_loss(input[0, :, 0].cos(), probabilities[1].T[:16], reduction="none")

    assert_same(torch.compile(attend, fullgraph=True), attend, attention("cuda", 16))


@pytest.mark.gpu
@each_call_on_a_gpu
def test_reduce_overhead_replays_without_a_skip(name):
    function, make = ON_A_GPU[name]
    counters.clear()
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(compiled, function, made := make("cuda", 33))
    assert_two_graph_launches(lambda: results(compiled, made))


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(CALLS)[:5])
def test_the_kernels_are_part_of_inductors_code(name):
    function, make = CALLS[name]
    step = partial(results, torch.compile(function, fullgraph=True), make("cuda", 33))
    step()
    with torch.profiler.profile() as profile:
        step()
    assert not [event.name for event in profile.events() if event.name.startswith("fused_losses::")]


@pytest.mark.gpu
@each_call_on_a_gpu
def test_a_hand_made_graph_replays_on_new_data(name):
    function, make = ON_A_GPU[name]
    made = make("cuda", 33)
    upstream = torch.randn_like(function(**made))
    with host_never_waits():
        results(function, made, upstream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = results(function, made, upstream)
    for _ in range(2):
        for key, tensor in make("cuda", 33).items():
            made[key].detach().copy_(tensor)
        upstream.normal_()
        graph.replay()
        torch.testing.assert_close(captured, results(function, made, upstream), rtol=0, atol=0)


@pytest.mark.gpu
@each_call
def test_a_new_row_count_compiles_no_kernel(monkeypatch, name):
    import triton

    function, make = CALLS[name]
    results(function, make("cuda", 130))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for rows in (129, 144, 1000, 4097):
        results(function, make("cuda", rows))
    assert not compiled
