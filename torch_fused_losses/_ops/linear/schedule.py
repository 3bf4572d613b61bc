"""How the fused head shares its three matmuls between forward and backward.

schedule                forward                             backward
gradients in forward    logits, grad_input, grad_weight     scales the two gradients
saved logits            logits                              grad_input, grad_weight
recomputed logits       logits                              logits again, grad_input, grad_weight
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ..._runtime.runner import runs_kernels
from ..._runtime.torch_internals import is_exporting
from ..common.loss import Loss
from ..common.spec import Wanted
from .spec import Head, Sampled, SavedLogits, WeightFactors, WeightForm


class Schedule(NamedTuple):
    """With the defaults, backward recomputes the logits."""

    reason: str
    workspace_bytes: int  # what is left for the passes
    in_forward: Wanted = Wanted()  # the gradients that forward computes
    weight_form: WeightForm = "narrow"
    saves_logits: bool = False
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

    Unless it is sharded, the token count plays no part in the choice, so one compiled graph serves all counts.
    """
    # The gradient of a sampled head's scale follows from that of its input.
    grad_input = _trains(head.input) or (sampled is not None and _trains(sampled.scale))
    wanted = Wanted(grad_input, _trains(head.linear_weight), _trains(head.linear_bias))
    if not any(wanted):
        return Schedule("no operand of the head needs a gradient", workspace_bytes)
    if _trains(loss.target) or _trains(loss.transform.logit_scale):
        return Schedule("the gradient of a target or of the scale needs the raw logits", workspace_bytes)
    if shard_classes is not None and loss.transform.needs_exact_logits:
        return Schedule("saved logits are rounded, and the transform's slope may jump", workspace_bytes)
    if shard_classes is not None:
        return _for_shard(head.input, loss.target.shape[0], shard_classes, workspace_bytes)
    if reason := _against_gradients_in_forward(head, loss, wanted, workspace_bytes, several_ids):
        return Schedule(reason, workspace_bytes)
    form = _weight_form(head, loss, workspace_bytes) if wanted.grad_weight and sampled is None else "narrow"
    return Schedule("forward can compute the gradients up to a factor", workspace_bytes, wanted, form)


def _trains(tensor: Tensor | None) -> bool:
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
    # Each chunk reads the weight twice, and reads and writes its gradient: short chunks would wait for memory.
    shortest_chunk = (3072 if wanted.grad_weight else 1024) // head.input.itemsize
    fits = workspace_bytes >= shortest_chunk * loss.classes * head.input.itemsize
    if not (statically_known_true(fits) if is_exporting() else fits):  # a guard would narrow an export
        return "the workspace holds too few tokens for a chunk to pay"
    return None


def _weight_form(head: Head, loss: Loss, workspace_bytes: int) -> WeightForm:
    """It puts no guard on the token count, so a graph for all counts has the narrow form."""
    (tokens, hidden), classes = head.input.shape, head.linear_weight.shape[0]
    if head.input.itemsize != 2:
        return "narrow"
    rows, columns = WeightFactors.shape(tokens, loss.classes)
    are_few = (tokens > 0) & (rows <= hidden) & (2 * rows * columns <= workspace_bytes)
    if statically_known_true(are_few) and runs_kernels(head.input):
        return "factors"
    # A wide sum costs backward a second weight's size, which forward's buffers, gone by then, must cover.
    is_covered = 2 * classes * hidden <= workspace_bytes + 8 * tokens * hidden
    return "wide" if statically_known_true((2 * tokens * classes > workspace_bytes) & is_covered) else "narrow"


def _for_shard(hidden: Tensor, tokens: int, classes: int, workspace_bytes: int) -> Schedule:
    """A shard cannot compute gradients in forward, since they need the other shards' statistics."""
    saved_bytes = tokens * SavedLogits.row_bytes(hidden, classes)
    holds = statically_known_true if is_exporting() else guard_or_false  # an export must serve every token count
    if not holds(saved_bytes <= workspace_bytes):
        return Schedule("the shard's logits exceed the workspace", workspace_bytes)
    # The passes may always use as much as the hidden states take.
    least = torch.sym_max(1, tokens * hidden.shape[1] * hidden.itemsize)
    spare_bytes = torch.sym_max(workspace_bytes - saved_bytes, least)
    columns, _ = SavedLogits.columns(classes)
    fits_twice = statically_known_true(tokens * columns * hidden.itemsize <= spare_bytes)
    return Schedule(
        "the shard's logits fit in the workspace", spare_bytes, saves_logits=True, holds_grad_logits=fits_twice
    )
