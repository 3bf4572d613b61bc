"""`linear_token_stats` with the further statistics that TRL logs. They come from the same matmul."""

from typing import Any

import torch
from torch import Tensor

from .._ops.common.loss import checked_loss
from .._ops.linear.spec import Diagnostics, DiagnosticsArgs
from .._ops.linear.token_stats_ops import linear_token_diagnostics
from ._head import WORKSPACE_BYTES, checked_head, checked_workspace
from ._public_ops import public_op
from ._rows import check_index
from ._support import over_support_of_head
from ._token_stats import TokenStats, _linear_stats_args, _linear_token_stats, _several_ids, _shaped, named


def stats_with_diagnostics(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    entropy: bool = False,
    argmax: bool = False,
    mean_logit: bool = False,
    log_sum_squares: bool = False,
    **options: Any,
) -> tuple[TokenStats, Diagnostics]:
    """For a head that is not sharded. The `options` are those in the schema below. Ignored tokens give zeros.

    An id may lie outside the `support`. Its value is then its logit less the support's `lse`.
    """
    function = torch.ops.fused_losses._stats_with_diagnostics if torch.compiler.is_compiling() else _run
    options |= dict(entropy=entropy, argmax=argmax, mean_logit=mean_logit, log_sum_squares=log_sum_squares)
    *fields, means, squares = function(input, linear_weight, index, **options)
    diagnostics = Diagnostics(means if mean_logit else None, squares if log_sum_squares else None)
    return named(fields, entropy, argmax), diagnostics


def _run(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    mean_logit: bool = False,
    log_sum_squares: bool = False,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    if mean_logit or log_sum_squares:
        return _with_diagnostics(input, linear_weight, index, mean_logit, log_sum_squares, **options)
    stats = _linear_token_stats(input, linear_weight, index, allows_outsiders=True, **options)
    return *stats, input.new_empty(0), input.new_empty(0)


def _with_diagnostics(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    mean_logit: bool,
    log_sum_squares: bool,
    *,
    linear_bias: Tensor | None = None,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    workspace_bytes: int = WORKSPACE_BYTES,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    head, workspace_bytes = checked_head(input, linear_weight, linear_bias), checked_workspace(workspace_bytes)
    row_shape = tuple(input.shape[:-1])
    check_index(index, input, row_shape)
    loss = checked_loss(head.input, row_shape, linear_weight.shape[0], index, options | {"reduction": "none"})
    normalised: tuple[Tensor, ...] = ()
    if support is not None:
        normalised = over_support_of_head(head, support, loss, row_shape, workspace_bytes, None, None, True)
        head = head if entropy else head.detach()  # no other statistic of all classes has a gradient
    several = _several_ids(loss, row_shape)
    args = _linear_stats_args(head, loss, several, workspace_bytes, entropy, argmax, log_probs=support is None)
    out, diagnostics = linear_token_diagnostics(DiagnosticsArgs(args, mean_logit, log_sum_squares))
    stats = _shaped(out.results.stats, out.results.argmax, loss, several is not None, row_shape, entropy, argmax)
    return *normalised, *stats[len(normalised) :], *diagnostics


public_op(
    "_stats_with_diagnostics",
    "(Tensor input, Tensor linear_weight, Tensor index, *, Tensor? linear_bias=None, bool entropy=False, "
    f"bool argmax=False, bool mean_logit=False, bool log_sum_squares=False, int workspace_bytes={WORKSPACE_BYTES}, "
    "Tensor? support=None, int ignore_index=-100, float logit_scale=1.0, float? softcap=None, float temperature=1.0)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run,
)
