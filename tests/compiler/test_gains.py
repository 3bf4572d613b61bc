"""Which devices and sizes the backends leave alone."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from rewriting import DROP, KEEP, assert_same_meaning, loss_only, tensors, used_by

import torch_fused_losses as tfl
from benchmarks import cpu
from torch_fused_losses.compiler import _backend, _gains


def test_a_device_without_kernels_is_left_alone():
    (finding,) = tfl.explain(loss_only, **used_by(loss_only, tensors("meta"))).findings
    assert (finding.op, finding.reason) == (None, "our kernels do not run on this device (meta)")


@pytest.mark.gpu
def test_float64_on_a_gpu_is_left_alone():
    (finding,) = tfl.explain(loss_only, **used_by(loss_only, tensors("cuda", torch.float64))).findings
    assert (finding.op, finding.reason) == (None, "float64 has no kernels")


@pytest.mark.parametrize("why", [None, "Triton cannot be imported"])
def test_a_gpu_is_judged_as_the_ops_judge_it(monkeypatch, why):
    monkeypatch.setattr("torch_fused_losses._runtime.placement.why_not_on_gpu", lambda index: why)
    on_gpu = SimpleNamespace(device=torch.device("cuda:0"), is_cuda=True, is_cpu=False, dtype=torch.float32)
    for obstacle in (_gains.against_device(on_gpu), _gains.against_bag(on_gpu)):
        assert (obstacle and obstacle.reason) == (
            why and f"our kernels do not run on this device (cuda:0), since {why}"
        )


@pytest.mark.gpu
def test_nothing_is_rewritten_on_a_gpu_without_kernels(monkeypatch):
    def program(x, w, y):
        return loss_only(x, w, y), F.embedding_bag(y.clamp(min=0), w), x.softmax(-1)

    monkeypatch.setattr("torch_fused_losses._runtime.placement.why_not_on_gpu", lambda index: "this is a ROCm build")
    findings = tfl.explain(program, **used_by(program, tensors("cuda"))).findings
    assert [finding.op for finding in findings] == [None] * 3
    assert all("ROCm" in finding.reason for finding in findings[:2])


def test_a_bag_on_the_cpu_is_left_alone():
    (finding,) = tfl.explain(torch.nn.EmbeddingBag(11, 4), torch.randint(11, (5, 3))).findings
    assert (finding.op, finding.reason) == (None, "PyTorch's own is faster and smaller on the CPU")


def log_probs(x, w, ids):
    return F.linear(x, w).float().log_softmax(-1).gather(-1, ids[..., None])


def with_a_penalty(x, w, y):
    logits = F.linear(x, w).float()
    return F.cross_entropy(logits.flatten(0, 1), y.flatten()) + logits.square().mean()


def capped(x, w, y):
    logits = 30 * torch.tanh(F.linear(x, w) / 30)
    return F.cross_entropy(logits.mT, y), logits.argmax(-1)


def classes_first(x, w, y):
    return F.cross_entropy(w @ x.mT, y)


@pytest.mark.parametrize(
    ("program", "sizes", "changes", "op"),
    [
        (loss_only, (8192, 768, 50257), {}, "linear_cross_entropy"),
        (loss_only, (4096, 768, 50257), {}, "cross_entropy"),
        (loss_only, (8192, 256, 8192), {}, None),
        (loss_only, (8192, 256, 8192), {"mode": "reduce-overhead"}, "linear_cross_entropy"),
        (loss_only, (65536, 512, 2048), {"mode": "reduce-overhead"}, "cross_entropy"),
        (loss_only, (64, 768, 50257), {"dynamic": True}, "linear_cross_entropy"),
        (loss_only, (2048, 4096, 128256), {}, "cross_entropy"),
        (loss_only, (2**18, 64, 1000), {}, None),
        (loss_only, (8192, 768, 50257), {"dtype": torch.float16}, "cross_entropy"),
        (loss_only, (16384, 768, 50257), {"dtype": torch.float16}, "linear_cross_entropy"),
        (loss_only, (5120, 1152, 50257), {"dtype": torch.float32}, "linear_cross_entropy"),
        (loss_only, (5120, 1152, 50257), {"dtype": torch.float32, "tf32": True}, "cross_entropy"),
        (loss_only, (8192, 768, 50257), {"dtype": torch.float32, "tf32": True}, "linear_cross_entropy"),
        (log_probs, (8192, 768, 50257), {}, "token_stats"),
        (log_probs, (8192, 768, 50257), {"frozen": True}, "linear_token_stats"),
        (capped, (8192, 768, 50257), {}, "linear_cross_entropy"),
        (classes_first, (8192, 768, 50257), {}, None),
        (loss_only, (8192, 768, 50257), {"capability": 8}, "cross_entropy"),
        (loss_only, (16384, 768, 50257), {"capability": 8}, "linear_cross_entropy"),
        (loss_only, (8192, 770, 50257), {}, "cross_entropy"),
        (with_a_penalty, (8192, 768, 50257), {}, None),
    ],
)
def test_a_gpu_graph_is_rewritten_only_for_a_gain(monkeypatch, allow_tf32, program, sizes, changes, op):
    # Meta tensors stand in for a GPU's, so this needs none.
    monkeypatch.setattr("torch_fused_losses.compiler._gains.against_device", lambda logits: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (changes.get("capability", 9), 0))
    if "tf32" in changes:
        allow_tf32()
    with torch.device("meta"):
        made = tensors("meta", changes.get("dtype", torch.bfloat16), (2, sizes[0] // 2), *sizes[1:])
    made["w"].requires_grad_("frozen" not in changes)
    compiled = torch.compile(program, backend=KEEP, mode=changes.get("mode"), dynamic=changes.get("dynamic"))
    finding, *_ = tfl.explain(compiled, **used_by(program, made)).findings
    assert finding.op == op, finding
    assert (finding.remedy is None) == (op or "").startswith("linear")


def traced_on_the_cpu(program, tokens, hidden, classes, backend=KEEP, dynamic=False):
    """The finding for a program of this size, which does not run."""
    found = []

    def stop(findings, graph_break):
        found.extend(findings)
        raise InterruptedError

    x, w = torch.empty(2, tokens // 2, hidden, requires_grad=True), torch.empty(classes, hidden, requires_grad=True)
    token = _backend.observer.set(stop)
    with pytest.raises(RuntimeError, match="InterruptedError"):
        torch.compile(program, backend=backend, dynamic=dynamic)(x, w, torch.zeros(x.shape[:2], dtype=torch.int64))
    _backend.observer.reset(token)
    return found[0]


@pytest.mark.parametrize(
    ("program", "sizes", "changes", "op"),
    [
        (loss_only, (32, 64, 1000), {}, "linear_cross_entropy"),
        (loss_only, (32, 64, 1000), {"dynamic": True}, None),
        (loss_only, (4, 768, 50257), {}, "cross_entropy"),
        (loss_only, (4096, 64, 8192), {}, None),
        (loss_only, (8192, 64, 50257), {}, "linear_cross_entropy"),
        (log_probs, (4096, 64, 8192), {}, None),
        (log_probs, (8192, 64, 50257), {}, "linear_token_stats"),
        (with_a_penalty, (32, 64, 1000), {}, "cross_entropy"),
        (with_a_penalty, (8192, 64, 50257), {}, None),
    ],
)
def test_a_cpu_graph_is_rewritten_if_it_is_a_toy_or_for_memory(program, sizes, changes, op):
    assert traced_on_the_cpu(program, *sizes, **changes).op == op


def test_the_largest_toy_needs_a_few_mib(graphs):
    classes = _gains._TOY_ELEMENTS // 1024
    for tokens in (768, 704):  # the op's other buffers count too
        compiled = torch.compile(cpu.loss, backend=KEEP, dynamic=False)
        compiled(*(made := cpu.inputs(tokens, classes)))
    assert graphs.ops() == ["cross_entropy", "linear_cross_entropy"]
    assert 1 < cpu.cost(compiled, *made)[1] < 12


def test_what_the_report_says_on_the_cpu():
    def program(x, w, y):
        logits = F.linear(x, w)
        return F.cross_entropy(logits.mT, y), logits

    calls = [(4096, 64, 8192, DROP), (8192, 64, 50257, KEEP), (8192, 64, 50257, DROP)]
    lines = [str(traced_on_the_cpu(program, *call)).partition(": ")[2] for call in calls]
    assert_expected_inline(
        "\n".join(lines).replace(". ", ".\n"),
        """\
cross_entropy is left alone: on the CPU, our gain is in fusing an output layer whose logits exceed our workspace.
Nothing needs to change.
cross_entropy is left alone: the logits are returned.
Compile a function that returns only the loss, or use backend="fused_losses_drop_logits".
cross_entropy becomes linear_cross_entropy, and the returned logits are None.""",
    )


@pytest.mark.parametrize(
    ("options", "workspaces"),
    [({}, []), ({"fused_losses.always": True}, [None]), ({"fused_losses.workspace_bytes": 2**20}, [2**20])],
    ids=str,
)
def test_our_options_move_the_line(graphs, options, workspaces):
    made = tensors(rows=(4, 256), classes=2000)
    assert_same_meaning(loss_only, made, torch.compile(loss_only, backend=KEEP, options=options))
    ours = [node for node in graphs.nodes() if str(node.target).startswith("fused_losses.")]
    assert graphs.ops() == ["linear_cross_entropy"] * len(workspaces)
    assert [node.kwargs.get("workspace_bytes") for node in ours] == workspaces


def test_always_rewrites_bags_and_softmaxes_too(graphs):
    def program(x, w, ids):
        return F.embedding_bag(ids, w).sum() + x.softmax(-1).matmul(w.T).square().sum()

    compiled = torch.compile(program, backend=KEEP, options={"fused_losses.always": True})
    assert_same_meaning(program, tensors(), compiled)
    assert graphs.ops() == ["embedding_bag", "softmax"]
