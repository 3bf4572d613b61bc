"""Finding in-place changes. A fused op reads its operands later than the program did, and again in backward."""

from collections.abc import Collection

from torch.fx import Node

from ._dynamo_internals import is_plain_tensor, may_hide_writes, was_written
from ._nodes import COPIES_AND_VIEWS, METADATA, is_fused, operation, value

IN_PLACE = {"mul_", "div_", "tanh_", "add_", "imul", "itruediv", "iadd"}
_QUIET_WRITERS = {"setitem", "embedding", "embedding_bag", "batch_norm", "instance_norm"}


def _memory(*nodes: Node) -> set[int]:
    return {id(value(node).untyped_storage()) for node in nodes if is_plain_tensor(value(node))}


def writer_after(node: Node, tensors: Collection[Node], besides: Collection[Node]) -> Node | None:
    """The first later node that may change one of `tensors`, through any alias."""
    nodes, watched = list(node.graph.nodes), _memory(*tensors)
    written = watched & _memory(*(other for other in nodes if was_written(value(other))))
    for later in nodes[nodes.index(node) + 1 : -1]:
        exposed = watched if may_hide_writes(later) else written
        if exposed and exposed & _memory(*later.all_input_nodes) and later not in besides and not _only_reads(later):
            return later
    return None


def _only_reads(node: Node) -> bool:
    name = operation(node)
    if name is None or name in _QUIET_WRITERS or name.endswith("_") or "out" in node.kwargs:
        return is_fused(node)
    # `x *= 2` and `inplace=True` return what they changed.
    return name in METADATA | COPIES_AND_VIEWS or not _memory(node) & _memory(*node.all_input_nodes)


def read_in_place_results(nodes: Collection[Node]) -> None:
    """After `x.div_(t)`, have later nodes read the call's result. It is the same tensor, but now they form a chain."""
    for node in nodes:
        if node.op == "call_method" and node.target in IN_PLACE:
            changed = node.all_input_nodes[0]
            for user in [user for user in changed.users if user > node]:
                user.replace_input_with(changed, node)
