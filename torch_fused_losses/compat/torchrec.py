"""torchrec's `EmbeddingBagCollection`. Its classes are read by their attributes, so nothing imports it or FBGEMM."""

import sys
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import nn
from .._ops.common.jagged import Batch, constants, pick_runs, starts_of
from .._runtime.torch_internals import assert_on_device

__all__ = ["EmbeddingBagCollection"]

_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}


class _KeyedTensor:
    """What users read of torchrec's `KeyedTensor`, for a program that has not imported torchrec."""

    def __init__(self, keys: list[str], length_per_key: list[int], values: Tensor) -> None:
        self._keys, self._widths, self._values = keys, length_per_key, values

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> Tensor:
        return self._values

    def key_dim(self) -> int:
        return 1

    def length_per_key(self) -> list[int]:
        return self._widths

    def offset_per_key(self) -> list[int]:
        return [0, *accumulate(self._widths)]

    def to_dict(self) -> dict[str, Tensor]:
        return dict(zip(self._keys, self._values.split(self._widths, 1), strict=True))

    def __getitem__(self, key: str) -> Tensor:
        number = {name: number for number, name in enumerate(self._keys)}[key]
        return self._values.narrow(1, sum(self._widths[:number]), self._widths[number])


def _name_of(member: Any) -> str:
    """Of one of torchrec's enums. A string stands for itself."""
    return str(getattr(member, "name", member)).upper()


def _dtype_of(tables: Sequence[Any]) -> torch.dtype | None:
    names = sorted({_name_of(getattr(table, "data_type", "FP32")) for table in tables})
    if len(names) > 1 or not _DTYPES.keys() >= set(names):
        raise ValueError(
            f"the tables must share one data_type of {', '.join(_DTYPES)}, got {', '.join(names)}: "
            "make a collection for each"
        )
    return _DTYPES[names[0]] if names else None


def _in_order(given: Batch, order: tuple[int, ...]) -> Batch:
    """The features of these numbers. One may come twice, so there is room for as many copies of all the ids."""
    values, lengths, weights = given
    sizes, picked = lengths.sum(1), constants(order, lengths)
    # The lookup could not tell: it sees neither the features that are left out nor where the ids ended.
    assert_on_device(
        (lengths >= 0).all() & (lengths <= values.shape[0]).all() & (sizes.sum() <= values.shape[0]),
        "torch_fused_losses: lengths must not be negative, nor sum past the end of values",
    )
    places = values.shape[0] * max([order.count(number) for number in order])
    values, weights = pick_runs(values, weights, starts_of(sizes)[picked], sizes[picked], places)
    return Batch(values, lengths[picked], weights)


class EmbeddingBagCollection(nn.EmbeddingBagCollection):
    """`torchrec.EmbeddingBagCollection`, with the same state dict, on `nn.EmbeddingBagCollection`.

    Args:
        tables: torchrec's `EmbeddingBagConfig`s.
        is_weighted: Multiply each id's row by its weight in the input.
    """

    def __init__(self, tables: list[Any], is_weighted: bool = False, device: torch.device | None = None) -> None:
        if repeated := [name for name, count in Counter(table.name for table in tables).items() if count > 1]:
            raise ValueError(f"two tables are named {repeated[0]!r}")
        # As in torchrec, a table without features reads its own name, and its config then says so.
        for table in tables:
            table.feature_names = table.feature_names or [table.name]
        reads = [(feature, table) for table in tables for feature in table.feature_names]
        readers = Counter(feature for feature, _ in reads)
        keys = [feature if readers[feature] == 1 else f"{feature}@{table.name}" for feature, table in reads]
        if len(set(keys)) < len(keys):
            raise ValueError(f"a table must not name a feature twice, got {keys}")
        super().__init__(
            {table.name: (table.num_embeddings, table.embedding_dim) for table in tables},
            mode={table.name: _name_of(getattr(table, "pooling", "SUM")).lower() for table in tables},
            features={key: table.name for key, (_, table) in zip(keys, reads, strict=True)},
            device=device,
            dtype=_dtype_of(tables),
        )
        self._configs, self._is_weighted = tables, is_weighted
        self._read, self._keys = tuple(feature for feature, _ in reads), tuple(keys)
        self._widths = tuple(table.embedding_dim for _, table in reads)
        for holder in self._holders():
            holder.include_last_offset = True  # as torchrec's, for those who call one with a feature's offsets
        self.reset_parameters()

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    @property
    def device(self) -> torch.device:
        return self._holders()[0].weight.device

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """By each config's `init_fn`. torchrec's default is uniform within `rows ** -0.5`."""
        for config, holder in zip(self._configs, self._holders(), strict=True):
            if holder.weight.is_meta:
                continue
            if getattr(config, "init_fn", None) is None:
                holder.weight.uniform_(-(bound := max(1, config.num_embeddings) ** -0.5), bound)
            else:
                config.init_fn(holder.weight)

    def _batch_of(self, features: Any) -> Batch:
        if not hasattr(features, "lengths"):
            raise TypeError(f"features must be a KeyedJaggedTensor, got {type(features).__name__}")
        if hasattr(features, "variable_stride_per_key") and (
            features.variable_stride_per_key() or features.inverse_indices_or_none() is not None
        ):
            raise NotImplementedError(
                "features has a batch size for each key: give all keys one, with no inverse_indices"
            )
        numbers, lengths = {key: number for number, key in enumerate(features.keys())}, features.lengths()
        if missing := [feature for feature in self._read if feature not in numbers]:
            raise KeyError(f"features has no key {missing[0]!r}, which a table reads")
        count = len(features.keys())
        if lengths.numel() % count:
            raise ValueError(f"features has {lengths.numel()} lengths, which its {count} keys cannot share equally")
        offsets = features.offsets_or_none() if hasattr(features, "offsets_or_none") else None
        if offsets is not None:  # the lengths do not show where the first bag starts
            assert_on_device((offsets[:1] == 0).all(), "torch_fused_losses: offsets must start at 0")
        values, weights = features.values(), features.weights() if self._is_weighted else None
        if weights is not None and weights.shape != values.shape:
            raise ValueError(
                f"features has values of shape {tuple(values.shape)}, and weights of {tuple(weights.shape)}"
            )
        batch = Batch(values, lengths.reshape(count, lengths.numel() // count), weights)
        order = tuple(numbers[feature] for feature in self._read)
        return batch if order == tuple(range(count)) else _in_order(batch, order)

    def forward(self, features: Any) -> Any:  # type: ignore[override]
        """From a `KeyedJaggedTensor`, whose keys may come in any order, to a `KeyedTensor` of float32."""
        pooled = super().forward(*self._batch_of(features))
        upstream = sys.modules.get("torchrec.sparse.jagged_tensor")
        keyed = _KeyedTensor if upstream is None else upstream.KeyedTensor
        return keyed(keys=list(self._keys), length_per_key=list(self._widths), values=pooled.float())
