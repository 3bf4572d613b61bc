"""Checks that a step can be a CUDA graph."""

import torch
from cases import loss
from reference import results
from torch._dynamo.utils import counters


def assert_the_host_never_waits(made):
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = results(loss, made)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert found["input"].isfinite().all()


def assert_replays_without_a_skip(batch, dynamic):
    """`batch` makes arguments with a share of the targets ignored."""
    counters.clear()
    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True, dynamic=dynamic)
    for ignored in (0.0, 0.3, 0.9, 0.5):
        made = batch(ignored)
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(results(compiled, made), results(loss, made))
    with torch.profiler.profile() as profile:
        torch.compiler.cudagraph_mark_step_begin()
        results(compiled, made)
        torch.cuda.synchronize()
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) == 2
