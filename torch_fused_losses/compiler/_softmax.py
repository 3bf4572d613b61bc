"""A `softmax` or `log_softmax` that Inductor has nothing to fuse with."""

import torch
import torch.nn.functional as F
from torch.fx import Node

from .._chains.findings import Obstacle, Outcome
from .._chains.operations import METADATA, RESHAPES
from ._fusion import Context, Ending, against_own_derivatives
from ._gains import against_softmax
from ._hazards import changed_by
from ._nodes import arguments, describe, operation, value
from ._steps import is_supported

_MATMULS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_ENDS = ("placeholder", "output")


def softmax(node: Node, context: Context) -> Outcome | None:
    name = operation(node)
    is_functional = node.target in (F.softmax, F.log_softmax)
    defaults = {"_stacklevel": 3, "dtype": None} if is_functional else {"dtype": None}
    given = arguments(node, " ".join(["input dim", *defaults]), **defaults)
    if given is None or type(given["dim"]) is not int or not is_supported(value(given["input"])):
        return None
    if obstacle := _against_neighbours(node, given["input"], context):
        return None if name == "log_softmax" else Outcome(obstacle=obstacle)  # it may be part of a loss
    if change := context.hazards.change_after(node, [node, given["input"]]):
        return Outcome(obstacle=changed_by(change, "the scores or the result"))
    scores, result = value(given["input"]), value(node)
    no_gain = None if context.always else against_softmax(scores, result, given["dim"], context.cuda_graphs)
    if obstacle := against_own_derivatives(context) or no_gain:
        return Outcome(obstacle=obstacle)
    node.op, node.target = "call_function", getattr(torch.ops.fused_losses, str(name))
    node.args, node.kwargs = (given["input"], given["dim"]), {"dtype": result.dtype}
    return Outcome(name)


def _uses(node: Node) -> list[Node]:
    """Through any reshapes."""
    users = [user for user in node.users if operation(user) not in METADATA]
    return [use for user in users for use in (_uses(user) if operation(user) in RESHAPES else [user])]


def _against_neighbours(node: Node, source: Node, context: Context) -> Obstacle | None:
    """Our kernels read and write memory. Inductor has to as well only beside a matmul or an end of the graph."""
    while operation(source) in RESHAPES:
        source = source.all_input_nodes[0]
    uses = _uses(node)
    is_between_matmuls = operation(source) in _MATMULS and any(operation(use) in _MATMULS for use in uses)
    ends = () if context.ending is Ending.REGION else _ENDS
    fusable = [other for other in (source, *uses) if other.op not in ends and operation(other) not in _MATMULS]
    fusable += [use for use in _uses(source) if use is not node and use.op != "output"]
    if is_between_matmuls:
        reason = "Inductor may make fused attention of it and its two products"
    elif fusable:
        other = "the code around its region" if fusable[0].op in _ENDS else describe(fusable[0])
        reason = f"Inductor can share its passes with {other}"
    else:
        return None
    return Obstacle(reason, "To fuse a scale, a mask or a bias into our kernel, call `softmax` yourself", costly=False)
