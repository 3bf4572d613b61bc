"""A rewrite crosses only what is known to be harmless, and the program means the same either way."""

import pytest
import torch
import torch.nn.functional as F
from events import BREAK_THE_GRAPH, EVENTS, ReverseGradientInPlace, hook, opaque_hook, triple
from expecttest import assert_expected_inline
from reference import results
from rewriting import KEEP, assert_same_meaning, tensors, used_by
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

pytestmark = pytest.mark.usefixtures("any_size", "any_bag", "any_softmax")


def assert_right(program, device="cpu", rows=(7,)):
    """Unlike `assert_same_meaning` alone, this allows graph breaks."""
    assert_same_meaning(program, tensors(device, rows=rows), torch.compile(program, backend=KEEP))


def fuses_the_output_layer(graphs):
    return any(op.startswith("linear_") for op in graphs.ops())


def detached_hidden_states(x, w, ids):
    hidden = x.view(2, 3, 16).tanh()
    logits = F.linear(hidden, w)
    hidden.detach_()
    return F.cross_entropy(logits.flatten(0, 1), ids)


def foreach_on_the_logits(x, w, ids):
    logits = F.linear(x, w) / 2
    torch._foreach_mul_([logits], 3.0)
    return F.cross_entropy(logits, ids)


def hook_after_the_loss(x, w, ids):
    logits = F.linear(x, w) / 2
    loss = F.cross_entropy(logits, ids)
    logits.register_hook(lambda gradient: 3 * gradient)
    return loss


def hook_between_log_softmax_and_gather(x, w, ids):
    log_probs = F.linear(x, w).log_softmax(-1)
    chosen = log_probs.gather(-1, ids[:, None])
    hook(log_probs)
    return chosen


def hook_on_logits_that_left_a_checkpoint(x, w, ids):
    def region(x, w):
        logits = F.linear(x, w) / 2
        return F.cross_entropy(logits, ids), logits

    loss, logits = checkpoint(region, x, w, use_reentrant=False)
    opaque_hook(logits)
    return loss


@pytest.mark.parametrize(
    "program",
    [
        detached_hidden_states,
        foreach_on_the_logits,
        hook_after_the_loss,
        hook_between_log_softmax_and_gather,
        hook_on_logits_that_left_a_checkpoint,
    ],
    ids=lambda program: program.__name__,
)
def test_the_gradients_are_eagers(where, graphs, program):
    assert_same_meaning(program, tensors(where, rows=(6,)))
    assert not fuses_the_output_layer(graphs)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_rewritten_bag_does_not_read_the_ids_after_the_last_offset(where, graphs, mode):
    def program(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=True)

    table = torch.tensor([[1.0], [2.0], [4.0], [8.0]], device=where, requires_grad=True)
    made = {"table": table, "ids": torch.arange(4, device=where), "offsets": torch.arange(3, device=where)}
    found = results(torch.compile(program, backend=KEEP), made)
    assert graphs.ops() == ["embedding_bag"]
    assert (found["output"].tolist(), found["table"].tolist()) == ([[1], [2]], [[1], [1], [0], [0]])


def test_a_rewritten_bag_scales_each_row_by_its_own_frequency(where, graphs):
    def program(table, ids):
        return F.embedding_bag(ids, table, mode="sum", scale_grad_by_freq=True)

    table, ids = torch.ones(4, 1, device=where, requires_grad=True), torch.tensor([[0, 0, 0], [1, 2, 2]], device=where)
    found = results(torch.compile(program, backend=KEEP), {"table": table, "ids": ids})
    assert graphs.ops() == ["embedding_bag"]
    assert found["table"].flatten().tolist() == pytest.approx([1, 1, 1, 0])


def with_event(event, which, after_the_loss):
    def program(x, w, b, y):
        bias, other = b * 1, x * 1
        product = F.linear(x, w, bias)
        logits = product / 2
        named = {"bias": bias, "product": product, "logits": logits, "other": other}
        if not after_the_loss:
            event(named[which])
        losses = F.cross_entropy(logits, y, reduction="none")
        if after_the_loss:
            event((named | {"losses": losses})[which])
        return losses.flatten() + 0 * (x.sum() + w.sum() + b.sum())

    return program


@pytest.mark.parametrize("which", ["bias", "product", "logits"])
@pytest.mark.parametrize("name", EVENTS)
def test_an_event_ends_the_chain(graphs, name, which):
    assert_right(with_event(EVENTS[name], which, which == "logits" and name not in BREAK_THE_GRAPH))
    # PyTorch 2.11 turns a hook into an op right after its tensor. For the bias, that is before the chain begins.
    assert not fuses_the_output_layer(graphs) or (name, which) == ("hook", "bias")


@pytest.mark.parametrize("name", [name for name in EVENTS if name not in BREAK_THE_GRAPH and "set_" not in name])
def test_an_event_on_another_tensor_is_crossed(graphs, name):
    # Of these, nothing says that they leave PyTorch's settings alone, so they may only follow the loss.
    is_unknown = name.startswith("allow_in_graph") or name in ("vmap", "NumPy", "hook in a checkpoint")
    assert_right(with_event(EVENTS[name], "other", after_the_loss=is_unknown))
    assert graphs.ops() == ["linear_cross_entropy"]


def hook_then_write(tensor):
    opaque_hook(tensor)
    tensor.mul_(2)


ON_A_RESULT = {"detach_": EVENTS["detach_"], "unsqueeze_": EVENTS["unsqueeze_"], "hook, then write": hook_then_write}
RESULTS = {
    "cross_entropy": lambda x, w, ids: F.cross_entropy(F.linear(x, w), ids, reduction="none"),
    "one token": lambda x, w, ids: F.cross_entropy(F.linear(x[0], w), ids[0], reduction="none"),
    "mean": lambda x, w, ids: F.cross_entropy(F.linear(x, w), ids),
    "gather": lambda x, w, ids: F.linear(x, w).log_softmax(-1).gather(-1, ids[:, None]),
    "bag": lambda x, w, ids: F.embedding_bag(ids[None], w),
}


@pytest.mark.parametrize("event", ON_A_RESULT)
@pytest.mark.parametrize("name", RESULTS)
def test_a_fused_result_may_be_changed(graphs, name, event):
    def program(x, w, ids):
        result = RESULTS[name](x, w, ids)
        ON_A_RESULT[event](result)
        return result + 0 * (x.sum() + w.sum())

    assert_right(program)
    assert graphs.ops() in (["linear_cross_entropy"], ["linear_token_stats"], ["embedding_bag"])


def test_a_loss_that_is_a_view_loses_its_hook_as_in_eager(graphs):
    def program(x, w, y):
        losses = F.cross_entropy(F.linear(x, w).mT, y, reduction="none")
        hook_then_write(losses)
        return losses

    assert_right(program, rows=(3, 7))
    assert graphs.ops() == ["linear_cross_entropy"]


@pytest.mark.parametrize("name", ["data", "foreach", "custom op", "allow_in_graph hook", "mark_dirty"])
def test_an_event_on_an_operand_keeps_a_bag_and_a_softmax(graphs, name):
    def program(x, w, ids):
        table, scores = w * 1, x @ w.T
        alias = scores.view(-1, 29)
        bags, shares = F.embedding_bag(ids[None], table), scores.softmax(-1)
        EVENTS[name](table), EVENTS[name](alias)
        return bags, shares

    made = used_by(program, tensors(rows=(7,)))
    torch.testing.assert_close(torch.compile(program, backend=KEEP, fullgraph=True)(**made), program(**made))
    assert graphs.ops() == []


def test_a_softmax_is_kept_if_another_input_writes_to_its_scores():
    def program(x, part):
        shares = x.softmax(-1)
        part.mul_(2)
        return shares

    x = torch.randn(3, 5)
    assert [finding.op for finding in tfl.explain(program, x, x[0]).findings] == [None]
    assert [finding.op for finding in tfl.explain(program, x, x[0].clone()).findings] == ["softmax"]


def test_ordinary_code_is_crossed(where, graphs):
    def program(x, w, y):
        logits = F.linear(x, w)
        labels = F.pad(y, (0, 1), value=-100)[1:].long().to(logits.device)
        torch._assert_async((labels < 99).all())
        copy = torch.zeros_like(x).copy_(x)
        copy[0] = x[1]
        copy += x
        reads = [torch.linalg.norm(x), F.normalize(x), F.gelu(x), x.sort().values, x.data, torch.einsum("ij->i", w)]
        reads += [F.dropout(x, 0.0), x.split(2)[0], torch.tensor(2.0, device=x.device), copy]
        reads += [checkpoint(lambda x: (x * 2).relu_(), x, use_reentrant=False)]
        reads += [torch.cond(y.sum() > 0, torch.sin, torch.cos, (x,)), ReverseGradientInPlace.apply(x * 1)]
        triple(x.detach(), x.new_ones(()))
        return F.cross_entropy(logits, labels) + sum(read.square().mean() for read in reads)

    assert_same_meaning(program, tensors(where, rows=(7,)))
    assert graphs.ops() == ["linear_cross_entropy"]


def test_a_write_through_a_tensor_subclass_is_seen():
    def program(x, w, y, pair):
        logits = F.linear(x, w)
        pair.mul_(2)
        return F.cross_entropy(logits, y)

    x, w, y = torch.randn(3, 4), torch.randn(5, 4), torch.arange(3)
    for inner, op in [(x, "cross_entropy"), (x.clone(), "linear_cross_entropy")]:
        (finding,) = tfl.explain(program, x, w, y, TwoTensor(inner.view(3, 4), x.clone())).findings
        assert finding.op == op


def test_what_the_report_says():
    def precision(tensor):
        torch.set_float32_matmul_precision("highest")

    def targets_changed(x, w, y):
        labels = y.clone()
        loss = F.cross_entropy(F.linear(x, w), labels)
        labels.unsqueeze_(0)
        return loss

    programs = [with_event(EVENTS["foreach"], "bias", False), with_event(precision, "other", False), targets_changed]
    findings = [tfl.explain(program, **used_by(program, tensors(rows=(7,)))).findings[0] for program in programs]
    assert_expected_inline(
        "\n".join(f"{found.op}: {found.reason}.\n{found.remedy}." for found in findings),
        """\
cross_entropy: `_foreach_mul_` may change the logits or what they are made from, in place or through autograd.
Use an operation that returns a new tensor, give it a copy, or move it to before their use.
cross_entropy: `set_float32_matmul_precision` runs between the logits and the loss, and is not known to be harmless.
Move it before the output layer or after the loss.
None: `unsqueeze_` may change the logits or the targets, in place or through autograd.
Use an operation that returns a new tensor, give it a copy, or move it to before their use.""",
    )


def test_inference_mode_keeps_writes_apart_from_reads(graphs):
    """Its tensors have no version that would tell."""
    for which, op in [("bias", "cross_entropy"), ("other", "linear_cross_entropy")]:
        program = with_event(EVENTS["foreach"], which, after_the_loss=False)
        with torch.inference_mode():
            made = used_by(program, tensors(rows=(7,)))
            torch.testing.assert_close(torch.compile(program, backend=KEEP)(**made), program(**made))
        assert graphs.ops()[-1] == op
