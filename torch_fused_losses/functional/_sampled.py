"""The softmax loss of a positive against negatives that all rows share."""

from typing import Any

import torch
from torch import Tensor

from .._ops.common.dtypes import statistics_dtype
from .._ops.common.loss import Loss
from .._ops.common.options import check_reduction, checked_row_weight
from .._ops.common.transform import checked_scale
from .._ops.linear.schedule import choose_schedule
from .._ops.linear.spec import Head, Sampled
from .._ops.ranking.sampled_ops import sampled_softmax
from .._ops.ranking.spec import SampledArgs
from .._runtime.checks import FLOATS, IDS, check_shape, check_tensor
from ._head import WORKSPACE_BYTES, checked_workspace, in_one_dtype
from ._public_ops import op_options, public_op


def sampled_softmax_loss(
    query: Tensor,
    positive: Tensor,
    negatives: Tensor,
    weight: Tensor | None = None,
    *,
    positive_log_q: Tensor | None = None,
    negative_log_q: Tensor | None = None,
    positive_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    reduction: str = "mean",
    workspace_bytes: int = WORKSPACE_BYTES,
) -> Tensor:
    """`softmax_loss` of the scores `logit_scale * dot - log_q`, without holding the `(P, N)` scores.

    Args:
        query: `(P, D)`.
        positive: `(P, D)`, each query's own item.
        negatives: `(N, D)`, shared by all queries. For in-batch negatives, pass `positive` again, with ids.
        weight: `(P,)`. Multiplies each row's loss, and its share of the mean's divisor.
        positive_log_q: `(P,)`, the log of the chance that the sampler draws the item.
        negative_log_q: `(N,)`, likewise.
        positive_ids: `(P,)` integers. A negative with the id of a row's positive is left out of that row.
        negative_ids: `(N,)` integers, given together with `positive_ids`.
        logit_scale: A number or a 0-d tensor, which may be learned.
        workspace_bytes: How much memory may stand in for the scores. Less is slower.
    """
    options: dict[str, Any] = dict(
        positive_log_q=positive_log_q,
        negative_log_q=negative_log_q,
        positive_ids=positive_ids,
        negative_ids=negative_ids,
        logit_scale=logit_scale,
        reduction=reduction,
        workspace_bytes=workspace_bytes,
    )
    if torch.compiler.is_compiling():
        op = torch.ops.fused_losses.sampled_softmax_loss
        return op(query, positive, negatives, weight, **op_options(options))
    return _run(query, positive, negatives, weight, **options)


def _checked_embeddings(query: Tensor, positive: Tensor, negatives: Tensor) -> list[Tensor]:
    """Cast as autocast asks."""
    given = {"query": query, "positive": positive, "negatives": negatives}
    for name, tensor in given.items():
        check_tensor(name, tensor, query)
    if query.dim() != 2:
        raise ValueError(f"query must have shape (P, D), got {tuple(query.shape)}")
    if positive.shape != query.shape:
        raise ValueError(f"positive must have query's shape {tuple(query.shape)}, got {tuple(positive.shape)}")
    if negatives.dim() != 2 or negatives.shape[1] != query.shape[1]:
        raise ValueError(f"negatives must have shape (N, {query.shape[1]}), got {tuple(negatives.shape)}")
    return in_one_dtype(**given)


def _run(
    query: Tensor,
    positive: Tensor,
    negatives: Tensor,
    weight: Tensor | None = None,
    *,
    positive_log_q: Tensor | None = None,
    negative_log_q: Tensor | None = None,
    positive_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    reduction: str = "mean",
    workspace_bytes: int = WORKSPACE_BYTES,
) -> Tensor:
    query, positive, negatives = _checked_embeddings(query, positive, negatives)
    rows, classes, wide = query.shape[0], negatives.shape[0], statistics_dtype(query)
    for name, tensor, dtypes, count in (
        ("positive_log_q", positive_log_q, FLOATS, rows),
        ("negative_log_q", negative_log_q, FLOATS, classes),
        ("positive_ids", positive_ids, IDS, rows),
        ("negative_ids", negative_ids, IDS, classes),
    ):
        if tensor is not None:
            check_tensor(name, tensor, query, dtypes)
            check_shape(name, tensor, (count,), name.partition("_")[0])
    if (positive_ids is None) != (negative_ids is None):
        raise ValueError("positive_ids and negative_ids must be given together")
    check_reduction(reduction)
    weight = checked_row_weight("weight", weight, query, (rows,))
    scale, workspace_bytes = checked_scale(logit_scale, query), checked_workspace(workspace_bytes)

    positives = (query.to(wide) * positive).sum(1)
    if scale is not None:
        positives = positives * scale
    if positive_log_q is not None:
        positives = positives - positive_log_q.to(wide)
    head = Head(query, negatives, None if negative_log_q is None else -negative_log_q.to(wide))
    target = query.new_full((rows,), classes, dtype=torch.int64)
    loss = Loss(target, classes, reduction, sample_weight=weight)
    learns_scale = torch.is_grad_enabled() and scale is not None and scale.requires_grad
    sampled = Sampled(positives, scale, positive_ids, negative_ids)
    schedule = choose_schedule(head, loss, workspace_bytes, sampled=sampled)
    args = SampledArgs(head, workspace_bytes, schedule.in_forward, learns_scale, sampled, loss)
    return sampled_softmax(args).forward.value


public_op(
    "sampled_softmax_loss",
    "(Tensor query, Tensor positive, Tensor negatives, Tensor? weight=None, *, Tensor? positive_log_q=None, "
    "Tensor? negative_log_q=None, Tensor? positive_ids=None, Tensor? negative_ids=None, float logit_scale=1.0, "
    f"str reduction='mean', int workspace_bytes={WORKSPACE_BYTES}, Tensor? logit_scale_tensor=None) -> Tensor",
    _run,
)
