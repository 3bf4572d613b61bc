"""A step on many tables: our collection with its optimizer in backward, beside PyTorch's bags with sparse gradients."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fused_losses as tfl

from .contenders import Step, copying
from .measure import peak_mib, progress, race, relative_error, replayed, summary

LR = 1.0  # so that a step stands out from the rounding of its table
_BATCHES = 8  # which the plain calls take in turn, each with its own count of ids
# PyTorch's optimizer, and how many numbers of state it keeps for each element.
OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], int]] = {
    "sgd": (torch.optim.SGD, 0),
    "adagrad": (torch.optim.Adagrad, 1),
    "adam": (torch.optim.SparseAdam, 2),
}


@dataclass(frozen=True)
class TablesCase:
    tables: int
    rows: int
    widths: tuple[int, ...]  # which the tables take in turn
    batch: int
    length: int  # of a bag, on average
    optimizer: str = "sgd"
    speed_up: float | None = None  # over eager PyTorch, which a plain call aims for
    goal: str | None = None
    dtype: torch.dtype = torch.float32

    @property
    def title(self) -> str:
        shape = f"{self.tables} tables of {self.rows}x{'/'.join(map(str, self.widths))}"
        return f"{shape}, {self.batch} bags of {self.length}, {self.optimizer}"

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {f"table{n}": (self.rows, self.widths[n % len(self.widths)]) for n in range(self.tables)}


_FEW, _MANY = TablesCase(26, 200_000, (128,), 8192, 8), TablesCase(100, 50_000, (64,), 2048, 10)
SUITES = {
    "tables": [
        replace(_FEW, speed_up=4, goal="(6 times replayed)"),
        replace(_MANY, speed_up=10, goal="(20 times replayed)"),
        *(replace(case, rows=10 * case.rows) for case in (_FEW, _MANY)),
    ],
    "table-sweep": [
        *(replace(case, optimizer=kind) for kind in ("adagrad", "adam") for case in (_FEW, _MANY)),
        replace(_MANY, widths=(16, 32, 64, 256)),
        replace(_MANY, tables=500, batch=512),
    ],
}


class Batch(NamedTuple):
    """The same lookups as a collection takes them, and as PyTorch's bags do."""

    values: Tensor
    lengths: Tensor
    ids: Sequence[Tensor]
    offsets: Sequence[Tensor]


def make_batch(case: TablesCase, device: str) -> Batch:
    """Ids are drawn as `rows ** uniform`, and scattered over the table."""
    lengths = torch.randint(max(case.length - 2, 0), case.length + 3, (case.tables, case.batch), device=device)
    counts = lengths.sum(1).tolist()
    ranks = (case.rows ** torch.rand(sum(counts), dtype=torch.float64, device=device) - 1).long()
    values = ranks * 2654435761 % case.rows  # a prime, so no two ranks meet
    return Batch(values, lengths, values.split(counts), (lengths.cumsum(1) - lengths).unbind())


def _ours(module: Callable[..., Tensor], batches: Sequence[Batch], upstream: Tensor) -> Step:
    turns = itertools.cycle(batches)

    def step() -> tuple[Tensor, ...]:
        batch = next(turns)
        pooled = module(batch.values, batch.lengths)
        pooled.backward(upstream)
        return (pooled.detach(),)

    return step


def _eager(case: TablesCase, tables: Sequence[Tensor], batches: Sequence[Batch], upstream: Tensor) -> Step:
    """It trains the memory of these tables."""
    parameters, turns = [torch.nn.Parameter(table.detach()) for table in tables], itertools.cycle(batches)
    optimizer = OPTIMIZERS[case.optimizer][0](parameters, lr=LR)

    def step() -> tuple[Tensor, ...]:
        batch = next(turns)
        lookups = zip(batch.ids, parameters, batch.offsets, strict=True)
        pooled = torch.cat([F.embedding_bag(*lookup, mode="sum", sparse=True) for lookup in lookups], 1)
        pooled.backward(upstream)
        optimizer.step()
        optimizer.zero_grad()
        return (pooled.detach(),)

    return step


def _errors(step: Step, case: TablesCase, table: Tensor, batch: Batch, upstream: Tensor) -> dict[str, float]:
    """Of a contender's first step, in the first table, against PyTorch in float64."""
    before, width = table.detach().double(), table.shape[1]
    wanted, first = before.clone(), batch._replace(ids=batch.ids[:1], offsets=batch.offsets[:1])
    (pooled,) = _eager(case, [wanted], [first], upstream[:, :width].double())()
    error = relative_error(step()[0][:, :width], pooled)
    return {"loss_error": error, "gradient_error": relative_error(table - before, wanted - before)}


def _moved_bytes(case: TablesCase, batch: Batch, upstream: Tensor) -> int:
    """Forward reads each row that is looked up once. The step reads and writes it, and its state."""
    touched = sum(len(ids.unique()) * width for ids, (_, width) in zip(batch.ids, case.shapes.values(), strict=True))
    for_each = 3 * case.dtype.itemsize + 2 * 4 * OPTIMIZERS[case.optimizer][1]
    return touched * for_each + 2 * (upstream.nbytes + batch.values.nbytes + batch.lengths.nbytes)


def measure(case: TablesCase, names: Sequence[str], rounds: int, device: str = "cuda") -> dict[str, Any]:
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    module = tfl.nn.EmbeddingBagCollection(case.shapes, device=device, dtype=case.dtype)
    tables, batches = list(module.parameters()), [make_batch(case, device) for _ in range(_BATCHES)]
    upstream = torch.randn(case.batch, sum(table.shape[1] for table in tables), device=device, dtype=case.dtype)
    steps: dict[str, Step] = {}
    results: dict[str, dict[str, Any]] = {}
    for name in (name for name in ("ours", "eager") if name in names):
        progress(f"preparing {name}")
        if name == "ours":
            steps[name] = _ours(module.fuse_optimizer(case.optimizer, LR), batches, upstream)
        else:
            steps[name] = _eager(case, tables, batches, upstream)
        results[name] = _errors(steps[name], case, tables[0], batches[0], upstream)
        results[name]["peak_mib"] = peak_mib(steps[name])
    if "ours" in steps:
        steps["ours-replayed"] = replayed(_ours(module, batches, upstream))
        results["ours-replayed"] = results["ours"] | {"family": "ours-replayed"}
    progress("timing")
    moved = _moved_bytes(case, batches[0], upstream)
    floor = replayed(copying(torch.zeros(moved // 8, device=device)))
    times = race({"floor": floor, **steps}, rounds, burst_ms=20)
    return summary(case, results, times, 1.0) | {"moved_bytes": moved}
