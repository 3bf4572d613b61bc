"""Checks that a step can be a CUDA graph."""

import contextlib

import torch
from cases import loss
from reference import results
from torch._dynamo.utils import counters


@contextlib.contextmanager
def host_never_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_the_host_never_waits(made):
    with host_never_waits():
        found = results(loss, made)
    assert found["input"].isfinite().all()


def assert_two_graph_launches(step):
    """One for forward and one for backward, with no skip since the counters were cleared."""
    with torch.profiler.profile() as profile:
        torch.compiler.cudagraph_mark_step_begin()
        step()
        torch.cuda.synchronize()
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) == 2


def assert_replays_without_a_skip(batch, dynamic, function=loss):
    """`batch` makes arguments with a share of the targets ignored."""
    counters.clear()
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True, dynamic=dynamic)
    for ignored in (0.0, 0.3, 0.9, 0.5):
        made = batch(ignored)
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(results(compiled, made), results(function, made))
    assert_two_graph_launches(lambda: results(compiled, made))
