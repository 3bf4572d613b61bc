"""A collection under torch.compile, export and CUDA graphs, and what a call costs the host."""

import io
import sys

import pytest
import torch
from capture import assert_two_graph_launches, host_never_waits
from helpers import Recorder
from many_tables import OPTIMIZERS, Training, assert_matches, batch, collection, upstream_for
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from torch_fused_losses._runtime import launch, launch_cache

PUBLIC_OP = torch.ops.fused_losses.embedding_bag_collection
SMALL = {"a": (31, 8), "b": (37, 4)}


def test_fullgraph(where):
    module = collection(where, dtype=torch.bfloat16)
    module.embedding_bags["words"].requires_grad_(False)
    assert_matches(module, batch(module, weighted=True, padding=2), torch.compile(module, fullgraph=True))


@pytest.mark.parametrize("kind", [None, "adam"])
def test_one_graph_serves_every_count_of_ids_and_every_batch(device, kind):
    module = collection(device, SMALL, mode="mean")
    training = None if kind is None else Training(module, kind, stochastic_rounding=True)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, lengths in enumerate([[[3, 4, 0]] * 2, [[1, 1]] * 2, [[8] * 9, [0] * 9]]):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            made = batch(module, lengths=lengths)
            assert_matches(module, made, compiled) if training is None else training.assert_step(made, compiled)


@pytest.mark.parametrize("kind", ["sgd", "adam"])
def test_compiled_steps_change_the_tables_without_a_copy(where, kind):
    training = Training(collection(where, SMALL), kind)
    compiled = torch.compile(training.module, fullgraph=True)
    _, sources = run_and_get_code(training.assert_steps, call=compiled, lengths=[[2, 3], [4, 1]], weighted=True)
    assert len(sources) == 2, "a new learning rate compiled again"
    assert not [
        line for source in sources for line in source.splitlines() if "= empty_strided" in line and "((3" in line
    ]


def test_compiled_autograd(where):
    training = Training(collection(where, SMALL), "adagrad")
    with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        training.assert_steps(2, lengths=[[2, 3], [4, 1]], weighted=True)


def _detached(value):
    return [*map(_detached, value)] if isinstance(value, list) else value.detach() if torch.is_tensor(value) else value


def test_the_ops_pass_opcheck(where):
    module = collection(where, SMALL)
    made = batch(module, weighted=True)
    torch.library.opcheck(PUBLIC_OP.default, ([*module.parameters()], [0, 1], *made.values()))
    with Recorder() as recorder:
        module(**made).sum().backward()
        module.fuse_optimizer("adam", 0.1)(**made).sum().backward()
    forward, of_weights, of_tables, lookup, update = recorder.calls
    torch.library.opcheck(forward[0], ([t.detach().requires_grad_() for t in forward[1][0]], *forward[1][1:]))
    torch.library.opcheck(*lookup, test_utils=["test_schema", "test_autograd_registration", "test_faketensor"])
    module.step.zero_()
    for op, args in (of_weights, of_tables, update):
        torch.library.opcheck(op, _detached([*args]))


def test_meta_tensors():
    module = collection("meta", dtype=torch.float16)
    output = module(
        torch.empty(9, dtype=torch.int64, device="meta"), torch.empty(4, 3, dtype=torch.int32, device="meta")
    )
    output.sum().backward()
    assert output.shape == (3, 108) and all(table.grad.shape == table.shape for table in module.parameters())


@pytest.mark.parametrize(("strict", "fused"), [(False, True), (True, False)])
def test_export_keeps_the_public_name(where, strict, fused):
    module = collection(where, mode={"users": "mean", "items": "sum", "words": "sum"})
    module = module.fuse_optimizer("adam", 0.1) if fused else module
    sizes = {0: torch.export.Dim("ids")}, {1: torch.export.Dim("batch")}
    program = torch.export.export(module, (*batch(module).values(),), dynamic_shapes=sizes, strict=strict)
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [PUBLIC_OP.default]
    stored, made = io.BytesIO(), batch(module, size=9)
    torch.export.save(program, stored)
    torch.testing.assert_close(torch.export.load(stored).module()(*made.values()), module(**made))


def _of_size(device, tables):
    """A collection with its batch, whose count of ids is the same for any number of tables."""
    module = collection(device, {f"t{number}": (5, 4 + 4 * (number % 2)) for number in range(tables)})
    return module, batch(module, lengths=[[2], [2]] + [[0]] * (tables - 2))


@pytest.mark.parametrize("kind", [None, "adam"])
def test_the_launches_do_not_grow_with_the_tables(kernel_device, monkeypatch, kind):
    def launches(tables):
        module, made = _of_size(kernel_device, tables)
        names = []
        monkeypatch.setattr(
            launch, "_start", lambda kernel, *rest: (names.append(kernel.__name__), start(kernel, *rest))
        )
        Training(module, kind).assert_step(made) if kind else assert_matches(module, made)
        return names

    start = launch._start
    monkeypatch.setattr(launch_cache, "precompile_op", lambda *_: None)
    assert launches(2) == launches(40) != []


def test_the_addresses_of_very_many_tables_take_several_launches(kernel_device, monkeypatch):
    from torch_fused_losses._ops.embedding_bag.collection import kernels

    monkeypatch.setattr(kernels, "_MOST_PLACES", 16)
    Training(_of_size(kernel_device, 7)[0], "adam").assert_steps(1, size=1)


@pytest.mark.parametrize("kind", ["inference", "sgd", "adam"])
def test_a_replayed_step_calls_no_python_function_for_each_table(kernel_device, monkeypatch, kind):
    def calls(tables):
        (module, made), found = _of_size(kernel_device, tables), []
        module = module if kind == "inference" else module.fuse_optimizer(kind, 0.1)
        for step in range(launch_cache.CALLS_BEFORE_RECORDING + 2):
            if step > launch_cache.CALLS_BEFORE_RECORDING:
                sys.setprofile(lambda frame, event, _: found.append(frame.f_code.co_name) if event == "call" else None)
            with torch.set_grad_enabled(kind != "inference"), torch.autograd.set_multithreading_enabled(False):
                output = module(**made)
                if output.requires_grad:
                    output.sum().backward()
        sys.setprofile(None)
        return found

    monkeypatch.setattr(launch_cache, "launcher_of", lambda _: (max, (), {}))  # any function of C
    monkeypatch.setattr(launch_cache._Recorder, "_for_triton", lambda *_: "0")
    few = calls(2)
    assert "replay" in few and len(calls(30)) < len(few) + 10  # a garbage collection may add some


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("kind", [None, *OPTIMIZERS])
def test_the_host_never_waits(kind, dtype):
    module = collection("cuda", dtype=dtype)
    module = module if kind is None else module.fuse_optimizer(kind, 0.1, stochastic_rounding=True)
    made = batch(module, weighted=True, padding=2)
    with host_never_waits():
        module(**made).sum().backward()
    assert made["per_sample_weights"].grad.any()


def _padded(module):
    """The same sizes each time, with another count of ids."""
    lengths = torch.randint(5, (len(module.features), 50))
    return batch(module, lengths=lengths, padding=4 * lengths.numel() - int(lengths.sum()))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sgd", "adam"])
def test_a_captured_step_follows_new_data_and_counts_its_steps(kind):
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(collection("cuda", dtype=torch.bfloat16).fuse_optimizer(kind, 0.1, stochastic_rounding=True))
    (captured, eager), static, graph = modules, _padded(modules[0]), torch.cuda.CUDAGraph()
    upstream = upstream_for(captured, static)
    for module in modules:
        module(**static).backward(upstream)
    with torch.cuda.graph(graph):
        captured(**static).backward(upstream)
    for _ in range(3):
        for name, value in _padded(eager).items():
            static[name].copy_(value)
        graph.replay()
        eager(**static).backward(upstream)
        torch.testing.assert_close(captured.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [None, "adam"])
def test_reduce_overhead_skips_no_graph(kind):
    module = collection("cuda", {"a": (53 + bool(kind), 8), "b": (59, 4)})  # new shapes, first seen in the warm-up
    training = None if kind is None else Training(module, kind)
    counters.clear()
    compiled = torch.compile(module, mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        made = _padded(module)
        assert_matches(module, made, compiled) if training is None else training.assert_step(made, compiled)
    assert_two_graph_launches(lambda: compiled(*made.values(), None).sum().backward())


@pytest.mark.gpu
def test_other_counts_of_ids_and_other_addresses_compile_no_kernel(monkeypatch):
    import triton

    modules, compiled = [collection("cuda").fuse_optimizer("adam", 0.1) for _ in range(2)], []
    modules[0](**batch(modules[0])).sum().backward()
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for size in (2, 16, 1000, 20001):
        modules[1](**batch(modules[1], size)).sum().backward()
    assert compiled == []


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    """In all, and in one table, whose last rows are looked up."""
    rows = 2**31 // 64 + 1000
    module = collection("meta", {"small": (10, 16), "large": (rows, 64), "after": (10, 64)}, dtype=torch.bfloat16)
    module.to_empty(device="cuda")
    for number, table in enumerate(module.parameters()):
        table.detach().zero_()[-1] = number + 1
    values, lengths = torch.tensor([9, rows - 1, 9], device="cuda"), torch.ones(3, 1, dtype=torch.int64, device="cuda")
    output = module(values, lengths)
    assert output.tolist() == [[1] * 16 + [2] * 64 + [3] * 64]
    output.sum().backward()
    assert all(table.grad[-1].eq(1).all() and not table.grad[:-1].any() for table in module.parameters())
    module.fuse_optimizer("rowwise_adagrad", 0.5)(values, lengths).sum().backward()
    assert module(values, lengths).tolist() == (output - 0.5).tolist()
    assert not any(holder.weight[:-1].any() for holder in module.embedding_bags.values())
