"""Time, peak memory and error of one case's contenders."""

import math
import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .cases import Case
from .contenders import Step, applies, as_step, exact, floor, make_inputs
from .settings import settings

# Below this floor the host's speed can decide a plain call, so CUDA-graph replays are timed as well.
HOST_BOUND_MS = 1.5
CLOSE: tuple[str, ...]
CLOSE = ("floor", "ours", "ours-compiled", "ours-logits", "backend", "compile", "compile-logits", "loop", "megatron")
CLOSE += ("ours-fp8_gradients", "ours-fp8")


def progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)


def _time(step: Step, calls: int, warm_up: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(warm_up):
        step()
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def race(steps: dict[str, Step], rounds: int, burst_ms: float = 100, close: Sequence[str] = CLOSE) -> dict[str, float]:
    """Median milliseconds. Each turn warms up first, so that a contender sets its own clock speed.

    A card at its power limit swings by more than separates the fast contenders, and a turn inherits some of its
    predecessor's heat. So the `close` ones take three turns a round, and the order is shuffled.
    """
    first = {name: _time(step, 1, 2) for name, step in steps.items()}
    turns = [name for name in steps for _ in range(3 if name in close else 1)]
    times: dict[str, list[float]] = {name: [] for name in steps}
    for seed in range(rounds):
        random.Random(seed).shuffle(turns)
        for name in turns:
            calls = math.ceil(burst_ms / first[name])
            times[name].append(_time(steps[name], calls, calls))
    return {name: statistics.median(values) for name, values in times.items()}


def peak_mib(step: Step) -> float:
    """Above what was allocated before, the gradients included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def relative_error(value: Tensor, wanted: Tensor) -> float:
    pairs = zip(value.flatten().split(2**26), wanted.flatten().split(2**26), strict=True)
    return (torch.stack([(a - b).norm() for a, b in pairs]).norm() / wanted.norm()).item()


def judge(step: Step, wanted: Sequence[Tensor]) -> dict[str, Any]:
    """The errors of one call, and the peak of the next."""
    loss_error, *others = (relative_error(*pair) for pair in zip(step(), wanted, strict=True))
    return {"loss_error": loss_error, "gradient_error": max(others, default=None), "peak_mib": peak_mib(step)}


@contextmanager
def preparing(label: str, results: dict[str, dict[str, Any]]) -> Iterator[None]:
    """A peer may run out of memory, or not take this shape or dtype. Its result then says so."""
    progress(f"preparing {label}")
    try:
        yield
    except Exception as error:
        if label.startswith(("ours", "backend")):
            raise
        reason = "not installed" if isinstance(error, ModuleNotFoundError) else type(error).__name__
        results[label] = {"skipped": f"{reason}: {str(error)[:80]}"}


def replayed(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()

    def replay(_holds_inputs: Step = step) -> tuple[Tensor, ...]:  # a graph knows them only by their addresses
        graph.replay()
        return outputs

    return replay


def add_replays(steps: dict[str, Step], results: dict[str, dict[str, Any]], other: str) -> None:
    """Of ours, and of one `other` contender."""
    for name in (name for name in ("ours", other) if name in steps):
        label = f"{name}-replayed"
        steps[label], results[label] = replayed(steps[name]), results[name] | {"family": label}


def measure(case: Case, names: Sequence[str], rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    torch.cuda.empty_cache()
    torch.set_float32_matmul_precision("high" if case.precision == "tf32" else "highest")
    inputs = make_inputs(case)
    wanted = exact(case, inputs)
    steps: dict[str, Step] = {}
    results: dict[str, dict[str, Any]] = {}
    entrants = [(name, setting) for name in names if applies(name, case) for setting in settings(name, case)]
    for name, (label, make, on_curve, bound_mib) in entrants:
        own = inputs
        if name == "liger" and case.hidden is None:  # it overwrites the logits
            own = replace(inputs, operands=(inputs.operands[0].detach().clone().requires_grad_(),))
        with preparing(label, results):
            step = as_step(make(), case, own)
            results[label] = judge(step, wanted) | {"bound_mib": bound_mib, "family": name, "on_curve": on_curve}
            steps[label] = step
    del wanted

    progress("timing")
    floor_step, factor = floor(case, inputs)
    if _time(floor_step, 3, 1) * factor < HOST_BOUND_MS:
        floor_step = replayed(floor_step)
        # Compiling fuses the small steps around a shard's collective. Elsewhere it runs the same kernels.
        add_replays(steps, results, "ours-compiled" if case.use == "sharded" else "compile")
    # On a curve, each contender is close to some other, so none is favoured.
    times = race({"floor": floor_step, **steps}, rounds, close=() if case.curve else CLOSE)
    return summary(case, results, times, factor)


def summary(case: Any, results: dict[str, dict[str, Any]], times: dict[str, float], factor: float) -> dict[str, Any]:
    floor_ms = times.pop("floor") * factor
    for name, ms in times.items():
        results[name] |= {"ms": ms, "ratio": ms / floor_ms}
    description = {**vars(case), "dtype": str(case.dtype), "title": case.title}
    return {**description, "floor_ms": floor_ms, "contenders": results}
