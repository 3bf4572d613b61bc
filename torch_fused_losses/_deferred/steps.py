"""The operations that deferred logits note without computing: each turns a `Chain` into the next.

A rule gets the call as `(chain, call)`. It returns None for anything but the plain form of its operation. The real
logits are then computed, so PyTorch gives the result or the error.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._chains.operations import (
    CASTS,
    DIFFERENCES,
    IN_PLACE,
    PERMUTATIONS,
    PRODUCTS,
    QUOTIENTS,
    RESHAPES,
    SLICES,
    SUMS,
    is_moderate,
    widens_to_float64,
)
from .._chains.sums import may_join
from .._runtime.checks import FLOATS
from . import divergence
from .calls import Call
from .chain import Chain, Term, in_dtype
from .matmul import is_plain


def _with_result(chain: Chain, call: Call) -> Chain | None:
    """For an elementwise call: with the dtype and the strides of its result."""
    dtype = call.result_dtype()
    if dtype not in FLOATS or widens_to_float64(chain.like.dtype, dtype):
        return None
    return replace(chain, like=in_dtype(chain.like, dtype))


def _cast(chain: Chain, call: Call) -> Chain | None:
    if call.name in ("contiguous", "clone"):
        return replace(chain, like=call.on(chain.like))
    given = [*call.rest, *call.kwargs.values()]
    if "memory_format" in call.kwargs or any(isinstance(each, Tensor) and not is_plain(each) for each in given):
        return None
    result = call.on(probe := torch.empty(0, dtype=chain.like.dtype, device=chain.device))
    if result is probe:
        return chain
    if not isinstance(result, Tensor) or result.device != probe.device or result.dtype not in FLOATS:
        return None
    return (
        None
        if widens_to_float64(probe.dtype, result.dtype)
        else replace(chain, like=in_dtype(chain.like, result.dtype))
    )


def _detach(chain: Chain, call: Call) -> Chain:
    return replace(chain, is_differentiable=False)


def _reshape(chain: Chain, call: Call) -> Chain | None:
    like, after_classes = call.on(chain.like), math.prod(chain.like.shape[chain.dim + 1 :])
    if like.dtype == chain.like.dtype:  # `view(dtype)` reads the same bits as other numbers
        for dim, size in enumerate(like.shape):
            if size == chain.logits.classes and math.prod(like.shape[dim + 1 :]) == after_classes:
                return replace(chain, like=like, dim=dim)
    return None


def _view(chain: Chain, call: Call) -> Chain | None:
    """A slice or a permutation. The same call on two probes shows where the classes go, and which tokens stay."""
    shape = chain.like.shape
    by_class = call.on(torch.empty_strided(shape, [int(d == chain.dim) for d in range(len(shape))], device="meta"))
    dims = [d for d, size in enumerate(by_class.shape) if size > 1 and by_class.stride(d) == 1]
    if len(dims) != 1 or by_class.storage_offset() or not by_class.numel():
        return None
    (dim,), like = dims, call.on(chain.like)
    if like.shape[dim] != chain.logits.classes:
        if not chain.form.is_logits:
            return None
        chain = chain.with_logits(classes=like.shape[dim])

    def moved(grid: Tensor) -> Tensor:
        return call.on(grid.unsqueeze(chain.dim).expand(shape)).select(dim, 0)

    places = moved(torch.empty(chain.token_shape, device="meta"))
    if places.numel() != math.prod(chain.token_shape) or not places.is_contiguous():
        chain = chain.with_rows(moved(chain.row_grid()))
    return replace(chain, like=like, dim=dim)


def _dims_indexed(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype == torch.bool:
        return entry.dim()
    return int(entry is not None and entry is not ...)


def _pick_tokens(chain: Chain, index: tuple[Any, ...]) -> Chain | None:
    """An index with masks or ids, which leaves the last dimension to the classes."""
    rank, reach = chain.like.dim(), sum(map(_dims_indexed, index))
    if chain.dim != rank - 1 or reach > rank:
        return None
    if reach == rank or any(entry is ... for entry in index):
        if not (index[-1] is ... or (isinstance(index[-1], slice) and index[-1] == slice(None))):
            return None
        index = index[:-1]
    tokens = chain.row_grid()[index]
    strides = list(chain.like.stride())
    if not tokens.is_contiguous() or strides != sorted(strides, reverse=True):  # the result would not be contiguous
        return None
    like = chain.like.new_empty((*tokens.shape, chain.logits.classes))
    are_masks = all(entry.dtype == torch.bool for entry in index if isinstance(entry, Tensor))
    return replace(chain.with_rows(tokens, are_distinct=are_masks), like=like, dim=tokens.dim())


def _slice(chain: Chain, call: Call) -> Chain | None:
    given = [*call.rest, *call.kwargs.values()]
    key = next(iter(given), None)
    index = key if call.name == "getitem" and isinstance(key, tuple) else tuple(given)
    bounds = [
        each
        for entry in index
        for each in ((entry.start, entry.stop, entry.step) if isinstance(entry, slice) else [entry])
    ]
    others = [each for each in bounds if not (each is None or each is ... or type(each) is int)]
    if not others:
        return _view(chain, call)
    are_indices = all(
        is_plain(each) and each.dim() > 0 and each.dtype in (torch.bool, torch.int32, torch.int64) for each in others
    )
    return _pick_tokens(chain, index) if call.name == "getitem" and are_indices else None


def _times_number(chain: Chain, factor: float, divides: bool = False) -> Chain | None:
    if not is_moderate(factor):
        return None
    if not chain.form.is_logits:
        return replace(chain, form=chain.form.scaled(factor, divides))
    scaling = chain.logits.scaling.times(factor, divides)
    fits = is_moderate(scaling.logit_scale) and is_moderate(scaling.softcap or 1)
    return chain.with_logits(scaling=scaling) if fits else None


def _times_tensor(chain: Chain, factor: Tensor, divides: bool) -> Chain | None:
    """The cap is a constant of the kernels, so a tensor may only come before it."""
    logits = chain.logits
    is_scalar = factor.numel() == 1 and factor.dim() <= chain.like.dim() and factor.dtype in FLOATS
    if not is_scalar or not chain.form.is_logits or logits.scaling.outer is not None:
        return None
    factor = factor.reshape(()).to(chain.device, torch.promote_types(factor.dtype, torch.float32))
    factor = factor.reciprocal() if divides else factor
    return chain.with_logits(factor=factor if logits.factor is None else logits.factor * factor)


def _times_chain(chain: Chain, other: Chain) -> Chain | None:
    form = chain.form.times(other.form) if chain.logits is other.logits and chain.is_like(other) else None
    return form and replace(chain, form=form)


def _scale(chain: Chain, call: Call) -> Chain | None:
    other, divides = call.other(), call.name in QUOTIENTS
    if isinstance(other, int | float):
        scaled = _times_number(chain, other, divides)
    elif isinstance(other, Chain) and (chain.teacher or other.teacher):
        scaled = None if divides or call.name in IN_PLACE else divergence.product(chain, other)
    elif isinstance(other, Chain):
        scaled = None if divides else _times_chain(chain, other)
    else:
        scaled = _times_tensor(chain, other, divides) if is_plain(other) else None
    return scaled and _with_result(scaled, call)


def _negate(chain: Chain, call: Call) -> Chain | None:
    negated = None if call.rest or call.kwargs else _times_number(chain, -1)
    return negated and _with_result(negated, call)


def _plus_bias(chain: Chain, bias: Tensor) -> Chain | None:
    logits, along = chain.logits, chain.dim - chain.like.dim()
    is_by_class = -along <= bias.dim() <= chain.like.dim() and bias.shape[along] == bias.numel() == logits.classes
    if not (is_by_class and bias.dtype in FLOATS and bias.device == chain.device):
        return None
    # Dividing the bias by an earlier scale could overflow, since a mask holds the dtype's lowest number.
    return chain.with_logits(biases=(*logits.biases, bias.flatten())) if logits.scaling.inner == 1 else None


def _plus_chain(chain: Chain, other: Chain) -> Chain | None:
    ours, theirs = chain.logits, other.logits
    are_whole = ours.tokens is None and theirs.tokens is None and theirs.is_linear and not theirs.biases
    joins = may_join(ours.first.weight.shape[1], ours.first.dtype, theirs.first.weight.shape[1], theirs.first.dtype)
    if not (chain.is_like(other) and are_whole and joins and other.form.is_logits):
        return None
    ratio = theirs.scaling.logit_scale / ours.scaling.logit_scale
    return chain.with_logits(terms=(*ours.terms, *(Term(matmul, factor * ratio) for matmul, factor in theirs.terms)))


def _add(chain: Chain, call: Call) -> Chain | None:
    if not chain.form.is_logits or not chain.logits.is_linear:
        return None
    if isinstance(other := call.other(), Chain):
        total = _plus_chain(chain, other)
    else:
        total = _plus_bias(chain, other) if is_plain(other) else None
    return total and _with_result(total, call)


def _tanh(chain: Chain, call: Call) -> Chain | None:
    if call.rest or call.kwargs or not chain.form.is_logits or chain.logits.scaling.outer is not None:
        return None
    return _with_result(chain.with_logits(scaling=chain.logits.scaling.tanh()), call)


def _exp(chain: Chain, call: Call) -> Chain | None:
    form = None if call.rest or call.kwargs else chain.form.exp()
    return form and _with_result(replace(chain, form=form), call)


def _softmax(chain: Chain, call: Call) -> Chain | None:
    given = call.bind("dim dtype _stacklevel", dtype=None, _stacklevel=None)
    form = chain.form.normalised(call.name) if given is not None and chain.is_class_dim(given["dim"]) else None
    return form and _with_result(replace(chain, form=form, like=chain.like.new_empty(chain.like.shape)), call)


def _subtract(chain: Chain, call: Call) -> Chain | None:
    ratio = divergence.difference(chain, call)
    return ratio and _with_result(ratio, call)


def _kl_div(chain: Chain, call: Call) -> Chain | None:
    terms = divergence.unreduced(chain, call)
    return terms and _with_result(terms, call)


STEPS: dict[str, Callable[[Chain, Call], Chain | None]] = {
    **dict.fromkeys(CASTS, _cast),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(PERMUTATIONS, _view),
    **dict.fromkeys(SLICES, _slice),
    **dict.fromkeys(PRODUCTS | QUOTIENTS, _scale),
    **dict.fromkeys(SUMS, _add),
    **dict.fromkeys(DIFFERENCES, _subtract),
    **dict.fromkeys(("tanh", "tanh_"), _tanh),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    "detach": _detach,
    "neg": _negate,
    "exp": _exp,
    "kl_div": _kl_div,  # without a reduction
}
