"""The ops that prepare K ids a token. They have no gradient: `_grad_coefficients` accounts for it."""

from types import ModuleType
from typing import Any

from torch import Tensor

from ..._runtime.op import op
from ..common.options import LOSS_SCHEMA, Loss
from ..common.spec import statistics_dtype
from .spec import Gathered


def _empty_logits(like: Tensor, loss: Loss) -> Tensor:
    return like.new_empty(loss.target.shape, dtype=statistics_dtype(like))


def _empty_choice(logits: Tensor, *options: Any) -> tuple[Tensor, ...]:
    loss = Loss(*options)
    ids = loss.target.new_empty(loss.target.shape)
    return ids.new_empty(ids.shape[0]), ids, _empty_logits(logits, loss), _empty_logits(logits, loss)


@op("_pick_targets", f"(Tensor logits, {LOSS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)", "token_stats", inline=True)
def pick_targets(passes: ModuleType, logits: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """From those raw logits, each token's one target and a `Gathered`.

    The target is the likeliest id, unless one is out of range: then it is that one, for the loss to refuse.
    """
    target, *gathered = outputs = _empty_choice(logits, *options)
    loss = Loss(*options)
    passes.pick_targets(logits, loss, target, Gathered(*gathered))
    return outputs


pick_targets.register_fake(_empty_choice)
pick_targets.register_constant()
