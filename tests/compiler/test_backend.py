"""The backends as a user meets them: their names and options, returned logits, and the report."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from expecttest import assert_expected_inline
from ranks import world
from reference import results
from rewriting import DROP, KEEP, assert_same_meaning, loss_only, tensors, used_by
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl


def with_logits(x, w, y):
    logits = F.linear(x, w)
    return {"loss": F.cross_entropy(logits.flatten(0, 1), y.flatten()), "logits": logits.float(), "hidden": x * 2}


def with_a_break(x, w, y):
    logits = F.linear(x, w)
    loss = F.cross_entropy(logits.mT, y)
    torch._dynamo.graph_break()
    return loss + logits.mean()


def report(explanation):
    return re.sub(r"\S+\.py:\d+", "here", str(explanation))


def test_returned_logits_are_kept_with_their_gradient(where, graphs, any_size):
    compiled = torch.compile(with_logits, backend=KEEP, fullgraph=True)

    def total(out):
        return out["loss"] + out["logits"].sin().mean()

    assert_same_meaning(lambda x, w, y: total(with_logits(x, w, y)), tensors(where), lambda **m: total(compiled(**m)))
    assert graphs.ops() == ["cross_entropy"]


def test_training_drops_the_logits_and_evaluation_keeps_them(where, graphs, any_size):
    compiled, made = torch.compile(with_logits, backend=DROP, fullgraph=True), used_by(with_logits, tensors(where))
    assert_same_meaning(loss_only, made, lambda **made: compiled(**made)["loss"])
    out = compiled(**made)
    assert out["logits"] is None and torch.equal(out["hidden"], made["x"] * 2)
    for evaluation in (torch.no_grad, torch.inference_mode):
        with evaluation():
            torch.testing.assert_close(compiled(**made), with_logits(**made))
    assert graphs.ops()[:2] == ["linear_cross_entropy", "cross_entropy"]


def test_a_returned_part_of_the_logits_is_not_dropped(graphs):
    def program(x, w, y):
        logits = F.linear(x, w)
        return F.cross_entropy(logits.mT, y), logits[0, -1, 3].detach(), logits[:, -1].float()

    made = used_by(program, tensors())
    torch.testing.assert_close(torch.compile(program, backend=DROP)(**made), program(**made))
    assert graphs.ops() == ["cross_entropy"]


def test_an_input_that_changes_before_the_loss(where, any_size):
    def program(x, w, b, y):
        logits = F.linear(x, w, b)
        b.mul_(3)
        return F.cross_entropy(logits.mT, y, reduction="none")

    made = tensors(where)
    found, expected = (
        results(f, used_by(program, made | {"b": made["b"].detach().clone()}))
        for f in (torch.compile(program, backend=KEEP), program)
    )
    torch.testing.assert_close(found, expected)


def test_weights_that_an_optimizer_has_changed_are_fused():
    made = used_by(loss_only, tensors())
    with torch.no_grad():
        made["w"] = made["w"].mul_(2)[:20].requires_grad_()
    (finding,) = tfl.explain(lambda x, w, y: loss_only(x, w, y % 20) + w.square().sum(), **made).findings
    assert finding.op == "linear_cross_entropy"


def test_logits_needed_after_a_graph_break_are_not_dropped(graphs):
    assert_same_meaning(with_a_break, tensors(), torch.compile(with_a_break, backend=DROP))
    assert graphs.ops() == ["cross_entropy"]


def test_logits_that_leave_a_checkpoint_are_not_dropped(graphs):
    def region(x, w, y):
        logits = F.linear(x, w)
        return F.cross_entropy(logits.mT, y), logits

    def program(x, w, y):
        loss, logits = checkpoint(region, x, w, y, use_reentrant=False)
        return loss * logits.mean()

    assert_same_meaning(program, tensors(), torch.compile(program, backend=DROP, fullgraph=True))
    assert graphs.ops() == ["cross_entropy"]


class Layers(torch.nn.Module):
    def __init__(self, goes_on):
        super().__init__()
        self.first, self.head = torch.nn.Linear(16, 600), torch.nn.Linear(600, 600)
        self.after = torch.nn.Linear(600, 600) if goes_on else None

    def forward(self, x, y):
        logits = self.head(self.first(x))
        loss = F.cross_entropy(logits.mT, y)
        if self.after is not None:  # a layer between them puts the two uses of the logits in different pieces
            loss += self.after(logits).mean()
            return loss, None
        return loss, logits


@pytest.mark.parametrize("goes_on", [False, True])
def test_distributed_data_parallel_cuts_the_graph_into_pieces(graphs, goes_on):
    model, made = Layers(goes_on), tensors()
    expected = torch.autograd.grad(model(made["x"], made["y"])[0], model.parameters())
    with world("gloo", dist.HashStore(), 0, 1):
        parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        loss, logits = torch.compile(parallel, backend=DROP)(made["x"], made["y"])
        loss.backward()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))
    assert len(graphs.modules) > 1 and logits is None
    assert graphs.ops() == ["cross_entropy" if goes_on else "linear_cross_entropy"]


def test_inductor_computes_no_logits_for_their_sizes(where, any_size):
    def program(x, w, y):
        logits = F.linear(x, w)
        batch, time, classes = logits.shape  # these keep the product in the rewritten graph
        return F.cross_entropy(logits.view(batch * time, classes), y.view(batch * time))

    compiled, made = torch.compile(program, backend=KEEP, dynamic=True), tensors(where)
    _, sources = run_and_get_code(assert_same_meaning, program, made, compiled)
    calls = "".join(source[source.index("def call(") :] for source in sources)
    assert "_linear_cross_entropy" in calls and "extern_kernels" not in calls


def test_the_compile_cache_is_keyed_on_our_sources_in_any_thread(monkeypatch):
    seen, config = [], torch._inductor.config

    def compile(module, inputs):
        seen.extend(config.unsafe_marked_cacheable_functions)
        return module.forward

    def run():
        with config.patch(unsafe_marked_cacheable_functions={}):
            torch.compile(loss_only, backend=KEEP)(**used_by(loss_only, tensors()))

    monkeypatch.setattr("torch_fused_losses.compiler._backend.inductor", lambda *_: (compile, False))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()
    assert seen == ["torch_fused_losses"]


def test_options_reach_inductor():
    seen, made = [], used_by(loss_only, tensors())
    options = {"post_grad_custom_pre_pass": lambda graph: seen.extend(str(node.target) for node in graph.nodes)}
    with torch.no_grad():
        torch.compile(loss_only, backend=KEEP, options=options)(**made)
    assert "fused_losses._linear_cross_entropy.default" in seen


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"mode": "quick"}, "mode=quick"),
        ({"options": {"a": 1}}, "option a"),
        ({"options": {"fused_losses.workspace": 1}}, "ours are fused_losses.workspace_bytes, fused"),
        ({"options": {"fused_losses.workspace_bytes": 0}}, "workspace_bytes must be positive"),
    ],
)
def test_a_wrong_mode_or_option_is_named(wrong, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(loss_only, backend=KEEP, **wrong)(**used_by(loss_only, tensors()))


def test_the_log(graphs, caplog):
    made = used_by(loss_only, tensors())
    with caplog.at_level(logging.INFO, "torch_fused_losses"):
        torch.compile(with_logits, backend=KEEP)(**made)
        torch.compile(with_logits, backend=DROP)(**made)
        with torch.no_grad():
            torch.compile(with_logits, backend=DROP)(**made)
    assert_expected_inline(
        "\n".join(f"{r.levelname} {report(r.getMessage())}" for r in caplog.records),
        """\
WARNING here: cross_entropy becomes cross_entropy. The output layer is not fused: the logits are returned. Compile a function that returns only the loss, or use backend="fused_losses_drop_logits".
INFO here: cross_entropy becomes linear_cross_entropy, and the returned logits are None.
INFO here: cross_entropy becomes cross_entropy. The output layer is not fused: the logits are returned, and evaluation keeps them. Compile a function that returns only the loss.""",
    )


def test_explain():
    made = used_by(loss_only, tensors())
    programs = [loss_only, with_a_break, torch.compile(with_logits, backend=DROP), lambda x, w, y: x + 1]
    assert_expected_inline(
        "\n".join(report(tfl.explain(program, **made)) for program in programs),
        """\
here: cross_entropy becomes linear_cross_entropy.
here: cross_entropy becomes cross_entropy. The output layer is not fused: the logits are still needed after a graph break. Remove the break that follows the loss.
here: the graph breaks. TORCH_LOGS=graph_breaks says why.
here: cross_entropy becomes linear_cross_entropy, and the returned logits are None.
Found no cross_entropy, softmax or embedding_bag, and no log_softmax with nll_loss, gather or kl_div. Code that is compiled with another backend is not looked into.""",
    )
    (finding,) = tfl.explain(with_logits, *made.values()).findings
    assert (finding.pattern, finding.op, finding.dropped_logits) == ("cross_entropy", "cross_entropy", False)
    assert finding.location == f"{__file__}:{with_logits.__code__.co_firstlineno + 2}"


def test_explain_sees_a_function_that_has_run_and_leaves_it_compiled(graphs):
    compiled, made = torch.compile(loss_only, backend=KEEP), used_by(loss_only, tensors())
    compiled(**made)
    assert [finding.op for finding in tfl.explain(compiled, **made).findings] == ["linear_cross_entropy"]
    with pytest.raises(TypeError, match="missing"):
        tfl.explain(compiled, made["x"])
    compiled(**made)
    assert len(graphs.modules) == 2


def test_explain_refuses_what_it_cannot_call():
    with pytest.raises(TypeError, match="fn must be a function or a module, got Tensor"):
        tfl.explain(torch.zeros(1))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [KEEP, DROP])
@pytest.mark.parametrize("dynamic", [False, True])
def test_reduce_overhead_skips_no_graph(backend, dynamic):
    def step(function, made):
        torch.compiler.cudagraph_mark_step_begin()
        loss = function(**made)["loss"]
        return [result.clone() for result in (loss, *torch.autograd.grad(loss, [made["x"], made["w"]]))]

    counters.clear()
    compiled = torch.compile(with_logits, backend=backend, mode="reduce-overhead", dynamic=dynamic, fullgraph=True)
    for _ in range(4):
        made = used_by(with_logits, tensors("cuda", torch.float32, (2, 4096), 256, 8192))
        with torch.profiler.profile() as profile:
            found = step(compiled, made)
            torch.cuda.synchronize()
        torch.testing.assert_close(found, step(with_logits, made), rtol=1e-4, atol=1e-8)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) == 2
    ours = "logit_statistics" if backend == DROP else "row_statistics"
    assert any(ours in event.name for event in profile.events())
