"""Checks that every launch plan fits each chip when each version of Triton compiles it. It needs no GPU.

Example: python tests/support/fit.py --triton 3.6.0 3.8.0 3.9.0 --jobs 2
"""

import argparse
import importlib.metadata
import itertools
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHIPS = 80, 89, 90, 100, 120
TENSOR_MEMORY_COLUMNS = 512
MOST_THREADS = 1024
RESERVED_BYTES = 1024  # of a multiprocessor's shared memory, for each program on it
MATMULS = {"logit_statistics", "logit_gradients", "input_gradient", "weight_gradient", "centred_logits"}
MATMULS |= {"fp8_exponentials", "fp8_weight_gradient"}


def print_needs(capabilities, pattern, exhaustive):
    """Prints one JSON line for each variant of a kernel, as compiled by the Triton that this process imports."""
    import absent_gpu
    import largest_calls
    import torch
    import triton
    from ranks import world
    from triton.runtime.jit import JITFunction

    from torch_fused_losses._runtime import launch_cache

    def measure(self, *args, grid, warmup, **options):
        if (self.__name__ in MATMULS) != for_matmuls:
            return
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        # A matmul's grid is one wave of programs, so they all run at once.
        resident = max(1, grid[0] // chip.multiprocessors) if for_matmuls and len(grid) == 1 else 1
        if (kernel.hash, resident) not in seen:
            seen.add((kernel.hash, resident))
            facts = kernel.metadata
            where = {"triton": triton.__version__, "chip": capability, "call": name, "kernel": kernel.name}
            needs = {"shared": facts.shared, "columns": facts.tmem_size or 0, "threads": 32 * facts.num_warps}
            print(json.dumps({**where, **needs, "resident": resident, "room": chip.shared_bytes}), flush=True)

    run, seen, JITFunction.run = JITFunction.run, set(), measure
    launch_cache.precompile_op, launch_cache.CALLS_BEFORE_RECORDING = lambda *_: None, None
    with absent_gpu.stopping_at_allocation(), world("gloo", torch.distributed.HashStore(), 0, 1) as group:
        for capability in capabilities:
            absent_gpu.pretend(absent_gpu.AbsentDriver(capability))
            chip = absent_gpu.chip(capability)
            for name, for_matmuls, call in largest_calls.calls(chip, group, exhaustive):  # noqa: B007 (`measure` reads them)
                if re.search(pattern, name):
                    call()


def excesses(need):
    """In words, what a kernel needs more of than its chip has. Programs that share a multiprocessor share these too."""
    resident = need["resident"]
    amounts = {
        "bytes of shared memory": (resident * (need["shared"] + RESERVED_BYTES) - RESERVED_BYTES, need["room"]),
        "columns of tensor memory": (resident * need["columns"], TENSOR_MEMORY_COLUMNS),
        "threads": (need["threads"], MOST_THREADS),
    }
    return [
        f"{need['kernel']} ({need['call']}; {resident} to a multiprocessor) needs {amount} {unit} of {limit}"
        for unit, (amount, limit) in amounts.items()
        if amount > limit
    ]


def folder_of(triton):
    """What to put first on the path, for a folder or a version. None for the version that is installed."""
    if Path(triton, "triton").is_dir():
        return Path(triton).resolve()
    if triton == importlib.metadata.version("triton"):
        return None
    folder = Path(sys.prefix, "tritons", triton)
    if not folder.exists():
        unfinished = folder.with_name(f"{triton}.part")
        install = "install", "--quiet", "--no-deps", "--upgrade", "--target", unfinished, f"triton=={triton}"
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        unfinished.rename(folder)
    return folder


def check(folder, capability, options):
    """Whether all fit. Prints a line of the table, and one for each kernel that does not."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [folder, os.environ.get("PYTHONPATH")])))
    environment["OMP_NUM_THREADS"] = "1"
    command = [sys.executable, "-W", "ignore", __file__, "--json", "--chips", str(capability), "--calls", options.calls]
    done = subprocess.run(
        command + ["--exhaustive"] * options.exhaustive, env=environment, stdout=subprocess.PIPE, text=True
    )
    needs = [*map(json.loads, done.stdout.splitlines())]
    if done.returncode or not needs:
        print(f"sm_{capability} with {folder or 'the installed Triton'} failed after {len(needs)} kernels", flush=True)
        return False
    faults = [fault for need in needs for fault in excesses(need)]
    shared, columns, threads = (max(need[name] for need in needs) for name in ("shared", "columns", "threads"))
    line = (
        f"Triton {needs[0]['triton']} sm_{capability}: {len(needs)} kernels need at most {shared} of "
        f"{needs[0]['room']} bytes, {columns} columns of tensor memory and {threads} threads"
    )
    print("\n    ".join([line, *faults]), flush=True)
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--triton", nargs="+", default=[importlib.metadata.version("triton")],
        help="versions, which are installed side by side under the venv, or folders that hold one",
    )  # fmt: skip
    parser.add_argument("--chips", nargs="+", type=int, default=CHIPS, help="compute capabilities, such as 90")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes compile at once")
    parser.add_argument("--calls", default="", help="only the calls whose names match this regular expression")
    parser.add_argument("--exhaustive", action="store_true", help="every epilogue in every layout and dtype")
    parser.add_argument("--json", action="store_true", help="list each kernel's needs under the installed Triton")
    options = parser.parse_args()
    if options.json:
        return print_needs(options.chips, options.calls, options.exhaustive)
    cases = [*itertools.product(map(folder_of, options.triton), options.chips)]
    with ThreadPoolExecutor(options.jobs) as pool:
        fits = [*pool.map(lambda case: check(*case, options), cases)]
    sys.exit(0 if all(fits) else "Not every plan fits.")


if __name__ == "__main__":
    main()
