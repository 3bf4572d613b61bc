"""What `compat.trl.enable` replaces, and what it says to a TRL that differs."""

import subprocess
import sys

import pytest
from expecttest import assert_expected_inline
from helpers import messages_of

from torch_fused_losses.compat.trl import disable, enable

utils = pytest.importorskip("trl.trainer.utils")


def seams():
    from trl.trainer import distillation_trainer, sft_trainer

    divergence = getattr(distillation_trainer, "_chunked_divergence_loss", None)
    return getattr(utils, "_ChunkedLogProbFunction", None), divergence, sft_trainer.SFTTrainer.compute_loss


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    disable()


def test_both_calls_may_be_repeated():
    own = seams()
    disable()
    enable()
    ours = seams()
    assert all(a is not b for a, b in zip(own, ours, strict=True))
    enable(workspace_bytes=2**20)
    assert seams() == ours and utils._ChunkedLogProbFunction.workspace_bytes == 2**20
    for _ in range(2):
        disable()
        assert seams() == own


def test_disable_leaves_what_another_library_has_replaced_since(monkeypatch):
    own, other = seams(), object()
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", own[0])  # to be put back after the test
    enable()
    utils._ChunkedLogProbFunction = other
    disable()
    assert seams() == (other, *own[1:])


def test_a_refusal_names_the_difference_and_changes_nothing(monkeypatch):
    def refused(change, **options):
        def call():
            with monkeypatch.context() as patch:
                change(patch)
                before = seams()
                try:
                    enable(**options)
                finally:
                    assert seams() == before

        return call

    function, divergence = utils._ChunkedLogProbFunction, seams()[1]
    calls = [
        refused(lambda patch: None, workspace_bytes=0),
        refused(lambda patch: patch.setitem(sys.modules, "trl", None)),
        refused(lambda patch: patch.delattr(utils, "_ChunkedLogProbFunction")),
        refused(lambda patch: patch.setattr(function.forward, "__defaults__", (None, 1.0, ("entropy",), None, None))),
        refused(lambda patch: patch.setattr(function, "backward", lambda ctx, grad_log_probs, grad_entropy: None)),
        refused(lambda patch: patch.setattr(divergence, "__defaults__", divergence.__defaults__[1:])),
        refused(lambda patch: patch.delattr(utils, "maybe_gather_lm_head_ctx")),
    ]
    monkeypatch.setattr("trl.__version__", "9.9")
    assert_expected_inline(
        messages_of(calls, (ValueError, ImportError, RuntimeError)),
        """\
ValueError: workspace_bytes must be positive, got 0
ModuleNotFoundError: compat.trl.enable needs TRL: pip install 'torch-fused-losses[trl]'
RuntimeError: compat.trl cannot run TRL 9.9, and has changed nothing: trl.trainer.utils has no _ChunkedLogProbFunction. Install trl==1.20.0, or train without compat.trl.enable()
RuntimeError: compat.trl cannot run TRL 9.9, and has changed nothing: _ChunkedLogProbFunction takes outputs=('entropy',) and lacks outputs=('entropy', 'log_sum_sq_probs', 'mean_logits', 'is_top1'). Install trl==1.20.0, or train without compat.trl.enable()
RuntimeError: compat.trl cannot run TRL 9.9, and has changed nothing: _ChunkedLogProbFunction has 2 results instead of 6. Install trl==1.20.0, or train without compat.trl.enable()
RuntimeError: compat.trl cannot run TRL 9.9, and has changed nothing: _chunked_divergence_loss takes num_items_in_batch and lacks num_items_in_batch=None. Install trl==1.20.0, or train without compat.trl.enable()
RuntimeError: compat.trl cannot run TRL 9.9, and has changed nothing: trl.trainer.utils has no maybe_gather_lm_head_ctx. Install trl==1.20.0, or train without compat.trl.enable()""",
    )


def test_a_trl_whose_trainers_do_not_call_what_we_replace(tmp_path, monkeypatch):
    trainers = tmp_path / "trl" / "trainer"
    trainers.mkdir(parents=True)
    (trainers.parent / "__init__.py").write_text("__version__ = '0.1'")
    (trainers / "sft_trainer.py").write_text("add_fused_lm_head = None\ndef compute_loss(model): return model().loss")
    for name in [name for name in sys.modules if name.partition(".")[0] == "trl"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=r"TRL 0\.1, .*sft_trainer does not use add_fused_lm_head"):
        enable()


def test_importing_us_imports_no_trl():
    script = "import sys, torch_fused_losses as tfl; tfl.compat.trl.disable(); sys.exit('trl' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
