"""Small tools that several test files use."""

import gc
import re
from pathlib import Path

import pytest
import torch
from torch._dynamo import guards
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parents[2]

each_mode = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def trim_overheads():
    """For a process that has done its imports, and will trace and interpret many small programs."""
    gc.freeze()
    gc.set_threshold(50_000)
    torch._dynamo.config.run_gc_after_compile = False
    guards.profile_guard_manager = lambda *_: 0.0  # it flushes the processor's caches, to log a time


def traced(function, compiled):
    """Without Inductor, whose C++ compiles are slow."""
    return torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function


def any_alive(references):
    gc.collect()  # tracing leaves cycles
    return any(reference() is not None for reference in references)


def messages_of(calls, kinds):
    """What each call raises, a line each."""
    lines = []
    for call in calls:
        with pytest.raises(kinds) as caught:
            call()
        lines.append(f"{caught.typename}: {caught.value}")
    return "\n".join(lines)


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        if op.namespace == "fused_losses":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def assert_equals(gradient, expected, rtol=1e-6):
    torch.testing.assert_close(gradient, torch.tensor(expected, dtype=torch.float32), rtol=rtol, atol=0)
