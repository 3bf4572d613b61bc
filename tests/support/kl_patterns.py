"""Programs that distil one model into another, with the ops that each calls under `fuse` and in a graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fusing import D, Model, V, assert_same_outcome, batch, findings, llama, outcome
from patterns import LOSS, STATS, flat_loss, wide
from torch import nn

import torch_fused_losses as tfl

KL = "linear_divergence"


class Teacher(nn.Module):
    """It is wider than the student."""

    def __init__(self, classes=V):
        super().__init__()
        self.body, self.head = nn.Linear(D, D + 8), nn.Linear(D + 8, classes)
        self.offset, self.scale = nn.Parameter(torch.randn(classes)), nn.Parameter(torch.tensor(0.8))
        self.head.weight.detach().mul_(4)

    def forward(self, x):
        return self.head(self.body(x))


class Models(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher, self.padded = Model(), Teacher().eval(), Teacher(V + 7).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            teacher = self.teacher(x)
        return self.student(x), teacher

    def fused(self, *names, **options):
        twin = copy.deepcopy(self)
        for name in names or ("student", "teacher", "padded"):
            tfl.fuse(getattr(twin, name), always=True, **options)
        return twin


def long_batch(device, dtype=torch.float32):
    """More tokens than the student is wide, so that `fuse` takes a reduced loss in one piece."""
    return [torch.cat(parts, 1) for parts in zip(batch(device, dtype), batch(device, dtype), strict=True)]


def compare(program, device, dtype=torch.float32, precision=None, fused=(), run=None):
    """Hold the fused models to the unfused ones' accuracy. With `run`, that stands for the program."""
    models, (x, y) = Models().to(device, dtype), long_batch(device, dtype)
    eager, exact = outcome(program, models, x, y), outcome(program, copy.deepcopy(models).double(), x.double(), y)
    with findings() as found:
        ours = outcome(run or program, models if fused is None else models.fused(*fused), x, y)
    assert_same_outcome(ours, eager, exact, precision or dtype)
    return found


def kl(s, t, reduction="batchmean"):
    return F.kl_div(F.log_softmax(s, -1), F.softmax(t, -1), reduction=reduction)


def reverse_kl(s, t, reduction="sum"):
    return F.kl_div(t.log_softmax(-1), s.log_softmax(-1), reduction=reduction, log_target=True)


def on_logits(loss):
    """`loss` takes the student's logits, the teacher's, and the labels."""
    return lambda m, x, y: loss(*m(x), y)


def on_both(step, loss=kl):
    return on_logits(lambda s, t, y: loss(step(s, y), step(t, y)))


def classic(s, t, y):
    return 0.3 * flat_loss(s, y) + 0.7 * 2.0**2 * kl(s / 2.0, t / 2.0)


def masked_mean(s, t, y):
    kept = y >= 0
    return (kl(wide(s), wide(t), "none").sum(-1) * kept).sum() / kept.sum()


def picked(s, t, y):
    kept = y[:, 1:] >= 0
    return kl(s[:, :-1][kept], t[:, :-1][kept])


def picked_terms(s, t, y):
    kept = y >= 0
    return reverse_kl(s, t, "none")[kept].sum() / kept.sum()


def by_hand(s, t, y):
    return (F.softmax(t / 2, -1) * (F.log_softmax(t / 2, -1) - F.log_softmax(s / 2, -1))).sum(-1)


def reverse_by_hand(s, t, y):
    log_s, log_t = wide(s).log_softmax(-1), wide(t).log_softmax(-1)
    return -((log_t - log_s) * log_s.exp()).sum(-1).mean()


def teacher_prepared(mode):
    def program(m, x, y):
        with mode():
            t = (m.teacher(x) + m.teacher.offset) * m.teacher.scale
        return kl(m.student(x), t, "none").sum(-1)

    return program


def probabilities_without_gradients(m, x, y):
    s = m.student(x)
    with torch.no_grad():
        probabilities = F.softmax(wide(m.teacher(x)) / 2, dim=-1)
    return nn.KLDivLoss(reduction="batchmean")(F.log_softmax(wide(s) / 2, dim=-1), probabilities)


def adapted(model, x):
    return model(x) + model(x[..., :1] * x) / 4


def with_adapters(m, x, y):
    with torch.no_grad():
        t = adapted(m.teacher, x)
    return kl(adapted(m.student, x), t)


def evaluation(m, x, y):
    with torch.no_grad():
        return kl(m.student(x), m.teacher(x))


def jensen_like(s, t, y):
    log_s, log_t = s.log_softmax(-1), t.log_softmax(-1)
    return sum(F.kl_div(*sides, reduction="sum", log_target=True) for sides in [(log_s, log_t), (log_t, log_s)])


FUSED = {
    "temperature": (on_both(lambda z, y: z / 2.0), [KL]),
    "sum": (on_logits(lambda s, t, y: kl(s, t, "sum")), [KL]),
    "mean": (on_logits(lambda s, t, y: kl(s, t, "mean")), [KL]),
    "flat": (on_both(lambda z, y: wide(z).view(-1, V)), [KL]),
    "one token": (on_both(lambda z, y: z[1, 2]), [KL]),
    "module": (probabilities_without_gradients, [KL]),
    "reverse": (on_logits(lambda s, t, y: reverse_kl(s, t)), [KL]),
    "reverse, of probabilities": (on_logits(lambda s, t, y: kl(t, s)), [KL]),
    "by token": (on_logits(lambda s, t, y: kl(s, t, "none").sum(-1)), [KL]),
    "by sequence": (on_logits(lambda s, t, y: (4 * kl(s, t, "none")).mean((1, -1), keepdim=True)), [KL]),
    "mean of the tokens": (on_logits(lambda s, t, y: kl(s, t, "none").mean(-1).view(-1).mean()), [KL]),
    "masked mean": (on_logits(masked_mean), [KL]),
    "shifted and picked": (on_logits(picked), [KL]),
    "picked terms": (on_logits(picked_terms), [KL]),
    "shifted terms": (on_logits(lambda s, t, y: kl(s[1:], t[:-1], "none")[:, :-1].transpose(0, 1).sum(2)), [KL]),
    "classes second": (
        on_logits(lambda s, t, y: F.kl_div(s.mT.log_softmax(1), t.mT.softmax(1), reduction="batchmean")),
        [KL],
    ),
    "by hand": (on_logits(by_hand), [KL]),
    "reverse by hand": (on_logits(reverse_by_hand), [KL]),
    "capped": (on_logits(lambda s, t, y: kl((wide(s) / 3).tanh() * 3 / 2, (wide(t) / 5).tanh() * 5 / 2)), [KL]),
    "learned scale and bias": (lambda m, x, y: kl((m(x)[0] + m.student.offset) * m.student.scale, m(x)[1]), [KL]),
    "no_grad": (teacher_prepared(torch.no_grad), [KL]),
    "inference mode": (teacher_prepared(torch.inference_mode), [KL]),
    "detached": (lambda m, x, y: kl(m.student(x), m.teacher(x).detach()), [KL]),
    "detached probabilities": (
        lambda m, x, y: F.kl_div(m.student(x).log_softmax(-1), m.teacher(x).softmax(-1).detach(), reduction="sum"),
        [KL],
    ),
    "frozen and padded": (lambda m, x, y: kl(m.student(x), m.padded(x.detach())[..., :V]), [KL]),
    "both cut": (lambda m, x, y: reverse_kl(m.student(x)[..., : V - 3], m.padded(x.detach())[..., :-10]), [KL]),
    "its own teacher": (lambda m, x, y: kl((s := m.student(x))[:, 1:], s[:, :-1].detach()), [KL]),
    "adapters": (with_adapters, [KL]),
    "evaluation": (evaluation, [KL]),
    "both directions": (on_logits(jensen_like), [KL, KL]),
    "beside a cross entropy": (on_logits(classic), [LOSS, KL]),
    "reverse, after a cross entropy": (
        on_logits(lambda s, t, y: (flat_loss(s, y), reverse_kl(s, t, "none").sum(-1))),
        [LOSS, KL],
    ),
    "beside the teacher's choices": (on_logits(lambda s, t, y: (t.argmax(-1), kl(s, t))), [STATS, KL]),
}


def mixed(student, teacher):
    """Each model runs under autocast or not, and the loss outside."""

    def program(m, x, y):
        with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16, teacher):
            t = m.teacher(x) + m.teacher.offset
        with torch.autocast(x.device.type, torch.bfloat16, student):
            s = m.student(x)
        return kl(s / 2, t / 2)

    return program


def update(teacher, through_data):
    """A step of a moving average."""
    with torch.no_grad():
        for each in teacher.parameters():
            (each.data if through_data else each).mul_(0.5).add_(0.1)


def assert_right_or_loud_after_an_update(program, run, models, through_data, dtype, is_right):
    """The teacher changes between the loss and backward."""

    def with_update(program):
        return lambda m, x, y: (program(m, x, y), update(m.teacher, through_data))[0]

    (x, y), plain = long_batch("cpu", dtype), tfl.unfuse(copy.deepcopy(models))
    if is_right:
        expected = outcome(with_update(program), plain, x, y)
        torch.testing.assert_close(outcome(with_update(run), models, x, y), expected, rtol=1e-4, atol=1e-4)
    else:
        with pytest.raises(RuntimeError, match=r"teacher's output layer has changed|modified by an inplace") as error:
            outcome(with_update(run), models, x, y)
        return str(error.value)


def language_models():
    """A student, and a teacher that is wider, pads its vocabulary and caps its logits."""
    import transformers

    sizes = dict(hidden_size=24, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2, head_dim=8)
    options = dict(num_key_value_heads=2, final_logit_softcapping=3.0, use_cache=False, initializer_range=0.3)
    teacher = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(vocab_size=V + 7, **sizes, **options))
    return llama(use_cache=False), teacher.eval()


def language_step(student, teacher, inputs):
    output = student(**inputs)
    with torch.no_grad():
        taught = teacher(inputs["input_ids"]).logits[:, :-1, :V].float()
    by_token = kl(output.logits[:, :-1].float() / 2, taught / 2, "none").sum(-1)
    kept = inputs["labels"][:, 1:] != -100
    return 0.5 * output.loss + 0.5 * 2**2 * (by_token * kept).sum() / kept.sum()


def language_outcome(step, student, teacher, inputs):
    student.zero_grad()
    loss = step(student, teacher, inputs)
    loss.backward()
    return [loss.detach(), *(each.grad for each in student.parameters() if each.requires_grad)]


def weighted_by(probabilities):
    return on_logits(lambda s, t, y: (probabilities(s, t) * (s.log_softmax(-1) - t.log_softmax(-1))).sum(-1))


def terms_of(input, target, **options):
    return on_logits(lambda s, t, y: F.kl_div(input(s), target(t), **{"reduction": "sum"} | options))


def log_probs(z):
    return z.log_softmax(-1)


def probs(z):
    return z.softmax(-1)


COMPUTED = {
    "both need a gradient": lambda m, x, y: kl(m.student(x), m.teacher(x)),
    "a learned temperature": lambda m, x, y: kl(*(z / m.student.scale for z in m(x))),
    "logits for log-probs": terms_of(lambda s: s, probs),
    "probabilities for log-probs": terms_of(log_probs, probs, log_target=True),
    "scaled log-probs": terms_of(lambda s: 2 * log_probs(s), probs),
    "scaled probabilities": terms_of(log_probs, lambda t: probs(t) / 2),
    "cut after the softmax": terms_of(lambda s: log_probs(s)[..., :-2], lambda t: probs(t)[..., :-2]),
    "broadcast": terms_of(log_probs, lambda t: probs(t[:1])),
    "over the tokens": terms_of(log_probs, lambda t: t.softmax(1)),
    "float64": terms_of(lambda s: log_probs(s.double()), probs),
    "a deprecated reduction": terms_of(log_probs, probs, size_average=True),
    "torch.kl_div": on_logits(lambda s, t, y: torch.kl_div(log_probs(s), probs(t), 2)),
    "the terms": on_logits(lambda s, t, y: kl(s, t, "none") + 0),
    "the terms over the tokens": on_logits(lambda s, t, y: kl(s, t, "none").sum(1)),
    "some of the terms": on_logits(lambda s, t, y: kl(s, t, "none")[..., :5].sum(-1)),
    "a softmax of the terms": on_logits(lambda s, t, y: kl(s, t, "none").softmax(-1).square().sum(-1)),
    "the ratio alone": on_logits(lambda s, t, y: (log_probs(s) - log_probs(t)).sum(-1)),
    "detached weights": weighted_by(lambda s, t: probs(s.detach())),
    "other weights": weighted_by(lambda s, t: probs(t / 2)),
    "other tokens' weights": weighted_by(lambda s, t: probs(t.flip(0))),
    "weighted twice": weighted_by(lambda s, t: probs(t) * probs(t)),
}
