"""The example and the benchmarks of the divergence."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fusing import llama
from helpers import Recorder
from offline import in_this_process, save_tokenizer

from benchmarks import divergence, divergence_errors, report

STEPS = 6


def test_the_example_prints_two_curves_that_agree_and_fall(tmp_path, monkeypatch, capsys, request):
    logging = pytest.importorskip("transformers").logging
    from examples import distil

    request.addfinalizer(partial(logging.set_verbosity, logging.get_verbosity()))
    student, teacher = llama(), llama()
    teacher.lm_head.weight.detach().normal_(0, 0.3)
    for name, model in {"student": student, "teacher": teacher}.items():
        model.save_pretrained(tmp_path / name)
        save_tokenizer(tmp_path / name)
    options = f"--student {tmp_path}/student --teacher {tmp_path}/teacher --steps {STEPS} --batch 8 --length 32"
    monkeypatch.setattr("sys.argv", ["distil", *options.split(), "--learning-rate", "0.01"])
    monkeypatch.setattr(distil, "multiprocessing", SimpleNamespace(get_context=in_this_process))
    with Recorder() as recorder:
        distil.main()

    rows = [line.split()[-2:] for line in capsys.readouterr().out.splitlines()[-STEPS - 4 : -2]]
    unfused, fused = ([float(each) for each in column] for column in zip(*rows, strict=True))
    assert fused == pytest.approx(unfused, rel=0.02 if torch.cuda.is_available() else 1e-3)
    *_, before, after = fused
    assert after < 0.9 * before
    assert sum(op.__name__ == "_linear_divergence.default" for op, _ in recorder.calls) == STEPS + 2


@pytest.mark.parametrize("beta", [0.0, 1.0, 0.5])
@pytest.mark.parametrize("name", ["ours", "eager", "trl"])
def test_the_benchmarks_contenders_compute_the_same(where, name, beta):
    if name == "trl":
        pytest.importorskip("trl.kernels.chunked_divergence")
    case = divergence.DivergenceCase(20, 16, 32, 128, beta, masked=0.3, dtype=torch.float32)
    inputs = divergence.make_inputs(case, where)
    found = divergence.step_of(getattr(divergence, name)(case), inputs)
    torch.testing.assert_close(found, divergence.exact(case, inputs), check_dtype=False, rtol=1e-4, atol=1e-6)
    assert len(divergence.floor(inputs)()) == 4


@pytest.mark.gpu
def test_the_benchmark_reports_a_case():
    result = divergence.measure(divergence.DivergenceCase(256, 64, 128, 1024, 0.5), ["ours", "eager"], 1)
    assert result["contenders"]["ours"]["gradient_error"] < 2 * result["contenders"]["eager"]["gradient_error"]
    assert "256x64/128x1024, beta 0.5" in report.table(result)


@pytest.mark.parametrize("beta", [0.0, 1.0, 0.5])
def test_the_error_study_repeats_the_kernels_roundings(kernel_device, beta):
    """Its results lie far nearer to the kernels' than either do to float64."""
    case = divergence.DivergenceCase(64, 512, 512, 700, beta)
    inputs = divergence.make_inputs(case, kernel_device)
    _, grad_input, _ = divergence.step_of(divergence.ours(case), inputs)
    hidden, weight, teacher_hidden, teacher_weight = (each.detach().float() for each in inputs[:4])
    logits = hidden @ weight.T, teacher_hidden @ teacher_weight.T
    _, gradient = divergence_errors.terms(*[divergence_errors.stored(z) - z.logsumexp(1, True) for z in logits], beta)
    emulated = ((gradient / 64).bfloat16().float() @ weight).bfloat16()
    exact = divergence.exact(case, inputs)[1]
    assert (grad_input - emulated).double().norm() < 0.5 * (grad_input - exact).norm()
