"""Softmax and log-softmax at any row length."""

from typing import Any

import torch
from torch import Tensor

from .._ops.softmax.ops import softmax as softmax_op
from .._ops.softmax.ops import softmax_ as softmax_in_place
from .._ops.softmax.spec import InPlaceArgs, Softmax, SoftmaxArgs
from .._runtime.checks import FLOATS, check_integer, check_number, check_tensor
from ._public_ops import public_op

_NARROW = (torch.bfloat16, torch.float16)
_LONGEST_ROW = 2**31 - 2**16  # columns are 32-bit numbers, and a tile may reach past the last


def softmax(
    input: Tensor,
    dim: int = -1,
    *,
    dtype: torch.dtype | None = None,
    scale: float = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    query_offset: int = 0,
) -> Tensor:
    """`softmax(scale * input + bias)` over the allowed keys, which run along `dim`.

    With a mask, a bias, `causal` or a window, a row that has no allowed key gives zeros.

    Args:
        dtype: The result's. As in PyTorch, the input is converted first; widening it costs no copy.
        mask: Boolean, where True keeps a key, or else added like the bias. It broadcasts to the input.
        bias: Broadcasts to the input, and may be learned.
        causal: For `(..., Q, K)` scores: query `q` keeps the keys `k <= q + query_offset`.
        window: Query `q` keeps the keys `k > q + query_offset - window`.
        query_offset: The first query's position among the keys: `K - Q` when decoding.
    """
    options: dict[str, Any] = dict(
        dtype=dtype, scale=scale, mask=mask, bias=bias, causal=causal, window=window, query_offset=query_offset
    )
    return (torch.ops.fused_losses.softmax if torch.compiler.is_compiling() else _softmax)(input, dim, **options)


def log_softmax(input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`, with `dtype` as in `softmax`."""
    return (torch.ops.fused_losses.log_softmax if torch.compiler.is_compiling() else _log_softmax)(
        input, dim, dtype=dtype
    )


def overwrite_with_softmax(input: Tensor, **options: Any) -> None:
    """Over the last dimension of a contiguous input."""
    tensors = input, options.get("mask"), options.get("bias")
    trains = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    if trains or torch.compiler.is_compiling():  # a compiler drops the copy, unless the graph was given this tensor
        input.copy_(softmax(input, dtype=input.dtype, **options))
    else:
        softmax_in_place(InPlaceArgs(input, _checked(input, -1, **options)))


def _check_broadcasts(name: str, tensor: Tensor, input: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, tensor, input, dtypes)
    pairs = zip(tensor.shape[::-1], input.shape[::-1], strict=False)
    if tensor.dim() > input.dim() or not all(size == 1 or size == wanted for size, wanted in pairs):
        raise ValueError(f"{name} must broadcast to the input's shape {tuple(input.shape)}, got {tuple(tensor.shape)}")


def _within_reach(offset: int) -> int:
    """So that adding a position to the likes of `sys.maxsize` cannot overflow."""
    return max(-(2**62), min(offset, 2**62)) if isinstance(offset, int) else offset


def _checked(
    input: Tensor,
    dim: int,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    query_offset: int = 0,
    log: bool = False,
) -> Softmax:
    rank, dim = max(input.dim(), 1), check_integer("dim", dim)
    if not -rank <= dim < rank:
        raise ValueError(f"dim must name one of input's {input.dim()} dimensions, got {dim}")
    dim %= rank
    if input.dim() and isinstance(length := input.shape[dim], int) and length > _LONGEST_ROW:
        raise ValueError(f"a row may have at most {_LONGEST_ROW} elements, got {length}")
    if mask is not None:
        _check_broadcasts("mask", mask, input, (torch.bool, *FLOATS))
    if bias is not None:
        _check_broadcasts("bias", bias, input, FLOATS)
    if not isinstance(causal, (bool, torch.SymBool)):
        raise TypeError(f"causal must be a bool, got {type(causal).__name__}")
    query_offset = check_integer("query_offset", query_offset)
    if window is not None and (window := check_integer("window", window)) < 1:
        raise ValueError(f"window must be at least 1, or None for no window, got {window}")
    lowest = None if window is None else _within_reach(query_offset - window + 1)
    highest = _within_reach(query_offset) if causal else None
    request = Softmax(mask, bias, dim, check_number("scale", scale), lowest, highest, log)
    if request.is_banded and (rank < 2 or dim != rank - 1):
        raise ValueError(
            f"causal and window need (..., queries, keys) scores and dim=-1, got shape {tuple(input.shape)} "
            f"and dim={dim}"
        )
    return request


def _softmax(input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype must be float32, bfloat16, float16, float64 or None, got {dtype}")
    if dtype is not None and isinstance(input, Tensor) and (dtype != torch.float32 or input.dtype not in _NARROW):
        input = input.to(dtype)
    check_tensor("input", input)
    if dtype is None:
        widens = input.is_cuda and input.dtype in _NARROW and torch.is_autocast_enabled("cuda")
        dtype = torch.float32 if widens else input.dtype
    request = _checked(input, dim, **options)
    if input.dim() == 0:
        return softmax_op(SoftmaxArgs(input[None], dtype, request))[0]
    return softmax_op(SoftmaxArgs(input, dtype, request))


def _log_softmax(input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    return _softmax(input, dim, dtype=dtype, log=True)


_SCHEMA = "Tensor input, int dim=-1, *, ScalarType? dtype=None"
public_op(
    "softmax",
    f"({_SCHEMA}, float scale=1.0, Tensor? mask=None, Tensor? bias=None, bool causal=False, SymInt? window=None, "
    "SymInt query_offset=0) -> Tensor",
    _softmax,
)
public_op("log_softmax", f"({_SCHEMA}) -> Tensor", _log_softmax)
