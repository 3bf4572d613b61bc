"""What each rewrite of the backends would cost on the CPU, beside Inductor's own code."""

import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fused_losses._chains.findings import Obstacle

HIDDEN = 64
SIZES = [(120, 8192), (4096, 8192), (16384, 20480)]  # tokens and classes, or bags and rows


def cost(program: Callable[..., Tensor], *arguments: Tensor) -> tuple[float, float]:
    """The milliseconds of processor time and the peak MiB of forward and backward."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        start = time.process_time()
        torch.autograd.grad(program(*arguments), [each for each in arguments if each.requires_grad], allow_unused=True)
        seconds = time.process_time() - start
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return 1000 * seconds, max(itertools.accumulate(sizes)) / 2**20


def loss(x: Tensor, w: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, w).float(), y[:, 0])


def log_probs(x: Tensor, w: Tensor, y: Tensor) -> Tensor:
    return F.linear(x, w).log_softmax(-1).gather(-1, y[:, :1]).mean()


def bag(x: Tensor, w: Tensor, y: Tensor) -> Tensor:
    return F.embedding_bag(y, w, mode="sum").square().mean()


def inputs(tokens: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    x, w = (torch.randn(rows, HIDDEN).mul_(0.3).requires_grad_() for rows in (tokens, classes))
    return x, w, torch.randint(classes, (tokens, 30))


def row(program: Callable[..., Tensor], fused: str) -> str:
    """`fused` is what the rewrite is forced to take over."""
    answers: dict[str, Obstacle | None] = {"_fusion.against_logits": None, "_embedding_bag.against_bag": None}
    answers["_fusion.against_matmul"] = Obstacle("", "", costly=False) if fused == "On logits" else None
    torch.compiler.reset()
    compiled = torch.compile(program, backend="inductor" if fused == "Nothing" else "fused_losses", dynamic=True)
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch(f"torch_fused_losses.compiler.{name}", return_value=answer))
        cost(compiled, *inputs(*SIZES[0]))  # compiles
        costs = [min(cost(compiled, *inputs(*size)) for _ in range(3)) for size in SIZES]
    cells = [f"`{program.__name__}`", fused]
    return f"| {' | '.join(cells + [f'{ms:.0f} ({mib:.0f})' for ms, mib in costs])} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    for program in (loss, log_probs, bag):
        for fused in ["Nothing", "The bag"] if program is bag else ["Nothing", "Output layer", "On logits"]:
            print(row(program, fused), flush=True)
