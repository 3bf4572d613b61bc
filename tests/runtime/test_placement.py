"""Where the kernels cannot run, the fallback does, after one warning that says why."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from expecttest import assert_expected_inline
from formulas import assert_matches
from helpers import traced
from programs import PROGRAMS

from torch_fused_losses._runtime import placement, runner


@pytest.fixture(autouse=True)
def undecided():
    placement.why_not_on_gpu.cache_clear()
    placement.warn_of_fallback.cache_clear()
    yield
    placement.why_not_on_gpu.cache_clear()


def on_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")


def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


@pytest.mark.parametrize("machine", [on_rocm, without_triton])
def test_every_op_takes_the_pytorch_path_after_one_warning(kernel_device, monkeypatch, machine):
    machine(monkeypatch)
    monkeypatch.delattr(runner, "run_or_replay")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function, formula, draw in PROGRAMS.values():
            assert_matches(function, formula, draw(kernel_device), any_size=True)
    (message,) = [str(each.message) for each in caught if "torch_fused_losses" in str(each.message)]
    assert ("ROCm" if machine is on_rocm else "Triton cannot be imported") in message


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_compiled_graph_takes_the_pytorch_path_on_an_unfit_chip(monkeypatch, name):
    monkeypatch.setattr(placement, "_FAMILIES", ())
    monkeypatch.delattr(runner, "run_or_replay")
    monkeypatch.delattr(runner, "wrap_triton")
    function, formula, draw = PROGRAMS[name]
    with pytest.warns(UserWarning, match="no launch plan fits"):
        assert_matches(traced(function, True), formula, draw("cuda"), any_size=True)


def test_the_reasons(monkeypatch):
    triton = pytest.importorskip("triton")

    def reason(capability=90, shared_kib=227, version="3.6.0", start=lambda: None):
        card = SimpleNamespace(
            name="card", major=capability // 10, minor=capability % 10, shared_memory_per_block_optin=shared_kib * 1024
        )
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "get_device_properties", lambda index: card)
            patch.setattr(triton, "__version__", version)
            patch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=start)))
            placement.why_not_on_gpu.cache_clear()
            return placement.why_no_kernels(torch.device("cuda:0"))

    def no_compiler():
        raise RuntimeError("Failed to find C compiler")

    fitting = [reason(80, 163), reason(86, 99), reason(100), reason(120, 99), reason(version="3.10.0+git1")]
    assert fitting == [None] * 5
    reasons = [reason(75, 64), reason(89, 64), reason(130), reason(version="3.5.1"), reason(start=no_compiler)]
    assert_expected_inline(
        "\n".join([*reasons, placement.why_no_kernels(torch.device("mps"))]),
        """\
no launch plan fits the card (sm_75, 64 KiB of shared memory); there are plans for Ampere to Blackwell
no launch plan fits the card (sm_89, 64 KiB of shared memory); there are plans for Ampere to Blackwell
no launch plan fits the card (sm_130, 227 KiB of shared memory); there are plans for Ampere to Blackwell
they need Triton 3.6 or newer, and this is 3.5.1
Triton cannot start (Failed to find C compiler)
they need an NVIDIA GPU, and this is mps""",
    )


def test_the_cpu_and_float64_get_no_warning(where):
    function, _, draw = PROGRAMS["logits"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        function(**draw(where, torch.float64))
