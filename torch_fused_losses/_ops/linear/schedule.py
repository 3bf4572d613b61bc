"""How the fused head shares its three matmuls between forward and backward.

schedule                forward                             backward
gradients in forward    logits, grad_input, grad_weight     scales the two gradients
saved logits            logits                              grad_input, grad_weight
recomputed logits       logits                              logits again, grad_input, grad_weight
"""

import sys
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_free_unbacked_symbols, statically_known_true

from ..._runtime.runner import runs_kernels
from ..._runtime.sizes import sym_max, sym_min
from ..._runtime.torch_internals import is_exporting
from ..common.loss import Loss
from ..common.spec import Wanted
from .spec import MOST_CHUNKS, REST_BYTES, Head, Sampled, SavedLogits, WeightFactors

# Each chunk reads the weight twice, and reads and writes any gradient of it. It pays for that from this many tokens on,
# without and with that gradient. The plan stretches the second count to three tiles.
_SHORTEST_CHUNK = (256, 342)
_FEWEST_MULTIPLICATIONS = 2**35  # with which a chunk pays for its launches


class Schedule(NamedTuple):
    """With the defaults, backward recomputes the logits."""

    reason: str
    workspace_bytes: int  # what is left for the passes
    in_forward: Wanted = Wanted()  # the gradients that forward computes
    in_factors: bool = False  # but for the weight's last matmul, which backward then scales for free
    most_saved: int = 0  # up to so many tokens, forward saves the logits
    saves_logits: bool = False  # of a shard
    holds_grad_logits: bool = False  # backward makes the gradient of all saved logits once, for both of its matmuls


def choose_schedule(
    head: Head,
    loss: Loss,
    workspace_bytes: int,
    *,
    several_ids: bool = False,
    sampled: Sampled | None = None,
    shard_classes: int | None = None,
) -> Schedule:
    """For a head with `several_ids` a token, with `sampled` negatives, or that is a shard with `shard_classes`.

    Unless it is sharded, it puts no guard on the token count. So one compiled graph serves all counts.
    """
    # The gradient of a sampled head's scale follows from that of its input.
    grad_input = trains(head.input) or (sampled is not None and trains(sampled.scale))
    wanted = Wanted(grad_input, trains(head.linear_weight), trains(head.linear_bias))
    if not any(wanted):
        return Schedule("no operand of the head needs a gradient", workspace_bytes)
    if trains(loss.target) or trains(loss.transform.logit_scale):
        return Schedule("the gradient of a target or of the scale needs the raw logits", workspace_bytes)
    if shard_classes is not None and loss.transform.needs_exact_logits:
        return Schedule("saved logits are rounded, and the transform's slope may jump", workspace_bytes)
    if shard_classes is not None:
        return _for_shard(head.input, loss.target.shape[0], shard_classes, workspace_bytes)
    if reason := _against_gradients_in_forward(head, loss, wanted, workspace_bytes, several_ids):
        return Schedule(
            reason, workspace_bytes, most_saved=0 if sampled else _most_saved(head, loss, wanted, workspace_bytes)
        )
    in_factors = wanted.grad_weight and sampled is None and _has_few_tokens(head, loss, workspace_bytes)
    return Schedule("forward can compute the gradients up to a factor", workspace_bytes, wanted, in_factors)


def trains(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _against_gradients_in_forward(
    head: Head, loss: Loss, wanted: Wanted, workspace_bytes: int, several_ids: bool
) -> str | None:
    if head.input.dtype == torch.float16:
        return "float16 gradients would underflow before backward scales them"
    if loss.ids is None or several_ids:
        return "the logits' gradient is a multiple of the softmax only where a token has one target id"
    if loss.reduction == "none" and (wanted.grad_weight or wanted.grad_bias):
        return "a sum over tokens needs each token's upstream gradient"
    if loss.label_smoothing > 0 and loss.transform.has_slope:
        return "smoothing needs the transform's slope at every class, which forward does not keep"
    (tokens, hidden), itemsize = head.input.shape, head.input.itemsize
    chunk = workspace_bytes // (loss.classes * itemsize) if loss.classes else sys.maxsize
    is_long = chunk >= (3072 if wanted.grad_weight else 1024) // itemsize
    shortest = _SHORTEST_CHUNK[wanted.grad_weight]
    pays = is_long | ((chunk >= shortest) & (chunk * loss.classes * hidden >= _FEWEST_MULTIPLICATIONS))
    if not (statically_known_true(pays) if is_exporting() else pays):  # a guard would narrow an export
        return "the workspace holds too few tokens for a chunk to pay"
    is_coarse = (tokens > MOST_CHUNKS * chunk) & (2 * loss.classes * hidden > workspace_bytes)
    if wanted.grad_weight and itemsize == 2 and statically_known_true(is_coarse):
        return "a 16-bit sum over so many chunks would be too coarse, and a wider one exceeds the workspace"
    return None


def _has_few_tokens(head: Head, loss: Loss, workspace_bytes: int) -> bool:
    """Their exponentials are then smaller than the weight's gradient."""
    (tokens, hidden), (rows, columns) = head.input.shape, WeightFactors.shape(head.input.shape[0], loss.classes)
    are_few = (tokens > 0) & (tokens < hidden) & (rows <= hidden) & (2 * rows * (columns + hidden) <= workspace_bytes)
    return head.input.itemsize == 2 and statically_known_true(are_few) and runs_kernels(head.input)


def _most_saved(head: Head, loss: Loss, wanted: Wanted, workspace_bytes: int) -> int:
    """The fallback saves none, since its temporaries take the whole workspace."""
    if loss.transform.needs_exact_logits or not loss.classes or not runs_kernels(head.linear_weight):
        return 0
    if has_free_unbacked_symbols(head.input.shape):  # a count that depends on data may be zero
        return 0
    hidden, itemsize = head.input.shape[1], head.input.itemsize

    def fitting(extra_bytes: int) -> int:
        """Half of the 256 bytes that each token may take is free."""
        row_bytes = SavedLogits.row_bytes(head.input, loss.classes) + extra_bytes - 128
        return sym_min(workspace_bytes // (loss.classes * itemsize), (workspace_bytes + REST_BYTES) // row_bytes)

    # Backward adds the float32 sums of the input's gradient, and then a copy of the hidden states. The sums cost
    # nothing while they fit the memory that the weight's gradient will take.
    covered = sym_min(fitting(hidden * itemsize), loss.classes * itemsize // 4) if wanted.grad_weight else 0
    return sym_max(fitting(hidden * 4), covered)


def _for_shard(hidden: Tensor, tokens: int, classes: int, workspace_bytes: int) -> Schedule:
    """A shard cannot compute gradients in forward, since they need the other shards' statistics."""
    saved_bytes = tokens * SavedLogits.row_bytes(hidden, classes)
    holds = statically_known_true if is_exporting() else guard_or_false  # an export must serve every token count
    if not holds(saved_bytes <= workspace_bytes):
        return Schedule("the shard's logits exceed the workspace", workspace_bytes)
    # The passes may always use as much as the hidden states take.
    least = sym_max(1, tokens * hidden.shape[1] * hidden.itemsize)
    spare_bytes = sym_max(workspace_bytes - saved_bytes, least)
    columns, _ = SavedLogits.columns(hidden, classes)
    # The logits' gradient lies first beside the logits, and then beside the float32 sums of the input's.
    grad_bytes, sum_bytes = tokens * columns * hidden.itemsize, tokens * hidden.shape[1] * 4
    fits_twice = statically_known_true((grad_bytes <= spare_bytes) & (grad_bytes + sum_bytes <= workspace_bytes))
    return Schedule(
        "the shard's logits fit in the workspace", spare_bytes, saves_logits=True, holds_grad_logits=fits_twice
    )
