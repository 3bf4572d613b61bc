"""`_pull_back`: the first step of the per-token statistics' backward."""

from types import ModuleType
from typing import Any

from torch import Tensor

from ..._runtime.op import op
from ..common.autograd import Saved, or_empty
from ..common.options import LOSS_SCHEMA, Loss
from ..common.spec import Pullback, Row
from .spec import Chosen, Upstream

CHOSEN_SCHEMA = "Tensor? ids, Tensor? chosen_logits, Tensor? gaps"


def _pullback_buffers(rows: Tensor, of_scale: bool, upstream: Upstream, gaps: Tensor | None) -> list[Tensor | None]:
    tokens = rows.shape[1]
    return [
        rows.new_empty((Row.LOG_SUM + 1, tokens)),
        None if upstream.entropy is None else rows.new_empty(tokens),
        None if gaps is None else rows.new_empty(gaps.shape),
        rows.new_empty(tokens) if gaps is not None and of_scale else None,
    ]


@op(
    "_pull_back",
    "(Tensor rows, bool of_scale, Tensor? log_prob, Tensor? lse, Tensor? entropy, "
    f"{CHOSEN_SCHEMA}, {LOSS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    "token_stats",
    inline=True,
)
def _pull_back(passes: ModuleType, rows: Tensor, of_scale: bool, *arguments: Any) -> tuple[Tensor, ...]:
    """A `Pullback`'s rows, slope and entries, and what the K ids add to each row's share of the scale's gradient."""
    upstream = Upstream(*arguments[:3])
    chosen, loss = None if arguments[3] is None else Chosen(*arguments[3:6]), Loss(*arguments[6:])
    buffers = _pullback_buffers(rows, of_scale, upstream, arguments[5])
    passes.pull_back(rows, upstream, chosen, loss, *buffers)
    return or_empty(rows, *buffers)


@_pull_back.register_fake
def _(rows: Tensor, of_scale: bool, *arguments: Any) -> tuple[Tensor, ...]:
    return or_empty(rows, *_pullback_buffers(rows, of_scale, Upstream(*arguments[:3]), arguments[5]))


def pullback_of(saved: Saved, upstream: Upstream) -> tuple[Pullback, Tensor | None]:
    """Also the part of the scale's gradient that a pass over the logits does not see."""
    one, chosen = saved.divisor, [None] * 3 if upstream.log_prob is None else saved.tensors[:3]
    ids = chosen[0]
    if ids is None and upstream.log_prob is not None and upstream.lse is None and upstream.entropy is None:
        return Pullback(saved.rows, -upstream.log_prob, one), None  # the loss's own backward
    rows, slope, entries, of_scale = _pull_back(saved.rows, saved.of_scale, *upstream, *chosen, *saved.loss)
    pullback = Pullback(
        rows, one, one, None if upstream.entropy is None else slope, ids, None if ids is None else entries
    )
    return pullback, of_scale.sum() if ids is not None and saved.of_scale else None
