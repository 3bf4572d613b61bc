"""The backends fuse the patterns that `fuse` does, and several uses of the same logits share their passes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fusing import B, D, Model, T, V, assert_same_outcome, batch, outcome
from patterns import COMPUTED, FUSED, LOSS, SHARING, STATS, flat_loss, ids, z_loss
from rewriting import DROP, KEEP, within_ours
from torch._functorch._aot_autograd.autograd_cache import check_node_safe
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

pytestmark = pytest.mark.usefixtures("any_size")

# A graph cannot hold the first two. In the others, a step that only `fuse` knows ends the chain.
NOT_IN_A_GRAPH = {"inference", "keywords", "repeated ids"}
PATTERNS = {name: entry for name, entry in FUSED.items() if name not in NOT_IN_A_GRAPH}
PATTERNS |= {name: (program, ops) for name, (program, _, ops) in SHARING.items()}


def assert_like_eager(program, compiled, where, dtype=torch.float32, precision=None, rows=slice(None)):
    model, (x, y) = Model().to(where, dtype), (each[rows].clone() for each in batch(where, dtype))
    eager, exact = outcome(program, model, x, y), outcome(program, copy.deepcopy(model).double(), x.double(), y)
    assert_same_outcome(outcome(compiled, model, x, y), eager, exact, precision or dtype)


def ops_of(graphs):
    return [op.removesuffix("_with_stats") for op in graphs.ops()]


@pytest.mark.parametrize("name", PATTERNS)
def test_what_fuses(where, graphs, name):
    program, ops = PATTERNS[name]
    assert_like_eager(program, torch.compile(program, backend=KEEP, fullgraph=True), where)
    assert ops_of(graphs) == ops
    if name in ("all at once", "smoothed", "accuracy", "an adapter"):
        for node in graphs.nodes():
            if node.target is not torch._C._set_grad_enabled:
                check_node_safe(node)  # or every process would compile the whole model anew


@pytest.mark.parametrize("name", COMPUTED)
def test_what_needs_the_logits(graphs, name):
    assert_like_eager(COMPUTED[name], torch.compile(COMPUTED[name], backend=KEEP, fullgraph=True), "cpu")
    assert not {LOSS, STATS} & set(ops_of(graphs))


@pytest.mark.parametrize("name", ["bias", "z-loss", "label smoothing", "an adapter"])
def test_autocast(where, graphs, name):
    program, ops = PATTERNS[name]
    mixed = torch.autocast(where, torch.bfloat16)
    compiled = torch.compile(program, backend=KEEP, fullgraph=True)
    assert_like_eager(mixed(program), mixed(compiled), where, precision=torch.bfloat16)
    assert ops_of(graphs) == ops


@pytest.mark.parametrize("name", ["all at once", "masked", "shifted"])
def test_inductor_compiles_one_graph_for_all_sizes_that_holds_no_logits(where, name):
    program, compiled_graphs = PATTERNS[name][0], torch._dynamo.utils.counters["stats"]
    compiled, before = (
        torch.compile(program, backend=KEEP, fullgraph=True, dynamic=True),
        compiled_graphs["unique_graphs"],
    )
    assert_like_eager(program, compiled, where)
    assert_like_eager(program, compiled, where, rows=(slice(2), slice(4)))
    assert compiled_graphs["unique_graphs"] == before + 1
    with torch.profiler.profile(record_shapes=True) as profile:
        outcome(compiled, Model().to(where), *batch(where))
    around_our_ops = [
        event for event in profile.events() if event.name in ("aten::addmm", "aten::mm") and not within_ours(event)
    ]
    assert around_our_ops and not any(V in shape for event in around_our_ops for shape in event.input_shapes)


@pytest.mark.parametrize(("backend", "op"), [(KEEP, "cross_entropy"), (DROP, STATS)])
def test_logits_that_are_returned_beside_several_uses(backend, op):
    def program(m, x, y):
        logits = m(x)
        return z_loss(lambda _: logits, x, y), logits

    report = tfl.explain(torch.compile(program, backend=backend), Model(), *batch("cpu"))
    assert {finding.op for finding in report.findings} == {op}
    assert report.findings[0].reason == ("the logits are returned" if backend == KEEP else None)


@pytest.mark.parametrize("normalised", [torch.softmax, torch.log_softmax])
def test_probabilities_that_are_returned_are_not_dropped_as_logits_are(graphs, normalised):
    def program(m, x, y):
        logits = m(x)
        returned = normalised(logits, -1)
        return flat_loss(logits, y), returned.argmax(-1), returned.flatten(0, 1)

    assert_like_eager(program, torch.compile(program, backend=DROP, fullgraph=True), "cpu")


def detached_afterwards(m, x, y):
    logits = m(x)
    loss = flat_loss(logits, y)
    return 2 * loss, loss.detach_(), logits.argmax(-1)


def detached_after_a_checkpoint(m, x, y):
    lse = checkpoint(lambda x: m(x).logsumexp(-1), x, use_reentrant=False)
    return 2 * lse, lse.detach_()


def carried(m, x, y):
    """The body is traced with the first carry, which needs no gradient."""
    weight = m.head.weight.detach().clone()
    return scan(lambda total, row: (total + row, F.linear(total, weight).logsumexp(-1)), x.new_zeros(T, D), x)[1]


@pytest.mark.parametrize("program", [detached_afterwards, detached_after_a_checkpoint, carried])
def test_a_use_keeps_a_gradient_that_its_traced_value_does_not_show(graphs, program):
    if program is carried and torch.__version__ < "2.12":
        pytest.skip("PyTorch's own scan loses this gradient, and fails to compile")
    assert_like_eager(program, torch.compile(program, backend=KEEP, fullgraph=True), "cpu")
    assert STATS in ops_of(graphs)


def test_int32_ids_on_some_of_the_tokens(graphs):
    def program(m, x, y):
        logits = m(x)
        return logits[:, 1:].gather(-1, ids(y)[:, 1:].int()), logits.logsumexp(-1)

    assert_like_eager(program, torch.compile(program, backend=KEEP, fullgraph=True), "cpu")
    assert ops_of(graphs) == [STATS]


def test_a_layer_that_is_only_ranked_is_left_alone(graphs):
    assert torch.compile(lambda m, x: m(x).argmax(-1), backend=KEEP)(Model(), batch("cpu")[0]).shape == (B, T)
    assert not graphs.ops()
