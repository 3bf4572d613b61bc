"""Rewriting all the uses of one output layer together, so that they share their passes as they do under `fuse`.

A divergence ties two output layers together, and the uses of both are then rewritten or left alone as one group.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.proxy import GraphAppendingTracer

from .._chains.divergence import OP, Terms
from .._chains.findings import Obstacle, Outcome
from .._chains.forms import Form, Kind
from .._chains.operations import METADATA
from .._chains.passes import Found, Need, Rows, is_cheap_on_all_tokens, logit_sums
from .._chains.uses import LOSSES, gathered, reduction_of
from .._ops.common.dtypes import statistics_dtype
from .._ops.common.loss import NO_ID
from .._runtime.torch_internals import known_number
from ._chain import Chain, other_uses
from ._divergence import Divergence, divergence_of
from ._dynamo_internals import changes_gradient_mode, switches_autocast
from ._fusion import (
    Context,
    against_own_derivatives,
    comes_from_fused_head,
    drop_chains,
    erase_unused,
    precision_of,
    verdict_on_matmul,
)
from ._gains import Request
from ._nodes import COPIES_AND_VIEWS, between, operation, value
from ._operands import Operands, aten, hand_over, size_of, writing_in_place_of
from ._uses import ENDS, Use, use_of

# What programs do to their labels. None of it is random, so it may run earlier than it was written.
_MOVABLE = COPIES_AND_VIEWS | METADATA | {"pad", "roll", "clamp", "where", "masked_fill", "long", "eq", "ne", "ge"}
_STATISTICS = ("log_prob", "lse", "entropy", "argmax")


class _Ops:
    """Writes the calls of the fused ops for one use, on its own tokens or on all."""

    awaits_ids = False  # a graph shows the ids beforehand

    def __init__(self, use: Use, operands: Operands, on_all_tokens: bool, context: Context) -> None:
        self.classes, self.has_cap = int(use.chain.classes), "softcap" in operands.options
        self.is_differentiable, self.called = use.is_differentiable, list[str]()
        self._dtype = statistics_dtype(value(use.chain.source))
        self._head = operands.as_head(use.is_differentiable, on_all_tokens)
        self._head["workspace_bytes"] = context.workspace_bytes
        self._precision = precision_of(use.chain, context) if use.is_differentiable else "exact"

    def _call(self, op: str, ids: Any, **options: Any) -> Any:
        head = dict(self._head)
        self.called.append(op.removesuffix("_with_stats"))
        return getattr(torch.ops.fused_losses, op)(head.pop("input"), head.pop("linear_weight"), ids, **head, **options)

    def filled(self, id: int, *per_row: int) -> Any:
        rows = self._head["input"]
        return aten.new_full(rows, (aten.sym_size.int(rows, 0), *per_row), id, dtype=torch.int64)

    def loss(self, target: Any, extras: dict[str, bool] | None, **options: Any) -> tuple[Any, dict[str, Any]]:
        options |= {} if self._precision == "exact" else {"precision": self._precision}
        if extras is None:
            return self._call("linear_cross_entropy", target, **options), {}
        results = self._call("linear_cross_entropy_with_stats", target, **extras, **options)
        return results[0], _by_name(results, 1, extras)

    def stats(self, index: Any, extras: dict[str, bool], ids_per_row: int) -> dict[str, Any]:
        return _by_name(self._call("linear_token_stats", index, **extras, ignore_index=NO_ID), 0, extras)

    def logit_sums(self) -> Any:
        head = self._head
        scale = head.get("logit_scale_tensor", head.get("logit_scale", 1.0))
        return logit_sums(
            head["input"], head["linear_weight"], head.get("linear_bias"), scale, self.classes, self._dtype
        )


def _by_name(results: Any, first: int, extras: dict[str, bool]) -> dict[str, Any]:
    names = enumerate(_STATISTICS, first)
    return {name: results[place] for place, name in names if extras.get(name, name in ("log_prob", "lse"))}


def _write(use: Use, operands: Operands, rows: Rows) -> Any:
    """The use's result, with its tokens flat."""
    given = use.given
    if use.name in LOSSES:
        return rows.loss(
            torch.flatten(operands.proxy(given["target"])),
            weight=operands.proxy(given["weight"]),
            ignore_index=int(value(given["ignore_index"])),
            reduction=given["reduction"],
            label_smoothing=float(value(given["label_smoothing"])),
        )
    if use.name == "gather":
        ids = int(value(given["index"]).shape[use.chain.dim])
        index = torch.movedim(aten.to(operands.proxy(given["index"]), torch.int64), use.chain.dim, -1)
        values = gathered(rows, use.form, torch.reshape(index, (-1, ids)), ids)
        return aten.contiguous(torch.movedim(aten.reshape_as(values, index), -1, use.chain.dim))
    reduction = reduction_of(use.name, use.form)
    assert reduction is not None
    return reduction.compute(rows)


def _shaped(result: Any, use: Use, operands: Operands) -> Any:
    """A copy, since other uses read the same statistics."""
    if use.name in LOSSES and use.given["reduction"] == "none":
        result = aten.reshape_as(result, operands.proxy(use.given["target"]))
    elif not use.has_ids:
        logits, sizes = operands.proxy(use.chain.logits), enumerate(value(use.chain.logits).shape)
        shape = [1 if dim == use.chain.dim else size_of(logits, dim, size) for dim, size in sizes]
        result = torch.reshape(
            result, [size for dim, size in enumerate(shape) if dim != use.chain.dim or use.given["keepdim"]]
        )
    return torch.clone(aten.to(result, value(use.node).dtype))


def _move_before(use: Use, first: Node) -> None:
    """If nothing stands in the way. The ids are then there for the first pass."""
    late, passed = {use.node}, [first, *between(first, use.node)]
    for node in reversed(passed):
        if not late.isdisjoint(node.users):
            late.add(node)
    own = {node for chain in use.chains for node in chain.nodes}
    are_movable = all(node is use.node or node in own or operation(node) in _MOVABLE for node in late)
    is_clear = not any(map(use.chain.hazards.has_effect, passed)) and not any(map(switches_autocast, passed))
    if are_movable and is_clear and not any(changes_gradient_mode([node]) for node in passed):
        for node in sorted(late):
            first.prepend(node)


class _Sharing(NamedTuple):
    """Uses whose passes cover the same rows."""

    uses: list[Use]
    on_all_tokens: bool
    found: Found


def _sharings(uses: list[Use]) -> Iterator[_Sharing]:
    while uses:
        first = uses[0].chain
        alike = [use for use in uses if use.chain.has_same_logits(first)]
        are_on_one_selection = all(use.chain.selection == first.selection for use in alike)
        needs = [need for use in alike for need in use.needs]
        is_cheap = all(is_cheap_on_all_tokens(needs, *_read_and_made(use)) for use in alike)
        if not is_cheap:
            alike = [use for use in alike if use.chain.selection == first.selection]
        yield _Sharing(alike, is_cheap and not are_on_one_selection, Found())
        uses = [use for use in uses if use not in alike]


def _read_and_made(use: Use) -> tuple[int, int]:
    """How many logits. A count that depends on data may be small."""
    read, made = (known_number(value(node).numel()) for node in (use.chain.logits, use.chain.source))
    return read or 0, made or 1


def _write_divergence(use: Divergence, tracer: GraphAppendingTracer, workspace_bytes: int) -> Any:
    with writing_in_place_of(use.chain, tracer) as student, writing_in_place_of(use.teacher, tracer) as teacher:
        terms = Terms(use.form, student.as_head(use.is_differentiable), teacher.as_head(False))
        options: dict[str, Any] = {"workspace_bytes": workspace_bytes}
        if use.token_weights is not None:
            weights, wide = torch.flatten(student.proxy(use.token_weights)), statistics_dtype(value(use.chain.source))
            options |= {"mask": torch.ne(weights, 0), "sample_weight": aten.to(weights, wide)}
        logits, sizes = student.proxy(use.chain.logits), enumerate(value(use.chain.logits).shape)
        is_asked = range(value(use.chain.logits).dim()) if use.is_by_token else use.total.averaged
        shape = [size_of(logits, dim, size) if dim in is_asked else None for dim, size in sizes]
        return aten.to(
            use.total.of_terms(terms, shape, use.chain.dim, use.is_by_token, **options), value(use.node).dtype
        )


def _replace(uses: list[Use | Divergence], context: Context) -> Iterator[tuple[Use | Divergence, str]]:
    results, tracer = list[tuple[Use | Divergence, Node]](), GraphAppendingTracer(uses[0].node.graph)
    for sharing in _sharings([use for use in uses if isinstance(use, Use)]):
        with_ids = next((use for use in sharing.uses if use.has_ids), sharing.uses[0])
        if with_ids is not sharing.uses[0]:
            _move_before(with_ids, sharing.uses[0].node)
        expected: set[Need] = {need for use in sharing.uses for need in use.needs}
        op = ""
        for use in sorted(sharing.uses, key=lambda use: use.node):
            with writing_in_place_of(use.chain, tracer) as operands:
                ops = _Ops(use, operands, sharing.on_all_tokens, context)
                tokens = operands.token_numbers() if sharing.on_all_tokens and use.chain.selection else None
                result = _shaped(_write(use, operands, Rows(ops, sharing.found, expected, tokens)), use, operands)
            results.append((use, result.node))
            op = ops.called[0] if ops.called else op  # or the pass of an earlier use serves it
            yield use, op
    for divergence in _divergences(uses):
        results.append((divergence, _write_divergence(divergence, tracer, context.workspace_bytes).node))
        yield divergence, OP
    for replaced, result in results:  # only now, since one use's result may be an operand of another
        hand_over(replaced.node, result)
    erase_unused(tracer.graph, [node for divergence in _divergences(uses) for node in divergence.passed])


def _divergences(uses: list[Use | Divergence]) -> list[Divergence]:
    return [use for use in uses if isinstance(use, Divergence)]


def _is_a_loss(use: Use | Divergence) -> bool:
    """A layer whose results are only picked or ranked need not be an output layer."""
    if isinstance(use, Divergence):
        return True
    return use.name in ("cross_entropy", "logsumexp") or (not use.form.is_logits and use.name != "argmax")


def _is_for_a_single_rule(uses: list[Use | Divergence]) -> bool:
    """Those rules can also fuse a loss on logits that stay."""
    use, *others = uses
    if isinstance(use, Divergence):
        return False
    has_rule = use.name in LOSSES or (use.name == "gather" and use.form == Form(Kind.LOG_PROBS))
    return not others and has_rule and use.chain.is_simple


def _teachers_itemsize(divergence: Divergence) -> int:
    """Its logits count towards the gain only if the op takes no more matmuls than the program, and copies no weight."""
    matmul = divergence.teacher.matmul
    assert matmul is not None
    return 0 if divergence.repeats_matmuls or matmul.adapters else matmul.dtype.itemsize


def _request(uses: list[Use | Divergence]) -> tuple[Use | Divergence, Request]:
    lead = max(uses, key=lambda use: (use.is_differentiable, isinstance(use, Divergence) or use.name in LOSSES))
    ids: Tensor = torch.empty(0, dtype=torch.int64, device="meta")
    if isinstance(lead, Divergence) or _divergences(uses):
        itemsize = _teachers_itemsize(lead) if isinstance(lead, Divergence) and len(uses) == 1 else 0
        trained = [use for use in uses if use.is_differentiable]
        sets = len(_divergences(trained)) + any(isinstance(use, Use) for use in trained)
        return lead, Request(ids, "none", has_divergence=True, gradient_sets=sets, teacher_itemsize=itemsize)
    if lead.name in LOSSES and sum(use.is_differentiable for use in uses) <= 1:
        return lead, Request(ids, lead.given["reduction"], float(value(lead.given["label_smoothing"])))
    return lead, Request(ids, "none", several_ids=True)


def _read(node: Node, context: Context) -> Use | Divergence | None:
    if divergence := divergence_of(node, context.hazards):
        return (
            divergence if not context.only_fused_heads or all(map(comes_from_fused_head, divergence.chains)) else None
        )
    return use_of(node, context.hazards) if operation(node) in ENDS else None


def _groups(graph: Graph, context: Context) -> list[list[Node]]:
    """The nodes that are uses, by output layer."""
    groups: dict[frozenset[Node], list[Node]] = {}
    for node in graph.nodes:
        if use := _read(node, context):
            own = frozenset(chain.matmul.nodes[-1] for chain in use.chains if chain.matmul)
            joined = [layers for layers in groups if layers & own]
            earlier = [each for layers in joined for each in groups.pop(layers)]
            groups[own.union(*joined)] = [*sorted(earlier), node]
    return sorted(groups.values())


def fuse_together(graph: Graph, context: Context) -> Iterator[tuple[Use | Divergence, Outcome]]:
    """An outcome without an op leaves its use to the single rules."""
    if against_own_derivatives(context):
        return
    for ends in _groups(graph, context):
        # Read anew, since an earlier group's result may be an operand here.
        uses = [use for node in ends if (use := _read(node, context))]
        if not uses or _is_for_a_single_rule(uses):
            continue
        if comes_from_fused_head(uses[0].chain) if context.only_fused_heads else any(map(_is_a_loss, uses)):
            yield from _fuse_group(uses, context)


def _against_returned_probabilities(chains: list[Chain], edges: set[tuple[Node, Node]]) -> Obstacle | None:
    """A backend may drop returned logits, but not what a softmax has made of them."""
    normalised = {step.node for chain in chains for step in chain.steps if step not in chain.logit_steps}
    if any(user.op == "output" for node in normalised for _, user in other_uses(node, edges)):
        return Obstacle("all the probabilities or log-probs are also returned", "Return only statistics of them")
    return None


def _fuse_group(uses: list[Use | Divergence], context: Context) -> Iterator[tuple[Use | Divergence, Outcome]]:
    chains = [chain for use in uses for chain in use.chains]
    edges = {edge for chain in chains for edge in chain.edges}
    nodes = dict.fromkeys(node for chain in chains for node in chain.nodes)
    others = [other for node in nodes for other in other_uses(node, edges)]
    lead, request = _request(uses)
    verdict = verdict_on_matmul(lead.chain, others, request, context)
    if not isinstance(verdict, Obstacle):
        verdict = _against_returned_probabilities(chains, edges) or verdict
    if isinstance(verdict, Obstacle):
        yield from ((use, Outcome(obstacle=verdict)) for use in uses)
        return
    replaced = list(_replace(uses, context))
    drop_chains(chains, verdict)
    yield from ((use, Outcome(op, None, bool(verdict))) for use, op in replaced)
