import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def kernel_device(monkeypatch):
    """A device whose tensors run the Triton kernels: the GPU, or else the CPU under Triton's interpreter."""
    if HAS_GPU:
        return "cuda"
    pytest.importorskip("triton")
    import interpreter

    interpreter.use(monkeypatch)
    return "cpu"


@pytest.fixture(params=["plain", "kernels"])
def device(request):
    """Runs a test once on each implementation."""
    return "cpu" if request.param == "plain" else request.getfixturevalue("kernel_device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """Each real device, for tests that the interpreter has no part in."""
    return request.param
