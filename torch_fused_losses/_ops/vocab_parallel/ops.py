"""The ops on either side of a sharded loss's collective. They have no gradient: `sharded.py` joins them."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from ..._runtime.op import op
from ..common.autograd import argmax_buffer, classes_of, or_empty, unflatten
from ..common.options import LOSS_SCHEMA, Loss
from ..common.spec import PULLBACK_SCHEMA, Forward, ShardStats
from ..linear.ops import HEAD_SCHEMA, HEAD_STRIDED
from ..linear.spec import Head, SavedLogits

_REQUEST_SCHEMA = f"bool entropy, bool argmax, {LOSS_SCHEMA}"


def _empty_summary(rows: Tensor, entropy: bool, argmax: bool, *options: Any) -> tuple[Tensor, ...]:
    return tuple(ShardStats.empty(rows, math.prod(rows.shape[:-1]), Loss(*options), entropy or argmax))


@op(
    "_shard_stats",
    f"(Tensor logits, {_REQUEST_SCHEMA}) -> (Tensor, Tensor)",
    "cross_entropy",
    strided=["logits"],
    sizes=classes_of,
)
def shard_stats(passes: ModuleType, logits: Tensor, entropy: bool, argmax: bool, *options: Any) -> tuple[Tensor, ...]:
    """A `ShardStats`. A target out of range belongs to another shard."""
    loss, out = Loss(*options), _empty_summary(logits, entropy, argmax, *options)
    passes.shard_stats(logits, loss, entropy, argmax, ShardStats(*out))
    return out


shard_stats.register_fake(_empty_summary)


def _empty_linear_summary(
    input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, keep: bool, *request: Any
) -> tuple[Tensor, ...]:
    saved_logits: Sequence[Tensor | None] = (
        SavedLogits.empty(input, Loss(*request[2:]).classes) if keep else [None, None]
    )
    return *_empty_summary(input, *request), *or_empty(input, *saved_logits)


@op(
    "_linear_shard_stats",
    f"({HEAD_SCHEMA}, bool keep, {_REQUEST_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    "linear",
    strided=HEAD_STRIDED,
    sizes=classes_of,
)
def linear_shard_stats(passes: ModuleType, *arguments: Any) -> tuple[Tensor, ...]:
    """A `ShardStats`, and with `keep` a `SavedLogits`."""
    head, (workspace_bytes, keep, entropy, argmax) = Head(*arguments[:3]), arguments[3:7]
    loss, out = Loss(*arguments[7:]), _empty_linear_summary(*arguments)
    passes.shard_stats(
        head, loss, entropy, argmax, workspace_bytes, ShardStats(*out[:2]), SavedLogits(*out[2:]) if keep else None
    )
    return out


linear_shard_stats.register_fake(_empty_linear_summary)


@op(
    "_merge",
    f"(Tensor partials, Tensor target_logits, bool strays, {_REQUEST_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    "vocab_parallel",
)
def merge(
    passes: ModuleType,
    partials: Tensor,
    target_logits: Tensor,
    strays: bool,
    entropy: bool,
    argmax: bool,
    *options: Any,
) -> tuple[Tensor, ...]:
    """A `Forward` and the argmax, from the `Partial` table of all shards."""
    loss, best = Loss(*options), argmax_buffer(partials, len(target_logits), argmax)
    forward = passes.merge(partials, target_logits, loss, entropy, best, strays)
    return *forward, *or_empty(partials, best)


@merge.register_fake
def _(
    partials: Tensor, target_logits: Tensor, strays: bool, entropy: bool, argmax: bool, *options: Any
) -> tuple[Tensor, ...]:
    tokens = target_logits.shape[0]
    forward = Forward.empty(partials, tokens, Loss(*options).reduction)
    return *forward, *or_empty(partials, argmax_buffer(partials, tokens, argmax))


@op(
    "_grad_saved_logits",
    f"(Tensor input, Tensor linear_weight, Tensor saved_logits, Tensor maxima, {PULLBACK_SCHEMA}, {LOSS_SCHEMA}) -> Tensor",
    "linear",
    strided=HEAD_STRIDED,
    sizes=classes_of,
)
def saved_logit_gradients(
    passes: ModuleType, input: Tensor, weight: Tensor, values: Tensor, maxima: Tensor, *arguments: Any
) -> Tensor:
    """The logits' gradient, laid out like the kept values. Out of place, so that backward can run again."""
    (coefficients, loss), out = unflatten(arguments), values.new_empty(values.shape)
    head, saved_logits = Head(input, weight, None), SavedLogits(values, maxima)
    passes.grad_saved_logits(head, loss, coefficients, saved_logits, out)
    return out


@saved_logit_gradients.register_fake
def _(input: Tensor, weight: Tensor, values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)
