"""What precompiling must leave alone. `test_plans.py` checks what it compiles, and in which threads."""

import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch_fused_losses._runtime.precompile import precompile_op

pytest.importorskip("triton")


def test_an_error_of_the_body_is_not_hidden():
    def body(tensor):
        raise RuntimeError("of the body")

    with pytest.raises(RuntimeError, match="of the body"):
        precompile_op(body, [torch.ones(1)])
    assert gc.isenabled()


def test_two_threads_do_not_precompile_at_once():
    """The one that ended last would put back the other's settings, and leave them for good."""
    first_began, second_began, overlapped = threading.Event(), threading.Event(), []
    filters = warnings.filters

    def first(tensor):
        first_began.set()
        overlapped.append(second_began.wait(0.3))

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(precompile_op, first, [torch.ones(1)])
        assert first_began.wait(60)
        precompile_op(lambda tensor: second_began.set(), [torch.ones(1)])
        other.result()
    assert overlapped == [False] and second_began.is_set()
    assert gc.isenabled() and warnings.filters is filters
