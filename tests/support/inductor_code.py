"""Has Inductor generate its Triton code around each inlined op, and compiles our kernels from it, without a GPU.

Usage: python tests/support/inductor_code.py [STEP ...]. Prints one JSON object.

A CPU build of PyTorch cannot trace tensors of a GPU, even fake ones. So CPU tensors take the kernel path, and Inductor
writes Triton for the CPU. It lowers, copies and types a kernel of ours in the same way on every device. The generated
modules run, with launches that do nothing.
"""

import gc
import json
import re
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import bags
import torch
import torch.utils._triton

torch.utils._triton.has_triton = lambda **_: True  # before Inductor imports it

from absent_gpu import AbsentDriver, pretend, stopping_at_allocation  # noqa: E402
from cases import LOGIT_SAMPLES, OPTIONS, arguments, loss  # noqa: E402
from torch._inductor.async_compile import AsyncCompile  # noqa: E402
from torch._inductor.codecache import PyCodeCache  # noqa: E402
from torch._inductor.graph import GraphLowering  # noqa: E402
from torch._inductor.runtime import triton_helpers  # noqa: E402
from torch._inductor.runtime.hints import DeviceProperties  # noqa: E402
from triton.runtime.jit import JITFunction  # noqa: E402

import torch_fused_losses as tfl  # noqa: E402
from torch_fused_losses._runtime import launch_cache  # noqa: E402
from torch_fused_losses._runtime.gate import Gate  # noqa: E402
from torch_fused_losses._runtime.op import Op  # noqa: E402

HOPPER = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)


def _learned(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


def _loss(**options):
    return loss, arguments("cpu", torch.bfloat16, **options)


def _overwriting(input, **rest):
    return tfl.cross_entropy(input * 2, **rest, overwrite_input=True)


def _for_any_row_count(function, made):
    for name in made.keys() & {"input", "target", "index", "support"}:
        torch._dynamo.mark_dynamic(made[name], 0)
    return function, made


def _for_any_width(function, made):
    for name in ("input", "linear_weight"):
        torch._dynamo.mark_dynamic(made[name], 1)
    return function, made


def _training_the_weight_alone(function, made):
    return function, made | {"input": made["input"].detach()}


# Each makes a function and its arguments.
STEPS = {
    "logits": partial(_loss, **LOGIT_SAMPLES | OPTIONS["everything"]),
    "overwritten logits": lambda: (_overwriting, _loss()[1]),
    "statistics": lambda: _for_any_row_count(*_loss(ids=(3,), entropy=True, **LOGIT_SAMPLES)),
    "head": partial(_loss, rows=(128,), hidden=128),
    "narrow head": lambda: _for_any_row_count(*_loss(rows=(200,), hidden=32)),
    "head of any width": lambda: _for_any_width(*_loss(rows=(200,), hidden=32)),
    "narrow weight": lambda: _training_the_weight_alone(*_loss(rows=(200,), hidden=32)),
    "head of few tokens": partial(_loss, hidden=128),
    "head of no tokens": partial(_loss, rows=(0,), hidden=128),
    "sampled": lambda: (
        tfl.sampled_softmax_loss,
        {name: _learned(20, 32) for name in ("query", "positive", "negatives")},
    ),
    "statistics of a head": partial(_loss, hidden=32, ids=(3,)),
    "support": lambda: _for_any_row_count(*_loss(hidden=32, ids=(), support=5, **LOGIT_SAMPLES)),
    "support of logits": partial(_loss, ids=(1,), support=1, logit_scale="learned"),
    "bags": lambda: (tfl.embedding_bag, bags.arguments("cpu", **bags.MODES["weighted"])),
    "maxima of bags": lambda: (tfl.embedding_bag, bags.arguments("cpu", width=2, mode="max")),
    "softmax": lambda: _for_any_row_count(partial(tfl.softmax, scale=0.5), {"input": _learned(5, 20001)}),
    "ranking": lambda: (
        partial(tfl.ranking_loss, margin=0.1),
        {"pos_scores": _learned(5), "neg_scores": _learned(5, 200)},
    ),
}


def inlinable_ops():
    ops = [value for value in gc.get_objects() if type(value) is Op]
    return {op.name for op in ops if op.definition._torch_dispatch_fns}


def run(step):
    """Our kernels that each direction's code launches, the ops that it calls, and the ops that were inlined."""
    found = {"inlined": set()} | {way: {"launches": set(), "calls": set()} for way in ("forward", "backward")}
    way, admit = "forward", Gate.admit_traced

    def note_inlined(gate, args):
        found["inlined"].add(gate._op)
        return admit(gate, args)

    def note_calls(code):
        found[way]["calls"].update(re.findall(r" torch\.ops\.fused_losses\.(\w+)\.default\(", code))

    def compile_kernel(_, name, source, **__):
        if "user_autotune" not in source:  # one of Inductor's own
            return SimpleNamespace(run=lambda *_, **__: None)
        tuner = getattr(PyCodeCache.load(source), name)
        (config,) = tuner.configs
        compiled = tuner._precompile_config(config).kernel
        return SimpleNamespace(run=lambda *_, **__: found[way]["launches"].add(compiled.name))

    function, made = STEPS[step]()
    with (
        mock.patch.object(AsyncCompile, "triton", compile_kernel),
        mock.patch.object(GraphLowering, "save_output_code", note_calls),
        mock.patch.object(Gate, "admit_traced", note_inlined),
    ):
        torch.compiler.reset()
        output = torch.compile(function, fullgraph=True)(**made)
        way = "backward"
        output.backward(torch.ones_like(output))
    return found


if __name__ == "__main__":
    pretend(AbsentDriver(90))
    JITFunction.run, launch_cache.CALLS_BEFORE_RECORDING = lambda *_, **__: None, None  # for the ops that stay opaque
    triton_helpers.set_driver_to_gpu = triton_helpers.set_driver_to_cpu = lambda: None
    GraphLowering.is_unspec_arg = lambda *_: False  # only a CPU's 0-d tensor is passed by value
    DeviceProperties.create = lambda device: HOPPER
    options = {
        "cpu_backend": "triton",
        "compile_threads": 1,
        "fx_graph_cache": False,
        "use_static_cuda_launcher": False,
    }
    with torch._inductor.config.patch(options), stopping_at_allocation():
        steps = {step: run(step) for step in sys.argv[1:] or STEPS}
    print(json.dumps({"steps": steps, "inlinable": inlinable_ops()}, default=sorted))
