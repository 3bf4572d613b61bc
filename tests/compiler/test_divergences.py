"""A `kl_div` of two output layers in a graph: under our backends, and of fused models under any."""

import copy

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from fusing import V, batch, findings, outcome, text
from kl_patterns import (
    COMPUTED,
    FUSED,
    KL,
    Models,
    assert_right_or_loud_after_an_update,
    compare,
    kl,
    language_models,
    language_outcome,
    language_step,
    long_batch,
    mixed,
    on_logits,
    update,
)
from patterns import LOSS, REAL, flat_loss
from rewriting import DROP, KEEP, Noting, within_ours
from torch._functorch._aot_autograd.autograd_cache import check_node_safe

import torch_fused_losses as tfl

pytestmark = pytest.mark.filterwarnings(
    "ignore:reduction. 'mean'", "ignore:size_average and reduce", "error:this fused model"
)


def ops_of(graphs):
    return [op.removesuffix("_with_stats") for op in graphs.ops() if not op.startswith("_")]


def options_of(graphs):
    (call,) = (node for node in graphs.nodes() if node.target is torch.ops.fused_losses.linear_divergence)
    return call.kwargs


def assert_like_eager(program, where="cpu", **options):
    compare(program, where, fused=None, run=torch.compile(program, backend=KEEP, fullgraph=True), **options)


@pytest.mark.parametrize("name", FUSED)
def test_what_fuses(where, graphs, any_size, name):
    if name == "inference mode" and torch.__version__ < "2.12":
        pytest.skip("PyTorch cannot compile this program unfused either, and its failure leaves inference mode on")
    program, ops = FUSED[name]
    assert_like_eager(program, where)
    assert ops_of(graphs) == ops
    assert not any(node.target is F.kl_div for node in graphs.nodes())
    if name in ("masked mean", "by sequence", "adapters"):
        for node in graphs.nodes():
            if node.target is not torch._C._set_grad_enabled:
                check_node_safe(node)  # or every process would compile the whole model anew


@pytest.mark.parametrize("name", COMPUTED)
def test_what_needs_the_logits(graphs, any_size, name):
    assert_like_eager(COMPUTED[name])
    assert KL not in ops_of(graphs)


@pytest.mark.parametrize(("student", "teacher"), [(True, True), (True, False), (False, True)])
def test_autocast_in_the_graph(where, graphs, any_size, student, teacher):
    assert_like_eager(mixed(student, teacher), where, precision=torch.bfloat16)
    assert ops_of(graphs) == [KL]


def test_autocast_around_the_graph(where, graphs, any_size):
    program, autocast = FUSED["no_grad"][0], torch.autocast(where, torch.bfloat16)
    compiled = torch.compile(program, backend=KEEP, fullgraph=True)
    compare(autocast(program), where, precision=torch.bfloat16, fused=None, run=autocast(compiled))
    assert ops_of(graphs) == [KL]


def scaled_later(by_token, y):
    weights = y.float()
    weighted = by_token * weights
    weights.add_(1)
    return weighted.detach().sum()


@pytest.mark.parametrize(
    ("ending", "is_reduced"),
    [
        (lambda by_token, y: by_token.mean(), True),
        (lambda by_token, y: ((y % 3 - 1.0).flatten() * by_token.flatten().float()).mean(), True),
        (lambda by_token, y: (by_token * (y >= 0)).sum(1), False),
        (lambda by_token, y: (by_token * (y[0] >= 0)).sum(), False),
        (lambda by_token, y: (by_token * by_token).sum(), False),
        (lambda by_token, y: by_token.sum() + by_token.max(), False),
        (lambda by_token, y: by_token.double().sum(), False),
        (scaled_later, False),
    ],
)
def test_a_total_of_the_tokens_joins_the_op(graphs, any_size, ending, is_reduced):
    assert_like_eager(on_logits(lambda s, t, y: ending(kl(s, t, "none").sum(-1), y)))
    assert (options_of(graphs).get("reduction") != "none") == is_reduced


def test_learned_token_weights_keep_their_gradient(graphs, any_size):
    assert_like_eager(lambda m, x, y: (kl(*m(x), "none").sum(-1) * x[..., 0]).sum())
    assert ops_of(graphs) == [KL]


@pytest.mark.parametrize("name", ["masked mean", "shifted and picked", "by sequence"])
def test_one_graph_for_all_sizes_holds_no_logits(request, where, any_size, name):
    if name != "by sequence":  # Inductor is slow, so it compiles only this one
        request.getfixturevalue("graphs")
    program, compiled_graphs, models = FUSED[name][0], torch._dynamo.utils.counters["stats"], Models().to(where)
    compiled = torch.compile(program, backend=KEEP, fullgraph=True, dynamic=True)
    before = compiled_graphs["unique_graphs"]
    for inputs in (batch(where), long_batch(where)):
        with torch.profiler.profile(record_shapes=True) as profile:
            ours = outcome(compiled, models, *inputs)
        torch.testing.assert_close(ours, outcome(program, models, *inputs), rtol=1e-4, atol=1e-4)
    assert compiled_graphs["unique_graphs"] == before + 1
    outermost = [event for event in profile.events() if event.name.endswith("mm") and not within_ours(event)]
    assert outermost and not any(V in shape for event in outermost for shape in event.input_shapes)


def test_a_temperature_that_changes_from_call_to_call(graphs, any_size):
    def program(m, x, temperature):
        return kl(*(z / temperature for z in m(x))) * temperature**2

    compiled, models, (x, _) = torch.compile(program, backend=KEEP, fullgraph=True), Models(), batch("cpu")
    for temperature in (2.0, 3.0, 1.5, torch.tensor(2.5)):
        torch.testing.assert_close(outcome(compiled, models, x, temperature), outcome(program, models, x, temperature))
    assert set(ops_of(graphs)) == {KL} and len(ops_of(graphs)) == len(graphs.modules)


@pytest.mark.parametrize(("name", "is_right"), [("sum", True), ("by sequence", False)])
def test_a_teacher_that_is_updated_before_inductors_backward(any_size, name, is_right):
    program = FUSED[name][0]
    compiled = torch.compile(program, backend=KEEP, fullgraph=True)
    for through_data in (False, True):
        assert_right_or_loud_after_an_update(program, compiled, Models(), through_data, torch.float32, is_right)


@pytest.mark.parametrize("through_data", [False, True], ids=["in place", "data"])
def test_a_teacher_that_the_graph_updates_is_left_alone(graphs, any_size, through_data):
    def program(m, x, y):
        s, t = m(x)
        update(m.teacher, through_data)
        return kl(s, t)

    models, inputs, compiled = Models(), batch("cpu"), torch.compile(program, backend=KEEP, fullgraph=True)
    torch.testing.assert_close(outcome(compiled, copy.deepcopy(models), *inputs), outcome(program, models, *inputs))
    assert not ops_of(graphs)


def returning(s, t, y):
    return kl(s, t), s, t


def test_what_the_report_says(any_size):
    def elsewhere(m, x, y):
        return kl(m.student(x), torch.ones_like(x[..., :1]).expand(-1, -1, V))

    programs = [
        (FUSED["by token"][0], KEEP),
        (COMPUTED["both need a gradient"], KEEP),
        (COMPUTED["the terms"], KEEP),
        (elsewhere, KEEP),
        (on_logits(lambda s, t, y: kl(s, t, "none").sum(-1) + t.amax(-1)), KEEP),
        (on_logits(returning), KEEP),
        (on_logits(returning), DROP),
    ]
    reports = [tfl.explain(torch.compile(each, backend=to), Models(), *batch("cpu")) for each, to in programs]
    lines = [str(each).partition(": ")[2] for report in reports for each in report.findings if each.pattern == "kl_div"]
    assert_expected_inline(
        "\n".join(lines).replace(". ", ".\n  "),
        """\
kl_div becomes linear_divergence.
kl_div is left alone: both of its operands need a gradient.
  Run the teacher under `torch.no_grad()`.
kl_div is left alone: its terms are not summed over the classes next.
  Sum them first, and mask the sums.
kl_div is left alone: its operands are not the unchanged softmaxes of two output layers in this graph.
  Compile the student, the teacher and the loss together, with no graph break between them.
kl_div is left alone: the logits are also used by `amax`.
  Remove that use, or write it as a `logsumexp`, an `argmax`, an entropy or a `gather` of the classes.
kl_div is left alone: the logits are returned.
  Compile a function that returns only the loss, or use backend="fused_losses_drop_logits".
kl_div becomes linear_divergence, and the returned logits are None.""",
    )


def test_a_cross_entropy_beside_a_divergence_that_is_left_alone_is_fused_on_its_logits(graphs, any_size):
    assert_like_eager(on_logits(lambda s, t, y: (flat_loss(s, y), kl(s, t), t.amax(-1))))
    assert ops_of(graphs) == ["cross_entropy"]


@pytest.mark.parametrize(
    ("name", "tokens", "op"),
    [
        ("sum", 2048, None),
        ("sum", 4096, KL),
        ("masked mean", 4096, KL),
        ("by token", 4096, None),
        ("by token", 8192, KL),
        ("beside a cross entropy", 4096, None),
        ("beside a cross entropy", 8192, KL),
    ],
)
def test_on_a_gpu_it_is_fused_for_memory_and_sooner_if_it_takes_four_matmuls(monkeypatch, name, tokens, op):
    # Meta tensors stand in for a GPU's. One model's logits fill the workspace at 4096 tokens.
    monkeypatch.setattr("torch_fused_losses.compiler._gains.against_device", lambda logits: None)
    with torch.device("meta"):
        models = Models()
        models.student.head, models.teacher.head = (torch.nn.Linear(width, 2**17) for width in (16, 24))
        inputs = torch.empty(2, tokens // 2, 16).bfloat16(), torch.empty(2, tokens // 2, dtype=torch.int64)
    found = tfl.explain(FUSED[name][0], models.bfloat16(), *inputs).findings
    (finding,) = (each for each in found if each.pattern == "kl_div")
    assert finding.op == op and (op or "fused only to save memory" in finding.reason)


def test_transformers(graphs, any_size):
    models, inputs = language_models(), text(rows=(3, 9))
    ours = language_outcome(torch.compile(language_step, backend=KEEP, fullgraph=True), *models, inputs)
    torch.testing.assert_close(ours, language_outcome(language_step, *models, inputs), rtol=1e-4, atol=1e-5)
    assert ops_of(graphs) == [LOSS, KL] and "mask" in options_of(graphs)


@pytest.mark.parametrize("name", ["beside a cross entropy", "reverse by hand", "shifted and picked", "by token"])
def test_fused_models_hold_no_logits_in_another_backends_graph(name):
    program, backend = FUSED[name][0], Noting()
    compare(program, "cpu", run=torch.compile(program, backend=backend, fullgraph=True))
    assert backend.graphs == [[], []]


def test_fused_models_return_deferred_logits_beside_their_divergence_and_use_the_students_workspace():
    def noting(module, inputs):
        workspaces.extend(node.kwargs["workspace_bytes"] for node in module.graph.nodes if "beta" in node.kwargs)
        return backend(module, inputs)

    plain, (x, y), backend, workspaces = Models(), batch("cpu"), Noting(), []
    models = plain.fused("teacher")
    tfl.fuse(models.student, workspace_bytes=2**22)
    ours = torch.compile(on_logits(returning), backend=noting, fullgraph=True)(models, x, y)
    assert workspaces == [2**22] and not any(backend.graphs)
    with findings() as found:
        torch.testing.assert_close([each + 0 for each in ours], on_logits(returning)(plain, x, y))
    assert found == [REAL, REAL]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fused_models_that_are_compiled_apart(mode):
    def program(m, x, y):
        with mode():
            t = m.teacher(x.detach())
        return kl(m.student(x) / 2, t / 2)

    plain, inputs, backend = Models(), batch("cpu"), Noting()
    models = plain.fused()
    for model in (models.student, models.teacher):
        model.compile(backend=backend, fullgraph=True)
    with findings() as found:
        torch.testing.assert_close(outcome(program, models, *inputs), outcome(program, plain, *inputs))
    assert found == [KL] and not any(backend.graphs)


@pytest.mark.parametrize("fused", ["student", "teacher"])
def test_a_graph_with_one_fused_model_says_so(fused):
    program = FUSED["sum"][0]
    compiled, models, inputs = torch.compile(program, backend="aot_eager", fullgraph=True), Models(), batch("cpu")
    with pytest.warns(UserWarning, match="Fuse the student and the teacher"):
        torch.testing.assert_close(outcome(compiled, models.fused(fused), *inputs), outcome(program, models, *inputs))


def test_explain_on_fused_transformers():
    report = tfl.explain(language_step, *map(tfl.fuse, language_models()), text())
    assert [each.op for each in report.findings if each.pattern != "softmax"] == [LOSS, KL] and not report.graph_breaks
