"""Compiles the kernels that the ops launch for a named chip, on any machine, without running them.

Usage: python tests/support/ahead_of_time.py CAPABILITY [CALL ...]. Prints one JSON line for each compiled kernel.
With the one argument `writes`, prints which arguments torch.compile takes each inlined kernel to write. With `counts`,
prints the kernels that a first call would not precompile, or a later token count would compile. With `threads`,
prints where a first call's kernels are compiled.

Each kernel's first variant becomes machine code. Later variants of a matmul become drafts, which are enough for the
checks. Those of other kernels, whose code hardly depends on the chip, are compiled only for the oldest.
"""

import concurrent.futures.thread
import contextlib
import gc
import itertools
import json
import re
import sys
import threading
import warnings
from functools import partial
from unittest import mock

import bags
import distilling
import eight_bits
import many_tables
import torch
import triton
from absent_gpu import AbsentDriver, pretend
from cases import LOGIT_SAMPLES, OPTIONS, arguments, loss
from ranks import world
from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors, kernel_side_table
from triton._C.libtriton import llvm, nvidia
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction

import torch_fused_losses as tfl
from torch_fused_losses._ops.embedding_bag.kernels import lookups, pooling, runs
from torch_fused_losses._ops.ranking.kernels import launches as ranking
from torch_fused_losses._ops.softmax.kernels import launches as softmax
from torch_fused_losses._runtime import launch, launch_cache, precompile
from torch_fused_losses.functional._diagnostics import stats_with_diagnostics
from torch_fused_losses.functional._divergence import divergence_with_entropy
from torch_fused_losses.functional._token_stats import _linear_token_stats

MATMULS = {"logit_statistics", "logit_gradients", "input_gradient", "weight_gradient", "centred_logits"}
MATMULS |= {"fp8_exponentials", "fp8_weight_gradient", "finish_input_gradient"}
OPAQUE = MATMULS | {"partition_tokens", "gather_tokens", "fold_factors", "scatter_gradient", "bias_gradient"}
OPAQUE |= {"scale_unless_by_one", "pool_members", "normalise_members", "member_gradients"}
OLDEST = 80


@contextlib.contextmanager
def drafting():
    """Stops at LLVM's IR, which stands in for the PTX, without the barriers and optimizations that take most time."""

    def as_ptx(backend, source, metadata, *_):
        metadata["name"] = re.search(r"ptx_kernel void @(\w+)", source)[1]
        return source

    barriers = "membar", "proxy_fence_insertion", "tmem_barrier_insertion", "tmem_wait_insertion"
    with contextlib.ExitStack() as stack:
        stack.enter_context(triton.knobs.cache.scope())
        triton.knobs.cache.dir += "/drafts"  # no GPU may load one
        stack.enter_context(mock.patch.multiple(CUDABackend, make_ptx=as_ptx, make_cubin=lambda *_: b""))
        stack.enter_context(mock.patch.object(llvm, "optimize_module"))
        for passes, name in itertools.product((nvidia.passes.ttgpuir, nvidia.passes.ttnvgpuir), barriers):
            stack.enter_context(mock.patch.object(passes, f"add_{name}", create=True))
        yield


def compile_instead_of_running(capability):
    """Returns a dict that fills with the kernels compiled."""
    compiled, seen, run = {}, set(), JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        if warmup:  # precompiling an op, or a variant for other token counts
            return
        is_later, is_matmul = self in seen, self.__name__ in MATMULS
        seen.add(self)
        if is_later and not is_matmul and capability != OLDEST:
            return
        with drafting() if is_later and is_matmul else contextlib.nullcontext():
            kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    pretend(AbsentDriver(capability))
    JITFunction.run = compile_only
    launch_cache.CALLS_BEFORE_RECORDING = None
    return compiled


def step(dtype, options, **sizes):
    loss(**arguments("cpu", dtype, **sizes, **OPTIONS[options])).sum().backward()


@torch.no_grad()
def with_stats():
    made = arguments("cpu", torch.bfloat16, width=512, hidden=256, bias=True, **OPTIONS["smoothing"])
    tfl.linear_cross_entropy_with_stats(**made, entropy=True, argmax=True)


def with_diagnostics():
    made = arguments("cpu", torch.bfloat16, width=1001, hidden=2048, ids=(), entropy=True, argmax=True)
    stats_with_diagnostics(**made, mean_logit=True, log_sum_squares=True)


def with_tf32():
    torch.set_float32_matmul_precision("high")
    step(torch.float32, "none", width=1001, hidden=256)
    torch.set_float32_matmul_precision("highest")


def sharded():
    with world("gloo", torch.distributed.HashStore(), 0, 1) as group:
        step(torch.bfloat16, "softcap", width=1001, hidden=2048, group=group)


def with_strays():
    made = arguments("cpu", torch.bfloat16, (1, 37), 8200)
    tfl.compat.transformer_engine.parallel_cross_entropy(made["input"], made["target"], 0.1, return_argmax=True)


def with_outsiders():
    made = arguments("cpu", hidden=256, ids=(3,), support=1, temperature="by token")
    differentiate(_linear_token_stats(**made, allows_outsiders=True)[0])


def distil(dtype, beta, tokens=37, **options):
    made = distilling.arguments("cpu", dtype, (tokens,), 1001, 256, 512, beta=beta, **options)
    divergence_with_entropy(**made)[0].sum().backward()


def pool(dtype, mode, width=128, **options):
    made = bags.arguments("cpu", dtype, width=width, **bags.MODES[mode], **options)
    differentiate(tfl.embedding_bag(**made))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def differentiate(output):
    output.backward(torch.ones_like(output))


def attend(*shape, **options):
    mask, bias = zeros(shape[-1], dtype=torch.bool), zeros(shape[-1])
    differentiate(tfl.softmax(zeros(*shape), scale=0.5, mask=mask, bias=bias, causal=True, window=1, **options))


RANKING = partial(tfl.ranking_loss, margin=0.1), tfl.softmax_loss, tfl.logistic_loss


def rank(rows, width, functions=RANKING):
    for function in functions:
        differentiate(function(zeros(rows), zeros(rows, width), zeros(rows)))


def sample():
    ids = {"positive_ids": zeros(9, dtype=torch.int64), "negative_ids": zeros(512, dtype=torch.int64)}
    options = {"negative_log_q": zeros(512), "logit_scale": zeros(), "workspace_bytes": 2**18}
    differentiate(tfl.sampled_softmax_loss(zeros(9, 256), zeros(9, 256), zeros(512, 256), **ids, **options))


def specialize_ones(*kernels):
    """Inductor makes a constant of any 1, also where Triton is told not to."""
    for kernel in kernels:
        kernel.device_caches.clear()
        for parameter in kernel.params:
            parameter.do_not_specialize = False


def score_ones():
    specialize_ones(softmax.softmax_rows, softmax.softmax_gradients)
    specialize_ones(ranking.sum_negatives, ranking.ranking_objective, ranking.score_gradients)
    attend(1, 1, query_offset=1)
    rank(1, 1)


def pool_ones():
    specialize_ones(pooling.pool_pieces, pooling.pool_bags, lookups.locate_lookups, lookups.locate_maxima)
    specialize_ones(lookups.lookup_dots, runs.clear_other_rows, runs.sum_runs)
    pool(torch.float32, "weighted", width=1, lengths=(1,), rows=1)
    pool(torch.float32, "max", width=1, lengths=(2,), rows=1)


def pool_and_update():
    made = bags.arguments("cpu")
    output = tfl.nn.EmbeddingBag(40000, 64).fuse_optimizer("rowwise_adagrad", 0.1)(made["input"], made["offsets"])
    output.backward(torch.ones_like(output))


def pool_many(widths, kind=None, dtype=torch.float32, weighted=False, size=5, **options):
    tables = {f"t{number}": (40000, width) for number, width in enumerate(widths)}
    module = many_tables.collection("cpu", tables, dtype=dtype)
    module = module if kind is None else module.fuse_optimizer(kind, 0.1, **options)
    differentiate(module(**many_tables.batch(module, lengths=[[20] * size] * len(widths), weighted=weighted)))


CALLS = {
    "aligned logits": lambda: step(torch.bfloat16, "mean", width=8200),
    "ragged logits": lambda: step(torch.bfloat16, "mean", width=8201),
    "logits with every option": lambda: step(torch.float32, "weighted probabilities", width=100),
    "gradients in forward": lambda: step(torch.bfloat16, "mean", width=1001, hidden=256, **LOGIT_SAMPLES),
    "several chunks": lambda: step(
        torch.bfloat16, "mean", rows=(1700,), width=1001, hidden=2048, workspace_bytes=3200000
    ),
    "targets apart": lambda: step(
        torch.bfloat16, "smoothing", rows=(6400,), width=1001, hidden=2048, bias=True, workspace_bytes=3200000
    ),
    "recomputed": lambda: step(torch.bfloat16, "none", width=1001, hidden=256, workspace_bytes=2**12),
    "statistics": with_stats,
    "diagnostics": with_diagnostics,
    "odd hidden size": lambda: step(torch.bfloat16, "none", width=1001, hidden=129),
    "float32": lambda: step(torch.float32, "everything", width=1001, hidden=256),
    "TF32": with_tf32,
    "probabilities": lambda: step(torch.bfloat16, "probabilities", width=1001, hidden=256),
    "statistics of logits": lambda: step(torch.bfloat16, "mean", width=8201, ids=(3,), entropy=True, argmax=True),
    "linear statistics": lambda: step(torch.float16, "mean", width=1001, hidden=256, ids=(3,), entropy=True),
    "support": lambda: step(torch.bfloat16, "learned scale", hidden=256, ids=(), support=64),
    "support with outsiders": with_outsiders,
    "sharded head": sharded,
    "sharded logits": with_strays,
    "forward KL": lambda: distil(torch.bfloat16, 0.0, bias=True, **distilling.OPTIONS["temperatures"]),
    "reverse KL": lambda: distil(torch.float16, 1.0),
    "Jensen-Shannon": lambda: distil(torch.bfloat16, 0.5, teacher_dtype=torch.float32, bias=True),
    "weighted bags": lambda: pool(torch.bfloat16, "weighted", sparse=True, max_norm=1.0),
    "maxima of bags": lambda: pool(torch.float32, "max", width=20),
    "bags with an optimizer": pool_and_update,
    "tables of mixed widths": lambda: pool_many((128, 20), "rowwise_adagrad", weighted=True),
    "16-bit tables": lambda: pool_many((64, 64), "adam", torch.bfloat16, weight_decay=0.1, stochastic_rounding=True),
    "long masked rows": lambda: attend(300, 20001),
    "short masked rows": lambda: attend(2, 3, 5, 200),
    "split columns": lambda: differentiate(tfl.log_softmax(zeros(3000, 64), 0)),
    "hinges": lambda: rank(37, 2000, RANKING[:1]),
    "ranking": lambda: rank(37, 2000, RANKING[1:]),
    "sampled": sample,
    # Last, since they change the kernels.
    "scores of one": score_ones,
    "bags of one": pool_ones,
}


def in_8_bits(precision, hidden, tokens=37, **options):
    eight_bits.forced(precision)(**eight_bits.small("cpu", (tokens,), 1024, hidden, **options)).backward()


def _only_8_bit_kernels(call):
    """The exact kernels that it launches too are compiled for the other calls."""

    def wrap(kernel):
        is_wanted = ".fp8." in kernel.__module__ or kernel.__name__ == "input_gradient"
        return kernel if is_wanted else launch.CompileOnly(kernel)

    return launch.launching_through(wrap)(call)


# For the chips that have 8-bit tensor cores, by name.
FP8_CALLS = {
    "fp8": _only_8_bit_kernels(lambda: in_8_bits("fp8", 1024)),
    "fp8 gradients": _only_8_bit_kernels(lambda: in_8_bits("fp8_gradients", 2048, **OPTIONS["smoothing"])),
}


def _shares_a_conversion(ptx):
    """Whether a pair of 8-bit values is packed into a word and read elsewhere too, which ptxas 12.8 miscompiles."""
    packed = set(re.findall(r"mov\.b32\s+%r\d+, \{(%rs\d+), %rs\d+\}", ptx))
    converted = re.findall(r"cvt\.rn\.satfinite\.e\dm\dx2\.f32\s+(%rs\d+)", ptx)
    return any(len(re.findall(rf"{name}\b", ptx)) > 2 for name in converted if name in packed)


def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "tensor_memory_columns": kernel.metadata.tmem_size,
        "vector_loads": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.(cg|bulk)", ptx)),
        "narrow_vector_loads": bool(re.search(r"ld\.global\S*\.v2\.b32", ptx)),
        "threads": re.findall(r"sizePerThread = \[1, 1, 4\], threadsPerWarp = \[(\d+), (\d+)", kernel.asm["ttgir"]),
        "most_carried": max(map(int, re.findall(r":(\d+) = scf\.for", kernel.asm["ttgir"])), default=1),
        "tensor_cores": bool(re.search(r"\bmma\.sync|wgmma\.|tcgen05\.mma", ptx)),
        "fp8_tensor_cores": bool(re.search(r"(mma\.sync|wgmma\.)\S*\.e4m3|tcgen05\.mma\S*f8", ptx)),
        "shares_a_conversion": _shares_a_conversion(ptx),
        "byte_loads": bool(re.search(r"ld\.(global|shared)\S*\.[bu]8", ptx)),
    }


def print_kernels(capability, *names):
    compiled = compile_instead_of_running(int(capability))
    for name in names or CALLS:
        compiled.clear()
        (CALLS | FP8_CALLS)[name]()
        for kernel in compiled.values():
            print(json.dumps({"call": name, **describe(kernel)}), flush=True)


def print_writes():
    written = {}

    def analyse(kernel, *values, grid, warmup, **options):
        if kernel.__name__ not in OPAQUE and not warmup:
            numbers = kernel_side_table.add_kernel(kernel), kernel_side_table.add_constant_args({})
            names = get_mutated_tensors(*numbers, dict(zip(kernel.arg_names, values, strict=True)), {})
            written.setdefault(kernel.__name__, set()).update(names)

    compile_instead_of_running(90)
    JITFunction.run = analyse
    for hidden in (None, 32):
        step(torch.bfloat16, "learned scale", hidden=hidden, bias=True, ids=(3,), entropy=True, argmax=True)
    step(torch.bfloat16, "weighted probabilities")
    sample()
    for mode in bags.MODES:
        pool(torch.float32, mode, scale_grad_by_freq=mode == "mean")
    pool(torch.float32, "max", width=2)
    attend(2, 20001)
    rank(37, 2000)
    step(torch.bfloat16, "learned scale", ids=(), support=5)
    for kernel, names in written.items():
        print(f"{kernel}:", *sorted(names))


def _head(dtype, options, **sizes):
    return lambda n: step(dtype, options, rows=(n,), width=1001, hidden=256, bias=True, workspace_bytes=2**22, **sizes)


def _shifted_logits(n):
    differentiate(tfl.cross_entropy(zeros(2, n + 2, 1001)[:, :-1], zeros(2, n + 1, dtype=torch.int64), dim=-1))


BY_TOKENS = {
    "logits": lambda n: step(torch.bfloat16, "smoothing", rows=(n,), width=5001),
    "shifted logits": _shifted_logits,
    "gradients in forward": _head(torch.bfloat16, "mean"),
    "recomputed": _head(torch.float16, "none"),
    "float32": _head(torch.float32, "mean"),
    "fp8": lambda n: in_8_bits("fp8", 256, n, bias=True, workspace_bytes=2**22),
    "few classes": lambda n: step(torch.bfloat16, "mean", rows=(n,), width=10, hidden=64),
    "statistics": _head(torch.bfloat16, "mean", ids=(3,), entropy=True),
    "support": _head(torch.bfloat16, "mean", ids=(), support=20),
    "divergence": lambda n: distil(torch.bfloat16, 0.0, n, workspace_bytes=2**22),
    "recomputed divergence": lambda n: distil(torch.bfloat16, 0.5, n, reduction="none", workspace_bytes=2**19),
    "bags": lambda n: pool(torch.float32, "mean", lengths=(20,) * n),
    "tables": lambda n: pool_many((8, 4), "adagrad", size=n),
    "softmax": lambda n: differentiate(tfl.softmax(zeros(min(n, 300), 20001))),
    "ranking": lambda n: rank(n, 200),
    "sampled": lambda n: differentiate(
        tfl.sampled_softmax_loss(zeros(n, 64), zeros(n, 64), zeros(1024, 64), workspace_bytes=2**22)
    ),
}


def print_later_compiles():
    def note(*, fn, key, **_):
        is_precompiling = launch._wrapper.get() is not None
        (ahead if is_precompiling else launched).add((fn.name, key))
        return True  # in place of compiling

    run = JITFunction.run
    compile_instead_of_running(90)
    JITFunction.run, triton.knobs.runtime.jit_cache_hook = run, note
    for name, call in BY_TOKENS.items():
        for counts in itertools.permutations((1, 4500)):
            precompile.precompiled.clear()
            launch_cache.known_calls.clear()
            ahead, launched = set(), set()
            call(counts[0])
            first = ahead.copy()
            for tokens in (counts[1], 2, 16, 129, 1024):
                call(tokens)
            later = sorted(kernel for kernel, _ in (ahead | launched) - first)
            print(f"{name} after {counts[0]}: {len(first)} kernels, then", *later or ["none"])


def _as_far_as_a_launch(kernel, warmup):
    """A launch reads its kernel, which raises the error of a failed compile that Triton has kept."""
    return kernel if warmup else kernel.name


def print_threads():
    def note(source, **options):
        is_caller = threading.current_thread() is threading.main_thread()
        if trouble == "compiles fail in the pool" and not is_caller:
            raise MemoryError
        assert gc.isenabled() == is_caller
        if not is_caller:
            warnings.simplefilter("ignore", UnicodeWarning)  # as Triton 3.6's threads do
        places.append("caller" if is_caller else "pool")
        return compile(source, **options)

    run, compile, filters = JITFunction.run, triton.compiler.compile, warnings.filters.copy()
    compile_instead_of_running(90)
    triton.compiler.compile = note
    JITFunction.run = lambda *args, warmup, **kwargs: _as_far_as_a_launch(run(*args, warmup=True, **kwargs), warmup)
    for trouble in ("none", "compiles fail in the pool", "the pool is closed"):
        places = []
        precompile.precompiled.clear()
        launch_cache.known_calls.clear()
        for kernel in (softmax.softmax_rows, softmax.softmax_gradients):
            kernel.device_caches.clear()
        if trouble == "the pool is closed":
            concurrent.futures.thread._python_exit()  # as when the main thread ends
        differentiate(tfl.softmax(zeros(4, 8)))
        print(f"{trouble}:", *places)
    assert warnings.filters == filters and gc.isenabled()


if __name__ == "__main__":
    reports = {"writes": print_writes, "counts": print_later_compiles, "threads": print_threads}
    reports.get(sys.argv[1], partial(print_kernels, *sys.argv[1:]))()
