"""`_token_stats`: the passes of an unreduced loss on logits, with three differentiable results."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from ..common.autograd import SavedLoss
from ..common.objective import token_statistics
from ..common.spec import Forward, Wanted, argmax_buffer, or_empty
from ..cross_entropy import ops as cross_entropy
from ..cross_entropy.passes import PASSES, Passes
from ..cross_entropy.spec import BackwardArgs
from .backward_ops import begin_backward
from .spec import Gathered, GradStats, StatsRequest, StatsResults, TokenStatsArgs


def stats_results(forward: Forward, argmax: Tensor | None, request: StatsRequest) -> StatsResults:
    stats = token_statistics(forward.rows, request.gaps, request.entropy)
    return StatsResults(stats, forward.divisor, forward.rows, or_empty(argmax, forward.rows))


@op("_token_stats", PASSES, inline=True)
def token_stats(passes: Passes, args: TokenStatsArgs) -> StatsResults:
    logits, request = args
    argmax = argmax_buffer(logits, math.prod(logits.shape[:-1]), request.argmax)
    return stats_results(passes.forward(logits, request.loss, request.entropy, argmax), argmax, request)


@token_stats.register_fake
def _(args: TokenStatsArgs) -> StatsResults:
    logits, request = args
    tokens = math.prod(logits.shape[:-1])
    return stats_results(Forward.empty(logits, tokens, "none"), argmax_buffer(logits, tokens, request.argmax), request)


class _Saved(NamedTuple):
    common: SavedLoss
    gathered: Gathered | None
    logits: Tensor


def _setup(ctx: Any, args: TokenStatsArgs, out: StatsResults) -> None:
    common = SavedLoss(out.divisor, out.rows, args.request.loss)
    save_for_backward(ctx, _Saved(common, args.request.gathered, args.logits))


def _differentiate(ctx: Any, grads: StatsResults, needs: Needs) -> GradientsByName:
    common, gathered, logits = load_saved(ctx)
    begun = begin_backward(common, gathered, GradStats(*grads.stats), needs["logit_scale"])
    wanted = Wanted(grad_input=True, grad_scale=needs["logit_scale"])
    found = cross_entropy.backward(BackwardArgs(logits, wanted, begun.coefficients, common.loss))
    return {"logits": found.logits, "logit_scale": begun.whole_grad_scale(found.options.logit_scale)}


token_stats.register_autograd(
    _setup, _differentiate, differentiable=lambda args, out: out.stats.present(args.request.entropy)
)
