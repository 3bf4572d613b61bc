"""The rules that join two models' deferred logits, in the terms of `_chains/divergence.py`. None means real logits."""

from typing import Any

import torch
from torch import Tensor

from .._chains.divergence import (
    KL_PARAMETERS,
    OP,
    PATTERN,
    SUM_DEFAULTS,
    SUM_PARAMETERS,
    Pair,
    Side,
    Terms,
    Total,
    kl_terms,
    log_ratio,
    weighted,
)
from .._chains.forms import Form
from .._chains.operations import widens_to_float64
from .._ops.divergence.ops import repeats_matmuls
from .._ops.fp8.choice import stay_exact
from .._runtime.checks import FLOATS
from ..functional._public_ops import op_options
from . import report
from .calls import Call
from .chain import Chain, Logits, in_dtype


def _side(chain: Chain) -> Side:
    """For a chain of two models, the student."""
    trains = torch.is_grad_enabled() and chain.is_differentiable and chain.logits.requires_grad
    return Side(chain.logits, chain.form, chain.logits.first.dtype, trains)


def _pair(chain: Chain) -> Pair:
    assert chain.teacher is not None
    return Pair(_side(chain), Side(chain.teacher, Form(), chain.teacher.first.dtype, False), chain.form)


def _joined(pair: Pair | None, chain: Chain, other: Chain) -> Chain | None:
    """The result of an elementwise call. Of two operands with different strides, either might set those of it."""
    if pair is None or not chain.is_laid_out_like(other):
        return None
    like, others = (in_dtype(each.like, each.like.dtype) for each in (chain, other))
    if like.stride() != others.stride() and not (like.is_contiguous() and others.is_contiguous()):
        return None
    return Chain(pair.student.logits, like, chain.dim, pair.student.trains, pair.form, pair.teacher.logits)


def difference(chain: Chain, call: Call) -> Chain | None:
    other = call.other()
    return _joined(log_ratio(_side(chain), _side(other)), chain, other) if isinstance(other, Chain) else None


def product(chain: Chain, other: Chain) -> Chain | None:
    """At least one of them is a chain of two models."""
    ratio, probs = (other, chain) if chain.teacher is None else (chain, other)
    return _joined(weighted(_pair(ratio), _side(probs), Logits.equals), chain, other)


def unreduced(chain: Chain, call: Call) -> Chain | None:
    """`F.kl_div` passes on all its options. `torch.kl_div`, which has others, is left alone."""
    given = call.bind(KL_PARAMETERS)
    if given is None or not isinstance(target := given["target"], Chain):
        return None
    return _joined(kl_terms(_side(chain), _side(target), given), chain, target)


def reduced(chain: Chain, call: Call) -> Tensor | None:
    if (terms := unreduced(chain, call)) is None:
        return None
    reduction = call.kwargs["reduction"]
    dtype = call._replace(kwargs=call.kwargs | {"reduction": "sum"}).result_dtype()
    if reduction == "mean":  # for PyTorch's warning that this is seldom what is meant
        call.function(*torch.zeros(2, 1, device="cpu"), reduction=reduction)
    return _total(terms, Total.of_kl_div(reduction, chain.like.dim()), dtype)


def summed(chain: Chain, call: Call) -> Tensor | None:
    """For a `sum` or a `mean` of a chain of two models."""
    given = call.bind(SUM_PARAMETERS, **SUM_DEFAULTS)
    if given is None or not _pair(chain).is_terms:
        return None
    total = Total.of_call(call.name, given, chain.like.dim(), chain.dim)
    return total and _total(chain, total, call.result_dtype())


def _lasting(teacher: dict[str, Any], is_borrowed: bool) -> dict[str, Any]:
    """For backward. Autograd saves no tensor of inference mode, and FSDP takes back a weight that it has lent."""
    return {
        name: each.clone()
        if isinstance(each, Tensor) and (each.is_inference() or (is_borrowed and name == "linear_weight"))
        else each
        for name, each in teacher.items()
    }


def _total(chain: Chain, total: Total, dtype: torch.dtype) -> Tensor | None:
    if dtype not in FLOATS or widens_to_float64(chain.like.dtype, dtype):
        return None
    student, teacher, trains = chain.logits, chain.teacher, _side(chain).trains
    assert teacher is not None
    if trains:
        stay_exact(student.first.settings.precision, f"{OP} has no 8-bit form")
    # As with the cross entropy, each of many small losses would hold a gradient of the weight until backward.
    is_small = trains and student.rows < student.first.hidden.shape[-1]
    by_token = is_small or len(total.dims) < chain.like.dim()
    is_borrowed = any(term.matmul.has_lost_weight() for term in teacher.terms)
    with torch.set_grad_enabled(trains), student.gathered(), teacher.gathered(), student.arguments() as head:
        with torch.no_grad(), teacher.arguments() as teachers_head:
            trains_head = any(getattr(each, "requires_grad", False) for name, each in head.items() if name != "input")
            repeats = trains and repeats_matmuls(student.first.dtype, by_token, trains_head)
            teachers_head = _lasting(teachers_head, is_borrowed) if repeats else teachers_head
        terms = Terms(chain.form, op_options(head), op_options(teachers_head))
        result = total.of_terms(terms, chain.like.shape, chain.dim, by_token)
    student.watch(result)
    report.fused(PATTERN, OP)
    return result.to(dtype)
