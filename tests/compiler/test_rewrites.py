"""What the backend fuses, what it must not, and that the program means the same either way."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from rewriting import DROP, KEEP, assert_same_meaning, tensors, used_by
from torch._functorch._aot_autograd.autograd_cache import check_node_safe
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

pytestmark = pytest.mark.usefixtures("any_size")
V = 29


def ce(logits, y, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), y.reshape(-1), **options)


def pick(log_probs, ids):
    return log_probs.gather(-1, ids[..., None]).squeeze(-1)


def in_place_steps(x, w, y):
    logits = F.linear(x, w)
    logits.div_(3.0)
    logits *= 4.0
    logits.tanh_()
    return ce(logits, y)


def result_changed_in_place(x, w, ids):
    log_prob = F.linear(x, w).log_softmax(2).gather(2, ids[..., None])
    log_prob *= 2
    return log_prob


def sizes_of_the_logits(x, w, y):
    logits = F.linear(x, w)
    batch, time, classes = logits.shape
    return F.cross_entropy(logits.view(batch * time, classes), y.view(batch * time)).to(logits.dtype)


def unused_cast(x, w, y):
    logits = F.linear(x, w)
    logits.detach().float()
    return ce(logits, y)


def hidden_changed_in_place_earlier(x, w, b, y):
    hidden = (x * 2).relu_()
    logits = hidden @ w.T
    logits += b
    return ce(logits, y) + F.linear(hidden, w[:2]).mean()


def only_the_dtype_is_used(x, w, y):
    logits = F.linear(x, w)
    return logits.new_ones(()) + (ce(logits, y, reduction="none") * (y > 3).flatten().type_as(logits)).mean()


def labels_made_after_the_logits(x, w, ids):
    logits, y = F.linear(x, w).float(), ids.clone()
    y[:, 0] = -100
    return ce(logits, y)


def gradients_off_and_on_again(x, w, y):
    logits = F.linear(x, w)
    with torch.no_grad():
        size = x.abs().mean()
    return ce(logits, y) * size


LOSS_MODULE = torch.nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1)
LOG_SOFTMAX, NLL = torch.nn.LogSoftmax(dim=1), torch.nn.NLLLoss(reduction="none")

# fmt: off
WITH_THE_OUTPUT_LAYER = {
    "linear": lambda x, w, b, y: ce(F.linear(x, w, b).float(), y),
    "matmul": lambda x, w, y: ce(x @ w.T, y),
    "weight stored transposed": lambda x, w, y: ce(torch.matmul(x, w.t().contiguous()), y),
    "mm, then a bias": lambda x, w, b, y: ce(b[None] + torch.mm(x.flatten(0, 1), w.mT), y),
    "addmm": lambda x, w, b, y: ce(torch.addmm(b, x[0], w.T), y[0], reduction="none"),
    "keywords": lambda x, w, b, y: F.cross_entropy(
        target=y, input=torch.transpose(input=F.linear(input=x, weight=w, bias=b), dim0=1, dim1=2)),
    "module": lambda x, w, y: LOSS_MODULE(F.linear(x, w).flatten(0, 1), y.flatten()),
    "class weights": lambda x, w, b, ids: ce(F.linear(x, w), ids, weight=b.detach().abs(), ignore_index=3) + b.sum(),
    "probabilities": lambda x, w, b: F.cross_entropy(
        F.linear(x, w).mT, (x[..., :1] * b).softmax(-1).mT, reduction="none"),
    "a second bias": lambda x, w, b, y: ce(F.linear(x, w, b) + b, y),
    "an adapter": lambda x, w, y: ce(0.5 * F.linear(x[..., :2], w[:, 2:4]) + F.linear(x, w), y),
    "detached": lambda x, w, y: ce(F.linear(x, w).detach(), y) * x.sum() * w.sum(),
    "scaled log-probs": lambda x, w, ids: pick(F.linear(x, w).log_softmax(-1) * 2, ids),
    "one token": lambda x, w, ids: F.cross_entropy(F.linear(x[0, 0], w), ids[0, 0], reduction="none"),
    "no tokens": lambda x, w, y: ce(F.linear(x, w)[:, :0], y[:, :0], reduction="sum"),
    "shifted": lambda x, w, y: ce(F.linear(x, w)[..., :-1, :].contiguous(), y[..., 1:]),
    "last token": lambda x, w, ids: F.cross_entropy(F.linear(x, w)[:, -1], ids[:, 0]),
    "narrowed": lambda x, w, y: ce(F.linear(x, w).narrow(1, -3, 3), y[:, :3]),
    "selected": lambda x, w, ids: F.cross_entropy(torch.div(F.linear(x, w), other=2).select(0, 1), ids[0]),
    "narrowed by a size": lambda x, w, y: ce(F.linear(x, w).narrow(1, 0, x.size(1) - 1), y[:, 1:]),
    "time first": lambda x, w, y: F.cross_entropy(F.linear(x, w).permute(1, 2, 0), y.T, reduction="none"),
    "viewed, then sliced": lambda x, w, y: ce(F.linear(x.flatten(0, 1), w).view(7, 3, V)[1:, ::2], y[:2, :6]),
    "padded vocabulary": lambda x, w, b, ids: ce(F.linear(x, w, b)[..., :20], ids % 20, label_smoothing=0.2),
    "padded, with probabilities": lambda x, w: F.cross_entropy(F.linear(x[0], w)[:, :16], x[1].softmax(1)),
    "temperature": lambda x, w, b, y: ce(-2 * F.linear(x, w, b) / 0.7, y),
    "learned scale": lambda x, w, b, y: ce(b[:1].exp() * F.linear(x, w) / b[1].cosh(), y),
    "soft cap": lambda x, w, y: ce(3.0 * torch.tanh(F.linear(x, w) / 3.0), y),
    "uneven soft cap": lambda x, w, b, y: ce((F.linear(x, w) * b[0].sigmoid()).tanh() * -5 / 2, y),
    "nll_loss": lambda x, w, y: F.nll_loss(F.linear(x, w).log_softmax(-1).view(-1, V), y.view(-1)),
    "nll_loss modules": lambda x, w, y: NLL(LOG_SOFTMAX(F.linear(x, w).mT)[..., 1:], y[:, 1:]),
    "gather": lambda x, w, b, ids: pick(F.log_softmax(F.linear(x, w, b) / 0.7, -1, dtype=torch.float32), ids),
    "gather, shifted": lambda x, w, ids: pick(torch.log_softmax(F.linear(x, w), 2)[:, :-1], ids[:, 1:]),
    "gather of several": lambda x, w, ids: torch.gather(
        F.linear(x, w).mT.log_softmax(1), 1, torch.stack([ids, ids, ids // 2], 1)).view(-1),
    **{program.__name__: program for program in (
        in_place_steps, result_changed_in_place, sizes_of_the_logits, unused_cast, hidden_changed_in_place_earlier,
        only_the_dtype_is_used,
        labels_made_after_the_logits, gradients_off_and_on_again,
    )},
}
# fmt: on


@pytest.mark.parametrize("name", WITH_THE_OUTPUT_LAYER)
def test_fused_with_the_output_layer(where, graphs, name):
    assert_same_meaning(WITH_THE_OUTPUT_LAYER[name], tensors(where))
    assert graphs.ops() in (["linear_cross_entropy"], ["linear_token_stats"])
    shapes = [getattr(node.meta.get("example_value"), "shape", ()) for node in graphs.nodes()]
    assert (3, 7, V) not in shapes or name in ("probabilities", "only_the_dtype_is_used"), "the logits remain"
    if name != "gradients_off_and_on_again":
        for node in graphs.nodes():
            check_node_safe(node)  # or every process would compile the whole model anew


def penalty(x, w, y):
    logits = F.linear(x, w).float()
    return ce(logits, y) + 0.1 * logits.square().mean()


def masked_in_place(x, w, ids):
    logits = F.linear(x, w) * 2
    logits[..., 20:] = -torch.inf
    return ce(logits, ids % 20)


def changed_through_a_view(x, w, y):
    logits = F.linear(x, w) / 2
    logits[0].mul_(3)
    return ce(logits, y)


def source_changed_after_it_was_read(x, w, y):
    raw = F.linear(x, w)
    logits = raw * 2
    raw.zero_()
    return ce(logits, y)


def scaled_in_place_and_used(x, w, y):
    logits = F.linear(x, w)
    first = logits[0]
    logits /= 2
    return ce(logits, y) + first.mean()


def operand_changed(name, when):
    def program(x, w, b, y):
        hidden, weight, bias = x.detach() * 1, w.detach() * 1, b * 1
        logits = F.linear(hidden, weight, bias)
        changed = {"hidden": hidden[0], "weight": weight, "bias": bias.data}[name]
        if when == "before":
            F.relu(changed, inplace=True)
        loss = ce(logits, y, reduction="none")
        if when == "after":
            changed.mul_(3)
        return loss + 0 * (x.sum() + w.sum())

    return program


def changed_after_a_view_was_taken(x, w, ids):
    logits = F.linear(x, w)
    flat = logits.float().view(-1, V)
    logits[..., 20:] = -1e4
    return F.cross_entropy(flat, ids.view(-1) % 20)


def scaled_after_a_slice_was_taken(x, w, ids):
    logits = F.linear(x, w)
    shifted = logits[:, :-1]
    logits /= 0.5
    return pick(shifted.log_softmax(-1), ids[:, 1:])


def renormalised_after_the_product(x, w, ids):
    table = w.detach() * 1
    logits = F.linear(x.detach(), table)
    rows = F.embedding(ids, table, max_norm=0.5)
    return ce(logits, ids) * (x * rows).sum() + w.sum()


def bias_without_gradients(x, w, b, y):
    logits = F.linear(x, w)
    with torch.no_grad():
        logits = logits + b
    return ce(logits, y) + x.sum() + w.sum() + b.sum()


def logits_without_gradients(x, w, b, y):
    with torch.no_grad():
        logits = F.linear(x, w)
    return ce(logits * b[0].exp(), y) + x.sum() + w.sum()


def its_own_target(x, w):
    logits = F.linear(x[0], w)
    return F.cross_entropy(logits, logits)


# Each would be wrong if it were taken for one of the patterns above. The loss is still fused on the logits.
# fmt: off
ON_LOGITS = {
    "an input": (lambda x, ids: ce(x.float()[:, 1:] * 2, ids[:, 1:] % 16), "computed outside this graph"),
    "an activation": (lambda x, w, y: ce(F.linear(x, w).relu(), y), "come from `relu`"),
    "a factor for each class": (lambda x, w, b, y: ce(F.linear(x, w) * b, y), "come from `mul`"),
    "a factor for each token": (lambda x, w, y: ce(F.linear(x, w) * x[..., :1], y), "come from `mul`"),
    "a number over the logits": (lambda x, w, b, y: ce(torch.div(b[0], F.linear(x.abs(), w.abs())), y), "from `div`"),
    "rounded division": (lambda x, w, y: ce(F.linear(x, w).div(0.5, rounding_mode="floor"), y), "come from `div`"),
    "a bias for each token": (lambda x, w, b, y: ce(F.linear(x, w) + x[..., :1] * b, y), "come from `add`"),
    "a scaled bias": (lambda x, w, b, y: ce(torch.add(F.linear(x, w), b, alpha=2), y), "come from `add`"),
    "an adapter on the logits": (
        lambda x, w, y: ce((z := F.linear(x, w)) + F.linear(z, w @ w.T / 9), y), "come from `add`"),
    "an adapter for all tokens": (lambda x, w, y: ce(F.linear(x, w) + F.linear(x[:1], w), y), "come from `add`"),
    "a scaled addmm": (lambda x, w, b, y: ce(torch.addmm(b, x[0], w.T, beta=2), y[0]), "come from `addmm`"),
    "a weight for each batch": (lambda x, w, y: ce(x @ (w.T * x[:, 0, :, None]), y), "come from `matmul`"),
    "later classes": (lambda x, w, ids: ce(F.linear(x, w)[..., 9:], ids % 20), "come from `getitem`"),
    "every other class": (lambda x, w, ids: ce(F.linear(x, w)[..., ::2], ids % 9), "come from `getitem`"),
    "tokens by a list": (lambda x, w, y: ce(F.linear(x, w)[[2, 0]], y[:2]), "come from `getitem`"),
    "classes mixed with tokens": (lambda x, w, y: F.cross_entropy(F.linear(x, w).view(3, V, 7), y), "from `view`"),
    "tokens as classes": (lambda x, w, ids: F.cross_entropy(F.linear(x[0], w).T, ids.new_zeros(V)), "last dimension"),
    "two caps": (lambda x, w, y: ce((F.linear(x, w).tanh() * 3).tanh() * 4, y), "come from `tanh`"),
    "a learned cap": (lambda x, w, b, y: ce(F.linear(x, w).tanh() * b[0].exp(), y), "come from `tanh`"),
    "float64": (lambda x, w, y: ce(F.linear(x, w).double(), y), "come from `double`"),
    "detached, then scaled": (
        lambda x, w, y: ce(F.linear(x, w).detach() * x.mean(), y) * w.sum(), "come from `detach`"),
    "a second log_softmax": (lambda x, w, y: ce(F.linear(x, w).log_softmax(-1) * 2, y), "come from `log_softmax`"),
    "gather after an activation": (lambda x, w, ids: pick(F.linear(x, w).relu().log_softmax(-1), ids), "from `relu`"),
    "a penalty": (penalty, "also used by `square`"),
    "masked in place": (masked_in_place, "`setitem` may change"),
    "changed through a view": (changed_through_a_view, "`mul_` may change"),
    "changed after it was read": (source_changed_after_it_was_read, "`zero_` may change"),
    "changed after a view": (changed_after_a_view_was_taken, "`setitem` may change"),
    "scaled after a slice": (scaled_after_a_slice_was_taken, "`itruediv` may change"),
    "scaled in place and used": (scaled_in_place_and_used, "also used by `getitem`"),
    **{f"{name} changed {when} the loss": (operand_changed(name, when), "may change")
       for name in ("hidden", "weight", "bias") for when in ("before", "after")},
    "a tied table that is renormalised": (renormalised_after_the_product, "`embedding` may change"),
    "a bias without gradients": (bias_without_gradients, "switched on or off"),
    "no gradients": (logits_without_gradients, "switched on or off"),
    "its own target": (its_own_target, "also used by `cross_entropy`"),
}
# fmt: on


@pytest.mark.parametrize("name", ON_LOGITS)
def test_near_misses_are_fused_on_the_logits(where, graphs, caplog, name):
    program, reason = ON_LOGITS[name]
    with caplog.at_level("INFO", "torch_fused_losses"):
        assert_same_meaning(program, tensors(where), torch.compile(program, backend=DROP, fullgraph=True))
    assert graphs.ops() in (["cross_entropy"], ["token_stats"])
    assert reason in caplog.text


def with_a_moment(x, w, ids):
    log_probs = F.linear(x, w).log_softmax(-1)
    return pick(log_probs, ids) + (log_probs.exp() * log_probs**2).sum(-1)


def log_probs_scaled_in_place(x, w, y):
    log_probs = F.linear(x.detach(), w.detach()).log_softmax(-1)
    log_probs *= 2
    return F.nll_loss(log_probs.mT, y) + x.sum() + w.sum()


def changed_after_the_loss(change):
    def program(x, w, y):
        logits = F.linear(x[0], w)
        loss = F.cross_entropy(logits, y[0])
        change(logits)
        return loss

    return program


def under_vmap(x, w, y):
    return torch.vmap(lambda rows, labels: F.cross_entropy(F.linear(rows, w), labels, reduction="sum"))(x, y)


# fmt: off
LEFT_ALONE = {
    "log-probs used elsewhere": (with_a_moment, "all the log-probs are also used by `exp`"),
    "gather of some tokens": (lambda x, w, ids: pick(F.linear(x, w).log_softmax(-1), ids[:, 1:]), "leaves out"),
    "gather of many ids": (
        lambda x, w, ids: F.linear(x, w).log_softmax(2).gather(2, ids[..., None].expand(3, 7, 129)), "from 1 to 128"),
    "learned class weights": (
        lambda x, w, b: F.cross_entropy(F.linear(x[0], w), w[:, :7].T.softmax(1), b.exp()), "weights are learned"),
    "deprecated arguments": (lambda x, w, y: ce(F.linear(x, w), y, size_average=False), "deprecated"),
    "a deprecated name": (lambda x, w, y: ce(F.linear(x, w), y, reduction="elementwise_mean"), "deprecated"),
    "scaled after the loss": (changed_after_the_loss(lambda z: z.div_(3)), "`div_` may change"),
    "data changed after the loss": (changed_after_the_loss(lambda z: z.data.mul_(3)), "may change"),
    "reshaped after the loss": (changed_after_the_loss(lambda z: z.unsqueeze_(0)), "`unsqueeze_` may change"),
    "vmap": (under_vmap, "under `torch.func`"),
    "nll_loss of logits": (lambda x, w, y: F.nll_loss(F.linear(x, w).mT, y), None),
    "gather of logits": (lambda x, w, ids: pick(F.linear(x, w), ids), None),
    "softmax": (lambda x, w, ids: pick(F.linear(x, w).softmax(-1), ids), "can share its passes"),
    "log_softmax over tokens": (lambda x, w, y: F.nll_loss(F.linear(x, w).log_softmax(1).mT, y), None),
    "log-probs with a learned factor": (lambda x, w, ids: pick(F.linear(x, w).log_softmax(-1) * x.mean(), ids), None),
    "log-probs scaled in place": (log_probs_scaled_in_place, None),
    "some classes' log-probs": (lambda x, w, ids: pick(F.linear(x, w).log_softmax(-1)[..., :20], ids % 20), None),
}
# fmt: on


@pytest.mark.filterwarnings("ignore:size_average", "ignore:reduction=")
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_near_misses_are_left_alone(graphs, caplog, name):
    program, reason = LEFT_ALONE[name]
    with caplog.at_level("INFO", "torch_fused_losses"):
        assert_same_meaning(program, tensors())
    assert graphs.ops() == []
    assert reason in caplog.text if reason else "torch_fused_losses" not in caplog.text


def test_the_rewritten_graph(graphs):
    def program(x, w, b, y):
        logits = 30 * torch.tanh(F.linear(x, w, b)[:, :-1] / 0.5 / 30)
        return F.cross_entropy(logits.float().transpose(1, 2), y[:, 1:], reduction="none")

    assert_same_meaning(program, tensors(dtype=torch.bfloat16))
    assert_expected_inline(
        graphs.code(),
        """\
getitem_1 = y[(slice(None, None, None), slice(1, None, None))]
getitem_2 = x[(slice(None, None, None), slice(None, -1, None))]
reshape = torch.reshape(getitem_1, (3, 6))
linear_cross_entropy = torch.ops.fused_losses.linear_cross_entropy(getitem_2, w, reshape, reduction='none', ignore_index=-100, linear_bias=b, softcap=30.0, logit_scale=2.0)
reshape_as = torch.ops.aten.reshape_as(linear_cross_entropy, getitem_1)
return (reshape_as,)""",
    )


def test_the_rewritten_graph_on_logits(graphs):
    def program(x, ids):
        return pick(x[:, :-1].float().contiguous().view(-1, 16).log_softmax(-1), ids[:, 1:].flatten())

    assert_same_meaning(program, tensors(dtype=torch.bfloat16, classes=16))
    assert_expected_inline(
        graphs.code(),
        """\
getitem_1 = ids[(slice(None, None, None), slice(1, None, None))]
flatten = getitem_1.flatten()
getitem_2 = flatten[(Ellipsis, None)]
getitem_3 = x[(slice(None, None, None), slice(None, -1, None))]
reshape = torch.reshape(getitem_2, (3, 6, 1))
token_stats = torch.ops.fused_losses.token_stats(getitem_3, reshape, ignore_index=-2147483648)
getitem_4 = token_stats[0]
reshape_as = torch.ops.aten.reshape_as(getitem_4, getitem_2)
squeeze = reshape_as.squeeze(-1)
return (squeeze,)""",
    )


def test_two_losses_in_a_graph(graphs):
    def program(x, w, y, ids):
        first = ce(F.linear(x, w), y)
        return pick((F.linear(x.flip(0), w) / first).log_softmax(-1), ids)

    assert_same_meaning(program, tensors())
    assert graphs.ops() == ["linear_cross_entropy", "linear_token_stats"]


def test_a_loss_inside_a_checkpoint(where, graphs):
    def program(x, w, y):
        return sum(checkpoint(lambda x, y: ce(F.linear(x, w), y), x[i:], y[i:], use_reentrant=False) for i in (0, 1))

    assert_same_meaning(program, tensors(where))
    assert graphs.ops() == ["linear_cross_entropy"] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cast", ["both", "the product", "the loss", "outside"])
def test_autocast(where, graphs, dtype, cast):
    def program(x, w, b, y):
        with torch.autocast(where, dtype, enabled=cast != "the loss"):
            logits = F.linear(x, w, b)
        with torch.autocast(where, dtype, enabled=cast != "the product"):
            return ce(logits, y, reduction="none")

    def bare(x, w, b, y):
        return ce(F.linear(x, w, b), y)

    if cast == "outside":
        compiled = torch.autocast(where, dtype)(torch.compile(bare, backend=KEEP, fullgraph=True))
        inside = torch.autocast(where, dtype)(bare)
        assert_same_meaning(lambda x, w, b, y: inside(x, w, b, y), tensors(where), compiled, dtype)
    else:
        assert_same_meaning(program, tensors(where), precision=torch.float32 if cast == "the loss" else dtype)
    assert graphs.ops() == ["linear_cross_entropy"]
    casts = [node.args[1] for node in graphs.nodes() if node.target == "to"]
    assert casts[:3] == ([] if cast == "the loss" else [dtype] * 3)


@pytest.mark.parametrize(
    "name", ["shifted", "narrowed by a size", "sizes_of_the_logits", "gather, shifted", "time first", "soft cap"]
)
def test_one_dynamic_graph_serves_every_size(where, graphs, name):
    program = WITH_THE_OUTPUT_LAYER[name]
    compiled = torch.compile(program, backend=KEEP, fullgraph=True, dynamic=True)
    for rows in [(3, 7), (5, 4), (2, 130)]:
        assert_same_meaning(program, tensors(where, rows=rows), compiled)
    assert len(graphs.modules) == 1
    assert graphs.ops() in (["linear_cross_entropy"], ["linear_token_stats"])


def test_dynamic_sizes_between_a_view_and_a_slice(where, graphs):
    def program(x, w, y):
        return ce(F.linear(x.flatten(0, 1), w).view(*y.shape, -1)[:, : y.size(1) - 2], y[:, 2:], reduction="none")

    compiled = torch.compile(program, backend=KEEP, fullgraph=True, dynamic=True)
    for rows in [(3, 7), (5, 4)]:
        assert_same_meaning(program, tensors(where, rows=rows), compiled)
    assert graphs.ops() == ["linear_cross_entropy"]


def test_numbers_that_change_between_calls(where, graphs):
    def program(x, w, y, temperature, cap, smoothing):
        return ce(cap * (F.linear(x, w) / temperature / cap).tanh(), y, label_smoothing=smoothing)

    compiled, made = torch.compile(program, backend=KEEP, fullgraph=True, dynamic=True), tensors(where)
    for count, numbers in [(1, (0.7, 3.0, 0.1)), (1, (1.9, 3.0, 0.1)), (2, (1.9, 2.0, 0.1)), (3, (0.4, 2.0, 0.3))]:
        assert_same_meaning(
            program, made | dict(zip(("temperature", "cap", "smoothing"), numbers, strict=True)), compiled
        )
        assert graphs.ops() == ["linear_cross_entropy"] * count


def test_a_token_count_that_depends_on_data(where, graphs):
    def program(x, w, y):
        keep = y != -100
        return F.cross_entropy(F.linear(x[keep], w).float(), y[keep])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_meaning(program, tensors(where))
    assert graphs.ops() == ["linear_cross_entropy"]


@pytest.mark.parametrize("bad", [-100, V])
def test_gather_still_refuses_an_id_out_of_range(graphs, bad):
    program, made = WITH_THE_OUTPUT_LAYER["gather"], tensors()
    made["ids"][1, 2] = bad
    with pytest.raises(IndexError):
        torch.compile(program, backend=KEEP)(**used_by(program, made))


def test_forward_mode_derivatives_are_left_alone(graphs):
    def program(x, w, y):
        with torch.autograd.forward_ad.dual_level():
            loss = ce(F.linear(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)), w), y)
            return torch.autograd.forward_ad.unpack_dual(loss).tangent

    (finding,) = tfl.explain(program, **used_by(program, tensors())).findings
    assert (finding.op, finding.reason) == (None, "the graph takes derivatives itself")


def test_a_graph_that_takes_a_gradient_is_left_alone():
    def program(x, w, y):
        return torch.autograd.grad(ce(F.linear(x, w), y), w)[0].detach()

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        (finding,) = tfl.explain(program, **used_by(program, tensors())).findings
    assert (finding.op, finding.reason) == (None, "the graph takes derivatives itself")


def test_a_product_in_inference_mode_is_not_fused():
    def program(x, w, y):
        with torch.inference_mode():
            logits = F.linear(x, w)
        return ce(logits.clone(), y)

    (finding,) = tfl.explain(program, **used_by(program, tensors())).findings
    assert (finding.op, finding.reason) == ("cross_entropy", "gradients are switched on or off before the loss")


TRITON_KERNEL_BETWEEN = """
import torch, torch.nn.functional as F, triton, triton.language as tl
from torch_fused_losses.compiler import _backend

torch.utils._triton.has_triton = lambda **_: True  # even without a GPU

@triton.jit
def clear(pointer):
    tl.store(pointer, 0.0)

def program(x, y):
    hidden = x * 2
    logits = F.linear(hidden, x)
    clear[(1,)](hidden)
    return F.cross_entropy(logits, y)

_backend.observer.set(lambda findings, graph_break: exit(print(findings[0].reason)))
torch.compile(program, backend="fused_losses", fullgraph=True)(torch.ones(2, 2), torch.tensor([0, 1]))
"""


def test_a_triton_kernel_may_write_to_any_argument(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "program.py").write_text(TRITON_KERNEL_BETWEEN)
    # Dynamo traces only a kernel that is not interpreted. The script stops before it would run.
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run(
        [sys.executable, tmp_path / "program.py"], env=environment, stdout=subprocess.PIPE, text=True
    )
    assert output.stdout.startswith("`triton_kernel_wrapper_mutation` may change")
