"""TRL's real trainers, with and without us: the same losses, metrics and weights."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from trl_runs import TRAINERS, assert_same, build, enabled, ops_that_run, run, scratch, train

import torch_fused_losses as tfl
from benchmarks import measure, report, trainers
from torch_fused_losses._runtime.runner import runs_kernels

pytest.importorskip("trl")

STATS, DIAGNOSTICS, LOSS = "_linear_token_stats", "_linear_token_diagnostics", "_linear_cross_entropy"
OPS = {"SFT": STATS, "DPO": DIAGNOSTICS, "KTO": DIAGNOSTICS, "GRPO": STATS, "RLOO": STATS}
OPS["Distillation"] = "_linear_divergence"
BODY = {"target_modules": ["q_proj", "down_proj"]}

each_trainer = pytest.mark.parametrize("name", TRAINERS)


@pytest.fixture
def device(device, monkeypatch):
    """Where the kernels run, TRL passes only the tokens that count, as it does on a GPU."""
    if runs_kernels(torch.ones(1, device=device)):
        monkeypatch.setattr("trl.trainer.utils._use_triton", lambda _: True)
    return device


def compare(name, tolerance=1e-4, **options):
    """Returns the ops that ran."""
    theirs = run(name, **options)
    with enabled():
        ours = run(name, **options)
    assert_same(ours, theirs, tolerance)
    return ours.ops


@each_trainer
def test_each_trainer(device, name):
    is_summed = name == "SFT" and runs_kernels(torch.ones(1, device=device))
    assert compare(name, device=device).count(LOSS if is_summed else OPS[name]) >= 3


@each_trainer
def test_with_lora_on_the_body_and_accumulated_gradients(where, name):
    assert OPS[name] in compare(name, device=where, lora=BODY, gradient_accumulation_steps=2, max_steps=2)


@each_trainer
def test_lora_on_the_head_is_refused_as_without_us(name):
    refusal = partial(pytest.raises, ValueError, match="PEFT adapter to `lm_head` is not supported")
    with refusal() as theirs:
        run(name, lora={"target_modules": ["lm_head"]})
    with enabled(), refusal() as ours:
        run(name, lora={"target_modules": ["lm_head"]})
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("name", ["DPO", "Distillation"])
def test_with_a_trained_copy_of_the_head_beside_lora(where, name):
    assert OPS[name] in compare(name, device=where, lora=BODY | {"modules_to_save": ["lm_head"]})


@each_trainer
def test_a_fused_model_trains_as_the_plain_one_does_without_us(where, name):
    theirs = run(name, device=where, max_steps=2)
    with enabled():
        ours = run(name, device=where, max_steps=2, change_model=partial(tfl.fuse, always=True))
    assert_same(ours, theirs)


@pytest.mark.parametrize("name", ["DPO", "Distillation"])
def test_it_acts_on_a_trainer_that_is_already_built(where, name):
    theirs = run(name, device=where)
    with scratch() as folder:
        trainer = build(name, folder, where)
        with enabled(workspace_bytes=2**12):
            assert_same(train(trainer), theirs)


def test_sft_takes_no_matmul_in_backward_unless_it_weights_its_tokens(kernel_device, monkeypatch):
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda _: True)
    options = {"device": kernel_device, "max_steps": 1, "gradient_accumulation_steps": 2}
    assert set(compare("SFT", **options)) == {LOSS, "_rescale_"}
    assert set(compare("SFT", loss_type="dft", **options)) == {STATS, "_linear_cross_entropy_backward"}


@pytest.mark.parametrize(
    "name, options",
    [
        ("SFT", {"bf16": True}),
        ("Distillation", {"bf16": True}),
        ("GRPO", {"bf16": True, "cast_lm_head_to_fp32": True}),
    ],
)
def test_in_mixed_precision(where, name, options):
    """One step, since rounding soon changes what is sampled."""
    compare(name, 2e-2, device=where, max_steps=1, **options)


@pytest.mark.parametrize("case", trainers.SUITES["trl"], ids=lambda case: case.trainer)
def test_the_benchmark_compares_the_same_step(where, case, monkeypatch):
    sizes = dict(sequences=2, prompt=3, completion=5, hidden=16, teacher_hidden=24, classes=301, layers=1)
    if where == "cpu":  # which has no events to time with, and no peaks
        monkeypatch.setattr(trainers, "make_steps", partial(trainers.make_steps, device="cpu"))
        for module in (measure, trainers):
            monkeypatch.setattr(module, "peak_mib", lambda step: len(step()))
        monkeypatch.setattr(trainers, "race", lambda steps, rounds, close: dict.fromkeys(steps, 1.0))
    with scratch(), ops_that_run() as ops:
        result = trainers.measure(replace(case, **sizes), ["ours", "trl"], 1)
    assert OPS[case.trainer] in ops and 0 < result["contenders"]["ours"]["gradient_error"] < 0.03
    assert [line.split()[0] for line in report.table(json.loads(json.dumps(result))).splitlines()[2:]] == [
        "ours",
        "trl",
    ]


@pytest.mark.parametrize("name", ["SFT", "DPO", "Distillation"])
def test_in_a_compiled_model(name):
    theirs = run(name, max_steps=1)
    with enabled():
        assert_same(run(name, max_steps=1, torch_compile_backend="eager"), theirs)
