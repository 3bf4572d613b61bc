"""`_grad_coefficients`: the first step of the per-token statistics' backward."""

from types import ModuleType
from typing import Any

from torch import Tensor

from ..._runtime.op import op
from ..common.autograd import Saved, or_empty
from ..common.options import LOSS_SCHEMA, Loss
from ..common.spec import GradCoefficients, Row
from .spec import Gathered, GradStats

GATHERED_SCHEMA = "Tensor? ids, Tensor? gathered_logits, Tensor? gaps"


def _pullback_buffers(rows: Tensor, of_scale: bool, grad_output: GradStats, gaps: Tensor | None) -> list[Tensor | None]:
    tokens = rows.shape[1]
    return [
        rows.new_empty((Row.LOG_SUM + 1, tokens)),
        None if grad_output.entropy is None else rows.new_empty(tokens),
        None if gaps is None else rows.new_empty(gaps.shape),
        rows.new_empty(tokens) if gaps is not None and of_scale else None,
    ]


@op(
    "_grad_coefficients",
    "(Tensor rows, bool of_scale, Tensor? log_prob, Tensor? lse, Tensor? entropy, "
    f"{GATHERED_SCHEMA}, {LOSS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    "token_stats",
    inline=True,
)
def _grad_coefficients(passes: ModuleType, rows: Tensor, of_scale: bool, *arguments: Any) -> tuple[Tensor, ...]:
    """A `GradCoefficients`'s rows, slope and entries, and what the K ids add to each row's share of the scale's gradient."""
    grad_output = GradStats(*arguments[:3])
    gathered, loss = None if arguments[3] is None else Gathered(*arguments[3:6]), Loss(*arguments[6:])
    buffers = _pullback_buffers(rows, of_scale, grad_output, arguments[5])
    passes.grad_coefficients(rows, grad_output, gathered, loss, *buffers)
    return or_empty(rows, *buffers)


@_grad_coefficients.register_fake
def _(rows: Tensor, of_scale: bool, *arguments: Any) -> tuple[Tensor, ...]:
    return or_empty(rows, *_pullback_buffers(rows, of_scale, GradStats(*arguments[:3]), arguments[5]))


def coefficients_of(saved: Saved, grad_output: GradStats) -> tuple[GradCoefficients, Tensor | None]:
    """Also the part of the scale's gradient that a pass over the logits does not see."""
    one, gathered = saved.divisor, [None] * 3 if grad_output.log_prob is None else saved.tensors[:3]
    ids = gathered[0]
    if ids is None and grad_output.log_prob is not None and grad_output.lse is None and grad_output.entropy is None:
        return GradCoefficients(saved.rows, -grad_output.log_prob, one), None  # the loss's own backward
    rows, slope, entries, of_scale = _grad_coefficients(
        saved.rows, saved.of_scale, *grad_output, *gathered, *saved.loss
    )
    coefficients = GradCoefficients(
        rows, one, one, None if grad_output.entropy is None else slope, ids, None if ids is None else entries
    )
    return coefficients, of_scale.sum() if ids is not None and saved.of_scale else None
