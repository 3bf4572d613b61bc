"""The loss from the shards' partial statistics, with the objective's own kernel."""

from torch import Tensor

from ..common.kernels.objective import Objective
from ..common.loss import Loss
from ..common.spec import Forward


def merge(
    partials: Tensor, target_logits: Tensor, loss: Loss, entropy: bool, argmax: Tensor | None, strays: bool
) -> Forward:
    """The loss from a table whose splits are the shards."""
    _, splits, tokens = partials.shape
    objective = Objective(loss, partials, tokens, most_splits=splits, entropy=entropy, argmax=argmax, strays=strays)
    objective.add(partials, target_logits)
    return objective.finish()
