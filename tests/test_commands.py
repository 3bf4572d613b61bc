"""The demo, the benchmark, the examples in the docs, and the package without Triton."""

import json
import re
import subprocess
import sys

import pytest
import torch
from capture import assert_two_graph_launches
from helpers import ROOT, examples_of
from torch._dynamo.utils import counters

from benchmarks import __main__ as benchmark
from benchmarks import bags, contenders, host, report, scores, tables, traffic
from benchmarks.settings import settings
from examples import train_language_model as demo
from examples import train_recommender


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the demo is full size: run `make demo`")
def test_the_demo_learns_a_text_and_its_curves_agree(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("the quick brown fox jumps over the lazy dog, twice.\n" * 50)
    stock, fused = demo.main([str(text), "--steps", "12"])
    assert fused.losses == pytest.approx(stock.losses, rel=1e-3)
    assert fused.losses[-1] < fused.losses[0] / 2


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"\xff\xfe", "as UTF-8"), (b"a b", "2 words")]
)
def test_the_demo_refuses_a_file_it_cannot_train_on(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        demo.main([str(tmp_path / "text")])
    assert message in capsys.readouterr().err


def test_the_tensor_parallel_example_follows_the_single_process():
    command = "torch.distributed.run --standalone --nproc-per-node 2 -m examples.tensor_parallel --steps 30"
    output = subprocess.run(
        [sys.executable, "-m", *command.split()], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    )
    parallel, single = zip(*re.findall(r"on 2 ranks (\S+) +in one piece (\S+)", output.stdout), strict=True)
    assert list(map(float, parallel)) == pytest.approx(list(map(float, single)), abs=1e-4)
    assert float(parallel[-1]) < float(parallel[0]) / 2


def test_the_recommender_is_one_call_and_follows_eager(graphs, any_bag):
    runs = train_recommender.main(["--steps", "40", "--batch", "128", "--rows", "50"])
    assert len(graphs.modules) == 2 and graphs.ops()[0] == "_joined_bags" and len(graphs.ops()) == 2
    eager = runs.pop("eager").losses
    assert len(runs) == 2 and all(run.losses == pytest.approx(eager, abs=1e-3) for run in runs.values())
    assert eager[-1] < 0.9 * eager[0]


def test_the_sharded_recommender_follows_the_single_process():
    command = "torch.distributed.run --standalone --nproc-per-node 2 -m examples.train_recommender"
    arguments = [sys.executable, "-m", *command.split(), "--steps", "20", "--batch", "64", "--rows", "50"]
    output = subprocess.run(arguments, cwd=ROOT, check=True, timeout=300, text=True, stdout=subprocess.PIPE).stdout
    eager, sharded = zip(
        *(map(float, line.split()[-2:]) for line in output.splitlines() if "loss at" in line), strict=True
    )
    assert len(eager) == 6 and sharded == pytest.approx(eager, abs=1e-3)


@pytest.mark.gpu
def test_the_recommender_replays_without_a_skip():
    counters.clear()
    model = torch.compile(train_recommender.Recommender(50).cuda(), backend="fused_losses", mode="reduce-overhead")
    batches = list(train_recommender.clicks(50, 256, 4, "cuda"))
    train_recommender.train(model, zip(batches))
    assert_two_graph_launches(lambda: model(batches[0]).backward())


def test_the_docs_give_the_bytes_that_ranks_send():
    page = (ROOT / "docs/performance/sharding.md").read_text()
    assert traffic.table() in page and traffic.table_of_bags() in page


def test_the_benchmark_takes_a_shape(capsys):
    _, (case,) = benchmark.parse(["--shape", "100x64x999", "--use", "frozen", "--dtype", "float16"])
    assert (case.tokens, case.hidden, case.classes, case.use, case.dtype) == (100, 64, 999, "frozen", torch.float16)
    with pytest.raises(SystemExit):
        benchmark.parse(["--shape", "100x0"])
    assert "expected TOKENSxHIDDENxVOCABULARY" in capsys.readouterr().err


def test_the_report_shows_measured_and_skipped_contenders(tmp_path):
    row = {"ms": 2.5, "ratio": 1.25, "peak_mib": 10.0, "loss_error": 1e-7, "gradient_error": 2e-3}
    result = {"title": "a", "target": 1.1, "floor_ms": 2.0, "contenders": {"ours": row, "cce": {"skipped": "absent"}}}
    assert [line.split() for line in report.table(result).splitlines()[2:]] == [
        ["ours", "2.500", "1.250", "10", "1.0e-07", "2.0e-03"],
        ["cce", "absent"],
    ]
    report.plot([result], "a card", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_curve_races_our_workspaces_beside_their_bounds_and_the_peers_settings(tmp_path):
    _, (case,) = benchmark.parse("--shape 16384x4096x128256 --rows peaked --curve 128 256".split())
    assert case.title == "16384x4096x128256, peaked"
    labels = [setting.label for name in ("liger", "cce") for setting in settings(name, case)]
    assert labels == ["liger", "liger-1024", "liger-2048", "liger-4096", "liger-fp32", "cce", "cce-exact"]
    row = {"ms": 2.0, "ratio": 1.0, "peak_mib": 10.0, "loss_error": 0, "gradient_error": 0, "family": "ours"}
    rows = {setting.label: row | {"bound_mib": setting.bound_mib} for setting in settings("ours", case)}
    result = {**vars(case), "title": case.title, "floor_ms": 2.0, "contenders": rows}
    bounds = [line.split()[::4] for line in report.table(result).splitlines()[3:]]
    assert bounds == [["ours-128MiB", "1294"], ["ours-256MiB", "1422"]]
    report.plot([result], "a card", tmp_path / "plot.png")


@pytest.mark.gpu
@pytest.mark.parametrize("case", host.SUITES["host"], ids=lambda case: case.title)
def test_the_benchmark_times_the_host(case):
    rows = host.measure(case, ["ours"], 1)["contenders"]
    assert rows["eager"]["ratio"] == 1 and rows["ours"]["gradient_error"] < 0.02


def test_the_report_compares_with_the_baseline():
    row = {"ms": 2.0, "ratio": 1.0, "peak_mib": 10.0, "loss_error": 0, "gradient_error": 0}
    rows = {"ours": row, "eager": row | {"ms": 3.0, "peak_mib": 40.0}}
    result = {"title": "a", "goal": "less memory", "baseline": "eager", "floor_ms": 2.0, "contenders": rows}
    heading, _, ours, _ = report.table(result).splitlines()
    assert heading.endswith("target less memory") and ours.split()[-2:] == ["1.50", "25.0%"]


@pytest.mark.gpu
def test_the_benchmark_writes_its_results(tmp_path):
    benchmark.main(["--shape", "37x80x301", "--contenders", "ours", "eager", "--rounds", "1", "--out", str(tmp_path)])
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert list(result["contenders"]) == ["ours", "eager", "ours-replayed"]
    assert all(0 < row["gradient_error"] < 0.01 for row in result["contenders"].values())


@pytest.mark.gpu
def test_the_benchmark_times_a_shard(tmp_path):
    options = "--shape 37x80x301 --use sharded --contenders ours --rounds 1 --out"
    benchmark.main([*options.split(), str(tmp_path)])
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert 0 < result["contenders"]["ours-replayed"]["gradient_error"] < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"mode": "weighted"}, {"optimizer": "sgd"}], ids=str)
def test_the_benchmark_times_bags(options):
    result = bags.measure(bags.BagCase(300, 20, 50, 7, "Zipf", **options), ["ours", "eager"], 1)
    assert all(0 < row["gradient_error"] < 1e-4 for row in result["contenders"].values())
    assert report.table(result).splitlines()[3].split()[::6] == ["eager", "1.00"]


@pytest.mark.parametrize("optimizer", tables.OPTIMIZERS)
def test_the_benchmark_times_many_tables(where, monkeypatch, optimizer):
    if where == "cpu":  # which has no timers, peaks or graphs
        monkeypatch.setattr(tables, "race", lambda steps, *_, **__: {name: len(step()) for name, step in steps.items()})
        monkeypatch.setattr(tables, "peak_mib", lambda step: 1.0)
        monkeypatch.setattr(tables, "replayed", lambda step: step)
    result = tables.measure(tables.TablesCase(3, 50, (8, 4), 16, 3, optimizer), ["ours", "eager"], 1, where)
    assert all(0 < result["contenders"][name]["gradient_error"] < 1e-4 for name in ("ours", "eager"))
    _, titles, *rows = report.table(result).splitlines()
    assert "of bandwidth" in titles and [row.split()[0] for row in rows] == ["ours", "eager", "ours-replayed"]


@pytest.mark.parametrize("use", scores.USES)
def test_the_benchmarks_formulas_are_what_ours_compute(use):
    shape = (5, 7, 8) if use.startswith("sampled") else (5, 7) if use.endswith(" loss") else (2, 3, 8, 8)
    by_row, shared = scores.make_inputs(scores.ScoreCase(use, shape, dtype=torch.float32), "cpu")
    torch.testing.assert_close(*(formula(*by_row, *shared) for formula in scores.USES[use]))


@pytest.mark.parametrize("name", ["ours", "eager", "gather", "trl"])
def test_the_benchmarks_contenders_agree_over_a_support(name):
    if name == "trl":
        pytest.importorskip("trl")
    for choices in ("--use support --rows random", "--use support-entropy --rows peaked"):
        _, (case,) = benchmark.parse(f"--shape 12x8x99 --dtype float32 --ignored 0.25 --softcap 9 {choices}".split())
        if contenders.applies(name, case):
            inputs, make = contenders.make_inputs(case, "cpu"), {**contenders.CONTENDERS, "gather": contenders.gather}
            found = contenders.as_step(make[name](case), case, inputs)()
            torch.testing.assert_close(found, contenders.exact(case, inputs), check_dtype=False, rtol=0, atol=1e-4)


@torch._dynamo.config.patch(ignore_logging_functions=set())
def test_the_examples_of_the_backends_run(graphs):
    names = {}
    for example in examples_of("docs/compiler.md"):
        exec(example, names)
    assert graphs.ops() == ["linear_cross_entropy"]


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, torch_fused_losses as tfl
x = torch.zeros(2, 2, requires_grad=True)
target = torch.tensor([0, 1])
(tfl.cross_entropy(x, target) + tfl.linear_cross_entropy(x, x, target)).backward()
tfl.embedding_bag(target[None], x).sum().backward()
tfl.softmax(x), tfl.softmax_loss(x[0], x), tfl.sampled_softmax_loss(x, x, x)
print(x.grad.tolist())
"""


def test_the_cpu_needs_no_triton():
    output = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], check=True, stdout=subprocess.PIPE, text=True)
    assert output.stdout == "[[0.25, 0.75], [0.75, 0.25]]\n"
