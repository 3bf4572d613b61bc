"""`F.embedding_bag`, which `nn.EmbeddingBag` calls too."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from .._chains.findings import Obstacle, Outcome
from .._ops.embedding_bag.spec import MOST_LOOKUPS
from .._runtime.torch_internals import known_number
from ._dynamo_internals import is_plain_tensor
from ._fusion import Context, against_own_derivatives
from ._gains import against_bag
from ._hazards import changed_by
from ._nodes import arguments, value

_DEFAULTS = dict(
    offsets=None,
    max_norm=None,
    norm_type=2,
    scale_grad_by_freq=False,
    mode="mean",
    sparse=False,
    per_sample_weights=None,
    include_last_offset=False,
    padding_idx=None,
)


def bag_arguments(node: Node) -> dict[str, Any] | None:
    return arguments(node, " ".join(["input", "weight", *_DEFAULTS]), **_DEFAULTS)


def embedding_bag(node: Node, context: Context) -> Outcome | None:
    given = bag_arguments(node)
    if node.target is not F.embedding_bag or given is None:
        return None
    traced = {name: value(argument) for name, argument in given.items()}
    no_gain = None if context.always else against_bag(traced["weight"])
    if obstacle := against_own_derivatives(context) or _against(**traced) or no_gain:
        return Outcome(obstacle=obstacle)
    # Our backward does not save the same tensors as PyTorch's.
    if change := context.hazards.change_after(node, node.all_input_nodes):
        return Outcome(obstacle=changed_by(change, "the table or the lookups"))
    node.target, node.args = torch.ops.fused_losses.embedding_bag, (given["input"], given["weight"])
    node.kwargs = {name: given[name] for name, default in _DEFAULTS.items() if given[name] != default}
    return Outcome("embedding_bag")


def _against(
    input: Any,
    weight: Any,
    offsets: Any,
    per_sample_weights: Any,
    sparse: bool,
    max_norm: Any,
    norm_type: Any,
    **options: Any,
) -> Obstacle | None:
    tensors = [tensor for tensor in (input, weight, offsets, per_sample_weights) if tensor is not None]
    if not all(map(is_plain_tensor, tensors)):
        reason = "an argument is nested, another tensor subclass, or under `torch.func`"
        return Obstacle(reason, "Pass plain tensors, or call `embedding_bag` yourself for jagged ones")
    if sparse and weight.requires_grad:
        return Obstacle("a sparse gradient cannot be compiled", "Use `nn.EmbeddingBag.fuse_optimizer`")
    if any(isinstance(option, torch.Tensor) for option in (sparse, *options.values())):
        return Obstacle("an option is a tensor or a NumPy number", "Pass a Python number")
    has_a_norm = max_norm is None or ((known_number(max_norm) or 0) > 0 and (known_number(norm_type) or 0) > 0)
    if input.is_floating_point() or not has_a_norm or (known_number(input.numel()) or 0) > MOST_LOOKUPS:
        return Obstacle("`embedding_bag` would refuse its arguments", "Call it yourself to see why")
    return None
