"""A small call of each op, for the tests that hold all of them to one promise."""

from functools import partial

import bags
import distilling
import formulas
import reference
import torch
import torch.nn.functional as F
from cases import EVERY_SCHEDULE, OPTIONS, arguments, loss
from formulas import learned
from score_cases import embeddings

import torch_fused_losses as tfl


def _scores(device):
    return {"pos_scores": learned(5, device=device), "neg_scores": learned(5, 19, device=device)}


def _attention(device):
    return {"input": learned(2, 5, 9, device=device), "bias": learned(5, 9, device=device), "causal": True}


def _divergence(device, **options):
    return distilling.arguments(device, rows=(3, 4), width=41, bias=True, sample_weight=True, **options)


def _losses(**options):
    return loss, reference.loss, partial(arguments, rows=(3, 4), width=41, **options)


# Each is our function, its unfused formula, and what draws its arguments on a device.
PROGRAMS = {
    **{name: _losses(**options) for name, options in EVERY_SCHEDULE.items() if name != "recomputed"},
    "recomputed": _losses(hidden=8, bias=True, **OPTIONS["everything"]),
    "probabilities": _losses(**OPTIONS["weighted probabilities"]),
    "divergence": (tfl.linear_divergence, distilling.formula, partial(_divergence, beta=0.3)),
    "recomputed divergence": (tfl.linear_divergence, distilling.formula, partial(_divergence, reduction="none")),
    "support beside entropy": _losses(hidden=8, ids=(), support=5, entropy=True, logit_scale="learned"),
    "bag": (tfl.embedding_bag, F.embedding_bag, partial(bags.arguments, mode="sum", weighted=True)),
    "maxima": (tfl.embedding_bag, F.embedding_bag, partial(bags.arguments, mode="max")),
    "softmax": (tfl.softmax, formulas.softmax, _attention),
    "hinge": (partial(tfl.ranking_loss, margin=0.1), partial(formulas.ranking_loss, margin=0.1), _scores),
    "logistic": (
        partial(tfl.logistic_loss, reduction="none"),
        partial(formulas.logistic_loss, reduction="none"),
        _scores,
    ),
    "sampled": (
        tfl.sampled_softmax_loss,
        formulas.sampled_softmax_loss,
        partial(embeddings, rows=9, negatives=20, width=16),
    ),
}


def leaves(made):
    return [value for value in made.values() if getattr(value, "requires_grad", False)]


def floats_of(made):
    return [name for name, value in made.items() if torch.is_tensor(value) and value.is_floating_point()]
