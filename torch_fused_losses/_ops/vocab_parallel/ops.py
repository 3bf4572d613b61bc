"""The ops on either side of a sharded loss's collective. They have no gradient: `sharded.py` joins them."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from ..._runtime.op import op
from ..common.autograd import argmax_buffer, classes_of, or_empty, unflatten
from ..common.options import LOSS_SCHEMA, Loss
from ..common.spec import PULLBACK_SCHEMA, Forward, Summary
from ..linear.ops import HEAD_SCHEMA, HEAD_STRIDED
from ..linear.spec import Head, Kept

_REQUEST_SCHEMA = f"bool entropy, bool argmax, {LOSS_SCHEMA}"


def _empty_summary(rows: Tensor, entropy: bool, argmax: bool, *options: Any) -> tuple[Tensor, ...]:
    return tuple(Summary.empty(rows, math.prod(rows.shape[:-1]), Loss(*options), entropy or argmax))


@op(
    "_summarise",
    f"(Tensor logits, {_REQUEST_SCHEMA}) -> (Tensor, Tensor)",
    "cross_entropy",
    strided=["logits"],
    sizes=classes_of,
)
def summarise(passes: ModuleType, logits: Tensor, entropy: bool, argmax: bool, *options: Any) -> tuple[Tensor, ...]:
    """A `Summary`. A target out of range belongs to another shard."""
    loss, out = Loss(*options), _empty_summary(logits, entropy, argmax, *options)
    passes.summarise(logits, loss, entropy, argmax, Summary(*out))
    return out


summarise.register_fake(_empty_summary)


def _empty_linear_summary(
    input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, keep: bool, *request: Any
) -> tuple[Tensor, ...]:
    kept: Sequence[Tensor | None] = Kept.empty(input, Loss(*request[2:]).classes) if keep else [None, None]
    return *_empty_summary(input, *request), *or_empty(input, *kept)


@op(
    "_linear_summarise",
    f"({HEAD_SCHEMA}, bool keep, {_REQUEST_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    "linear",
    strided=HEAD_STRIDED,
    sizes=classes_of,
)
def linear_summarise(passes: ModuleType, *arguments: Any) -> tuple[Tensor, ...]:
    """A `Summary`, and with `keep` a `Kept`."""
    head, (workspace_bytes, keep, entropy, argmax) = Head(*arguments[:3]), arguments[3:7]
    loss, out = Loss(*arguments[7:]), _empty_linear_summary(*arguments)
    passes.summarise(head, loss, entropy, argmax, workspace_bytes, Summary(*out[:2]), Kept(*out[2:]) if keep else None)
    return out


linear_summarise.register_fake(_empty_linear_summary)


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
    "_kept_gradient",
    f"(Tensor input, Tensor linear_weight, Tensor kept, Tensor peaks, {PULLBACK_SCHEMA}, {LOSS_SCHEMA}) -> Tensor",
    "linear",
    strided=HEAD_STRIDED,
    sizes=classes_of,
)
def kept_gradient(
    passes: ModuleType, input: Tensor, weight: Tensor, values: Tensor, peaks: Tensor, *arguments: Any
) -> Tensor:
    """The logits' gradient, laid out like the kept values. Out of place, so that backward can run again."""
    (pullback, loss), out = unflatten(arguments), values.new_empty(values.shape)
    head, kept = Head(input, weight, None), Kept(values, peaks)
    passes.kept_logits_gradient(head, loss, pullback, kept, out)
    return out


@kept_gradient.register_fake
def _(input: Tensor, weight: Tensor, values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)
