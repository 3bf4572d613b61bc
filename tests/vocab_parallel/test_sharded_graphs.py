"""The collectives in traced graphs, and sharded losses under Inductor, export and CUDA graphs."""

import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from capture import assert_replays_without_a_skip, assert_the_host_never_waits
from cases import OPTIONS, arguments, loss, stats
from expecttest import assert_expected_inline
from helpers import ROOT, Recorder
from ranks import fake_world, on_ranks
from reference import assert_matches, assert_stats_match, results
from shards import over, shard_of, uneven
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import torch_fused_losses as tfl

FORMS = {"logits": {}, "saved": {"hidden": 32}, "recomputed": {"hidden": 32, "workspace_bytes": 2**12}}


@pytest.fixture
def eight_ranks():
    with fake_world(3, 8) as group:
        yield group


def collectives_of(function, made):
    """Our ops and the collectives in the forward and the backward graph, in order. Neither graph runs."""
    lines = []

    def describe(node):
        namespace, name = getattr(node.target, "namespace", ""), getattr(node.target, "_opname", "")
        if namespace == "_c10d_functional" and name != "wait_tensor":
            sent = node.args[0].meta["val"]
            return f"{name}({str(sent.dtype).removeprefix('torch.')}{list(sent.shape)})"
        return name if namespace in ("fused_losses", "_c10d_functional") else None

    def record(module, _):
        lines.append(" ".join(filter(None, map(describe, module.graph.nodes))))
        outputs = [node and node.meta["val"] for node in module.graph.output_node().args[0]]
        return make_boxed_func(lambda *_: [t if t is None else torch.zeros(t.shape, dtype=t.dtype) for t in outputs])

    backend = aot_autograd(fw_compiler=record, bw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    results(torch.compile(function, backend=backend, fullgraph=True), made)
    return "\n".join(lines)


def test_the_collectives_of_eight_ranks(eight_ranks):
    def graphs(**options):
        return collectives_of(loss, arguments("cpu", torch.bfloat16, (100,), 64, group=eight_ranks, **options))

    assert_expected_inline(
        graphs(),
        """\
_shard_stats all_reduce(int32[1709]) wait_tensor _merge
_cross_entropy_backward""",
    )
    assert_expected_inline(
        graphs(hidden=32),
        """\
_linear_shard_stats all_reduce(int32[1837]) wait_tensor _merge
_grad_saved_logits _linear_cross_entropy_backward all_reduce(bfloat16[100, 32]) _linear_cross_entropy_backward wait_tensor""",
    )
    assert_expected_inline(
        graphs(hidden=32, workspace_bytes=2**14),
        """\
_linear_shard_stats all_reduce(int32[1837]) wait_tensor _merge
_linear_cross_entropy_backward all_reduce(bfloat16[100, 32]) _linear_cross_entropy_backward wait_tensor""",
    )
    assert_expected_inline(
        graphs(hidden=32, workspace_bytes=2**12),
        """\
_linear_shard_stats all_reduce(int32[1837]) wait_tensor _merge
_linear_cross_entropy_backward all_reduce(bfloat16[100, 32]) wait_tensor""",
    )
    assert_expected_inline(
        graphs(ids=(5,), entropy=True, logit_scale="learned"),
        """\
_pick_targets _shard_stats all_reduce(int32[4525]) wait_tensor _pick_targets _merge
_grad_coefficients _cross_entropy_backward all_reduce(float32[]) wait_tensor""",
    )


def test_the_collectives_of_sequence_parallelism(eight_ranks):
    mesh = DeviceMesh.from_group(eight_ranks, "cpu")

    def step(input, linear_weight, target):
        hidden, weight = (
            DTensor.from_local(*pair) for pair in [(input, mesh, [Shard(1)]), (linear_weight, mesh, [Shard(0)])]
        )
        return tfl.linear_cross_entropy(hidden, weight, target)

    made = arguments("cpu", torch.bfloat16, (2, 5), 64, 32) | {"target": torch.zeros(2, 40, dtype=torch.int64)}
    assert_expected_inline(
        collectives_of(step, made),
        """\
_watch_dtensors all_gather_into_tensor(bfloat16[1, 2, 5, 1, 32]) wait_tensor _linear_shard_stats all_reduce(int32[1369]) wait_tensor _merge
_grad_saved_logits _linear_cross_entropy_backward reduce_scatter_tensor(bfloat16[8, 2, 5, 1, 32]) _linear_cross_entropy_backward wait_tensor""",
    )


def test_the_rank_is_part_of_the_graph(eight_ranks):
    """Ranks share a compile cache, and with equal shards nothing else tells their graphs apart."""
    graphs = []

    def record(module, _):
        graphs.append(module.code)
        return lambda *_: [torch.zeros(())]

    torch.compile(loss, backend=record, fullgraph=True)(**arguments("cpu", group=eight_ranks))
    assert "group_rank = 3, group_size = 8" in graphs[0]


@pytest.mark.parametrize("form", FORMS)
@on_ranks(2, 4, devices=["fallback"])
def test_all_ranks_trace_the_same_collectives(group, device, form):
    """An empty shard's gradient is a constant, whose sum a compiler could move into forward."""
    made = shard_of(arguments(device, **FORMS[form]), group, uneven(301, group))
    collectives = [re.findall(r"all_reduce\S+", graph) for graph in collectives_of(loss, made).splitlines()]
    backward = [] if form == "logits" else ["all_reduce(float32[37,"]
    checks = 1 + group.size() * (1 if form == "logits" else 1 + 2 * 8)  # with a sketch of 8 hidden features
    assert collectives == [[f"all_reduce(int32[{(2 * group.size() + 1) * 37 + checks}])"], backward]


@pytest.mark.parametrize("form", ["logits", "saved"])
@on_ranks(2, devices=["fallback", pytest.param("kernels", marks=pytest.mark.gpu)])
def test_inductor(group, device, form):
    made = arguments(device, torch.bfloat16, width=300, **FORMS[form], **OPTIONS["smoothing"])
    compiled = over(group, torch.compile(loss, fullgraph=True))
    if form == "saved":
        _, (_, backward) = run_and_get_code(results, compiled, made)
        calls = re.findall(r"torch\.ops\.(?:fused_losses|_c10d_functional)\.(\w+)\.default\(", backward)
        head = "_linear_cross_entropy_backward"
        assert calls == ["_grad_saved_logits", head, "all_reduce_", head, "wait_tensor"]
    assert_matches(compiled, made)


@pytest.mark.parametrize("form", ["logits", "saved"])
@on_ranks(2, devices=["fallback", pytest.param("kernels", marks=pytest.mark.gpu)])
def test_compiled_statistics(group, device, form):
    made = arguments(device, ids=(3,), entropy=True, argmax=True, **FORMS[form], **OPTIONS["learned scale"])
    compiled = torch.compile(stats, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_stats_match(over(group, compiled, uneven(301, group)), made)


@pytest.mark.parametrize("form", ["logits", "saved"])
@on_ranks(2, devices=["fallback", pytest.param("kernels", marks=pytest.mark.gpu)])
def test_one_graph_serves_every_token_count(group, device, form):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = over(group, torch.compile(loss, fullgraph=True, dynamic=True, backend=backend))
    for tokens in (7, 8, 129, 1000):
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            assert_matches(compiled, arguments(device, torch.bfloat16, (tokens,), 300, **FORMS[form]))


@pytest.mark.parametrize(("workspace_bytes", "matmuls"), [(2**20, 3), (40000, 3), (2**12, 4)])
@on_ranks(2, devices=["fallback"])
def test_logits_that_fit_the_workspace_take_three_matmuls(group, device, workspace_bytes, matmuls):
    made = shard_of(arguments(device, width=300, hidden=32, ignored=0, workspace_bytes=workspace_bytes), group)
    with torch.profiler.profile(with_flops=True) as profile:
        results(loss, made | {"linear_weight": made["linear_weight"].detach().requires_grad_()})
    shapes = [event.input_shapes for event in profile.events() if event.name in ("aten::mm", "aten::addmm_")]
    matrices = [[shape for shape in operands if shape][-2:] for operands in shapes]
    assert sum(rows * inner * columns for (rows, inner), (_, columns) in matrices) == matmuls * 37 * 32 * 150


def test_nothing_is_kept_without_gradients(where, one_rank):
    with Recorder() as recorder, torch.no_grad():
        loss(**arguments(where, hidden=32, group=one_rank))
    assert [args[4] for op, args in recorder.calls if "shard_stats" in op.__name__] == [False]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["_shard_stats", "_merge", "_cross_entropy_backward"]),
        (
            {"hidden": 32},
            ["_linear_shard_stats", "_merge", "_grad_saved_logits", *["_linear_cross_entropy_backward"] * 2],
        ),
    ],
)
def test_the_ops_pass_opcheck(where, one_rank, options, expected):
    # With whole runs of classes and no ignored token, no output has bytes that nothing wrote.
    made = arguments(where, torch.bfloat16, width=256, ignored=0, group=one_rank, **options)
    with Recorder() as recorder:
        loss(**made).backward()
    assert [op.__name__.removesuffix(".default") for op, _ in recorder.calls] == expected
    for op, args in recorder.calls:
        torch.library.opcheck(op, [a.detach() if isinstance(a, torch.Tensor) else a for a in args])


class Head(tfl.nn.LinearHead):
    def forward(self, hidden, target):
        return super().forward(hidden, target=target, group=dist.group.WORLD, workspace_bytes=2**16)


def test_export(where, one_rank):
    def inputs(tokens):
        return torch.randn(tokens, 32, device=where), torch.randint(301, (tokens,), device=where)

    model, tokens = Head(32, 301, device=where), torch.export.Dim("tokens")
    program = torch.export.export(model, inputs(9), dynamic_shapes=({0: tokens}, {0: tokens}))
    assert [str(node.target) for node in program.graph.nodes if node.op == "call_function"] == [
        "fused_losses.linear_cross_entropy.default"
    ]
    batch = inputs(500)
    torch.testing.assert_close(program.module()(*batch), model(*batch))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [*FORMS.values(), {"hidden": 32, "ids": (3,), "entropy": True}], ids=",".join)
@pytest.mark.parametrize("where", ["cuda"])
def test_reduce_overhead_captures_nccl_and_skips_no_graph(one_rank, options):
    def batch(ignored):
        return arguments("cuda", torch.bfloat16, (300,), ignored=ignored, group=one_rank, **options)

    assert_replays_without_a_skip(batch, dynamic=False)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [*FORMS.values(), {"ids": (3,), "entropy": True, "argmax": True}], ids=",".join)
@pytest.mark.parametrize("where", ["cuda"])
def test_the_host_never_waits(one_rank, options):
    made = arguments("cuda", torch.bfloat16, group=one_rank, **options)
    results(loss, made)  # NCCL connects
    assert_the_host_never_waits(made)


BAD_TARGET_SCRIPT = """
import sys, torch, torch.distributed as dist, torch_fused_losses as tfl
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[1], 2), rank=int(sys.argv[2]), world_size=2)
logits, target = torch.zeros(2, 4, device="cuda"), torch.tensor([0, 8], device="cuda")
print(tfl.cross_entropy(logits, target, group=dist.group.WORLD).item())
"""


@pytest.mark.gpu
def test_a_bad_target_trips_a_device_assert_on_every_rank(tmp_path):
    command = [sys.executable, "-c", BAD_TARGET_SCRIPT, tmp_path / "store"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for process in [subprocess.Popen([*command, rank], cwd=ROOT, **pipes) for rank in "01"]:
        assert "a target or index is neither a class id nor ignore_index" in process.communicate(timeout=120)[0]
        assert process.returncode != 0
