"""Under Triton 3.6, a replay goes around the Python in Triton's launcher. The C function must not notice."""

from types import SimpleNamespace

import pytest
import torch

from torch_fused_losses._runtime import launch_cache
from torch_fused_losses._runtime.launch import launch

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(triton.__version__ != "3.6.0", reason="other versions keep their wrappers")

TMA = {"swizzle": 3, "elem_size": 4, "elem_type": 7, "block_size": [8, 16], "fp4_padded": False}
DESCRIPTOR = "tensordesc<fp32[8, 16]>"


class Kernel:
    """Has Triton's own launcher, around a C function that only notes what it gets."""

    arg_names, function, packed_metadata = ("first", "pointer", "second", "size"), 77, (4, 1, 0)

    def __init__(self, monkeypatch, kind, layouts, scratch):
        from triton.backends.nvidia import driver
        from triton.runtime import _allocation

        self.launches = []
        module = SimpleNamespace(launch=self.note)
        utils = SimpleNamespace(fill_tma_descriptor=lambda *facts: facts)
        monkeypatch.setattr(driver, "compile_module_from_src", lambda **_: module)
        monkeypatch.setattr(driver, "library_dirs", list)
        monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils)))
        monkeypatch.setattr(_allocation, "_allocator", SimpleNamespace(get=lambda: lambda *request: request))
        source = SimpleNamespace(signature=dict(zip(self.arg_names, (kind, "*fp32", kind, "i32"), strict=True)))
        metadata = SimpleNamespace(
            tensordesc_meta=layouts,
            global_scratch_size=scratch,
            global_scratch_align=1,
            profile_scratch_size=0,
            profile_scratch_align=1,
            launch_cooperative_grid=False,
            launch_pdl=True,
        )
        self.run = driver.CudaLauncher(source, metadata)

    def note(self, *values):
        self.launches.append([value.data_ptr() if hasattr(value, "data_ptr") else value for value in values])

    def __getitem__(self, grid):
        def start(*arguments):
            self.run(*grid, 0, self.function, self.packed_metadata, None, None, None, *arguments)
            return self

        return start


@pytest.mark.parametrize("scratch", [0, 128])
@pytest.mark.parametrize(
    ("kind", "layouts"),
    [("*fp32", None), (DESCRIPTOR, [TMA, TMA | {"swizzle": 1}]), (DESCRIPTOR, None)],
    ids=["pointers", "descriptors", "descriptors without TMA"],
)
def test_the_c_function_gets_what_the_wrappers_would_pass(monkeypatch, kind, layouts, scratch):
    from triton.tools.tensor_descriptor import TensorDescriptor

    def body(tensor):
        first, second = (TensorDescriptor.from_tensor(t, [8, 16]) if kind == DESCRIPTOR else t for t in tensor)
        launch(kernel, (2, 3, 5), first=first, pointer=tensor, second=second, size=9)

    monkeypatch.setattr(launch_cache, "stream_getter_of", lambda tensor: int)
    kernel, tensors = Kernel(monkeypatch, kind, layouts, scratch), [torch.ones(2, 8, 32) for _ in range(3)]
    _, replay = launch_cache._record(body, tensors[:1])
    if not scratch:
        kernel.run.launch = None  # only the wrapper reads it
    kernel.launches.clear()
    for tensor in tensors * 2:
        replay([tensor])
    replayed, kernel = kernel.launches, Kernel(monkeypatch, kind, layouts, scratch)
    for tensor in tensors * 2:
        body(tensor)
    assert replayed == kernel.launches
