"""Train a DLRM with 26 tables, first in eager PyTorch, and then in this package's ways. All follow one loss curve.

`python -m examples.train_recommender` trains the unmodified model through the backend, which joins its bags into one
call on a GPU, and then a model with an `EmbeddingBagCollection` that runs Adagrad in its backward.

`torchrun --standalone --nproc-per-node 2 -m examples.train_recommender` shards that collection over the ranks, beside
a dense part under DDP. Each rank has a batch of its own.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import torch_fused_losses as tfl

DENSE, WIDTH, TABLES = 13, 32, 26
LENGTHS = [(1, 1, 2, 4, 20)[table % 5] for table in range(TABLES)]  # of each table's average bag
MODES = ["mean" if length > 2 else "sum" for length in LENGTHS]
ADAGRAD: dict[str, Any] = {"lr": 0.02, "eps": 1e-5}
TOLERANCE = 2e-3


class Batch(NamedTuple):
    """The ids come twice: for each table as PyTorch's bags take them, and together as a collection does."""

    dense: Tensor
    clicked: Tensor
    ids: list[Tensor]
    offsets: list[Tensor]
    values: Tensor
    lengths: Tensor


class Run(NamedTuple):
    losses: list[float]
    step_ms: float


class DensePart(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(DENSE, 128), nn.SiLU(), nn.Linear(128, WIDTH))
        self.top = nn.Sequential(nn.Linear(WIDTH + (TABLES + 1) ** 2, 128), nn.SiLU(), nn.Linear(128, 1))

    def forward(self, pooled: Tensor, dense: Tensor, clicked: Tensor) -> Tensor:
        vectors = torch.cat([self.bottom(dense), pooled], 1).unflatten(1, (-1, WIDTH))
        interactions = (vectors @ vectors.mT).flatten(1)
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([vectors[:, 0], interactions], 1))[:, 0], clicked)


def table_sizes(rows: int) -> list[int]:
    """As in click logs, a few tables have most of the rows."""
    return [max(rows // (table + 1) ** 2, 8) for table in range(TABLES)]


class Recommender(nn.Module):
    """It knows nothing of this package."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        pairs = zip(table_sizes(rows), MODES, strict=True)
        self.tables = nn.ModuleList(nn.EmbeddingBag(size, WIDTH, mode=mode) for size, mode in pairs)
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.05)
        self.dense_part = DensePart()

    def forward(self, batch: Batch) -> Tensor:
        pooled = [table(*bags) for table, *bags in zip(self.tables, batch.ids, batch.offsets, strict=True)]
        return self.dense_part(torch.cat(pooled, 1), batch.dense, batch.clicked)


class FusedRecommender(nn.Module):
    """Starts from the weights of `stock`."""

    def __init__(self, stock: Recommender, mesh: DeviceMesh | None = None, capacity: int | None = None) -> None:
        super().__init__()
        weights = {f"t{number}": table for number, table in enumerate(stock.tables.parameters())}
        self.tables = tfl.nn.EmbeddingBagCollection(
            {name: (len(table), WIDTH) for name, table in weights.items()},
            mode=dict(zip(weights, MODES, strict=True)),
            mesh=mesh,
            capacity=capacity,
            device=weights["t0"].device,
        )
        self.tables.load_state_dict({f"embedding_bags.{name}.weight": table for name, table in weights.items()})
        self.tables.fuse_optimizer("adagrad", **ADAGRAD)
        dense_part = copy.deepcopy(stock.dense_part)
        self.dense_part: nn.Module = dense_part if mesh is None else nn.parallel.DistributedDataParallel(dense_part)

    def forward(self, batch: Batch) -> Tensor:
        return self.dense_part(self.tables(batch.values, batch.lengths), batch.dense, batch.clicked)


def clicks(rows: int, size: int, steps: int, device: str, rank: int = 0) -> Iterator[Batch]:
    """Synthetic data: ragged bags of Zipf-distributed ids, each id with a hidden effect on the odds of a click."""
    sizes = table_sizes(rows)
    draw: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    effects = [torch.randn(each, 1, **draw) for each in sizes]
    draw["generator"].manual_seed(1 + rank)
    for _ in range(steps):
        dense = torch.randn(size, DENSE, **draw)
        ids = [(n ** torch.rand(size * length, **draw) - 1).long() for n, length in zip(sizes, LENGTHS, strict=True)]
        bounds = [F.pad(torch.randint(len(each), (size - 1,), **draw).sort().values, (1, 0)) for each in ids]
        lengths = torch.stack([F.pad(b, (0, 1), value=len(each)).diff() for b, each in zip(bounds, ids, strict=True)])
        log_odds = dense[:, 0] + sum(F.embedding_bag(*bags)[:, 0] for bags in zip(ids, effects, bounds, strict=True))
        clicked = (torch.rand(size, **draw) < log_odds.sigmoid()).float()
        yield Batch(dense, clicked, ids, bounds, torch.cat(ids), lengths)


def train(model: Any, steps: Iterable[Sequence[Batch]]) -> Run:
    """Each step trains on the mean loss of its batches."""
    optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(model.dense_part.parameters(), lr=0.003, fused=True)]
    if not isinstance(model.tables, tfl.nn.EmbeddingBagCollection):
        optimizers.append(torch.optim.Adagrad(model.tables.parameters(), **ADAGRAD))
    losses, seconds = [], []
    for batches in steps:
        begin = time.perf_counter()
        torch.compiler.cudagraph_mark_step_begin()
        loss = torch.stack([model(batch) for batch in batches]).mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - begin)
    return Run(losses, 1000 * statistics.median(seconds))


def on_one_device(rows: int, size: int, steps: int) -> dict[str, Run]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock = Recommender(rows).to(device)
    options: dict[str, Any] = {"fullgraph": True, "mode": "reduce-overhead" if device == "cuda" else None}
    models = {
        "eager": stock,
        "backend": torch.compile(copy.deepcopy(stock), backend="fused_losses", **options),
        "collection": torch.compile(FusedRecommender(stock), backend="fused_losses", **options),
    }
    return {name: train(model, zip(clicks(rows, size, steps, device))) for name, model in models.items()}


def on_ranks(rows: int, size: int, steps: int, compile: bool) -> dict[str, Run]:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    stock = Recommender(rows).to(device)
    sharded = FusedRecommender(stock, init_device_mesh(device, (ranks,)), capacity=size * sum(LENGTHS))
    if compile:
        sharded.tables.compile(fullgraph=True)
    run = train(sharded, zip(clicks(rows, size, steps, device, rank)))
    losses = torch.tensor(run.losses, device=device) / ranks
    dist.all_reduce(losses)
    del sharded  # gloo can deadlock if DDP is the last to let go of the group
    dist.destroy_process_group()
    if rank != 0:
        return {}
    all_batches = zip(*(clicks(rows, size, steps, device, each) for each in range(ranks)), strict=True)
    return {"eager": train(stock, all_batches), f"{ranks} ranks": run._replace(losses=losses.tolist())}


def report(runs: dict[str, Run]) -> None:
    eager = runs["eager"].losses
    print(f"{'':20}" + "".join(f"{name:>12}" for name in runs))
    for step in sorted({(len(eager) - 1) * fifth // 5 for fifth in range(6)}):
        print(f"{f'loss at step {step + 1}':20}" + "".join(f"{run.losses[step]:12.5f}" for run in runs.values()))
    print(f"{'ms per step':20}" + "".join(f"{run.step_ms:12.2f}" for run in runs.values()))
    gap = float((torch.tensor([run.losses for run in runs.values()]) - torch.tensor(eager)).abs().max())
    print(f"The curves differ by {gap:.1e} at most.")
    if not gap <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")


def main(argv: list[str] | None = None) -> dict[str, Run]:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000 if has_gpu else 20_000, help="of the largest table")
    parser.add_argument("--batch", type=int, default=8192 if has_gpu else 512, help="of each rank")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compile", action="store_true", help="under torchrun, compile the tables as one graph")
    args = parser.parse_args(argv)
    sizes = args.rows, args.batch, args.steps
    if min(sizes) < 1:
        parser.error("--rows, --batch and --steps must be at least 1")
    torch.manual_seed(0)
    runs = on_ranks(*sizes, args.compile) if "LOCAL_WORLD_SIZE" in os.environ else on_one_device(*sizes)
    if runs:
        report(runs)
    return runs


if __name__ == "__main__":
    main()
