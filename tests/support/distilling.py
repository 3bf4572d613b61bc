"""The divergence's unfused formula, and seeded arguments for it."""

import torch
import torch.nn.functional as F
from cases import arguments as loss_arguments
from reference import assert_as_accurate, eager_errors_nearby, results

import torch_fused_losses as tfl

BETAS = {"forward KL": 0.0, "reverse KL": 1.0, "Jensen-Shannon": 0.3}

# `arguments` turns the strings and `True`s into tensors.
OPTIONS = {
    "mean": {},
    "no mask": {"masked": None},
    "sum": {"reduction": "sum", "bias": True},
    "none": {"reduction": "none", "sample_weight": True},
    "sample weights": {"sample_weight": True},
    "normalizer": {"normalizer": 7.0, "sample_weight": True},
    "learned normalizer": {"normalizer": "learned"},
    "scales": {"logit_scale": -0.7, "teacher_logit_scale": 1.3, "bias": True},
    "learned scale": {"logit_scale": "learned", "softcap": 4.0, "bias": True},
    "caps": {"softcap": 3.0, "teacher_softcap": 5.0, "temperature": 0.7},
    "temperatures": {"temperature": "by token", "softcap": 3.0, "teacher_softcap": 4.0, "logit_scale": 1.3},
    "padding": {"vocab_size": True, "teacher_padding": 40, "bias": True},
}


def _log_probs(input, weight, bias, scale, softcap, temperature, classes):
    z = F.linear(input, weight, bias)[..., :classes]
    z = z.to(torch.promote_types(z.dtype, torch.float32)) * scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return (z / (temperature[..., None] if torch.is_tensor(temperature) else temperature)).log_softmax(-1)


def _kl(log_p, log_q):
    is_possible = log_p > -torch.inf
    return (log_p.exp() * (log_p.where(is_possible, 0) - log_q.where(is_possible, 0))).sum(-1)


def formula(input, linear_weight, teacher_input, teacher_weight, *, beta=0.0, mask=None, temperature=1.0,
            linear_bias=None, logit_scale=1.0, softcap=None, teacher_bias=None, teacher_logit_scale=1.0,
            teacher_softcap=None, reduction="mean", sample_weight=None, normalizer=None, vocab_size=None,
            workspace_bytes=None):  # fmt: skip
    student = _log_probs(input, linear_weight, linear_bias, logit_scale, softcap, temperature, vocab_size)
    teacher = _log_probs(
        teacher_input, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap, temperature, vocab_size
    ).detach()
    if beta in (0, 1):
        losses = _kl(student, teacher) if beta else _kl(teacher, student)
    else:
        shares = torch.tensor([beta, 1 - beta], dtype=torch.float64).log().tolist()
        mixture = torch.logaddexp(teacher.clamp(min=-1e30) + shares[0], student.clamp(min=-1e30) + shares[1])
        losses = beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)
    weights = torch.ones_like(losses) if sample_weight is None else sample_weight
    if mask is not None:
        losses, weights = losses.where(mask, 0), weights * mask
    if reduction == "none":
        return losses * weights
    divisor = 1 if reduction == "sum" else weights.sum() if normalizer is None else normalizer
    return (losses * weights).sum() / divisor


def arguments(device, dtype=torch.float32, rows=(37,), width=301, hidden=32, teacher_hidden=48, *, masked=0.25,
              distance=None, teacher_dtype=None, teacher_padding=0, **options):  # fmt: skip
    """Given a `distance`, the teacher is the student with that much relative noise in its operands."""
    made = loss_arguments(device, dtype, rows, width, hidden, **options)
    del made["target"]
    teacher = loss_arguments(
        device, teacher_dtype or dtype, rows, width + teacher_padding, teacher_hidden, bias="linear_bias" in made
    )
    for name in ("input", "linear_weight", "linear_bias"):
        if name in made:
            tensor = teacher[name] if distance is None else made[name] * (1 + distance * torch.randn_like(made[name]))
            made[f"teacher_{name.removeprefix('linear_')}"] = tensor.detach()
    return made if masked is None else made | {"mask": (torch.rand(rows) >= masked).to(device)}


def assert_matches(made, function=tfl.linear_divergence, any_size=False):
    """The result and each gradient against float64, under a random upstream gradient."""
    with torch.no_grad():
        upstream = torch.randn_like(formula(**made))
    exact, eager = results(formula, made, upstream, torch.float64), results(formula, made, upstream)
    ours = results(function, made, upstream)
    dtype = min(made["input"].dtype, made["teacher_input"].dtype, key=lambda each: -torch.finfo(each).eps)
    for name in exact:
        assert ours[name].dtype == eager[name].dtype, name
        is_one_draw = any_size or not exact[name].dim()
        nearby = eager_errors_nearby(formula, made, upstream, name, exact[name]) if is_one_draw else ()
        assert_as_accurate(name, ours[name], eager[name], exact[name], dtype, nearby)
    return ours
