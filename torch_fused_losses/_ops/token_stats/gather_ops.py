"""The op that prepares K ids a token. It has no gradient: `_grad_coefficients` accounts for it."""

from torch import Tensor

from ..._runtime.op import op
from ..common.dtypes import statistics_dtype
from ..common.loss import Loss
from .passes import PASSES, Passes
from .spec import Gathered, PickArgs, PickedTargets


def empty_gathered_logits(like: Tensor, loss: Loss) -> Tensor:
    return like.new_empty(loss.target.shape, dtype=statistics_dtype(like))


def _empty_targets(args: PickArgs) -> PickedTargets:
    ids = args.loss.target.new_empty(args.loss.target.shape)
    raw_logits, gaps = (empty_gathered_logits(args.raw_logits, args.loss) for _ in range(2))
    return PickedTargets(ids.new_empty(ids.shape[0]), Gathered(ids, raw_logits, gaps))


@op("_pick_targets", PASSES, inline=True)
def pick_targets(passes: Passes, args: PickArgs) -> PickedTargets:
    """A token's target is its likeliest id, or else one that is out of range, for the loss to refuse."""
    out = _empty_targets(args)
    passes.pick_targets(args.raw_logits, args.loss, out)
    return out


pick_targets.register_fake(_empty_targets)
pick_targets.register_constant()
