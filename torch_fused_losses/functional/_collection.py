"""Looking up many tables in one call: the checks, and the public op behind `nn.EmbeddingBagCollection`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._ops.embedding_bag.collection.layout import features_text, tables_of
from .._ops.embedding_bag.collection.ops import pool_features
from .._ops.embedding_bag.collection.spec import CollectionArgs, Jagged, LookupArgs, Optimizer
from .._ops.embedding_bag.collection.update_ops import collection_to_update
from .._ops.embedding_bag.steps import check_scalars
from .._runtime.checks import check_tensor
from ._embedding_bag import INDICES, check_counts, check_weights
from ._public_ops import public_op


def _checked(
    tables: list[Tensor], features: str, values: Tensor, lengths: Tensor, weights: Tensor | None, mode: str
) -> Jagged:
    """The ops check the other tables against the first, and only when those have changed."""
    if not tables or not features:
        raise ValueError("a collection needs a table and a feature")
    return checked_lookups(tables[0], features.count(",") + 1, values, lengths, weights, mode)


def checked_lookups(
    table: Tensor, count: int, values: Tensor, lengths: Tensor, weights: Tensor | None, mode: str
) -> Jagged:
    """For `count` features."""
    check_tensor("values", values, dtypes=INDICES)
    check_tensor("lengths", lengths, values, INDICES)
    check_tensor("the first table", table, values)
    if values.dim() != 1:
        raise ValueError(f"values must be 1-D, got shape {tuple(values.shape)}")
    if lengths.dim() != 2 or lengths.shape[0] != count:
        raise ValueError(
            f"lengths must have shape ({count}, batch), a row for each feature, got {tuple(lengths.shape)}"
        )
    check_counts(values, lengths)
    if weights is not None:
        check_weights(weights, values, table, "mean" if "mean" in mode else "sum", "values'")
    return Jagged(values, lengths, weights, mode)


def look_up(
    tables: list[Tensor], features: str, values: Tensor, lengths: Tensor, weights: Tensor | None, mode: str
) -> Tensor:
    """`features` comes from `features_text`. `mode` is one for all features, or one for each with commas between."""
    if torch.compiler.is_compiling():
        op = torch.ops.fused_losses.embedding_bag_collection
        return op(tables, tables_of(features), values, lengths, weights, mode)
    return _look_up(tables, features, values, lengths, weights, mode)


def _look_up(
    tables: list[Tensor], features: str, values: Tensor, lengths: Tensor, weights: Tensor | None, mode: str
) -> Tensor:
    jagged = _checked(tables, features, values, lengths, weights, mode)
    return pool_features(CollectionArgs(tables, features, jagged)).values


def look_up_to_update(
    tables: list[Tensor],
    states: list[Tensor],
    optimizer: Optimizer,
    anchor: Tensor,
    features: str,
    values: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    mode: str,
) -> Tensor:
    """As `look_up`, with a backward that takes the optimizer's step."""
    jagged = _checked(tables, features, values, lengths, weights, mode)
    check_scalars(tables[0], optimizer.lr, optimizer.updates)
    return collection_to_update(LookupArgs(tables, states, optimizer, anchor, features, jagged)).pooled.values


def _composite(
    tables: list[Tensor],
    features: Sequence[int],
    values: Tensor,
    lengths: Tensor,
    per_sample_weights: Tensor | None = None,
    mode: str = "sum",
) -> Tensor:
    return _look_up(tables, features_text(features), values, lengths, per_sample_weights, mode)


public_op(
    "embedding_bag_collection",
    "(Tensor[] tables, int[] features, Tensor values, Tensor lengths, Tensor? per_sample_weights=None, "
    "str mode='sum') -> Tensor",
    _composite,
)
