"""A sum of matmuls and biases as one output layer. LoRA's `x @ W.T + s * a @ B.T` is `[x, s * a] @ [W, B].T`.

Like `passes.py`, this runs on tensors for `fuse`, and on proxies for the backends.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .operations import widens_to_float64


class Term(NamedTuple):
    input: Any
    weight: Any
    bias: Any
    factor: float


def may_join(width: int, dtype: torch.dtype, other_width: int, other_dtype: torch.dtype) -> bool:
    """The first matmul sets the dtype, so it must not be an adapter with a dtype of its own."""
    return (width >= other_width or dtype == other_dtype) and not widens_to_float64(dtype, other_dtype)


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return torch.ops.aten.to(tensor, dtype)


def _times(tensor: Any, factor: float) -> Any:
    return tensor if factor == 1 else tensor * factor


def joined_matrices(terms: Sequence[Term], dtype: torch.dtype) -> tuple[Any, Any]:
    """The input and the weight, for two terms or more."""
    inputs = [_cast(_times(term.input, term.factor), dtype) for term in terms]
    return torch.cat(inputs, -1), torch.cat([_cast(term.weight, dtype) for term in terms], 1)


def joined_bias(terms: Sequence[Term], biases: Sequence[Any], dtype: torch.dtype) -> Any:
    """In at least float32, so that a bias that is wider than the matmul is not rounded."""
    wide = torch.promote_types(dtype, torch.float32)
    parts = [_times(_cast(term.bias, wide), term.factor) for term in terms if term.bias is not None]
    parts += [_cast(bias, wide) for bias in biases]
    return sum(parts[1:], parts[0]) if parts else None
