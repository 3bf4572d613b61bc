"""`_ranking`: the three losses on scores of positives and negatives."""

from typing import Any, NamedTuple

from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from ..common.objective import share_gradient
from ..common.spec import Forward, GradCoefficients, Row
from .passes import PASSES, Passes
from .spec import BackwardArgs, Ranking, RankingArgs, RankingResults, ScoreGradients, ScoreLayout


@op("_ranking", PASSES, inline=True, tiled=lambda args: args.negatives.shape[1])
def ranking(passes: Passes, args: RankingArgs) -> RankingResults:
    bits = args.request.active_bits(args.negatives, args.trains_negatives)
    return RankingResults(passes.forward(args.negatives, args.positives, args.weight, args.request, bits), bits)


@ranking.register_fake
def _(args: RankingArgs) -> RankingResults:
    forward = Forward.empty(args.negatives, args.negatives.shape[0], args.request.reduction)
    return RankingResults(forward, args.request.active_bits(args.negatives, args.trains_negatives))


def _empty_gradients(args: BackwardArgs) -> ScoreGradients:
    rows, layout = args.rows, args.layout
    return ScoreGradients(
        rows.new_empty((rows.shape[1], layout.width), dtype=layout.negative_dtype),
        rows.new_empty(rows.shape[1], dtype=layout.positive_dtype),
    )


@op(
    "_ranking_backward",
    PASSES,
    inline=True,
    sizes=lambda args: [args.layout.width],
    tiled=lambda args: args.layout.width,
)
def _backward(passes: Passes, args: BackwardArgs) -> ScoreGradients:
    out = _empty_gradients(args)
    source = args.source.contiguous() if args.request.kind == "hinge" else args.source
    coefficients = GradCoefficients(args.rows, args.grad_output, args.divisor)
    passes.backward(source, coefficients, args.request, out.negatives, out.positives)
    return out


_backward.register_fake(_empty_gradients)


class _Saved(NamedTuple):
    divisor: Tensor
    rows: Tensor
    source: Tensor | None  # None if the negatives are not trained
    layout: ScoreLayout
    request: Ranking


def _setup(ctx: Any, args: RankingArgs, out: RankingResults) -> None:
    source = None if not args.trains_negatives else out.bits if args.request.kind == "hinge" else args.negatives
    layout = ScoreLayout(args.negatives.shape[1], args.negatives.dtype, args.positives.dtype)
    save_for_backward(ctx, _Saved(out.forward.divisor, out.forward.rows, source, layout, args.request))


def _differentiate(ctx: Any, grads: RankingResults, needs: Needs) -> GradientsByName:
    (divisor, rows, source, layout, request), grad_output = load_saved(ctx), grads.forward.value
    if not needs["negatives"]:
        gradients = {"positives": rows[Row.TARGET_GRADIENT] * (grad_output / divisor)}
    elif source is None:
        raise RuntimeError("this loss was traced with neg_scores that required no gradient: trace it again")
    else:
        found = _backward(BackwardArgs(rows, grad_output, divisor, source, layout, request))
        gradients = {"negatives": found.negatives, "positives": found.positives}
    if needs["weight"]:
        gradients["weight"] = share_gradient(rows, grad_output, divisor, request.reduction)
    return gradients


ranking.register_autograd(_setup, _differentiate, differentiable=lambda args, out: [out.forward.value])
