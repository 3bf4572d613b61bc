"""Print the bytes that a rank sends for a sharded loss and for sharded tables. It needs no GPU and no other process.

The sizes are those of the collectives that a step calls, at a ring's cost.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fused_losses as tfl

TOKENS, HIDDEN, CLASSES, RANKS = 16384, 4096, 128256, (8, 64)
TABLES, ROWS, WIDTH, BATCH, IDS = 26, 200_000, 128, 8192, 8
ops = torch.ops.fused_losses


def ring_bytes(collective: str, size: int, ranks: int) -> float:
    """For an input of `size` bytes on each rank."""
    shares = {"all_reduce": 2, "reduce_scatter_tensor": 1, "all_gather_into_tensor": ranks}
    return shares[collective] * size * (ranks - 1) / ranks


class Sent(TorchDispatchMode):
    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks, self.sizes = ranks, list[float]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op._opname == "all_to_all_single":
            tensor, _, counts, _ = args  # the first count is what rank 0 keeps
            self.sizes.append(tensor[counts[0] :].nbytes)
        elif op.namespace == "_c10d_functional" and op._opname != "wait_tensor":
            self.sizes.append(ring_bytes(op._opname, args[0].nbytes, self.ranks))
        return op(*args, **kwargs or {})


def _learned(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)


def _ids(*each: int) -> Tensor:
    return torch.empty(TOKENS, *each, dtype=torch.int64, device="meta")


def _logits(ranks: int, **options: Any) -> Tensor:
    return ops.cross_entropy(_learned(TOKENS, CLASSES // ranks), _ids(), **options)


def _statistics(ranks: int, *each: int, **options: Any) -> Tensor:
    return ops.token_stats(_learned(TOKENS, CLASSES // ranks), _ids(*each), **options)[0].sum()


def _head(ranks: int, tokens: int = TOKENS, **options: Any) -> Tensor:
    return ops.linear_cross_entropy(_learned(tokens, HIDDEN), _learned(CLASSES // ranks, HIDDEN), _ids(), **options)


STEPS: dict[str, Callable[..., Tensor]] = {
    "`cross_entropy`": _logits,
    "with `label_smoothing`": lambda ranks, **group: _logits(ranks, label_smoothing=0.1, **group),
    "`token_stats` with entropy": lambda ranks, **group: _statistics(ranks, entropy=True, **group),
    "`token_stats`, 32 ids a token": lambda ranks, **group: _statistics(ranks, 32, **group),
    "`linear_cross_entropy`": _head,
    "with sequence parallelism": lambda ranks, **group: _head(
        ranks, TOKENS // ranks, sequence_dim=0, sequence_length=TOKENS, **group
    ),
}


def _row(name: str, sizes: list[list[float]]) -> str:
    return f"| {name} | {len(sizes[0])} | " + " | ".join(f"{sum(each) / 2**20:.2f}" for each in sizes) + " |"


def _heading() -> list[str]:
    columns = ["Step", "Collectives", *(f"MiB at {ranks} ranks" for ranks in RANKS)]
    return ["| " + " | ".join(columns) + " |", "|---" * len(columns) + "|"]


def _sent_by_bags(ranks: int, way: str) -> list[float]:
    """By rank 0, which is dealt the first table."""
    shapes = {f"t{number}": (ROWS, WIDTH) for number in range(TABLES)}
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        mesh, capacity = init_device_mesh("cpu", (ranks,)), TABLES * BATCH * IDS
        bags = tfl.nn.EmbeddingBagCollection(
            shapes, mesh=mesh, sharding=dict.fromkeys(shapes, way), capacity=capacity, device="meta"
        )
        values, lengths = (
            torch.empty(shape, dtype=torch.int64, device="meta") for shape in [(capacity,), (TABLES, BATCH)]
        )
        with Sent(ranks) as sent:
            bags(values, lengths).sum().backward()
        return sent.sizes
    finally:
        dist.destroy_process_group()


def table_of_bags() -> str:
    rows = [_row(f"By {way}", [_sent_by_bags(ranks, way) for ranks in RANKS]) for way in ("table", "row")]
    return "\n".join([*_heading(), *rows])


def table() -> str:
    lines = _heading()
    for name, step in STEPS.items():
        sizes = []
        for ranks in RANKS:
            with Sent(ranks) as sent:
                step(ranks, group_name="unused", group_size=ranks).backward()
            sizes.append(sent.sizes)
        lines.append(_row(name, sizes))
    three = [[ring_bytes("all_reduce", 4 * TOKENS, ranks)] * 3 for ranks in RANKS]
    return "\n".join([*lines, _row("Megatron's loss on logits: three float32 all-reduces", three)])


if __name__ == "__main__":
    print(table(), table_of_bags(), sep="\n\n")
