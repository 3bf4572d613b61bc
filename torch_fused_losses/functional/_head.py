"""Checking the output layer that the linear functions take."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.linear.spec import Head
from .._ops.vocab_parallel.sequence_parallel import TokenShards
from .._ops.vocab_parallel.shards import Shard
from .._runtime.checks import check_integer, check_tensor

WORKSPACE_BYTES = 2**30
TEACHER_NAMES = "teacher_input", "teacher_weight", "teacher_bias"
_LAYOUT_CHANGES = "View", "Reshape", "UnsafeView", "Transpose", "Permute", "Slice", "Clone", "ToCopy"


def _is_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    return (
        torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    )


def _autocast(tensor: Tensor) -> Tensor:
    # The op cannot register an autocast rule, which would fix one dtype for good.
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if _is_autocast(tensor) else tensor


def in_one_dtype(**operands: Tensor | None) -> list[Any]:
    """A matmul's operands, cast as autocast asks. They must then have the first one's dtype."""
    cast: list[Any] = [None if tensor is None else _autocast(tensor) for tensor in operands.values()]
    first, dtype = next(iter(operands)), cast[0].dtype
    for name, tensor in zip(operands, cast, strict=True):
        if tensor is not None and tensor.dtype != dtype:
            raise TypeError(f"{name} is {tensor.dtype} and {first} is {dtype}; cast one, or use torch.autocast")
    return cast


@torch.compiler.assume_constant_result  # Dynamo cannot always read a class's module
def _is_from_torchao(kind: type) -> bool:
    return kind.__module__.startswith("torchao.")


def dequantized(weight: Any) -> Any:
    """The plain tensor that a weight quantized by torchao stands for. Any other weight is returned as it is."""
    if not _is_from_torchao(type(weight)):
        return weight
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("a quantized linear_weight gets no gradient here: freeze it, or train a plain weight")
    values = weight.get_original_weight() if type(weight).__name__ == "NF4Tensor" else weight.dequantize()
    # AWQ and SmoothQuant scale each hidden feature first, which is the same as scaling the weight's columns.
    factors = getattr(weight, "act_pre_scale", None)
    return values if factors is None else (values * factors).to(values.dtype)


def checked_head(input: Tensor, weight: Tensor, bias: Tensor | None, names: Sequence[str] = Head._fields) -> Head:
    """Cast as autocast asks, with the input as (N, D). Errors call the three by their `names`."""
    input_name, weight_name, bias_name = names
    check_tensor(input_name, input)
    check_tensor(weight_name, weight, input)
    if input.dim() == 0:
        raise ValueError(f"{input_name} must have a hidden dimension, got a 0-d tensor")
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        hint = "; pass its transpose" if weight.dim() == 2 and weight.shape[0] == input.shape[-1] else ""
        raise ValueError(
            f"{weight_name} must have shape (classes, {input.shape[-1]}) for {input_name} {tuple(input.shape)}, "
            f"got {tuple(weight.shape)}{hint}"
        )
    if bias is not None:
        check_tensor(bias_name, bias, input)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"{bias_name} must have shape ({weight.shape[0]},), got {tuple(bias.shape)}")
    if bias is not None and input.itemsize == 2 and bias.dtype == torch.float32 and not _is_autocast(bias):
        input, weight = in_one_dtype(**{input_name: input, weight_name: weight})
        head = Head(input, weight, bias)  # the kernels add it in float32 anyway
    else:
        head = Head(*in_one_dtype(**{input_name: input, weight_name: weight, bias_name: bias}))
    if input.dim() != 2:
        head = head._replace(input=head.input.reshape(math.prod(input.shape[:-1]), input.shape[-1]))
    return head


def checked_workspace(workspace_bytes: int) -> int:
    if (workspace_bytes := check_integer("workspace_bytes", workspace_bytes)) <= 0:
        raise ValueError(f"workspace_bytes must be positive, got {workspace_bytes}")
    return workspace_bytes


def _refuse_copy_to_region(input: Tensor) -> None:
    """Megatron's identity, whose backward sums over the ranks. A sharded head does too, and twice is too much."""
    node = input.grad_fn
    while node is not None and node.name().startswith(_LAYOUT_CHANGES):
        node = node.next_functions[0][0]
    if node is not None and re.search("CopyTo(Model|Tensor)ParallelRegion", node.name()):
        raise ValueError(
            "input comes from a copy to the tensor-parallel region, but the sharded head sums its gradient over the "
            "ranks itself: pass the hidden states from before that copy"
        )


def take_tokens(
    options: dict[str, Any], input: Tensor, shard: Shard | None
) -> tuple[tuple[int, ...], TokenShards | None]:
    """Remove the options of sequence parallelism. Returns the shape of all ranks' tokens, and how they are sharded."""
    dim, length = options.pop("sequence_dim", None), options.pop("sequence_length", None)
    shape = tuple(input.shape[:-1])
    if shard is not None and shard.ranks > 1:
        _refuse_copy_to_region(input)
    if dim is None and length is None:
        return shape, None
    if dim is None or length is None or shard is None:
        raise ValueError("sequence_dim, sequence_length and group_name must be given together")
    if not 0 <= dim < len(shape):
        raise ValueError(f"sequence_dim must name one of input's {len(shape)} token dimensions, got {dim}")
    row_shape = (*shape[:dim], length, *shape[dim + 1 :])
    tokens = TokenShards.along(dim, row_shape, shape[dim])
    longest = tokens.longest(shard)
    if shape[dim] != (mine := max(0, min(longest, length - shard.rank * longest))):
        raise ValueError(f"rank {shard.rank} must hold {mine} of the sequence's {length} tokens, got {shape[dim]}")
    return row_shape, tokens
