"""The errors on rows like a trained model's, capturing, and the commands that measure the 8-bit head."""

import json
from functools import partial
from unittest import mock

import pytest
import reference
import torch
from capture import assert_replays_without_a_skip, host_never_waits
from cases import loss
from eight_bits import PRECISIONS, changed, emulated, forced, small
from reference import relative_error, results

from benchmarks import __main__ as benchmark
from benchmarks import contenders, fp8, fp8_errors, fp8_training
from benchmarks.errors import formula, trained_like
from torch_fused_losses._ops.fp8 import choice, fallback
from torch_fused_losses.functional import _linear_cross_entropy

each_precision = pytest.mark.parametrize("precision", PRECISIONS)

# The loss's change, the errors of the input's and the weight's gradients, and that of the median unnamed row.
TARGETS = {"fp8_gradients": (1e-4, 0.04, 0.02, 0.02), "fp8": (0.005, 0.05, 0.11, 0.06)}


def run(function, operands, **options):
    hidden, weight, target = operands
    made = dict(input=hidden.detach().requires_grad_(), linear_weight=weight.detach().requires_grad_(), target=target)
    return list(results(function, made | options).values())


def assert_within(found, wanted, target, limits):
    errors = fp8_errors.errors(found, [each.double() for each in wanted], target)[:4]
    assert all(abs(error) <= limit for error, limit in zip(errors, limits, strict=True)), errors


@each_precision
def test_the_emulation_meets_the_targets(precision):
    operands = trained_like(4096, 64, 2048, "cpu", shared_mean=50)
    exact = formula(operands, torch.float64, False)
    assert_within(run(forced(precision), operands), exact, operands[2], TARGETS[precision])


def test_centres_keep_a_common_offset_from_the_rounding():
    made = changed(small("cpu"), input=lambda x: x.add_(20), linear_weight=lambda w: w.sub_(w.mean(1, True)).add_(2))
    exact, describe = results(reference.loss, made, dtype=torch.float64), fallback.describe_columns

    def uncentred(*arguments):
        return [columns._replace(centres=0 * columns.centres) for columns in describe(*arguments)]

    with_centres = results(forced("fp8"), made)
    with mock.patch.object(fallback, "describe_columns", uncentred):
        without = results(forced("fp8"), made)
    for name in ("input", "linear_weight"):
        assert 4 * relative_error(with_centres[name], exact[name]) < relative_error(without[name], exact[name])


@pytest.mark.gpu
@each_precision
@pytest.mark.parametrize(("hidden", "workspace_mib"), [(1024, 4096), (1024, 256), (4096, 1024)])
def test_the_kernels_on_peaked_rows(precision, hidden, workspace_mib):
    operands, workspace = trained_like(16384, hidden, 50257, "cuda", 50), {"workspace_bytes": workspace_mib * 2**20}
    ours = run(loss, operands, precision=precision, **workspace)
    assert all(map(torch.equal, ours, run(forced(precision), operands, **workspace))), "such a call needs no force"
    assert_within(ours, formula(operands, torch.float64, False), operands[2], TARGETS[precision])
    assert_within(ours, run(emulated(precision), operands), operands[2], (0.001, 0.01, 0.01, 0.015))


@pytest.mark.gpu
def test_the_host_never_waits():
    made = small("cuda", (700,), 50257, 1024, bias=True, label_smoothing=0.1)
    with host_never_waits():
        found = [results(forced("fp8"), made) for _ in range(4)]  # the last is a replay
    assert found[-1]["input"].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "dynamic"), list(zip(PRECISIONS, (False, True), strict=True)))
def test_a_step_replays_as_a_cuda_graph(precision, dynamic):
    with choice.forcing():
        batch = partial(small, "cuda", (700,), 50257, 1024)  # the kernels of the peaked rows
        assert_replays_without_a_skip(
            lambda ignored: batch(ignored=ignored), dynamic, partial(loss, precision=precision)
        )


@pytest.mark.gpu
def test_the_benchmark_times_each_precision(tmp_path):
    options = "--shape 8192x1024x50257 --use fp8 --contenders ours ours-fp8 --rounds 1 --out"
    benchmark.main([*options.split(), str(tmp_path)])
    rows = json.loads((tmp_path / "results.json").read_text())["results"][0]["contenders"]
    assert list(rows) == ["ours", "ours-fp8", "ours-fp8-1GiB"]
    assert rows["ours"]["gradient_error"] != rows["ours-fp8"]["gradient_error"] < 0.05


@pytest.mark.parametrize("name", ["ours-fp8", "torchao"])
def test_the_benchmarks_contenders_agree(name):
    if name == "torchao":
        pytest.importorskip("torchao")
    if torch.cuda.is_available():
        pytest.skip("on a GPU, torchao takes no tensors of the CPU")
    _, (case,) = benchmark.parse("--shape 32x16x64 --use fp8 --softcap 9".split())
    inputs = contenders.make_inputs(case, "cpu")
    for make in fp8.settings(name, case).values():
        with choice.forcing():
            found = contenders.as_step(make(), case, inputs)()
        assert_within(found, contenders.exact(case, inputs), inputs.target, (0.1, 0.2, 0.2, 0.3))


def test_the_study_trains_at_each_precision(tmp_path, capsys, monkeypatch):
    tiny = fp8_training.SIZES["cpu"]._replace(width=32, layers=1, batch=4, context=16)
    monkeypatch.setattr(fp8_training, "SIZES", {"cpu": tiny, "cuda": tiny})
    (text := tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog, twice.\n" * 50)
    with mock.patch.object(_linear_cross_entropy, "fp8_op", wraps=_linear_cross_entropy.fp8_op) as op:
        losses = fp8_training.main([str(text), "--steps", "20", "--seeds", "2"])
    assert len(set(losses["fp8"] + losses["fp8_gradients"])) == 4 and op.call_count == 2 * 2 * 20
    assert max(losses["fp8"] + losses["fp8_gradients"]) < 0.5  # guessing among its twelve words would give 2.5
    assert "over exact" in capsys.readouterr().out


def test_the_study_tells_a_difference_from_the_spread():
    losses = {"exact": [3.0, 3.2, 3.1], "fp8_gradients": [3.01, 3.19, 3.1], "fp8": [3.02, 3.221, 3.119]}
    _, _, same, worse = fp8_training.report(losses).splitlines()
    assert same.endswith("no measurable difference") and worse.split()[2:] == ["0.1005", "+0.0200", "0.0006", "worse"]
