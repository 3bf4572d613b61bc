"""Forward and backward of the softmax and of the ranking losses, beside their usual formulas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fused_losses as tfl

from .contenders import Step, copying
from .measure import add_replays, judge, preparing, progress, race, summary

SCALE, MARGIN = 0.125, 0.1
Formula = Callable[..., Tensor]


@dataclass(frozen=True)
class ScoreCase:
    use: str  # a key of `USES`
    shape: tuple[int, ...]  # of the scores; for a sampled softmax, the width follows
    target: float | None = None
    dtype: torch.dtype = torch.bfloat16

    @property
    def is_sampled(self) -> bool:
        return self.use.startswith("sampled")

    @property
    def is_ranking(self) -> bool:
        return self.use.endswith(" loss")

    @property
    def title(self) -> str:
        return f"{self.use}, {'x'.join(map(str, self.shape))}, {str(self.dtype).removeprefix('torch.')}"


def _wide(scores: Tensor) -> torch.dtype:
    return torch.promote_types(scores.dtype, torch.float32)


def _causal(scores: Tensor) -> Tensor:
    positions = torch.arange(scores.shape[-1], device=scores.device)
    return (scores * SCALE).masked_fill(positions > positions[:, None], -torch.inf).softmax(-1)


def _softmax_loss(positives: Tensor, negatives: Tensor) -> Tensor:
    pairs = torch.stack([positives, negatives.logsumexp(1)], 1)
    return F.cross_entropy(pairs, torch.zeros_like(positives, dtype=torch.long), reduction="sum")


def _ranking_loss(positives: Tensor, negatives: Tensor) -> Tensor:
    below = positives.new_full((1, 1), -1)
    return F.margin_ranking_loss(negatives, positives[:, None], below, margin=MARGIN, reduction="sum")


def _logistic_loss(positives: Tensor, negatives: Tensor) -> Tensor:
    def total(scores: Tensor, label: int) -> Tensor:
        return F.binary_cross_entropy_with_logits(scores, scores.new_full((), label).expand_as(scores), reduction="sum")

    return total(positives, 1) + total(negatives, 0) / negatives.shape[1]


def _sampled(query: Tensor, positive: Tensor, ids: Tensor, log_q: Tensor, *drawn: Tensor) -> Tensor:
    negatives, negative_ids, negative_log_q = drawn
    others = (query @ negatives.T - negative_log_q).masked_fill(ids[:, None] == negative_ids, -torch.inf)
    return _softmax_loss((query * positive).sum(1) - log_q, others)


def _our_sampled(query: Tensor, positive: Tensor, ids: Tensor, log_q: Tensor, *drawn: Tensor) -> Tensor:
    return tfl.sampled_softmax_loss(
        query, positive, drawn[0], positive_ids=ids, positive_log_q=log_q, negative_ids=drawn[1],
        negative_log_q=drawn[2], reduction="sum",
    )  # fmt: skip


# Ours, and the usual formula. The ranking losses' are PyTorch-BigGraph's.
USES: dict[str, tuple[Formula, Formula]] = {
    "softmax": (tfl.softmax, lambda scores: scores.softmax(-1)),
    "log-softmax": (tfl.log_softmax, lambda scores: scores.log_softmax(-1)),
    "widened softmax": (
        partial(tfl.softmax, dtype=torch.float32),
        lambda scores: scores.softmax(-1, dtype=_wide(scores)),
    ),
    "softmax over dim 1": (partial(tfl.softmax, dim=1), lambda scores: scores.softmax(1)),
    "causal": (partial(tfl.softmax, scale=SCALE, causal=True), _causal),
    "padded": (
        lambda scores, mask: tfl.softmax(scores, scale=SCALE, mask=mask),
        lambda scores, mask: (scores * SCALE).masked_fill(~mask, -torch.inf).softmax(-1),
    ),
    "softmax loss": (tfl.softmax_loss, _softmax_loss),
    "ranking loss": (partial(tfl.ranking_loss, margin=MARGIN), _ranking_loss),
    "logistic loss": (tfl.logistic_loss, _logistic_loss),
    "sampled": (_our_sampled, _sampled),
    "sampled, uncorrected": (
        partial(tfl.sampled_softmax_loss, reduction="sum"),
        lambda query, positive, negatives: _softmax_loss(
            (query * positive).sum(1).float(), (query @ negatives.T).float()
        ),
    ),
}


def _rows(use: str, length: int, target: float | None = None, dtype: torch.dtype = torch.bfloat16) -> ScoreCase:
    return ScoreCase(use, (2**28 // length, length), target, dtype)


_TARGETS = {128: 1.05, 1000: 1.05, 4096: 1.06, 32768: 1.15, 131072: 1.55}
SUITES = {
    "softmax": [
        *(_rows("softmax", length, target) for length, target in _TARGETS.items()),
        ScoreCase("causal", (1, 16, 4096, 4096)),
    ],
    "softmax-sweep": [
        *(_rows("softmax", length) for length in (9, 10, 12, 16, 33, 197, 2048, 5000, 16384, 50257, 2**25)),
        *(_rows("log-softmax", length) for length in (4096, 131072)),
        *(_rows("softmax", length, dtype=torch.float32) for length in (4096, 32768)),
        *(ScoreCase("softmax", (2**power // length, length)) for power in (24, 27) for length in (4096, 32768)),
        _rows("widened softmax", 32768),
        ScoreCase("padded", (16, 16, 1024, 1024)),
        ScoreCase("softmax over dim 1", (48, 21, 512, 512)),
        ScoreCase("softmax over dim 1", (16, 4096, 4096)),
    ],
    "ranking": [
        *(
            ScoreCase(f"{name} loss", (50_000, 2000), dtype=torch.float32)
            for name in ("softmax", "ranking", "logistic")
        ),
        *(ScoreCase(use, (65536, 65536, 256)) for use in ("sampled", "sampled, uncorrected")),
    ],
}

CONTENDERS: dict[str, Callable[[Formula, Formula], Formula]] = {
    "ours": lambda ours, usual: ours,
    "ours-compiled": lambda ours, usual: torch.compile(ours, fullgraph=True),
    "backend": lambda ours, usual: torch.compile(usual, backend="fused_losses", fullgraph=True),
    "eager": lambda ours, usual: usual,
    "compile": lambda ours, usual: torch.compile(usual, fullgraph=True),
}
REWRITTEN = ("softmax", "log-softmax")  # the uses that the backend may change


def make_inputs(case: ScoreCase, device: str = "cuda") -> tuple[list[Tensor], list[Tensor]]:
    """The arguments that have a part for each row of the result, and those that all rows share."""
    torch.manual_seed(0)

    def learned(*shape: int, spread: float = 2.0) -> Tensor:
        return torch.randn(shape, dtype=case.dtype).mul_(spread).requires_grad_()

    with torch.device(device):
        if case.is_sampled:
            rows, drawn, width = case.shape
            query, positive, negatives = (learned(n, width, spread=(4 / width) ** 0.25) for n in (rows, rows, drawn))
            if case.use == "sampled, uncorrected":
                return [query, positive], [negatives]
            own, others = ([torch.randint(10**6, (n,)), torch.randn(n) - 12] for n in (rows, drawn))
            return [query, positive, *own], [negatives, *others]
        if case.is_ranking:
            return [learned(case.shape[0]), learned(*case.shape)], []
        if case.use == "padded":  # each sequence keeps between half and all of its keys
            keys = case.shape[-1]
            return [
                learned(*case.shape),
                torch.arange(keys) < torch.randint(keys // 2, keys, (case.shape[0], 1, 1, 1)),
            ], []
        return [learned(*case.shape)], []


def as_step(formula: Formula, arguments: Sequence[Tensor], upstream: Tensor) -> Step:
    def step() -> tuple[Tensor, ...]:
        result = formula(*arguments)
        return result.detach(), *torch.autograd.grad(result, [a for a in arguments if a.requires_grad], upstream)

    return step


def _exact(usual: Formula, by_row: list[Tensor], shared: list[Tensor], upstream: Tensor) -> list[Tensor]:
    """In float64, a few rows at a time."""

    def wide(tensor: Tensor) -> Tensor:
        return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor

    size, parts = -(-len(by_row[0]) // 16), []
    for first in range(0, len(by_row[0]), size):
        rows = slice(first, first + size)
        arguments = [wide(tensor) for tensor in (*(tensor[rows] for tensor in by_row), *shared)]
        parts.append(as_step(usual, arguments, wide(upstream[rows] if upstream.dim() else upstream))())
    is_by_row = [upstream.dim() > 0, *(True for tensor in by_row if tensor.requires_grad)]
    return [
        torch.cat(pieces) if number < len(is_by_row) and is_by_row[number] else torch.stack(pieces).sum(0)
        for number, pieces in enumerate(zip(*parts, strict=True))
    ]


def _floor(case: ScoreCase, by_row: list[Tensor], shared: list[Tensor]) -> tuple[Step, float]:
    """A step, and what to multiply its time by: three matmuls, or a copy of the bytes that must move."""
    if case.is_sampled:
        query, negatives = by_row[0].detach(), shared[0].detach()
        return lambda: ((scores := query @ negatives.T) @ negatives, scores.T @ query), 1.0
    if case.is_ranking:
        return copying(by_row[-1].detach()), 1.5
    return copying(by_row[0].detach()), 4.0 if case.use == "widened softmax" else 2.5


def measure(case: ScoreCase, names: Sequence[str], rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    torch.cuda.empty_cache()
    (by_row, shared), (ours, usual) = make_inputs(case), USES[case.use]
    upstream = torch.ones((), device="cuda") if case.is_sampled or case.is_ranking else torch.randn_like(ours(*by_row))
    wanted = _exact(usual, by_row, shared, upstream)
    steps: dict[str, Step] = {}
    results: dict[str, dict[str, Any]] = {}
    for name in (name for name in names if name in CONTENDERS and (name != "backend" or case.use in REWRITTEN)):
        with preparing(name, results):
            step = as_step(CONTENDERS[name](ours, usual), [*by_row, *shared], upstream)
            results[name] = judge(step, wanted)
            steps[name] = step
    del wanted

    progress("timing")
    floor, factor = _floor(case, by_row, shared)
    # A slow host can take longer than any of these but the matmuls, which alone draw much power.
    if not case.is_sampled:
        add_replays(steps, results, "compile")
    burst_ms = 100 if case.is_sampled else 10
    return summary(case, results, race({"floor": floor, **steps}, rounds, burst_ms), factor)
