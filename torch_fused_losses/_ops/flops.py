"""What `FlopCounterMode` counts for the ops that multiply matrices: the products of the unfused program.

So a model's count, and the utilisation worked out from it, stay the same when its loss is fused. Logits that backward
computes again are not counted, and ignored tokens are, since only the device knows how many there are.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from .._runtime.op import Op
from .linear import ops as linear_cross_entropy
from .linear.token_stats_ops import linear_token_stats
from .ranking import sampled_ops as sampled
from .vocab_parallel.ops import linear_shard_stats


def _register(op: Op, flops: Callable[[dict[str, Any]], int]) -> None:
    """`flops` takes the op's arguments by name, with a shape for each tensor."""
    register_flop_formula(op.packet)(lambda *args, out_shape: flops(dict(zip(op.names, args, strict=True))))


def _products(call: dict[str, Any], count: int) -> int:
    """Each has a multiplication and an addition for every token, hidden feature and class."""
    (tokens, hidden), (classes, _) = call["input"], call["linear_weight"]
    return count * 2 * tokens * hidden * classes


# A gradient that forward takes on is counted there, even if it leaves the product to `_multiply_factors`.
_register(linear_cross_entropy.linear_cross_entropy, lambda call: _products(call, 1 + sum(call["early"][:2])))
_register(linear_token_stats, lambda call: _products(call, 1 + call["early"]))
_register(linear_shard_stats, lambda call: _products(call, 1))
_register(sampled.sampled_softmax, lambda call: _products(call, 1 + sum(call["wanted"][:2])))
for _backward in (linear_cross_entropy.backward, sampled.backward):
    _register(_backward, lambda call: _products(call, sum(call["wanted"][:2])))
