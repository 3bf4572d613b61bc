"""The ops that prepare K ids a token. They have no gradient: `_pull_back` accounts for it."""

from types import ModuleType
from typing import Any

from torch import Tensor

from .._loss import LOSS_SCHEMA, Chosen, Head, Loss, statistics_dtype
from .definition import op
from .linear_cross_entropy import HEAD_SCHEMA, HEAD_STRIDED
from .shared import classes_of


def _empty_logits(like: Tensor, loss: Loss) -> Tensor:
    return like.new_empty(loss.target.shape, dtype=statistics_dtype(like))


@op(
    "_chosen_logits",
    f"({HEAD_SCHEMA}, {LOSS_SCHEMA}) -> Tensor",
    "chosen",
    strided=HEAD_STRIDED,
    inline=True,
    sizes=classes_of,
)
def chosen_logits(
    passes: ModuleType, input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, *options: Any
) -> Tensor:
    """The raw logits of the loss's (N, K) int64 target. Those of masked ids and bad ones mean nothing."""
    head, loss = Head(input, weight, bias), Loss(*options)
    out = _empty_logits(input, loss)
    passes.logits(head, loss, workspace_bytes, out)
    return out


@chosen_logits.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, *options: Any) -> Tensor:
    return _empty_logits(input, Loss(*options))


def _empty_choice(logits: Tensor, *options: Any) -> tuple[Tensor, ...]:
    loss = Loss(*options)
    ids = loss.target.new_empty(loss.target.shape)
    return ids.new_empty(ids.shape[0]), ids, _empty_logits(logits, loss), _empty_logits(logits, loss)


@op("_choose", f"(Tensor logits, {LOSS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)", "chosen", inline=True)
def choose(passes: ModuleType, logits: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """From those raw logits, each token's one target and a `Chosen`.

    The target is the likeliest id, unless one is out of range: then it is that one, for the loss to refuse.
    """
    target, *chosen = outputs = _empty_choice(logits, *options)
    loss = Loss(*options)
    passes.choose(logits, loss, target, Chosen(*chosen))
    return outputs


choose.register_fake(_empty_choice)
choose.register_constant()
chosen_logits.register_constant()
