"""Many embedding bags as one module, which looks them all up with the launches of one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._ops.common.jagged import Batch
from .._ops.embedding_bag.collection.layout import features_text
from .._ops.embedding_bag.spec import STATES
from .._runtime.checks import FLOATS, check_integer
from ..functional._collection import look_up, look_up_to_update
from ..functional._embedding_bag import is_trained
from ._fused_optimizer import SHARDED, UNFROZEN, CollectedTable, FusedOptimizer, Table, check_table
from ._sharded_collection import Shards


class Tables(torch.nn.ModuleDict):
    """A table may be named "items". PyTorch's tools reach it as an attribute, so it then hides that method."""

    @property
    def items(self) -> Any:
        return self._modules["items"] if "items" in self._modules else self._modules.items

    def requires_grad_(self, requires_grad: bool = True) -> "Tables":
        for holder in self.children():  # which refuses to be frozen under a fused optimizer
            holder.requires_grad_(requires_grad)
        return self


def _checked_shape(name: Any, shape: Any) -> tuple[int, int]:
    is_name = isinstance(name, str) and name and "." not in name
    if not is_name or (name != "items" and (name == "training" or hasattr(Tables, name))):
        raise ValueError(
            f"a table's name must be a string without dots that no ModuleDict has as attribute, got {name!r}"
        )
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise TypeError(f"tables[{name!r}] must be (rows, width), got {shape!r}")
    rows, width = (check_integer(f"each size of tables[{name!r}]", size) for size in shape)
    if rows < 0 or width < 1:
        raise ValueError(f"tables[{name!r}] must have 0 rows or more, and a width of 1 or more, got {(rows, width)}")
    return rows, width


def _checked_modes(mode: Any, names: Sequence[str]) -> dict[str, str]:
    modes = dict(mode) if isinstance(mode, Mapping) else dict.fromkeys(names, mode)
    if modes.keys() != set(names) or any(each not in ("sum", "mean") for each in modes.values()):
        raise ValueError(f"mode must be 'sum' or 'mean', or map each table's name to one of them, got {mode!r}")
    return modes


def _computed_table(holder: Table) -> Tensor:
    if holder._forward_pre_hooks:
        raise RuntimeError(
            "a hook computes this table, as pruning does, but a collection calls none of its tables' modules: "
            "use torch.nn.utils.parametrize, or make it a parameter again with prune.remove"
        )
    return holder.weight


class EmbeddingBagCollection(FusedOptimizer):
    """Pools the bags of many features, each from its table, into one row for each sample.

    Each table is the parameter `embedding_bags.<name>.weight`, drawn from N(0, 1).

    Args:
        tables: Maps each table's name to `(rows, width)`.
        mode: "sum" or "mean", or a mapping from each table's name to one of them.
        features: Maps each feature to its table's name, in the order of a call's `lengths`. By default each table has
            one feature, of its own name.
        mesh: Shards the tables over the ranks of a 1-D mesh, as DTensors. Each rank calls the module with a batch of
            its own, all of one size, and the tables' gradients are averaged over the ranks.
        sharding: Maps a table's name to "table", which gives it to one rank, or "row", which splits it over all. By
            default only a table that exceeds a rank's share of the memory is split.
        capacity: With a mesh, the most ids that a rank may pass in a call. The collectives always send that many.
    """

    _shards: Shards | None = None

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        *,
        mode: str | Mapping[str, str] = "sum",
        features: Mapping[str, str] | None = None,
        mesh: DeviceMesh | None = None,
        sharding: Mapping[str, str] | None = None,
        capacity: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, given in (("tables", tables), ("features", tables if features is None else features)):
            if not isinstance(given, Mapping) or not given:
                raise ValueError(f"{name} must be a mapping with at least one name, got {given!r}")
        if dtype not in (None, *FLOATS):
            raise TypeError(f"dtype must be float32, bfloat16, float16 or float64, got {dtype}")
        shapes = {name: _checked_shape(name, shape) for name, shape in tables.items()}
        modes, numbers = _checked_modes(mode, [*shapes]), {name: number for number, name in enumerate(shapes)}
        self._features = {name: name for name in shapes} if features is None else dict(features)
        for feature, table in self._features.items():
            if not isinstance(table, str) or table not in shapes:
                raise ValueError(f"features maps {feature!r} to {table!r}, which is not a name in tables")

        if mesh is not None:
            self._shards = Shards(shapes, modes, [*self._features.values()], mesh, sharding, capacity, device)
        elif sharding is not None or capacity is not None:
            raise ValueError("sharding and capacity describe the ranks of a mesh: pass mesh too, or leave them out")

        self.embedding_bags = Tables()
        for name, shape in shapes.items():
            options: Any = {"mode": modes[name], "device": device, "dtype": dtype}
            holder = (
                CollectedTable(*shape, **options)
                if self._shards is None
                else self._shards.table(name, shape, **options)
            )
            self.embedding_bags._modules[name] = holder
        self._names, self._modes = tuple(shapes), tuple([modes[name] for name in shapes])
        self._numbers = features_text([numbers[table] for table in self._features.values()])
        each = [modes[table] for table in self._features.values()]
        self._mode = each[0] if len(set(each)) == 1 else ",".join(each)

    @property
    def features(self) -> dict[str, str]:
        """Each feature's table, in the order of `lengths` and of the result's columns."""
        return dict(self._features)

    def _holders(self) -> list[Any]:
        holders = self.embedding_bags._modules
        return [holders[name] for name in self._names]

    def reset_parameters(self) -> None:
        for holder in self._holders():
            holder.reset_parameters()

    def forward(self, values: Tensor, lengths: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """Returns `(batch, sum of the features' widths)`.

        Args:
            values: The ids of the first feature's bags, then of the second's, and so on. Any after those are padding.
            lengths: `(features, batch)`: how many ids each bag has.
            per_sample_weights: Multiplies each id's row, in a sum. It has the shape of `values`.
        """
        # A function call for each of hundreds of tables would take longer than the kernels. These loops make none.
        holders = self._holders()
        if changed := [
            name
            for name, h, mode in zip(self._names, holders, self._modes, strict=True)
            if h.mode != mode or h.padding_idx is not None or h.max_norm is not None or h.scale_grad_by_freq
        ]:
            raise ValueError(
                f"embedding_bags[{changed[0]!r}] has another mode than the collection was built with, or padding_idx, "
                "max_norm or scale_grad_by_freq, which a collection would ignore: assign only its weight"
            )
        is_fused = self._rule is not None and is_trained(self._anchor)
        if self._shards is not None:
            fused = (self._optimizer(), self._anchor) if is_fused else None
            return self._shards.look_up(holders, Batch(values, lengths, per_sample_weights), self._mode, fused)
        if not is_fused:
            tables = [h._parameters["weight"] if "weight" in h._parameters else _computed_table(h) for h in holders]
            return look_up(tables, self._numbers, values, lengths, per_sample_weights, self._mode)

        optimizer = self._optimizer()
        ours = [h for h in holders if isinstance(h, Table) and not h._was_sharded]
        tables = [h._parameters["weight"] for h in ours if "weight" in h._parameters]
        if len(tables) != len(holders):
            for holder in holders:
                check_table(holder)
            raise RuntimeError(SHARDED)
        if [table for table in tables if table.requires_grad]:
            raise RuntimeError(UNFROZEN)
        names = STATES[optimizer.rule.kind]
        states = [h._buffers[n] for n in names for h in holders if n in h._buffers and h._buffers[n] is not None]
        return look_up_to_update(
            tables, states, optimizer, self._anchor, self._numbers, values, lengths, per_sample_weights, self._mode
        )

    def extra_repr(self) -> str:
        return (
            "" if all(feature == table for feature, table in self._features.items()) else f"features={self._features}"
        )
