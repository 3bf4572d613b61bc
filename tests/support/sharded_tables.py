"""A small collection on a mesh, and the same tables in one piece as PyTorch's bags see them."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh

import torch_fused_losses as tfl

# On four ranks the rows of "b" split unevenly, and those of "tiny" leave a rank without any.
TABLES = {"a": (23, 8), "b": (41, 3), "tiny": (3, 4), "c": (17, 5), "d": (9, 8)}
FEATURES = {"c0": "c", "a0": "a", "b0": "b", "tiny0": "tiny", "a1": "a", "d0": "d", "b1": "b"}
SHARDINGS = {
    "table": dict.fromkeys(TABLES, "table"),
    "row": dict.fromkeys(TABLES, "row"),
    "mixed": {"a": "table", "b": "row", "tiny": "row", "c": "table", "d": "table"},
}
MIXED_MODES = {"a": "mean", "b": "mean", "tiny": "sum", "c": "sum", "d": "mean"}
BATCH, CAPACITY = 5, 150
WIDTH = sum(TABLES[table][1] for table in FEATURES.values())


def mesh_of(group, device="cpu"):
    return DeviceMesh.from_group(group, device)


def whole_tables(dtype=torch.float32, tables=TABLES):
    generator = torch.Generator().manual_seed(7)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in tables.items()}


def collection(group, sharding="mixed", device="cpu", dtype=torch.float32, tables=TABLES, **options):
    """With the values of `whole_tables`. Without a group it is in one piece."""
    if group is not None:
        ways = {name: way for name, way in SHARDINGS[sharding].items() if name in tables}
        options = {"mesh": mesh_of(group, device), "sharding": ways, "capacity": CAPACITY} | options
    features = {feature: table for feature, table in FEATURES.items() if table in tables}
    module = tfl.nn.EmbeddingBagCollection(tables, features=features, device=device, dtype=dtype, **options)
    module.load_state_dict({f"embedding_bags.{k}.weight": v for k, v in whole_tables(dtype, tables).items()})
    return module


def batch_of(rank, step=0, size=BATCH, tables=TABLES, device="cpu"):
    """Each rank has another number of ids, an empty feature, and padding that is no row."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    rows = [tables[table][0] for table in FEATURES.values() if table in tables]
    lengths = torch.randint(5, (len(rows), size), generator=generator)
    lengths[(rank + step) % len(rows)] = 0
    ids = [
        torch.randint(each, (int(count),), generator=generator)
        for each, count in zip(rows, lengths.sum(1), strict=True)
    ]
    return torch.cat([*ids, torch.tensor([-5, 10**6][: 1 + rank % 2])]).to(device), lengths.to(device)


def in_one_batch(batches):
    """The samples of all the ranks, in rank order."""
    runs = [values[: lengths.sum()].split(lengths.sum(1).tolist()) for values, lengths in batches]
    values = torch.cat([run for feature in zip(*runs, strict=True) for run in feature])
    return values, torch.cat([lengths for _, lengths in batches], 1)


def pytorchs_bags(tables, values, lengths, weights=None, mode="sum"):
    names = [table for table in FEATURES.values() if table in tables]
    results, end = [], 0
    for name, row in zip(names, lengths, strict=True):
        ids = slice(end, end := end + int(row.sum()))
        own = {"mode": mode if isinstance(mode, str) else mode[name]}
        own["per_sample_weights"] = None if weights is None else weights[ids]
        results.append(F.embedding_bag(values[ids], tables[name], row.cumsum(0) - row, **own))
    return torch.cat(results, 1)


def held_rows(tensor):
    share = tensor.detach().to_local()
    return getattr(share, "rows", share)


def whole(tensor, group):
    """A table, its gradient or its state on every rank, on the CPU. None if no rank has one."""
    parts = [None] * group.size()
    dist.all_gather_object(parts, None if tensor is None else held_rows(tensor).cpu(), group)
    parts = [part for part in parts if part is not None and part.numel()]
    return torch.cat(parts) if parts else None
