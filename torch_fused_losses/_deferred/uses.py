"""The losses and statistics that turn a `Chain` into one of our ops. As with steps, None means the real logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._chains.divergence import TOTALS
from .._chains.operations import MOST_IDS, widens_to_float64
from .._chains.signatures import LOSS_DEFAULTS, LOSS_PARAMETERS
from .._chains.uses import LOSSES, REDUCTIONS, gather_pattern, gathered, loss_pattern, reduction_of
from .._runtime.checks import FLOATS
from .._runtime.torch_internals import reshape_as_new
from . import divergence
from .calls import Call
from .chain import Chain
from .matmul import is_plain
from .sharing import rows_of


def _is_beside(chain: Chain, tensor: Any) -> bool:
    return is_plain(tensor) and tensor.device == chain.device


def _flat_target(chain: Chain, target: Tensor) -> Tensor | None:
    if target.dtype == torch.int64 and target.shape == chain.token_shape:
        return target.reshape(-1)
    has_probabilities = target.is_floating_point() and target.shape == chain.like.shape
    if has_probabilities and chain.form.is_logits and chain.logits.classes == chain.logits.width:
        return target.movedim(chain.dim, -1).reshape(-1, chain.logits.classes)
    return None


def _cross_entropy(chain: Chain, call: Call) -> Tensor | None:
    given = call.bind(LOSS_PARAMETERS, **LOSS_DEFAULTS)
    if given is None or (chain.form, chain.dim) != (LOSSES[call.name], min(chain.like.dim() - 1, 1)):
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
    has_ids = not target.is_floating_point()
    with rows_of(chain, loss_pattern(call.name), shares_rows=has_ids) as rows:
        loss = rows.loss(target, **options) if has_ids else rows.ops.loss(target, None, **options)[0]
    return reshape_as_new(loss.to(dtype), chain.token_shape) if options["reduction"] == "none" else loss.to(dtype)


def _gather(chain: Chain, call: Call) -> Tensor | None:
    given = call.bind("dim index sparse_grad", sparse_grad=False)
    if given is None or given["sparse_grad"] or type(given["dim"]) is not int or not chain.is_class_dim(given["dim"]):
        return None
    index, pattern = given["index"], gather_pattern(chain.form)
    if pattern is None or not _is_beside(chain, index) or index.dtype != torch.int64 or index.dim() != chain.like.dim():
        return None
    by_token = index.movedim(chain.dim, -1)
    if by_token.shape[:-1] != chain.token_shape or not 1 <= (ids := by_token.shape[-1]) <= MOST_IDS:
        return None
    with rows_of(chain, pattern, ("lse",) if chain.form.is_logits else ()) as rows:
        values = gathered(rows, chain.form, by_token.reshape(-1, ids), ids)
    result = reshape_as_new(values.to(chain.like.dtype), by_token.shape)
    return result if chain.dim == index.dim() - 1 else result.movedim(-1, chain.dim).contiguous()


def _reduce(chain: Chain, call: Call) -> Tensor | None:
    if chain.teacher is not None:
        return divergence.summed(chain, call) if call.name in TOTALS else None
    given, reduction = call.bind("dim keepdim dtype", keepdim=False, dtype=None), reduction_of(call.name, chain.form)
    if given is None or reduction is None or not chain.is_class_dim(given["dim"]):
        return None
    dtype, is_argmax = call.result_dtype(), call.name == "argmax"
    if not is_argmax and (dtype not in FLOATS or widens_to_float64(chain.like.dtype, dtype)):
        return None
    with (
        torch.set_grad_enabled(torch.is_grad_enabled() and not is_argmax),
        rows_of(chain, reduction.pattern, reduction.statistics) as rows,
    ):
        values = reduction.compute(rows)
    shape = list(chain.token_shape)
    shape[chain.dim : chain.dim] = [1] * bool(given["keepdim"])
    return reshape_as_new(values.to(dtype, copy=True), shape)  # a copy, since the statistics are kept


USES: dict[str, Callable[[Chain, Call], Tensor | None]] = {
    **dict.fromkeys(LOSSES, _cross_entropy),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "gather": _gather,
    "kl_div": divergence.reduced,
}
