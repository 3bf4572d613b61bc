"""Random calls of every op. A family draws options and widths, and returns what makes a case of some token count."""

import math
from collections import namedtuple
from functools import partial

import bags
import cases
import distilling
import formulas
import reference
import torch
from score_cases import LOSSES, attention, corrections, embeddings, scores

import torch_fused_losses as tfl

Case = namedtuple("Case", "function arguments check")  # `check(function, arguments)` compares with float64
Limits = namedtuple("Limits", "tokens width hidden elements")
FULL, SMALL = Limits(20000, 70000, 2100, 2**24), Limits(150, 600, 140, 2**14)


def size(rng, most, least=1):
    """Each order of magnitude is as likely, and half of the larger sizes allow vector loads."""
    drawn = round(math.exp(rng.uniform(math.log(least), math.log(max(least, most)))))
    return drawn // 16 * 16 if drawn > 32 and rng.random() < 0.5 else drawn


def some(rng, chance=0.3, **options):
    return {name: value for name, value in options.items() if rng.random() < chance}


def _logit_options(rng, limits, linear):
    options = some(
        rng, logit_scale=rng.choice([0.7, 2.5, "learned"]), softcap=rng.choice([3.0, 30.0]), vocab_size=True,
        ignore_index=rng.choice([-1, -100]),
    )  # fmt: skip
    options |= some(rng, temperature=rng.choice([0.6, "by token"]))
    options |= {"width": size(rng, limits.width, 13 if "vocab_size" in options else 2)}
    if linear:
        options |= {"hidden": size(rng, limits.hidden, 8), **some(rng, 0.4, bias=True)}
        options |= some(rng, 0.5, workspace_bytes=rng.choice([1100, 3100]) * options["width"])
    return options


def _add_to_first_support(made):
    """The first token's ids all become class 0, which its support gains."""
    first = (0,) * (made["support"].dim() - 1)
    made["index"][first] = made["support"][first][0] = 0


def _head_or_logits(rng, device, dtype, options):
    """What draws the arguments for a token count."""
    frozen = rng.choice(["input", "linear_weight", None, None, None]) if "hidden" in options else None
    is_batched = rng.random() < 0.3

    def make(tokens):
        rows = (2, tokens // 2) if is_batched and tokens > 1 else (tokens,)
        made = cases.arguments(device, dtype, rows, ignored=rng.choice([0, 0.3, 0.95]), **options)
        ids = made.get("target", made.get("index"))
        if not ids.is_floating_point():
            ids.view(-1)[0] = 0  # the mean of no rows is NaN
        if "support" in made:
            _add_to_first_support(made)
        if frozen:
            made[frozen].requires_grad_(False)
        return made

    return make


def _loss(rng, device, dtype, limits, linear, **fixed):
    options = _logit_options(rng, limits, linear) | fixed | {"reduction": rng.choice(["mean", "mean", "sum", "none"])}
    options |= some(rng, weight=True, label_smoothing=0.1, z_loss=0.01, sample_weight=True)
    options |= some(rng, 0.15, probabilities=True)
    if options["reduction"] == "mean":
        options |= some(rng, normalizer=rng.choice([7.0, "learned"]))
    make, function = _head_or_logits(rng, device, dtype, options), cases.loss
    if linear and rng.random() < 0.2:

        def function(**made):
            return tfl.linear_cross_entropy_with_stats(**made, entropy=True, argmax=True)[0]

    check = partial(reference.assert_matches, any_size=True)
    return options["width"], lambda tokens: Case(function, make(tokens), check)


def _statistics(rng, device, dtype, limits, linear, with_support=False):
    options = _logit_options(rng, limits, linear) | some(rng, 0.5, entropy=True, argmax=True)
    options |= {"support": size(rng, limits.hidden // 4, 2)} if with_support else {}
    make = _head_or_logits(rng, device, dtype, options | {"ids": rng.choice([(), (), (2,), (11,)])})
    fields = ["log_prob", *some(rng, 0.5, lse=True), *(["entropy"] if "entropy" in options else [])]
    check = partial(reference.assert_stats_match, learned=fields, any_size=True)
    return max(options["width"], options.get("support", 0)), lambda tokens: Case(cases.stats, make(tokens), check)


def _divergence(rng, device, dtype, limits):
    options = _logit_options(rng, limits, linear=True) | {"reduction": rng.choice(["mean", "mean", "sum", "none"])}
    options.pop("ignore_index", None)
    options |= {"beta": rng.choice([0.0, 0.0, 1.0, 0.5, 0.01]), "teacher_hidden": size(rng, limits.hidden, 8)}
    options |= some(rng, sample_weight=True, teacher_softcap=20.0, teacher_logit_scale=0.8, distance=0.05)
    if options["reduction"] == "mean":
        options |= some(rng, normalizer=rng.choice([7.0, "learned"]))
    frozen = rng.choice(["input", "linear_weight", None, None, None])

    def make(tokens):
        made = distilling.arguments(device, dtype, (tokens,), masked=rng.choice([0, 0.3, 0.95]), **options)
        made["mask"][0] = True  # the mean of no rows is NaN
        if frozen:
            made[frozen].requires_grad_(False)
        return Case(tfl.linear_divergence, made, lambda function, made: distilling.assert_matches(made, function, True))

    return 2 * options["width"], make


def _bags(rng, device, dtype, limits):
    options = {"width": size(rng, limits.hidden // 4), "rows": size(rng, 40000), **rng.choice([*bags.MODES.values()])}
    options |= some(rng, include_last_offset=True, padding_idx=rng.choice([0, -1]))
    options |= {"tail": 3} if "include_last_offset" in options else {}
    if options["mode"] != "max":
        options |= some(rng, **{rng.choice(["scale_grad_by_freq", "sparse"]): True})
    longest, ids = size(rng, limits.tokens // 20, 2), rng.choice([torch.int32, torch.int64])

    def make(tokens):
        lengths = [rng.randrange(longest + 1) for _ in range(min(tokens, 1 + limits.tokens // 10 // longest))]
        made = bags.arguments(device, dtype, [1, *lengths], **options)
        made["input"][::3] = options["rows"] - 1  # a hot row
        return Case(
            tfl.embedding_bag, made | {name: made[name].to(ids) for name in ("input", "offsets")}, bags.assert_matches
        )

    return options["width"], make


def _against(name, precision=None):
    return lambda function, made: formulas.assert_matches(
        function, getattr(formulas, name), made, precision, any_size=True
    )


def _softmax(rng, device, dtype, limits):
    name, width = rng.choice(["softmax", "softmax", "log_softmax"]), size(rng, limits.width, 2)
    heads, dim = rng.choice([(), (3,)]), rng.choice([-1, -1, -2])
    options = some(rng, 0.2, dtype=torch.float32) | {"dim": dim}
    if name == "softmax":
        options |= some(rng, scale=rng.uniform(-1, 1), **{rng.choice(["mask", "additive"]): ()}, bias=())
        if dim == -1:
            options |= some(rng, causal=True, window=size(rng, width, 2), query_offset=size(rng, width))

    def make(tokens):
        shape = (*heads, tokens, width) if dim == -1 else (*heads, width, tokens)
        shapes = {key: shape[-2:] for key in ("mask", "additive", "bias") if key in options}
        made = attention(device, dtype, shape, **{k: v for k, v in options.items() if k != "dtype"} | shapes)
        return Case(getattr(tfl, name), made | {"dtype": options.get("dtype")}, _against(name, dtype))

    return width * math.prod(heads), make


def _ranking(rng, device, dtype, limits):
    name, width, weighted = rng.choice([*LOSSES]), size(rng, limits.width), rng.random() < 0.5
    options = LOSSES[name] | {"reduction": rng.choice(["sum", "mean", "none"])}

    def make(tokens):
        return Case(getattr(tfl, name), scores(device, tokens, width, dtype, weighted) | options, _against(name))

    return width, make


def _sampled(rng, device, dtype, limits):
    negatives, hidden = size(rng, limits.width, 8), size(rng, limits.hidden // 4, 8)
    left_out = some(rng, 0.5, weight=0, positive_log_q=0, negative_log_q=0, _ids=0, logit_scale=0)
    options = {"reduction": rng.choice(["sum", "mean", "none"]), **some(rng, workspace_bytes=1100 * negatives)}

    def make(tokens):
        made = corrections(embeddings(device, dtype, tokens, negatives, hidden))
        made["query"].detach().mul_(4 / hidden**0.5)
        made = {name: value for name, value in made.items() if not name.endswith(tuple(left_out))}
        return Case(tfl.sampled_softmax_loss, made | options, _against("sampled_softmax_loss", dtype))

    return negatives, make


# Each returns the elements that a token adds, and what makes a `Case`.
FAMILIES = {
    "logits": partial(_loss, linear=False),
    "head": partial(_loss, linear=True),
    "statistics of logits": partial(_statistics, linear=False),
    "statistics of a head": partial(_statistics, linear=True),
    "support of logits": partial(_statistics, linear=False, with_support=True),
    "support of a head": partial(_statistics, linear=True, with_support=True),
    "shard": lambda rng, *rest, group: _loss(rng, *rest, rng.random() < 0.6, group=group),
    "divergence": _divergence,
    "bags": _bags,
    "softmax": _softmax,
    "ranking": _ranking,
    "sampled": _sampled,
}
