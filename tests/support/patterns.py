"""Programs on an output layer's logits, with the ops that each calls under `fuse` the first time that it runs."""

import numpy as np
import torch
import torch.nn.functional as F
from fusing import B, T, V
from transformers.trainer_pt_utils import LabelSmoother

LOSS, STATS, REAL = "linear_cross_entropy", "linear_token_stats", None


def wide(logits):
    """As `float()`, which would narrow the float64 reference."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def flat_loss(logits, y, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), y.reshape(-1), **options)


def masked_loss(logits, y, kept, **options):
    """With one mask for both, or torch.compile may not see that their counts agree."""
    return F.cross_entropy(logits[kept], y[kept], **options)


def ids(y):
    return y.clamp(min=0)[..., None]


def in_place(m, x, y):
    logits = m(x)
    logits += m.offset
    logits /= 4
    logits.mul_(m.scale * 3)
    return flat_loss(logits, y)


def gather_less_lse(m, x, y):
    logits = wide(m(x))
    return logits.gather(-1, ids(y))[..., 0] - logits.logsumexp(-1)


def z_loss(m, x, y):
    logits = wide(m(x))
    return flat_loss(logits, y) + 0.1 * torch.logsumexp(logits, dim=-1).square().mean()


def accuracy(m, x, y):
    logits = m(x)
    return flat_loss(logits, y), logits.detach().argmax(-1)


def entropy_from_log_probs(m, x, y):
    log_probs = wide(m(x)).log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1)


def entropy_from_logits(m, x, y):
    logits = wide(m(x))
    weighted = torch.sum(F.softmax(logits, dim=-1) * logits, dim=-1)
    return torch.logsumexp(logits, dim=-1) - weighted


def two_calls(m, x, y):
    return flat_loss(m(x), y) + flat_loss(m(2 * x), y)


def evaluation(m, x, y):
    with torch.no_grad():
        return flat_loss(m(x), y)


def inference(m, x, y):
    with torch.inference_mode():
        return flat_loss(m(x), y)


FUSED = {
    "flat": (lambda m, x, y: flat_loss(wide(m(x)), y), [LOSS]),
    "classes second": (lambda m, x, y: F.cross_entropy(m(x).transpose(1, 2), y, reduction="none"), [LOSS]),
    "time first": (lambda m, x, y: F.cross_entropy(m(x).permute(1, 2, 0), y.T, reduction="none"), [LOSS]),
    "shifted": (lambda m, x, y: flat_loss(m(x)[..., :-1, :].contiguous(), y[:, 1:], reduction="sum"), [LOSS]),
    "one token": (lambda m, x, y: F.cross_entropy(m(x)[1, -1], ids(y)[0, 0, 0]), [LOSS]),
    "module": (lambda m, x, y: torch.nn.CrossEntropyLoss(label_smoothing=0.1)(m(x).mT, y), [LOSS]),
    "class weights": (lambda m, x, y: flat_loss(m(x), y, weight=m.offset.detach().exp()), [LOSS]),
    "probabilities": (lambda m, x, y: F.cross_entropy(m(x).mT, m.offset.softmax(0).expand(B, T, V).mT), [LOSS]),
    "cut vocabulary": (lambda m, x, y: flat_loss(m(x)[..., : V - 4], y), [LOSS]),
    "scaled": (lambda m, x, y: flat_loss(-0.5 * wide(m(x)) / 3, y), [LOSS]),
    "capped": (lambda m, x, y: flat_loss(torch.tanh(wide(m(x)) / 3.0) * 3.0, y), [LOSS]),
    "learned scale": (lambda m, x, y: flat_loss(m.scale * m(x), y), [LOSS]),
    "in place": (in_place, [LOSS]),
    "bias": (lambda m, x, y: flat_loss((m(x) + m.offset[None]) * 2, y), [LOSS]),
    "boolean mask": (lambda m, x, y: masked_loss(m(x), y, y >= 0), [LOSS]),
    "flat mask": (
        lambda m, x, y: F.cross_entropy(m(x).view(-1, V)[(kept := y.view(-1) >= 0), :], y.view(-1)[kept]),
        [LOSS],
    ),
    "shifted and masked": (lambda m, x, y: masked_loss(m(x)[:, 1:], y[:, 1:], y[:, 1:] >= 0), [LOSS]),
    "an empty mask": (lambda m, x, y: masked_loss(m(x), y, y > V, reduction="sum"), [LOSS]),
    "many tokens": (
        lambda m, x, y: flat_loss(m(x.repeat(3, 1, 1)), y.repeat(3, 1), weight=m.offset.detach().exp()),
        [LOSS],
    ),
    "keywords": (lambda m, x, y: torch.gather(input=wide(m(x)) / np.sqrt(2), dim=2, index=ids(y)), [STATS]),
    "repeated ids": (lambda m, x, y: flat_loss(m(x)[:, y.new_tensor([0, 0, 3])], y[:, :3]), [LOSS]),
    "nll_loss": (lambda m, x, y: F.nll_loss(F.log_softmax(wide(m(x)), dim=-1).view(-1, V), y.view(-1)), [LOSS]),
    "log-probs": (lambda m, x, y: wide(m(x)).log_softmax(-1).gather(-1, ids(y)), [STATS]),
    "several ids": (lambda m, x, y: wide(m(x)).mT.log_softmax(1).gather(1, ids(y)[:, :3].expand(B, 3, T)), [STATS]),
    "gather less logsumexp": (gather_less_lse, [STATS]),
    "z-loss": (z_loss, [LOSS, STATS]),
    "accuracy": (accuracy, [LOSS, STATS]),
    "entropy from log-probs": (entropy_from_log_probs, [STATS]),
    "entropy from logits": (entropy_from_logits, [STATS]),
    "mean log-prob": (lambda m, x, y: wide(m(x)).log_softmax(-1).mean(-1, keepdim=True), [STATS]),
    "capped mean log-prob": (lambda m, x, y: wide(m(x)).tanh().log_softmax(-1)[:, 1:].sum(-1), [LOSS]),
    "label smoothing": (lambda m, x, y: LabelSmoother(0.1)({"logits": m(x)}, y, shift_labels=True), [STATS]),
    "an adapter": (lambda m, x, y: flat_loss(m(x) + m(x[..., :1] * x).to(x.dtype) / 4, y), [LOSS]),
    "two calls": (two_calls, [LOSS, LOSS]),
    "sum of two": (lambda m, x, y: flat_loss(m(x) + m(x.flip(0)) * 0.5, y), [LOSS]),
    "detached": (lambda m, x, y: flat_loss(m(x).detach(), y), [LOSS]),
    "evaluation": (evaluation, [LOSS]),
    "inference": (inference, [LOSS]),
}


def lse_less_gather(m, x, y):
    logits = wide(m(x))
    return logits.logsumexp(-1) - logits.gather(-1, ids(y))[..., 0]


def beside(*others, picked=lambda values, kept: values, **options):
    """The loss on the `picked` tokens, and then other uses of all the logits."""

    def program(m, x, y):
        logits, weight = wide(m(x)), m.offset.detach().exp().to(wide(x).dtype)
        given = {name: weight if name == "weight" else value for name, value in options.items()}
        kept = y > 9
        return flat_loss(picked(logits, kept), picked(y, kept), **given), *(other(logits) for other in others)

    return program


def entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def logged(logits):
    with torch.no_grad():
        return entropy(logits[:, :-1])


def lse(logits):
    return logits.logsumexp(-1, keepdim=True)


def best(logits):
    return logits[:, :-1].argmax(-1)


def z_loss_first(m, x, y):
    logits = wide(m(x))
    return 0.1 * lse(logits).square().mean() + flat_loss(logits, y)


def argmax_first(m, x, y):
    logits = m(x)
    return logits.argmax(-1), flat_loss(logits, y)


def log_probs_and_argmax(m, x, y):
    logits = wide(m(x))
    return logits[:, 1:].log_softmax(-1).gather(-1, ids(y)[:, 1:]), logits.argmax(-1), logged(logits)


# The ops of a later call under `fuse`, and those of a graph. After a loss, a pass for statistics covers only the tokens
# that the loss has left out.
SHARING = {
    "accuracy": (accuracy, [LOSS, STATS], [LOSS, STATS]),
    "z-loss": (z_loss, [STATS], [STATS]),
    "logged": (beside(logged, best), [LOSS, STATS, STATS], [LOSS, STATS, STATS]),
    "all at once": (beside(lse, entropy, best, logged, reduction="none"), [STATS], [STATS]),
    "weighted": (beside(lse, weight=True), [STATS], [STATS]),
    "smoothed": (beside(lse, label_smoothing=0.2, reduction="sum"), [STATS], [STATS]),
    "weighted and smoothed": (beside(lse, weight=True, label_smoothing=0.2), [LOSS, STATS], [LOSS, STATS]),
    "shifted": (beside(entropy, picked=lambda values, _: values[:, 1:]), [STATS], [STATS]),
    "last token": (beside(lse, picked=lambda values, _: values[:, -2]), [LOSS, STATS], [LOSS, STATS]),
    "masked": (beside(best, picked=lambda values, kept: values[kept], reduction="none"), [LOSS, STATS], [LOSS, STATS]),
    "log-probs and argmax": (log_probs_and_argmax, [STATS] * 3, [STATS] * 3),
    "logsumexp first": (lse_less_gather, [STATS, STATS], [STATS]),
    "z-loss first": (z_loss_first, [STATS, STATS], [STATS]),
    "argmax first": (argmax_first, [STATS, LOSS], [LOSS, STATS]),
}

COMPUTED = {
    "returned": lambda m, x, y: m(x) + 0,
    "top-k": lambda m, x, y: m(x).topk(3).values,
    "classes cut at the front": lambda m, x, y: flat_loss(m(x)[..., 2:], y),
    "classes reshaped": lambda m, x, y: flat_loss(m(x).view(V, -1), ids(y).flatten()[:1].expand(V) % 15),
    "over the tokens": lambda m, x, y: m(x).log_softmax(1).gather(-1, ids(y)),
    "masked classes": lambda m, x, y: flat_loss(m(x).masked_fill(torch.arange(V, device=x.device) > 38, -1e9), y),
    "a bias for each token": lambda m, x, y: flat_loss(m(x) + x[..., :1], y),
    "a bias after a scale": lambda m, x, y: flat_loss(m(x) / 8 + m.offset, y),
    "a bias after the cap": lambda m, x, y: flat_loss(m(x).tanh() + m.offset, y),
    "a learned cap": lambda m, x, y: flat_loss(m(x).tanh() * m.scale, y),
    "two caps": lambda m, x, y: flat_loss(m(x).tanh().tanh(), y),
    "float64": lambda m, x, y: flat_loss(m(x).double(), y),
    "a scale on detached logits": lambda m, x, y: flat_loss(m(x).detach() * m.scale, y),
    "log-probs cut": lambda m, x, y: F.nll_loss(m(x).log_softmax(-1)[..., :38].mT, y),
    "cast to integers": lambda m, x, y: m(x).to(torch.int32).logsumexp(-1),
    "the least likely": lambda m, x, y: (-m(x).log_softmax(-1)).argmax(-1),
    "rounding division": lambda m, x, y: flat_loss(torch.div(m(x), 0.01, rounding_mode="floor") / 100 + 0 * m.scale, y),
}
