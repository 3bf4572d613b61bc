"""`_ranking`: the three losses on scores of positives and negatives."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.op import op
from ..._runtime.saved_tensors import save_tensors, saved_tensors
from ..common.autograd import or_empty
from ..common.objective import share_gradient
from ..common.spec import Forward, GradCoefficients, Row
from .spec import RANKING_SCHEMA, Ranking


@op(
    "_ranking",
    f"(Tensor negatives, Tensor positives, Tensor? weight, bool trains, {RANKING_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    "ranking",
    strided=["negatives"],
    inline=True,
    tiled=lambda negatives, *_: negatives.shape[1],
)
def ranking(
    passes: ModuleType, negatives: Tensor, positives: Tensor, weight: Tensor | None, trains: bool, *fields: Any
) -> tuple[Tensor, ...]:
    """A `Forward` and any hinges' bits. `trains` says that the negatives will need their gradient."""
    request = Ranking(*fields)
    bits = request.active_bits(negatives, trains)
    return *passes.forward(negatives, positives, weight, request, bits), *or_empty(negatives, bits)


@ranking.register_fake
def _(negatives: Tensor, positives: Tensor, weight: Tensor | None, trains: bool, *fields: Any) -> tuple[Tensor, ...]:
    request = Ranking(*fields)
    forward = Forward.empty(negatives, negatives.shape[0], request.reduction)
    return *forward, *or_empty(negatives, request.active_bits(negatives, trains))


def _buffers(rows: Tensor, width: int, dtype: torch.dtype, positive_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return rows.new_empty((rows.shape[1], width), dtype=dtype), rows.new_empty(rows.shape[1], dtype=positive_dtype)


@op(
    "_ranking_backward",
    "(Tensor rows, Tensor grad_output, Tensor divisor, Tensor source, SymInt width, ScalarType dtype, "
    f"ScalarType positive_dtype, {RANKING_SCHEMA}) -> (Tensor, Tensor)",
    "ranking",
    strided=["source"],
    inline=True,
    sizes=lambda *arguments: arguments[4:5],
    tiled=lambda *arguments: arguments[4],
)
def _backward(
    passes: ModuleType, rows: Tensor, grad_output: Tensor, divisor: Tensor, source: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor]:
    """The gradients of the negatives and the positives. `source` is the former, or the hinges' bits."""
    out, request = _buffers(rows, *arguments[:3]), Ranking(*arguments[3:])
    source = source.contiguous() if request.kind == "hinge" else source
    passes.backward(source, GradCoefficients(rows, grad_output, divisor), request, *out)
    return out


@_backward.register_fake
def _(rows: Tensor, grad_output: Tensor, divisor: Tensor, source: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _buffers(rows, *arguments[:3])


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    negatives, positives, _, ctx.trains, *fields = inputs
    ctx.request, ctx.layout = Ranking(*fields), (negatives.shape[1], negatives.dtype, positives.dtype)
    save_tensors(ctx, *output[1:3], output[3] if ctx.request.kind == "hinge" or not ctx.trains else negatives)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    if grad_output is None:
        return (None,) * len(needs)
    divisor, rows, source = saved_tensors(ctx)
    if needs[0] and not ctx.trains:
        raise RuntimeError("this loss was traced with neg_scores that required no gradient: trace it again")
    if needs[0]:
        grad_negatives, grad_positives = _backward(rows, grad_output, divisor, source, *ctx.layout, *ctx.request)
    else:
        grad_negatives, grad_positives = None, rows[Row.TARGET_GRADIENT] * (grad_output / divisor)
    of_weight = share_gradient(rows, grad_output, divisor, ctx.request.reduction) if needs[2] else None
    return grad_negatives, grad_positives if needs[1] else None, of_weight, *[None] * len(needs[3:])


ranking.register_autograd(_differentiate, _setup)
