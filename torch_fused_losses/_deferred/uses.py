"""The losses and statistics that turn a `Chain` into one of our ops. As with steps, None means the real logits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._chains.operations import MOST_IDS, widens_to_float64
from .._chains.signatures import LOSS_DEFAULTS, LOSS_PARAMETERS
from .._ops.common.loss import NO_ID
from .._runtime.checks import FLOATS
from .._runtime.torch_internals import reshape_as_new
from ..functional import linear_cross_entropy, linear_token_stats
from . import report
from .calls import Call
from .chain import Chain, Kind
from .matmul import is_plain


def _is_beside(chain: Chain, tensor: Any) -> bool:
    return is_plain(tensor) and tensor.device == chain.device


def _loss(chain: Chain, pattern: str, **options: Any) -> Tensor:
    with chain.logits.arguments() as head:
        loss = linear_cross_entropy(**head, **options)
    chain.logits.watch(loss)
    report.fused(pattern, "linear_cross_entropy")
    return loss


def _reduced_loss(chain: Chain, pattern: str, target: Tensor, reduction: str, **options: Any) -> Tensor:
    """A program may take many small losses, and each would hold a gradient of the weight until backward.

    Per-token losses hold none. Nor do the kernels for a few 16-bit tokens.
    """
    hidden = chain.logits.first.hidden
    is_small = len(target) < hidden.shape[-1] and not (hidden.is_cuda and hidden.itemsize == 2)
    if reduction == "none" or target.is_floating_point() or not (is_small and torch.is_grad_enabled()):
        return _loss(chain, pattern, target=target, reduction=reduction, **options)
    total = _loss(chain, pattern, target=target, reduction="none", **options).sum()
    if reduction == "sum":
        return total
    is_live, weight = target != options["ignore_index"], options["weight"]
    return total / (is_live if weight is None else is_live * weight[target * is_live].to(total.dtype)).sum()


def _flat_target(chain: Chain, target: Tensor) -> Tensor | None:
    if target.dtype == torch.int64 and target.shape == chain.token_shape:
        return target.reshape(-1)
    has_probabilities = target.is_floating_point() and target.shape == chain.like.shape
    if has_probabilities and chain.kind is Kind.LOGITS and chain.logits.classes == chain.logits.width:
        # Its gradient would be lost where that of the logits is switched off.
        if chain.is_differentiable or not target.requires_grad:
            return target.movedim(chain.dim, -1).reshape(-1, chain.logits.classes)
    return None


def _cross_entropy(chain: Chain, call: Call) -> Tensor | None:
    kind = Kind.LOGITS if call.name == "cross_entropy" else Kind.LOG_PROBS
    given = call.bind(LOSS_PARAMETERS, **LOSS_DEFAULTS)
    if given is None or (chain.kind, chain.factor, chain.dim) != (kind, 1, min(chain.like.dim() - 1, 1)):
        return None
    options = {name: given[name] for name in ("weight", "ignore_index", "reduction", "label_smoothing")}
    weight, smoothing = options["weight"], options["label_smoothing"]
    is_usual = (
        given["size_average"] is None
        and given["reduce"] is None
        and options["reduction"] in ("mean", "sum", "none")
        and type(options["ignore_index"]) is int
        and type(smoothing) in (int, float)
        and 0 <= smoothing <= 1
        and (weight is None or (_is_beside(chain, weight) and not weight.requires_grad))
        and (weight is None or weight.shape == (chain.logits.classes,))
    )
    target = _flat_target(chain, given["target"]) if is_usual and _is_beside(chain, given["target"]) else None
    if target is None or widens_to_float64(chain.like.dtype, dtype := call.result_dtype()):
        return None
    pattern = "cross_entropy" if kind is Kind.LOGITS else "log_softmax + nll_loss"
    loss = _reduced_loss(chain, pattern, target, **options).to(dtype)
    return reshape_as_new(loss, chain.token_shape) if options["reduction"] == "none" else loss


def _any_ids(chain: Chain) -> Tensor:
    return torch.zeros(math.prod(chain.token_shape), dtype=torch.int64, device=chain.device)


def _pass(chain: Chain, pattern: str, index: Tensor, **extras: Any) -> Tensor:
    """The log-probs of `index`. The other statistics of this pass are kept for later uses."""
    with chain.logits.arguments() as head:
        stats = linear_token_stats(**head, index=index, ignore_index=NO_ID, **extras)  # -100 must stay an error
    for name, values in stats._asdict().items():
        if values is not None:
            chain.logits.watch(values)
            if name != "log_prob":
                chain.logits.statistics.setdefault((name, torch.is_grad_enabled()), values)
    report.fused(pattern, "linear_token_stats")
    return stats.log_prob


def _statistic(chain: Chain, name: str) -> Tensor:
    known, has_gradient = chain.logits.statistics, torch.is_grad_enabled()
    if not has_gradient and (name, True) in known:
        return known[name, True].detach()
    if (name, has_gradient) not in known:
        pattern = "logsumexp" if name == "lse" else name
        _pass(chain, pattern, _any_ids(chain), entropy=name == "entropy", argmax=name == "argmax")
    return known[name, has_gradient]


def _gather(chain: Chain, call: Call) -> Tensor | None:
    given = call.bind("dim index sparse_grad", sparse_grad=False)
    if given is None or given["sparse_grad"] or type(given["dim"]) is not int or not chain.is_class_dim(given["dim"]):
        return None
    index = given["index"]
    if chain.kind not in (Kind.LOGITS, Kind.LOG_PROBS) or not _is_beside(chain, index):
        return None
    if index.dtype != torch.int64 or index.dim() != chain.like.dim():
        return None
    by_token = index.movedim(chain.dim, -1)
    if by_token.shape[:-1] != chain.token_shape or not 1 <= by_token.shape[-1] <= MOST_IDS:
        return None
    pattern = "gather" if chain.kind is Kind.LOGITS else "log_softmax + gather"
    values = _pass(chain, pattern, by_token.reshape(-1, by_token.shape[-1]))
    values = values + _statistic(chain, "lse")[:, None] if chain.kind is Kind.LOGITS else values * chain.factor
    result = reshape_as_new(values.to(chain.like.dtype), by_token.shape)
    return result if chain.dim == index.dim() - 1 else result.movedim(-1, chain.dim).contiguous()


def _reduction(rule: Callable[[Chain, Call], Tensor | None]) -> Callable[[Chain, Call], Tensor | None]:
    """For a `rule` that reduces each row to a number."""

    def reduced(chain: Chain, call: Call) -> Tensor | None:
        given = call.bind("dim keepdim dtype", keepdim=False, dtype=None)
        if given is None or not chain.is_class_dim(given["dim"]):
            return None
        dtype = call.result_dtype()
        is_float = dtype in FLOATS and not widens_to_float64(chain.like.dtype, dtype)
        if not (is_float or call.name == "argmax") or (values := rule(chain, call)) is None:
            return None
        shape = list(chain.token_shape)
        shape[chain.dim : chain.dim] = [1] * bool(given["keepdim"])
        return reshape_as_new(values.to(dtype, copy=True), shape)  # a copy, since the statistics are kept

    return reduced


def _logsumexp(chain: Chain, call: Call) -> Tensor | None:
    return _statistic(chain, "lse") if chain.kind is Kind.LOGITS else None


def _argmax(chain: Chain, call: Call) -> Tensor | None:
    if chain.kind not in (Kind.LOGITS, Kind.LOG_PROBS, Kind.PROBS) or chain.factor < 0:
        return None
    with torch.no_grad():
        return _statistic(chain, "argmax")


def _sum(chain: Chain, call: Call) -> Tensor | None:
    if chain.kind is Kind.PROBS_TIMES_LOG_PROBS:
        total = -_statistic(chain, "entropy")
    elif chain.kind is Kind.PROBS_TIMES_LOGITS:
        total = -_statistic(chain, "entropy") + _statistic(chain, "lse")
    elif chain.kind is Kind.LOG_PROBS:
        # The loss against a uniform label is minus the mean log-prob.
        uniform = _loss(chain, "log_softmax + sum", target=_any_ids(chain), reduction="none", label_smoothing=1.0)
        total = uniform * -chain.logits.classes
    else:
        return None
    return total * (chain.factor / chain.logits.classes if call.name == "mean" else chain.factor)


USES: dict[str, Callable[[Chain, Call], Tensor | None]] = {
    "cross_entropy": _cross_entropy,
    "nll_loss": _cross_entropy,
    "gather": _gather,
    "logsumexp": _reduction(_logsumexp),
    "argmax": _reduction(_argmax),
    "sum": _reduction(_sum),
    "mean": _reduction(_sum),
}
