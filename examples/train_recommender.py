"""Train a small DLRM twice, in eager PyTorch and through the backend. The model knows nothing of this package.

The backend rewrites the embedding bags on a GPU. On the CPU it keeps PyTorch's own, which are faster there.
"""

import argparse
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DENSE, WIDTH = 13, 64
FEATURES = (("sum", 1), ("sum", 8), ("mean", 30), ("mean", 100))  # each table's mode, and its average bag


class Batch(NamedTuple):
    dense: Tensor
    ids: list[Tensor]
    offsets: list[Tensor]
    clicked: Tensor


class Run(NamedTuple):
    losses: list[float]
    step_ms: float


class Recommender(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH, mode=mode) for mode, _ in FEATURES)
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.05)
        self.bottom = nn.Sequential(nn.Linear(DENSE, 128), nn.SiLU(), nn.Linear(128, WIDTH))
        self.top = nn.Sequential(nn.Linear(WIDTH + (len(FEATURES) + 1) ** 2, 128), nn.SiLU(), nn.Linear(128, 1))

    def forward(self, dense: Tensor, ids: list[Tensor], offsets: list[Tensor], clicked: Tensor) -> Tensor:
        pooled = [table(*bags) for table, *bags in zip(self.tables, ids, offsets, strict=True)]
        vectors = torch.stack([self.bottom(dense), *pooled], 1)
        interactions = (vectors @ vectors.mT).flatten(1)
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([vectors[:, 0], interactions], 1))[:, 0], clicked)


def clicks(rows: int, size: int, steps: int, device: str) -> Iterator[Batch]:
    """Synthetic data: ragged bags of Zipf-distributed ids, each id with a hidden effect on the odds of a click."""
    torch.manual_seed(1)
    effects = torch.randn(len(FEATURES), rows, 1, device=device)
    for _ in range(steps):
        with torch.device(device):
            dense = torch.randn(size, DENSE)
            ids = [(rows ** torch.rand(size * length) - 1).long() for _, length in FEATURES]
            offsets = [F.pad(torch.randint(len(each), (size - 1,)).sort().values, (1, 0)) for each in ids]
        log_odds = dense[:, 0] + 2 * sum(F.embedding_bag(*b)[:, 0] for b in zip(ids, effects, offsets, strict=True))
        yield Batch(dense, ids, offsets, log_odds.sigmoid().bernoulli())


def train(model: Any, batches: Iterable[Batch]) -> Run:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003, fused=True)
    losses, seconds = [], []
    for batch in batches:
        begin = time.perf_counter()
        torch.compiler.cudagraph_mark_step_begin()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - begin)
    return Run(losses, 1000 * statistics.median(seconds))


def main(argv: list[str] | None = None) -> tuple[Run, Run]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000 if device == "cuda" else 2000, help="of each table")
    parser.add_argument("--batch", type=int, default=16384 if device == "cuda" else 512)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args(argv)
    if min(args.rows, args.batch, args.steps) < 1:
        parser.error("--rows, --batch and --steps must be at least 1")

    runs = []
    for is_eager in (True, False):
        torch.manual_seed(0)
        model = Recommender(args.rows).to(device)
        mode = "reduce-overhead" if device == "cuda" else None
        compiled = torch.compile(model, backend="fused_losses", mode=mode, fullgraph=True, disable=is_eager)
        runs.append(train(compiled, clicks(args.rows, args.batch, args.steps, device)))
    eager, fused = runs
    print(f"{'':20}{'eager':>10}{'backend':>10}")
    for step in sorted({(args.steps - 1) * fifth // 5 for fifth in range(6)}):
        print(f"{f'loss at step {step + 1}':20}{eager.losses[step]:10.5f}{fused.losses[step]:10.5f}")
    print(f"{'ms per step':20}{eager.step_ms:10.2f}{fused.step_ms:10.2f}")
    gap = max(abs(a - b) for a, b in zip(eager.losses, fused.losses, strict=True))
    print(f"The curves differ by {gap:.1e} at most.")
    return eager, fused


if __name__ == "__main__":
    main()
