"""How much of a chain to fuse: the output layer too, the part on logits, or nothing."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from .._chains.findings import Obstacle, Outcome
from .._chains.operations import METADATA
from .._deferred.settings import settings_of
from .._runtime.torch_internals import known_number
from ..functional._head import WORKSPACE_BYTES
from ._chain import Chain, on_logits, with_matmul
from ._gains import Request, against_device, against_logits, against_matmul, only_the_matmul_would_gain
from ._hazards import Hazards, changed_by
from ._matmuls import matmul_of
from ._nodes import COPIES_AND_VIEWS, describe, operation, value
from ._operands import Operands, keep_only_size, replace_loss
from ._steps import LogSoftmax, Pick, is_supported

FUSED_HEAD = "fused_losses_head"  # in the `meta` of a node that a fused layer has returned


class Ending(Enum):
    """Who receives a graph's outputs."""

    RETURN = auto()
    BREAK = auto()  # the rest of the function
    REGION = auto()  # the graph around it, as with activation checkpointing


class Context(NamedTuple):
    ending: Ending
    drop_logits: bool
    cuda_graphs: bool
    differentiates_itself: bool
    hazards: Hazards
    workspace_bytes: int = WORKSPACE_BYTES
    always: bool = False  # also rewrite where no gain is expected
    precision: str = "exact"
    only_fused_heads: bool = False


def fuse(chain: Chain, context: Context, op: str, request: Request, call: Callable[[Operands], Any]) -> Outcome | None:
    """Replace the loss by `op`, or by `linear_<op>`, whose call `call` writes."""
    if context.only_fused_heads and not comes_from_fused_head(chain):
        return None
    if obstacle := _against_any_fusion(chain, context):
        return Outcome(obstacle=obstacle)
    whole, partial = with_matmul(chain), on_logits(chain)
    verdict: Obstacle | list[Node]
    if isinstance(whole, Obstacle):
        verdict = whole
    else:
        uses = [use for node in whole.nodes for use in whole.other_uses(node)]
        verdict = verdict_on_matmul(whole, uses, request, context, has_fp8_form=op == "cross_entropy")
    obstacle, returned = (verdict, []) if isinstance(verdict, Obstacle) else (None, verdict)
    if isinstance(whole, Chain) and obstacle is None:
        chain, op = whole, f"linear_{op}"
    elif no_gain := _against_kernels(chain) if context.always else against_logits(partial, context.cuda_graphs):
        return Outcome(obstacle=obstacle if only_the_matmul_would_gain(chain, context.workspace_bytes) else no_gain)
    else:
        chain = partial
    replace_loss(chain, call, context.workspace_bytes)
    drop_chains([chain], returned)
    return Outcome(op, obstacle, bool(returned))


def verdict_on_matmul(
    chain: Chain, uses: list[tuple[Node, Node]], request: Request, context: Context, has_fp8_form: bool = True
) -> Obstacle | list[Node]:
    """Why the output layer must stay, given the other `uses` of its logits. Or else the results that become None."""
    precision = precision_of(chain, context) if has_fp8_form else "exact"
    judged = context.cuda_graphs, context.ending is Ending.REGION, context.workspace_bytes, precision
    no_gain = _against_kernels(chain) if context.always else against_matmul(chain, request, *judged)
    return no_gain or _needs_logits(uses, chain, context) or [node for node, _ in uses]


def _against_kernels(chain: Chain) -> Obstacle | None:
    logits = value(chain.source)
    return None if logits.is_cpu else against_device(logits)


def drop_chains(chains: list[Chain], returned: list[Node]) -> None:
    """Once their losses have been replaced."""
    output = chains[0].logits.graph.output_node()
    for node in returned:
        output.replace_input_with(node, None)  # type: ignore[arg-type]
    picks = {step.node: step for chain in chains for step in chain.steps if isinstance(step, Pick)}
    nodes = [node for chain in chains for node in chain.nodes if node not in picks]
    sizes = [keep_only_size(picks[node]) for node in sorted(picks, reverse=True)]
    erase_unused(output.graph, [*(node for node in returned if node not in picks), *nodes, *sizes])


def _fused_layer(chain: Chain) -> Any:
    """A weak reference to it, or None."""
    matmul = matmul_of(chain.source)
    nodes = *chain.nodes, chain.source, *(matmul.nodes if matmul else ())
    return next((node.meta[FUSED_HEAD] for node in nodes if FUSED_HEAD in node.meta), None)


def comes_from_fused_head(chain: Chain) -> bool:
    return _fused_layer(chain) is not None


def precision_of(chain: Chain, context: Context) -> str:
    """A graph may hold several fused heads, and each has its own."""
    if not context.only_fused_heads:
        return context.precision
    settings = (layer := _fused_layer(chain)) and settings_of(layer())
    return settings.precision if settings else "exact"


def against_own_derivatives(context: Context) -> Obstacle | None:
    obstacle = Obstacle("the graph takes derivatives itself", "Take them outside the compiled function")
    return obstacle if context.differentiates_itself else None


def _against_any_fusion(chain: Chain, context: Context) -> Obstacle | None:
    if obstacle := against_own_derivatives(context):
        return obstacle
    if not all(is_supported(value(node)) for node in (chain.logits, chain.loss)):
        return Obstacle("the logits are a tensor subclass, or under `torch.func`", "Pass plain tensors")
    if change := context.hazards.change_after(chain.loss, chain.loss.all_input_nodes):
        return changed_by(change, "the logits or the targets")
    if known_number(chain.classes) in (None, 0):
        return Obstacle("the number of classes is zero, or depends on data", "Give the logits a fixed width")
    if chain.has(LogSoftmax):
        for step in chain.steps:
            for _, user in chain.other_uses(step.node):
                use = "returned" if user.op == "output" else f"used by {describe(user)}"
                return Obstacle(
                    f"all the log-probs are also {use}",
                    "Take what you need from `token_stats`, which has the entropy, the argmax and several ids a token",
                )
            if isinstance(step, LogSoftmax):
                break
    return None


def _needs_logits(uses: list[tuple[Node, Node]], chain: Chain, context: Context) -> Obstacle | None:
    for _, user in uses:
        if user.op != "output":
            return Obstacle(
                f"the logits are also used by {describe(user)}",
                "Remove that use, or write it as a `logsumexp`, an `argmax`, an entropy or a `gather` of the classes",
            )
    if not uses:
        return None
    if context.ending is Ending.BREAK:
        return Obstacle("the logits are still needed after a graph break", "Remove the break that follows the loss")
    if context.ending is Ending.REGION:
        return Obstacle("the logits leave a checkpointed or nested region", "Return only the loss from it")
    if not value(chain.loss).requires_grad:
        return Obstacle(
            "the logits are returned, and evaluation keeps them", "Compile a function that returns only the loss", False
        )
    if not context.drop_logits:
        return Obstacle(
            "the logits are returned",
            'Compile a function that returns only the loss, or use backend="fused_losses_drop_logits"',
        )
    return None


def erase_unused(graph: Graph, nodes: Iterable[Node]) -> None:
    """Only these nodes, and the views and sizes taken of them: a general pass would take `x.add_(1)` for dead."""
    found = set(nodes)
    for node in graph.nodes:
        if operation(node) in COPIES_AND_VIEWS | METADATA and found.intersection(node.all_input_nodes):
            found.add(node)
    for node in sorted(found, reverse=True):
        if not node.users:
            graph.erase_node(node)
