"""The embedding bag under torch.compile, the backends, export and CUDA graphs."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bags import MODES, arguments, assert_matches, upstream_for
from capture import assert_replays_without_a_skip, host_never_waits
from expecttest import assert_expected_inline
from helpers import Recorder
from reference import results
from rewriting import KEEP
from torch._inductor.utils import run_and_get_code

import torch_fused_losses as tfl
from torch_fused_losses import embedding_bag

OPTIONS = {
    "sum": {"mode": "sum", "scale_grad_by_freq": True},
    "mean": {"padding_idx": -1, "include_last_offset": True, "tail": 2},
    "max": MODES["max"],
    "weighted": MODES["weighted"],
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


@each_option
def test_fullgraph(where, options):
    assert_matches(torch.compile(embedding_bag, fullgraph=True), arguments(where, torch.bfloat16, **options))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_one_graph_serves_every_batch(where, mode):
    compiled = torch.compile(embedding_bag, fullgraph=True, dynamic=True)
    for number, lengths in enumerate([(3, 4, 0), (1, 1), (8,) * 16, (1000, 0, 24), (1,) * 4097]):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_matches(compiled, arguments(where, torch.bfloat16, lengths, mode=mode))


@pytest.mark.parametrize(("lengths", "mode"), [((), "mean"), ((0, 0), "mean"), ((1,), "mean"), ((30,), "max")], ids=str)
def test_the_smallest_batches(where, lengths, mode):
    assert_matches(torch.compile(embedding_bag, fullgraph=True), arguments(where, lengths=lengths, mode=mode))


def test_a_number_of_bags_that_depends_on_data(where):
    def selected(input, weight):
        return embedding_bag(input[(input[:, 0] > 3).nonzero()[:, 0]], weight)

    compiled, weight = torch.compile(selected, fullgraph=True), arguments(where)["weight"]
    for highest in (11, 3):
        made = {"input": torch.randint(highest, (9, 4), device=where), "weight": weight}
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            torch.testing.assert_close(results(compiled, made), results(selected, made))


def test_jagged_input(where):
    made = arguments(where, include_last_offset=True)
    jagged = {"input": torch.nested.nested_tensor_from_jagged(made["input"], made["offsets"]), "weight": made["weight"]}
    found = results(torch.compile(embedding_bag, fullgraph=True), jagged)
    torch.testing.assert_close(found, results(embedding_bag, made))


@pytest.mark.parametrize("function", [embedding_bag, F.embedding_bag], ids=["ours", "rewritten"])
def test_max_norm_changes_the_table_once_and_in_order(where, any_bag, function):
    def step(input, weight, offsets, function=function):
        before = weight.detach().sum(1)
        return function(input, weight, offsets, max_norm=1.0).sum() + (before * weight.sum(1)).sum()

    made = arguments(where)
    stock = made | {"weight": made["weight"].detach().clone().requires_grad_(), "function": F.embedding_bag}
    torch.testing.assert_close(results(torch.compile(step, backend=KEEP, fullgraph=True), made), results(step, stock))
    torch.testing.assert_close(made["weight"], stock["weight"])


def test_a_sparse_gradient_breaks_the_graph_and_is_right(where):
    made = arguments(where, sparse=True)
    assert_matches(torch.compile(lambda **made: embedding_bag(**made) * 1), made)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="a sparse gradient cannot be compiled"):
        torch.compile(embedding_bag, fullgraph=True)(**made)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(embedding_bag, fullgraph=True)(**made), embedding_bag(**made))


@each_option
def test_the_ops_pass_opcheck(where, options):
    made = arguments(where, torch.bfloat16, **options)
    with Recorder() as recorder:
        embedding_bag(**made, max_norm=2.0).sum().backward()
    renorm, forward, backward = recorder.calls
    torch.library.opcheck(*forward)
    for op, args in (renorm, backward):
        torch.library.opcheck(op, [a.detach() if isinstance(a, torch.Tensor) else a for a in args])
    torch.library.opcheck(torch.ops.fused_losses.embedding_bag.default, (), made)
    assert_matches(torch.ops.fused_losses.embedding_bag, made)


def test_meta_tensors():
    found = results(embedding_bag, arguments("meta", torch.float16, **MODES["weighted"]))
    assert [tuple(value.shape) for value in found.values()] == [(8, 20), (11, 20), (40,)]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_public_name(where, strict, fused):
    module, made = tfl.nn.EmbeddingBag(11, 20, sparse=True, device=where), arguments(where)
    module = module.fuse_optimizer("rowwise_adagrad", 0.1) if fused else module
    sizes = {0: torch.export.Dim("lookups")}, {0: torch.export.Dim("bags")}
    program = torch.export.export(module, (made["input"], made["offsets"]), dynamic_shapes=sizes, strict=strict)
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [
        torch.ops.fused_losses.embedding_bag.default
    ]
    stored, made = io.BytesIO(), arguments(where, lengths=(5, 9))
    torch.export.save(program, stored)
    loaded = torch.export.load(stored).module()
    torch.testing.assert_close(loaded(made["input"], made["offsets"]), module(made["input"], made["offsets"]))


@each_option
def test_the_backend_rewrites_the_function(where, graphs, any_bag, options):
    compiled = torch.compile(lambda **made: F.embedding_bag(**made), backend=KEEP, fullgraph=True)
    assert_matches(compiled, arguments(where, **options))
    assert graphs.ops() == ["embedding_bag"]


def test_the_backend_rewrites_the_module(graphs, any_bag):
    module, ids = torch.nn.EmbeddingBag(11, 4, mode="max", padding_idx=2), torch.randint(11, (5, 3))
    torch.testing.assert_close(torch.compile(module, backend=KEEP, fullgraph=True)(ids), module(ids))
    assert_expected_inline(
        graphs.code(),
        """\
embedding_bag = torch.ops.fused_losses.embedding_bag(args_0, fn_parameters_weight, mode='max', padding_idx=2)
return (embedding_bag,)""",
    )


@pytest.mark.parametrize("kind", [torch.nn.EmbeddingBag, tfl.nn.EmbeddingBag], ids=["stock", "ours"])
def test_a_numpy_padding_index(graphs, any_bag, kind):
    module, ids = kind(11, 4, padding_idx=np.int64(2)), torch.tensor([[1, 2], [2, 2]])
    expected = torch.stack([module.weight[1], torch.zeros(4)])
    torch.testing.assert_close(torch.compile(module, backend=KEEP)(ids), expected)


def test_what_the_backend_leaves_alone():
    made = arguments("cpu", include_last_offset=True)
    ids, table, offsets, _ = made.values()
    jagged = torch.nested.nested_tensor_from_jagged(ids, offsets)
    programs = [
        lambda: F.embedding_bag(ids, table, offsets, sparse=True),
        lambda: F.embedding_bag(jagged, table),
        lambda: F.embedding_bag(ids, table.detach().clone(), offsets, max_norm=1.0, norm_type=-1),
    ]
    findings = [finding for program in programs for finding in tfl.explain(program).findings]
    assert_expected_inline(
        "\n".join(f"{found.op}: {found.reason}" for found in findings),
        """\
None: a sparse gradient cannot be compiled
None: an argument is nested, another tensor subclass, or under `torch.func`
None: `embedding_bag` would refuse its arguments""",
    )


@pytest.mark.gpu
def test_the_kernels_become_part_of_inductors_code():
    made = arguments("cuda", mode="max")
    upstream = upstream_for(made)
    _, sources = run_and_get_code(lambda: torch.compile(embedding_bag, fullgraph=True)(**made).backward(upstream))
    forward, backward = (source[source.index("def call(") :] for source in sources)
    assert "pool_bags" in forward and backward.count("sum_runs") >= 3
    assert "torch.ops.fused_losses" not in forward + backward
    assert backward.count("empty_strided_cuda((11, 20)") == 1, "the gradient is copied"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("options", [*OPTIONS.values(), {"max_norm": 1.0}, {"sparse": True}], ids=",".join)
def test_the_host_never_waits(options, dtype):
    made = arguments("cuda", dtype, **options)
    with host_never_waits():
        found = results(embedding_bag, made)
    assert found["weight"].to_dense().any()


def batch(options):
    """The same sizes each time, with other boundaries."""
    cuts = torch.randint(3001, (49,)).sort().values
    return arguments("cuda", lengths=F.pad(F.pad(cuts, (1, 0)), (0, 1), value=3000).diff().tolist(), **options)


@pytest.mark.gpu
@each_option
def test_a_captured_step_follows_new_data(options):
    static = batch(options)
    upstream, graph = upstream_for(static), torch.cuda.CUDAGraph()
    results(embedding_bag, static, upstream)
    with torch.cuda.graph(graph):
        outputs = results(embedding_bag, static, upstream)
    for _ in range(2):
        for name, value in batch(options).items():
            if isinstance(value, torch.Tensor):
                static[name].detach().copy_(value.detach())
        upstream.normal_()
        for _ in range(2):
            graph.replay()
            torch.testing.assert_close(outputs, results(embedding_bag, static, upstream), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_reduce_overhead_skips_no_graph(dynamic):
    assert_replays_without_a_skip(lambda _: batch(MODES["weighted"]), dynamic, embedding_bag)


@pytest.mark.gpu
def test_a_new_batch_size_compiles_no_kernel(monkeypatch):
    import triton

    results(embedding_bag, arguments("cuda"))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for lengths in [(1,), (8,) * 16, (1000, 0, 24), (70,) * 4097]:
        results(embedding_bag, arguments("cuda", lengths=lengths))
    assert compiled == []
