"""One graph under torch.compile, for any token count, and never a stale one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import EVERY_SCHEDULE, OPTIONS, arguments, loss, stats
from expecttest import assert_expected_inline
from reference import assert_matches, assert_stats_match, results
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.utils import run_and_get_code

import torch_fused_losses as tfl


@pytest.mark.parametrize(
    "options", ["mean", "everything", "weighted probabilities", "learned normalizer", "capped temperatures"]
)
@pytest.mark.parametrize("hidden", [None, 80])
def test_fullgraph(where, options, hidden):
    made = arguments(where, torch.bfloat16, (3, 11), hidden=hidden, bias=True, **OPTIONS[options])
    assert_matches(torch.compile(loss, fullgraph=True), made)


@pytest.mark.parametrize("ids", [(), (4,)], ids=str)
@pytest.mark.parametrize("hidden", [None, 80])
def test_fullgraph_statistics(where, ids, hidden):
    options = OPTIONS["learned scale"] | {"entropy": True, "argmax": True} if ids else {}
    made = arguments(where, torch.bfloat16, (3, 11), hidden=hidden, ids=ids, **options)
    assert_stats_match(torch.compile(stats, fullgraph=True), made, ("log_prob", "entropy") if ids else ("log_prob",))


def test_edge_values_survive_compilation(where):
    logits = torch.tensor([[1e8, 1e8, -torch.inf], [torch.nan] * 3], device=where, requires_grad=True)
    value = torch.compile(tfl.cross_entropy, fullgraph=True)(logits, torch.tensor([0, -100], device=where))
    value.backward()
    assert value.item() == pytest.approx(0.693147)
    assert logits.grad.tolist() == [[-0.5, 0.5, 0], [0, 0, 0]]


@pytest.mark.gpu
@pytest.mark.parametrize("ids", [None, (3,)], ids=str)
@pytest.mark.parametrize("ignore_index", [-(2**40), 2**40])
def test_an_ignore_index_beyond_32_bits(ids, ignore_index):
    made, name = arguments("cuda", ids=ids) | {"ignore_index": ignore_index}, "target" if ids is None else "index"
    made[name] = made[name].where(made[name] != -100, ignore_index)
    assert_matches(torch.compile(loss, fullgraph=True), made)


@pytest.mark.gpu
def test_a_sequence_of_logits_beyond_32_bits():
    logits = torch.zeros(1, 16386, 131072, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    target = torch.zeros(1, 16385, dtype=torch.int64, device="cuda")
    value = torch.compile(lambda: tfl.cross_entropy(logits[:, :-1], target, dim=-1, reduction="none"), fullgraph=True)()
    value.sum().backward()
    assert value[0, -1].item() == pytest.approx(11.7835, rel=1e-5)
    assert logits.grad[0, -2:, :2].tolist() == [[-1, 2**-17], [0, 0]]


@pytest.mark.parametrize("layout", ["shifted", "image"])
def test_strided_logits(where, layout):
    made = arguments(where, rows=(3, 10), width=21)
    if layout == "shifted":
        made |= {"input": made["input"][:, :-1], "target": made["target"][:, 1:]}
    else:
        made |= {"input": made["input"].transpose(1, 2).contiguous(), "dim": 1}
    assert_matches(torch.compile(loss, fullgraph=True), made)


@pytest.mark.parametrize("schedule", EVERY_SCHEDULE)
def test_one_graph_serves_every_token_count(where, schedule):
    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for tokens, ignored in [(7, 0), (8, 0.3), (129, 0.9), (1000, 0.5), (4097, 0.1)]:
        made = arguments(where, torch.bfloat16, (tokens,), ignored=ignored, **EVERY_SCHEDULE[schedule])
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            assert_matches(compiled, made)
    assert_matches(compiled, arguments(where, torch.bfloat16, (1,), ignored=0, **EVERY_SCHEDULE[schedule]))


@pytest.mark.parametrize("hidden", [None, 32])
@pytest.mark.parametrize("kind", [int, float])
def test_a_normalizer_that_changes_every_step_compiles_twice(hidden, kind):
    made, compiled = arguments("cpu", hidden=hidden), torch.compile(loss, fullgraph=True)
    for count in range(2, 7):
        with torch.compiler.set_stance("default" if count < 4 else "fail_on_recompile"):
            assert_matches(compiled, made | {"normalizer": kind(count)})


@pytest.mark.parametrize("hidden", [None, 32])
def test_a_token_count_that_depends_on_data(where, hidden):
    def selected(input, target, **rest):
        keep = (target != -100).nonzero()[:, 0]
        return loss(input=input[keep], target=target[keep], **rest)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_matches(torch.compile(selected, fullgraph=True), arguments(where, torch.bfloat16, hidden=hidden))


@pytest.mark.parametrize("hidden", [None, 32])
def test_statistics_of_a_token_count_that_depends_on_data(where, hidden):
    def selected(input, index, **rest):
        keep = (index[:, 0] != -100).nonzero()[:, 0]
        found = stats(input=input[keep], index=index[keep], **rest)
        return found.log_prob.sum() - found.entropy.sum()

    made = arguments(where, hidden=hidden, ids=(3,), entropy=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(results(torch.compile(selected, fullgraph=True), made), results(selected, made))


def test_autocast(where):
    """In turn, so that the second dtype meets the first one's cached graph."""
    made = arguments(where, hidden=32, bias=True)
    for dtype in (torch.bfloat16, torch.float16):
        torch.compiler.reset()
        found, expected = (
            results(torch.autocast(where, dtype)(f), made) for f in (torch.compile(loss, fullgraph=True), loss)
        )
        torch.testing.assert_close(found, expected, rtol=0.01, atol=1e-6)


def test_overwrite_input(where):
    def step(input, **rest):
        return loss(input=input * 1.0, overwrite_input=True, **rest)

    assert_matches(torch.compile(step, fullgraph=True), arguments(where))


@pytest.mark.parametrize("schedule", EVERY_SCHEDULE)
def test_backward_twice(where, schedule):
    made = arguments(where, **EVERY_SCHEDULE[schedule])
    # A cached backward that reuses its saved tensors' memory would be served to this run, which retains them.
    with torch._inductor.config.patch(fx_graph_cache=False):
        value = torch.compile(loss, fullgraph=True)(**made)
        first, second = (torch.autograd.grad(k * value, made["input"], retain_graph=True)[0] for k in (2, 3))
    torch.testing.assert_close(second, 1.5 * first)


def test_the_graphs_of_a_training_step():
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def record(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes if "fused_losses" in str(node.target)])
        return make_boxed_func(graph)

    compiled = torch.compile(loss, backend=aot_autograd(fw_compiler=record), fullgraph=True)
    for options in EVERY_SCHEDULE.values():
        compiled(**arguments("cpu", **options)).backward()
    assert_expected_inline(
        "\n".join(" ".join(graph) for graph in graphs),
        """\
fused_losses._cross_entropy.default
fused_losses._cross_entropy_backward.default
fused_losses._linear_cross_entropy.default

fused_losses._linear_cross_entropy.default
fused_losses._linear_cross_entropy_backward.default
fused_losses._pick_targets.default fused_losses._token_stats.default
fused_losses._grad_coefficients.default fused_losses._cross_entropy_backward.default
fused_losses._gathered_logits.default fused_losses._pick_targets.default fused_losses._linear_token_stats.default
fused_losses._grad_coefficients.default fused_losses._linear_cross_entropy_backward.default
fused_losses._support_members.default fused_losses._support_columns.default fused_losses._support_normalise.default
fused_losses._support_normalise_backward.default fused_losses._support_columns_backward.default
fused_losses._support_members.default fused_losses._support_dots.default fused_losses._support_normalise.default
fused_losses._support_normalise_backward.default fused_losses._support_dots_backward.default""",
    )


@pytest.mark.gpu
def test_loop_free_kernels_become_part_of_inductors_code():
    made = arguments("cuda", torch.bfloat16)
    _, sources = run_and_get_code(lambda: torch.compile(loss, fullgraph=True)(**made).backward())
    forward, backward = (source[source.index("def call(") :] for source in sources)
    assert "row_statistics" in forward and "row_objective" in forward and "row_gradient" in backward
    assert "torch.ops.fused_losses" not in forward + backward
    # Our three kernels and one, and a fill with which Inductor allocates each of the two scalars.
    assert forward.count(".run(") <= 5 and backward.count(".run(") == 1, "a buffer is copied"


# Each run is a fork that has not met the package, which spares it PyTorch's imports.
UPGRADE_SCRIPT = """
import multiprocessing, pathlib, threading
import torch, torch._inductor.compile_fx
from torch._dynamo.utils import counters
from torch._inductor.codecache import CacheBase
CacheBase.get_system()  # hashes all of Triton

def print_gradient_and_cache_hits():
    import torch_fused_losses as tfl
    logits = torch.zeros(1, 2, requires_grad=True)

    def step():
        torch._inductor.config.unsafe_marked_cacheable_functions = {"another library": "1"}
        torch.compile(tfl.cross_entropy, fullgraph=True)(logits, torch.tensor([0])).backward()

    # A thread has its own configuration, which the import has not seen.
    worker = threading.Thread(target=step)
    worker.start()
    worker.join()
    print(logits.grad[0, 1].item(), counters["aot_autograd"]["autograd_cache_hit"])

def run():
    process = multiprocessing.get_context("fork").Process(target=print_gradient_and_cache_hits)
    process.start()
    process.join()

run()
run()
formula = pathlib.Path("torch_fused_losses/_ops/cross_entropy/ops.py")
formula.write_text(formula.read_text().replace("coefficients(grads.value)", "coefficients(2 * grads.value)"))
run()
"""


def test_an_upgrade_does_not_meet_a_stale_cache(tmp_path):
    shutil.copytree(Path(tfl.__file__).parent, tmp_path / "torch_fused_losses")
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", UPGRADE_SCRIPT]
    output = subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    assert output.stdout.splitlines() == ["0.5 0", "0.5 1", "1.0 0"]
