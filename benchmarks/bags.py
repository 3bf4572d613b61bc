"""Forward and backward of an embedding bag, and whole steps with an optimizer, beside PyTorch's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import torch_fused_losses as tfl

from .contenders import Step, copying
from .measure import add_replays, peak_mib, progress, race, relative_error, replayed, summary

LR = 0.01


@dataclass(frozen=True)
class BagCase:
    rows: int = 1_000_000
    width: int = 128
    bags: int = 65536
    length: int = 32
    ids: str = "uniform"  # or "Zipf", or "one row"
    mode: str = "sum"  # or "mean", "max" or "weighted"
    dtype: torch.dtype = torch.float32
    optimizer: str | None = None  # without one, the gradient is dense
    speed_up: float = 1.0  # over eager PyTorch, which the case aims for

    @property
    def title(self) -> str:
        words = [f"{self.rows}x{self.width}", f"{self.bags} bags of {self.length}", self.ids, self.mode]
        extras = [None if self.dtype == torch.float32 else str(self.dtype).removeprefix("torch."), self.optimizer]
        return ", ".join([*words, *filter(None, extras)])


SUITES = {
    "bags": [
        BagCase(speed_up=3.5),
        BagCase(ids="Zipf", speed_up=4.5),
        BagCase(ids="one row"),
        BagCase(bags=1, length=2**21),
        BagCase(rows=1000, speed_up=3.2),
        BagCase(100_000, 64, 2048, 20, "Zipf", speed_up=3.0),
    ],
    "bag-sweep": [
        replace(case, width=width, bags=min(2**21 // length, 2**18), length=length)
        for case in [
            *(BagCase(mode=mode) for mode in ("sum", "mean", "max", "weighted")),
            BagCase(dtype=torch.bfloat16),
        ]
        for width in (16, 128, 512)
        for length in (1, 32, 200)
    ],
    "bag-updates": [
        BagCase(rows, 64, ids=ids, optimizer=optimizer, speed_up=2.0)
        for optimizer in ("sgd", "rowwise_adagrad")
        for ids in ("uniform", "Zipf")
        for rows in (1_000_000, 50_000_000)
    ],
}


@dataclass
class Inputs:
    table: Tensor
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    upstream: Tensor


def make_inputs(case: BagCase) -> Inputs:
    torch.manual_seed(0)
    lookups = case.bags * case.length
    with torch.device("cuda"):
        if case.ids == "Zipf":
            ids = torch.randperm(case.rows)[(case.rows ** torch.rand(lookups, dtype=torch.float64) - 1).long()]
        else:
            ids = torch.randint(case.rows if case.ids == "uniform" else 1, (lookups,))
        return Inputs(
            torch.randn(case.rows, case.width, dtype=case.dtype),
            ids,
            torch.arange(0, lookups, case.length),
            torch.randn(lookups, dtype=case.dtype).requires_grad_() if case.mode == "weighted" else None,
            torch.randn(case.bags, case.width, dtype=case.dtype),
        )


def _module(kind: type[torch.nn.EmbeddingBag], case: BagCase, table: Tensor) -> Any:
    mode = "sum" if case.mode == "weighted" else case.mode
    return kind.from_pretrained(table, freeze=False, mode=mode, sparse=case.optimizer is not None)


CONTENDERS: dict[str, tuple[type[torch.nn.EmbeddingBag], Callable[[Any], Any]]] = {
    "ours": (tfl.nn.EmbeddingBag, lambda module: module),
    "ours-compiled": (tfl.nn.EmbeddingBag, lambda module: torch.compile(module, fullgraph=True)),
    "eager": (torch.nn.EmbeddingBag, lambda module: module),
    "compile": (torch.nn.EmbeddingBag, torch.compile),
}


def make_step(name: str, case: BagCase, inputs: Inputs) -> Step:
    """It returns the pooled rows, then any gradients."""
    kind, prepare = CONTENDERS[name]
    module, optimizer = _module(kind, case, inputs.table), None
    if case.optimizer is not None and name.startswith("ours"):
        module.fuse_optimizer(case.optimizer, LR)
    elif case.optimizer is not None:
        optimizer = (torch.optim.SGD if case.optimizer == "sgd" else torch.optim.Adagrad)([module.weight], lr=LR)
    look_up, trained = prepare(module), [t for t in (module.weight, inputs.weights) if t is not None]

    def step() -> tuple[Tensor, ...]:
        pooled = look_up(inputs.ids, inputs.offsets, inputs.weights)
        if case.optimizer is None:
            return pooled.detach(), *torch.autograd.grad(pooled, trained, inputs.upstream)
        pooled.backward(inputs.upstream)
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()
        return (pooled.detach(),)

    return step


def _errors(step: Step, case: BagCase, inputs: Inputs) -> dict[str, float | None]:
    """Against PyTorch in float64, on the rows that are looked up. PyTorch has no row-wise Adagrad to compare with."""
    rows, ids = inputs.ids.unique(return_inverse=True)
    before = inputs.table[rows].double()
    weights = None if inputs.weights is None else inputs.weights.double()
    wide = Inputs(before, ids, inputs.offsets, weights, inputs.upstream.double())
    wanted, (pooled, *gradients) = make_step("eager", replace(case, optimizer=None), wide)(), step()
    if case.optimizer is None:
        gradients[0] = gradients[0][rows]
    elif case.optimizer == "sgd":
        gradients = [(before - inputs.table[rows]) / LR]
    errors = [relative_error(*pair) for pair in zip((pooled, *gradients), wanted, strict=False)]
    return {"loss_error": errors[0], "gradient_error": max(errors[1:], default=None)}


def _floor(case: BagCase, inputs: Inputs) -> Step:
    """A copy of the bytes that must move. Each row that is looked up is read once, however often it is named."""
    touched = len(inputs.ids.unique())
    rows = touched + 2 * case.bags + (case.rows if case.optimizer is None else 2 * touched)
    half = (rows * case.width * case.dtype.itemsize + 2 * inputs.ids.nbytes) // 2
    return replayed(copying(torch.randn(half // 4, device="cuda")))


def measure(case: BagCase, names: Sequence[str], rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    torch.cuda.empty_cache()
    inputs = make_inputs(case)
    steps: dict[str, Step] = {}
    results: dict[str, dict[str, Any]] = {}
    for name in (name for name in names if name in CONTENDERS):
        if name == "compile" and case.optimizer is not None:  # a sparse gradient cannot be compiled
            continue
        progress(f"preparing {name}")
        steps[name] = make_step(name, case, inputs)
        results[name] = _errors(steps[name], case, inputs) | {"peak_mib": peak_mib(steps[name])}
    add_replays(steps, results, "ours-compiled")
    progress("timing")
    times = race({"floor": _floor(case, inputs), **steps}, rounds, burst_ms=10)  # these draw little power
    return summary(case, results, times, 1.0)
