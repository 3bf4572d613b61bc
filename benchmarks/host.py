"""The host's time for a call and its backward, on inputs so small that the GPU waits for Python."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import bags, contenders, scores
from .cases import Case, sized
from .contenders import Step
from .measure import judge, progress, race, summary

BAG = bags.BagCase(256, 64, 128, 4)
ID_COUNTS = range(256, 2304)  # so many that a count is not met again within a burst
WARM_UP = 32  # calls, enough to compile for each alignment of the id count


@dataclass(frozen=True)
class HostCase:
    title: str
    target: float = 2.0  # times eager's, which stands for the floor
    dtype: torch.dtype = torch.bfloat16


def _loss(case: Case, name: str) -> Step:
    return contenders.as_step(contenders.CONTENDERS[name](case), case, contenders.make_inputs(case))


def _softmax(name: str) -> Step:
    (rows,), _ = scores.make_inputs(scores.ScoreCase("softmax", (128, 256)))
    return scores.as_step(scores.CONTENDERS[name](*scores.USES["softmax"]), [rows], torch.randn_like(rows))


def _changing_bag(name: str) -> Step:
    inputs = bags.make_inputs(BAG)
    ids = torch.randint(BAG.rows, (ID_COUNTS.stop,), device="cuda")
    counts = random.Random(0).sample(ID_COUNTS, len(ID_COUNTS))
    offsets = (torch.tensor(counts)[:, None] * torch.arange(BAG.bags) // BAG.bags).to("cuda")
    batches = itertools.cycle([(ids[:count], row) for count, row in zip(counts, offsets, strict=True)])
    look_up = bags.make_step(name, BAG, inputs)

    def step() -> tuple[torch.Tensor, ...]:
        inputs.ids, inputs.offsets = next(batches)
        return look_up()

    return step


# Each makes a contender's step, on the same inputs whichever it is.
CALLS: dict[HostCase, Callable[[str], Step]] = {
    HostCase("softmax"): _softmax,
    HostCase("cross_entropy"): lambda name: _loss(sized(128, None, 256), name),
    HostCase("linear_cross_entropy"): lambda name: _loss(sized(128, 64, 256), name),
    HostCase("embedding_bag", dtype=BAG.dtype): lambda name: bags.make_step(name, BAG, bags.make_inputs(BAG)),
    HostCase("embedding_bag, changing id count", dtype=BAG.dtype): _changing_bag,
}
SUITES = {"host": list(CALLS)}


def measure(case: HostCase, names: Sequence[str], rounds: int) -> dict[str, Any]:
    """Errors are against eager. Handing backward to autograd's thread is left out, since a step pays for it once."""
    torch.compiler.reset()
    steps: dict[str, Step] = {}
    results: dict[str, dict[str, Any]] = {}
    with torch.autograd.set_multithreading_enabled(False):
        wanted = [tensor.double() for tensor in CALLS[case]("eager")()]
        for name in (name for name in bags.CONTENDERS if name in names or name == "eager"):
            progress(f"preparing {name}")
            steps[name] = step = CALLS[case](name)
            results[name] = judge(step, wanted)
            for _ in range(WARM_UP):
                step()
        times = race(steps, rounds, burst_ms=10, close=list(steps))
    return summary(case, results, times | {"floor": times["eager"]}, 1.0) | {"unit": "us"}
