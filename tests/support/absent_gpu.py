"""Stands in for a GPU, so that Triton compiles for a named chip on any machine.

The process must not have imported the kernels under Triton's interpreter, so tests start one with `run_script`.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from torch_fused_losses._runtime import chips, runner

# What one program may use, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}


def chip(capability):
    return chips.describe_chip(capability // 10, 132, SHARED_KIB[capability] * 1024)


def run_script(name, *arguments):
    """What a script of this folder prints."""
    if torch.cuda.is_available():
        pytest.skip("a GPU compiles the kernels for itself")
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name(name), *map(str, arguments)]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


class AbsentDriver(NamedTuple):
    capability: int

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps a target and its kernels for each device

    def get_current_stream(self, device):
        return 0


def _new_filled(like, *sizes, new_empty=torch.Tensor.new_empty, **options):
    """No kernel runs, so nothing else would fill an index. A traced graph stays as it is on a GPU."""
    new = new_empty(like, *sizes, **options)
    return new.zero_() if type(new) is torch.Tensor else new


def pretend(driver):
    """From now on, CPU tensors take the kernel path for the driver's chip."""
    import triton

    triton.runtime.driver.set_active(driver)
    torch.Tensor.new_empty = _new_filled
    runner.on_kernel_device = lambda tensor: True
    chips.chip_of = lambda device: chip(driver.capability)


class _Allocated(Exception):
    pass


@contextlib.contextmanager
def stopping_at_allocation():
    """A compile ends once it has laid out shared and tensor memory. Its kernel has metadata, but no code."""
    import triton
    from triton._C.libtriton import ir, nvidia
    from triton.backends.nvidia.compiler import CUDABackend

    make_llir, allocate = CUDABackend.make_llir, nvidia.passes.ttnvgpuir.add_allocate_tensor_memory

    def as_last_pass(passes):
        allocate(passes)
        raise _Allocated(passes)

    def allocate_only(backend, module, metadata, *rest):
        try:
            make_llir(backend, module, metadata, *rest)
        except _Allocated as stop:
            stop.args[0].run(module, "allocate")
        metadata["name"] = module.get_entry_func_name()
        metadata["num_warps"] = module.get_int_attr("ttg.total-num-warps")
        metadata["shared"] = module.get_int_attr("ttg.shared")
        metadata["tmem_size"] = module.get_int_attr("ttg.tensor_memory_size")
        return ""

    stages = {"make_llir": allocate_only, "make_ptx": lambda *_: "", "make_cubin": lambda *_: b""}
    with (
        triton.knobs.cache.scope(),
        mock.patch.multiple(CUDABackend, **stages),
        mock.patch.object(nvidia.passes.ttnvgpuir, "add_allocate_tensor_memory", as_last_pass),
        mock.patch.object(ir.module, "__str__", lambda _: ""),  # or each stage is printed for the cache
    ):
        triton.knobs.cache.dir += "/allocated"  # no GPU may load one
        yield
