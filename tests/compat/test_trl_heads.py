"""Our stand-ins for TRL's two heads, called as TRL calls them. TRL's own error against float64 sets the allowance."""

import types
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fusing import text
from helpers import traced
from reference import assert_as_accurate, transformed
from trl_runs import enabled, model_of, ops_that_run

from torch_fused_losses.compat._trl_heads import Heads
from torch_fused_losses.compat._trl_sft import announcing_sums

distillation = pytest.importorskip("trl.trainer.distillation_trainer")
kernels = pytest.importorskip("trl.kernels")

N, D, V = 21, 24, 301
FIELDS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs"
OURS = Heads(2**20)


def operands(device, dtypes, tokens=(N,), width=D):
    """Hidden states, weight and bias. The last two have the last of the `dtypes`."""
    values = torch.randn(*tokens, width), torch.randn(V, width) * 2 / width**0.5, torch.randn(V)
    return [each.to(device, dtypes[-1 if place else 0]).requires_grad_() for place, each in enumerate(values)]


def outcome(function, leaves, names, dtype=None, autocast=None, **options):
    """The results, and the gradients of a random blend of those that have one."""
    leaves = [each.detach().to(dtype or each.dtype).requires_grad_(each.requires_grad) for each in leaves]
    with torch.autocast(leaves[0].device.type, autocast, enabled=autocast is not None and dtype is None):
        results = {
            name: each for name, each in zip(names, function(*leaves, **options), strict=True) if each is not None
        }
    random = torch.Generator().manual_seed(1)
    learned = [each for each in results.values() if each.requires_grad]
    sum((each * torch.randn(each.shape, generator=random).to(each.device)).sum() for each in learned).backward()
    return results | {f"gradient {place}": each.grad for place, each in enumerate(leaves) if each.grad is not None}


def assert_agree(ours, theirs, formula, leaves, names, autocast=None, **options):
    found = [outcome(function, leaves, names, None, autocast, **options) for function in (ours, theirs)]
    exact = outcome(formula, leaves, names, torch.float64, **options)
    kinds = [{name: (each.shape, each.dtype, each.requires_grad) for name, each in one.items()} for one in found]
    assert kinds[0] == kinds[1]
    precision = max([autocast or torch.float32, *(each.dtype for each in leaves)], key=lambda d: torch.finfo(d).eps)
    for name, value in found[0].items():
        if value.is_floating_point():
            assert_as_accurate(name, value, found[1][name], exact[name], precision)
        else:
            assert ((value == found[1][name]) | (value == exact[name])).all(), name


def log_prob_formula(hidden, weight, bias, targets, temperature, _, softcap, scale, outputs, support_ids, score_ids):
    z = transformed(F.linear(hidden, weight, bias), scale, softcap, temperature=temperature)
    whole = log_probs = z.log_softmax(1)
    if support_ids is not None:
        classes = torch.arange(V, device=z.device)
        is_member = (support_ids[:, :, None] == classes).any(1) | (targets[:, None] == classes)
        log_probs = z - z.where(is_member, -torch.inf).logsumexp(1, keepdim=True)
    optional = {
        "entropy": -(whole.exp() * whole).sum(1),
        "log_sum_sq_probs": (2 * whole).logsumexp(1).detach(),
        "mean_logits": z.mean(1).detach(),
        "is_top1": z.argmax(1) == targets,
    }
    scores = None if score_ids is None else log_probs.gather(1, score_ids.clamp(min=0)).where(score_ids >= 0, 0)
    chosen = log_probs.gather(1, targets[:, None])[:, 0]
    return chosen, *(value if name in outputs else None for name, value in optional.items()), scores


def padded_ids(targets, count):
    """The target, and other ids. Some are padding."""
    others = (targets[:, None] + 1 + torch.rand(len(targets), V - 1).argsort(1)[:, :count].to(targets.device)) % V
    return torch.cat([others.where(torch.rand(others.shape, device=others.device) < 0.7, -1), targets[:, None]], 1)


def check_log_probs(leaves, targets=None, ours=OURS.apply, autocast=None, outputs=FIELDS[1:5], temperature=1.0,
                    softcap=None, scale=1.0, support=None, scores=None):  # fmt: skip
    if targets is None:  # half of them are the likeliest class
        likeliest = F.linear(*(each.float() for each in leaves)).argmax(1)
        targets = likeliest.where(
            torch.rand_like(likeliest, dtype=torch.float32) < 0.5, torch.randint_like(likeliest, V)
        )
    support_ids = padded_ids(targets, 6) if support is True else support
    score_ids = None
    if scores:  # some are in the support, and some are not
        score_ids = torch.cat([padded_ids(targets, 2), *([] if support_ids is None else [support_ids[:, :3]])], 1)
    rest = targets, temperature, 128, softcap, scale, outputs, support_ids, score_ids
    functions = ours, kernels.ChunkedLogProbFunction.apply, log_prob_formula
    assert_agree(*(lambda *leaves, f=f: f(*leaves, *rest) for f in functions), leaves, FIELDS, autocast)


F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
DTYPES = {
    "bfloat16": ([BF16], None),
    "float32 hidden states": ([F32, BF16], None),
    "float32 weight": ([BF16, F32], None),
    "autocast": ([F32], BF16),
    "float16 autocast": ([F32, BF16], F16),
}
LOG_PROB_OPTIONS = {
    "alone": {"outputs": ("log_probs",)},
    "transformed": {"temperature": 0.7, "softcap": 3.0, "scale": 1.3},
    "zero scale": {"scale": 0.0},
    "scores": {"scores": True},
    "scores and entropy": {"scores": True, "outputs": ("entropy",)},
    "support": {"support": True, "outputs": ("entropy",), "temperature": 0.7},
    "support and scores": {"support": True, "scores": True, "outputs": (), "softcap": 3.0},
    "support and the rest": {"support": True, "scores": True},
    "support and the mean": {"support": True, "outputs": ("mean_logits",)},
}


@pytest.mark.parametrize("case", LOG_PROB_OPTIONS)
def test_log_probs(device, case):
    check_log_probs(operands(device, [F32]), **LOG_PROB_OPTIONS[case])


@pytest.mark.parametrize("case", DTYPES)
def test_the_dtypes_of_log_probs(where, case):
    dtypes, autocast = DTYPES[case]
    check_log_probs(operands(where, dtypes), autocast=autocast)


@pytest.mark.parametrize("case", ["transformed", "scores", "support", "support and the rest"])
def test_log_probs_of_no_tokens_give_gradients_of_zero(device, case):
    check_log_probs(operands(device, [F32], (0,)), **LOG_PROB_OPTIONS[case])


@pytest.mark.parametrize("outputs, matmuls", [((), 0), (("entropy",), 1), (FIELDS[1:5], 1)], ids=str)
def test_a_support_takes_a_matmul_only_for_what_is_logged(outputs, matmuls):
    leaves, targets = operands("cpu", [F32]), torch.randint(V, (N,))
    with ops_that_run() as ops:
        OURS.apply(*leaves, targets, 1.0, 128, None, 1.0, outputs, padded_ids(targets, 6))[0].sum().backward()
    assert len([name for name in ops if name.startswith("_linear")]) == matmuls


def test_a_token_that_was_not_sampled_has_no_support_and_gives_zero(device):
    support = torch.full((N, 3), -1, device=device)
    leaves, targets = operands(device, [F32]), torch.randint(V, (N,), device=device)
    for function in (OURS.apply, kernels.ChunkedLogProbFunction.apply):
        log_probs = function(*leaves, targets, 1.0, 128, None, 1.0, (), support)[0]
        assert not any(each.any() for each in (log_probs, *torch.autograd.grad(log_probs.sum(), leaves)))


def test_a_target_outside_its_support_has_trls_value_and_that_values_gradient(device):
    leaves, targets = operands(device, [torch.float32]), torch.arange(N, device=device)
    arguments = targets, 1.0, 64, None, 1.0, (), targets[:, None] + torch.arange(1, 4, device=device), None
    ours, theirs, exact = (
        outcome(lambda *leaves, f=function: f(*leaves, *arguments), leaves, FIELDS)
        for function in (OURS.apply, kernels.ChunkedLogProbFunction.apply, log_prob_formula)
    )
    torch.testing.assert_close(ours["log_probs"], theirs["log_probs"])
    torch.testing.assert_close(ours, exact)


def test_only_the_first_of_tied_classes_is_top1(device):
    hidden, weight, _ = (each.detach().round() for each in operands(device, [F32], (4,)))  # their sums are exact
    bias, targets = torch.zeros(V, device=device), torch.tensor([5, 6, 290, 4], device=device)
    weight[[5, 6, 290]], bias[[5, 6, 290]] = weight[5].clone(), 100.0
    for function in (OURS.apply, kernels.ChunkedLogProbFunction.apply):
        assert function(hidden, weight, bias, targets, 1.0, 128)[4].tolist() == [True, False, False, False]


@pytest.mark.parametrize("compacts", [False, True], ids=["all tokens", "live tokens"])
def test_a_samplers_ids_through_a_models_forward(where, compacts, monkeypatch):
    """The trainers get these from vLLM alone."""
    from trl.trainer import utils

    monkeypatch.setattr(utils, "_use_triton", lambda _: compacts)
    model, batch = model_of(0, vocab_size=V).to(where), text(where)
    utils.add_fused_lm_head(model, temperature=0.7, outputs=FIELDS[:2])
    support = padded_ids(batch["input_ids"].flatten(), 6).view(*batch["input_ids"].shape, -1)

    def results():
        out = model(**batch, fused_lm_head=True, support_ids=support, score_ids=support[..., :3])
        loss = out.loss + out.entropy.mean() + out.score_log_probs.exp().mean()
        return dict(out), torch.autograd.grad(loss, list(model.parameters()))

    theirs = results()
    with enabled():
        torch.testing.assert_close(results(), theirs)


def as_sft(*arguments):
    trainer = types.SimpleNamespace(args=types.SimpleNamespace(loss_type="nll"))
    return announcing_sums(lambda _: OURS.apply(*arguments))(trainer)


@pytest.mark.parametrize("outputs", [("entropy", "is_top1"), ()], ids=str)
def test_sft_is_right_also_if_its_log_probs_are_not_just_summed(kernel_device, outputs):
    leaves = operands(kernel_device, [F32])
    leaves[0].requires_grad_(bool(outputs))
    with ops_that_run() as ops:
        check_log_probs(leaves, ours=as_sft, outputs=outputs, softcap=3.0)
    assert ops[0] == "_linear_cross_entropy"


@pytest.mark.parametrize("case", ["alone", "support and the rest"])
def test_log_probs_compile_into_one_graph(case):
    check_log_probs(operands("cpu", [F32]), ours=traced(OURS.apply, True), **LOG_PROB_OPTIONS[case])


def divergence_formula(
    hidden, teacher_hidden, weight, teacher_weight, completion_mask, beta, num_items_in_batch=None,
    student_lm_head_bias=None, teacher_lm_head_bias=None, temperature=1.0, **options,
):  # fmt: skip
    def log_probs(role, *operands):
        scale, softcap = options.get(f"{role}_logit_scale", 1.0), options.get(f"{role}_final_logit_softcapping")
        return transformed(F.linear(*operands)[completion_mask != 0], scale, softcap, None, temperature).log_softmax(1)

    def kl(a, b):
        return (a.exp() * (a - b)).sum()

    s = log_probs("student", hidden, weight, student_lm_head_bias)
    t = log_probs("teacher", teacher_hidden, teacher_weight, teacher_lm_head_bias).detach()
    m = (beta * t.exp() + (1 - beta) * s.exp()).log()
    loss = kl(t, s) if beta == 0 else kl(s, t) if beta == 1 else beta * kl(t, m) + (1 - beta) * kl(s, m)
    return loss / (num_items_in_batch or max(1, len(s))), -(s.exp() * s).sum().detach(), torch.tensor(len(s))


def check_divergence(student, teacher, ours=OURS.divergence_loss, autocast=None, kept=0.7, beta=0.5, **options):
    mask = (torch.rand(student[0].shape[:-1], device=student[0].device) < kept).long()

    def call(function, hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias):
        biases = {"student_lm_head_bias": bias, "teacher_lm_head_bias": teacher_bias}
        return function(hidden, teacher_hidden, weight, teacher_weight, mask, beta, **biases, **options)

    functions = ours, distillation._chunked_divergence_loss, divergence_formula
    assert_agree(
        *(partial(call, each) for each in functions), student + teacher, ("loss", "entropy", "count"), autocast
    )


DIVERGENCE_OPTIONS = {
    "forward": {
        "beta": 0.0,
        "num_items_in_batch": 7,
        "student_logit_scale": 1.3,
        "teacher_final_logit_softcapping": 2.0,
    },
    "reverse": {"beta": 1.0, "num_items_in_batch": torch.tensor(7.5), "temperature": 2.0, "teacher_logit_scale": 0.0},
    "between": {"beta": 0.3, "student_final_logit_softcapping": 3.0, "teacher_logit_scale": 0.7},
    "no token counts": {"kept": 0},
}


@pytest.mark.parametrize("case", DIVERGENCE_OPTIONS)
def test_the_divergence(device, case):
    check_divergence(operands(device, [F32], (3, 7)), operands(device, [F32], (3, 7), 16), **DIVERGENCE_OPTIONS[case])


@pytest.mark.parametrize(
    "student, teacher, autocast",
    [
        *((dtypes, dtypes, autocast) for dtypes, autocast in DTYPES.values()),
        ([F32], [BF16], None),
        ([BF16], [F16], None),
    ],
    ids=[*DTYPES, "a 16-bit teacher", "two kinds of 16 bits"],
)
def test_the_dtypes_of_the_divergence(where, student, teacher, autocast):
    check_divergence(operands(where, student, (3, 7)), operands(where, teacher, (3, 7), 16), autocast=autocast)


def test_the_divergence_compiles_into_one_graph(device):
    ours = traced(OURS.divergence_loss, True)
    check_divergence(operands(device, [F32], (3, 7)), operands(device, [F32], (3, 7), 16), ours)


@pytest.mark.parametrize("head", ["log-probs", "summed log-probs", "divergence"])
def test_a_weight_that_zero3_releases_before_backward(kernel_device, head):
    """It replaces the parameter's data with an empty tensor. In float16, each op's backward reads the weight."""
    student, teacher = operands(kernel_device, [F16]), operands(kernel_device, [F16])
    ids = torch.randint(V, (N,), device=kernel_device)
    loss_of = {
        "log-probs": lambda: OURS.apply(*student, ids, 1.0, 128)[0].sum(),
        "summed log-probs": lambda: as_sft(*student, ids, 1.0, 128, None, 1.0, ())[0].sum(),
        "divergence": lambda: OURS.divergence_loss(student[0], teacher[0], student[1], teacher[1], ids, 0.5)[0],
    }[head]
    wanted = torch.autograd.grad(loss_of(), student[:2])
    parameters = [*student[1:], *teacher[1:]]
    for parameter in parameters:
        parameter.ds_id = 0
    loss = loss_of()
    for parameter in parameters:
        parameter.data = parameter.data.new_empty(0)
    assert all(map(torch.equal, torch.autograd.grad(loss, student[:2]), wanted))
