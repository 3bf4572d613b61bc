import copy
import gc
import os

import pytest

# Libraries read these as they load, here and in the processes that tests start.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # fewer page faults in large tensors
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # scalar C++ needs no probes and compiles sooner
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer that is built

import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--stress", action="store_true", help="run the seeded sweeps at full size")


def pytest_collection_finish():
    from helpers import trim_overheads

    if not HAS_GPU:  # tests of a GPU's memory need its garbage gone
        trim_overheads()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    from torch_fused_losses._runtime.launch_cache import known_calls

    torch.manual_seed(0)
    torch.compiler.reset()
    known_calls.clear()  # a test may change the plans
    yield
    # On a GPU, a Transformers trainer that compiles turns TF32 on for the whole process.
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"  # PyTorch's default
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:  # the other workers need that memory
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def kernel_device(monkeypatch):
    """A device whose tensors run the Triton kernels: the GPU, or else the CPU under Triton's interpreter."""
    if HAS_GPU:
        return "cuda"
    pytest.importorskip("triton")
    import interpreter

    interpreter.use(monkeypatch)
    return "cpu"


@pytest.fixture(params=["fallback", "kernels"])
def device(request):
    """Runs a test once on each implementation."""
    return "cpu" if request.param == "fallback" else request.getfixturevalue("kernel_device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """Each real device, for tests that the interpreter has no part in."""
    return request.param


@pytest.fixture
def peak_mib(kernel_device, monkeypatch):
    """Of a function's forward and backward, above its operands."""
    from peaks import peak_meter

    return peak_meter(kernel_device, monkeypatch)


@pytest.fixture
def one_rank(where):
    """A group of this process alone."""
    from ranks import world

    with world("nccl" if where == "cuda" else "gloo", torch.distributed.HashStore(), 0, 1) as group:
        yield group
        torch.compiler.reset()  # NCCL cannot close while a graph holds its collectives


@pytest.fixture
def kernel_rank(kernel_device):
    """As `one_rank`, for that device. gloo starts much sooner than NCCL."""
    from ranks import world

    with world("gloo", torch.distributed.HashStore(), 0, 1) as group:
        yield group


@pytest.fixture(scope="session")
def pool():
    """The gloo processes on which `ranks.on_ranks` runs tests."""
    from ranks import Pool

    started = Pool()
    yield started
    started.stop()


@pytest.fixture
def graphs(monkeypatch):
    """Records what the backends make. On the CPU it then runs without Inductor's code generation, which is slow."""
    from rewriting import Graphs

    from torch_fused_losses.compiler import _backend

    recorded, inductor = Graphs(), _backend.inductor

    def recording(mode, options):
        compile, cuda_graphs = inductor(mode, options)

        def record(module, inputs):
            on_gpu = any(getattr(value, "is_cuda", False) for value in inputs)
            as_given = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
            compiled = (compile if on_gpu else torch._dynamo.lookup_backend("aot_eager"))(module, inputs)
            recorded.modules.append(as_given)
            return compiled

        return record, cuda_graphs

    monkeypatch.setattr(_backend, "inductor", recording)
    return recorded


@pytest.fixture
def any_chunk_pays(monkeypatch):
    """Compute gradients during forward even in chunks too short to pay, so that small inputs have many."""
    from torch_fused_losses._ops.linear import schedule

    against = schedule._against_gradients_in_forward
    monkeypatch.setattr(
        schedule,
        "_against_gradients_in_forward",
        lambda head, loss, wanted, _, several_ids: against(head, loss, wanted, 2**60, several_ids),
    )


@pytest.fixture
def any_size(monkeypatch):
    """Has the backends rewrite losses of any size on any device, so that tests can stay small."""
    for name in ("against_matmul", "against_logits"):
        monkeypatch.setattr(f"torch_fused_losses.compiler._fusion.{name}", lambda *_, **__: None)


@pytest.fixture
def any_bag(monkeypatch):
    """Has the backends rewrite embedding bags on the CPU too."""
    monkeypatch.setattr("torch_fused_losses.compiler._embedding_bag.against_bag", lambda _: None)


@pytest.fixture
def any_softmax(monkeypatch):
    """Has the backends rewrite a softmax of any size on any device."""
    monkeypatch.setattr("torch_fused_losses.compiler._softmax.against_softmax", lambda *_: None)


@pytest.fixture
def allow_tf32():
    """A function that turns TF32 on for the rest of the test."""
    return lambda: torch.set_float32_matmul_precision("high")
