"""Seeded arguments for the losses and the per-token statistics."""

import torch
from reference import blend

import torch_fused_losses as tfl

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# Each is a set of options; `arguments` turns the strings and `True`s into tensors.
OPTIONS = {
    "mean": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "class weights": {"weight": True},
    "smoothing": {"label_smoothing": 0.1, "weight": True},
    "z-loss": {"z_loss": 0.01, "weight": True},
    "sample weights": {"sample_weight": True, "weight": True},
    "normalizer": {"normalizer": 7.0, "sample_weight": True},
    "learned normalizer": {"normalizer": "learned"},
    "scale": {"logit_scale": 0.7},
    "learned scale": {"logit_scale": "learned", "softcap": 4.0},
    "softcap": {"softcap": 3.0, "logit_scale": 1.3},
    "capped sample weights": {"softcap": 3.0, "sample_weight": True, "reduction": "sum"},
    "softcap alone": {"softcap": 30.0},
    "temperature": {"temperature": 0.7, "softcap": 3.0, "logit_scale": 1.3},
    "temperatures": {"temperature": "by token", "label_smoothing": 0.1},
    "capped temperatures": {"temperature": "by token", "softcap": 3.0, "logit_scale": 1.3},
    "padding": {"vocab_size": True, "label_smoothing": 0.2},
    "ignore zero": {"ignore_index": 0},
    "probabilities": {"probabilities": True},
    "weighted probabilities": {"probabilities": True, "weight": True, "label_smoothing": 0.1, "vocab_size": True,
                               "sample_weight": True, "softcap": 5.0, "z_loss": 0.01},
    "everything": {"weight": True, "label_smoothing": 0.1, "z_loss": 0.01, "sample_weight": True, "softcap": 5.0,
                   "logit_scale": "learned", "vocab_size": True, "reduction": "none"},
}  # fmt: skip

# A value for each logit option that turns it on. Tests try each in every form of the loss, and compile them together.
LOGIT_SAMPLES = {"logit_scale": -1.3, "softcap": 3.0, "temperature": 0.7}

# Sizes and options that lead to each way of computing a loss.
SCHEDULES = {
    "logits": {},
    "gradients in forward": {"hidden": 32, "bias": True},
    "recomputed": {"hidden": 32, "bias": True, "workspace_bytes": 2**12},
}

# The same for the per-token statistics. `ids` is the shape of each token's ids.
STATS_SCHEDULES = {
    "statistics of logits": {"ids": (3,), "entropy": True},
    "linear statistics": {"ids": (3,), "entropy": True, "hidden": 32, "bias": True},
    "support of logits": {"ids": (2,), "support": 5},
    "linear support": {"ids": (), "support": 5, "hidden": 32, "bias": True},
}
EVERY_SCHEDULE = SCHEDULES | STATS_SCHEDULES


def _support_and_index(rows, classes, size, ids, padding):
    """As with a sampler, a few classes are in most supports. Some ids repeat, and the padding may stand anywhere."""
    ranks = ((classes + 1) ** torch.rand(*rows, size)).long().clamp(max=classes) - 1
    support = torch.randperm(classes)[ranks]
    slots = torch.randint(size, (*rows, *(ids or (1,))))
    is_padding = (torch.rand(support.shape) < 0.2).scatter(-1, slots, False)
    return support.masked_fill(is_padding, padding), support.gather(-1, slots).view((*rows, *ids))


def arguments(device, dtype=torch.float32, rows=(37,), width=301, hidden=None, *, ignored=0.25, bias=False,
              probabilities=False, ids=None, support=None, **options):  # fmt: skip
    """Keyword arguments of `cross_entropy` or, given `hidden`, of `linear_cross_entropy`. Given `ids`, of `stats`.

    `support` is the number of ids in each token's support.
    """

    def learned(tensor, dtype):
        return tensor.to(device, dtype).requires_grad_()

    wide = torch.promote_types(dtype, torch.float32)
    if hidden is None:
        made = {"input": learned(2 * torch.randn(*rows, width), dtype)} | ({"dim": -1} if ids is None else {})
    else:
        made = {
            "input": learned(torch.randn(*rows, hidden), dtype),
            "linear_weight": learned(torch.randn(width, hidden) * 2 / hidden**0.5, dtype),
        }
        if bias:
            made["linear_bias"] = learned(torch.randn(width), dtype)
    if options.get("vocab_size") is True:
        options["vocab_size"] = max(1, width - 11)
    classes = options.get("vocab_size", width)
    if ids is not None:
        index = torch.randint(classes, (*rows, *ids))
        if support is not None:
            drawn, index = _support_and_index(rows, classes, support, ids, options.get("ignore_index", -100))
            made["support"] = drawn.to(device)
        masked = torch.rand(*rows, *[1] * len(ids), 1)[..., 0] < ignored
        if ids:
            # Some ids repeat, and some single ones are masked.
            index = index.where(torch.rand(index.shape) < 0.7, index[..., :1])
            masked = masked | (torch.rand(index.shape) < ignored)
        made["index"] = index.masked_fill(masked, options.get("ignore_index", -100)).to(device)
    elif probabilities:
        made["target"] = learned(torch.randn(*rows, width).softmax(-1), wide)
    else:
        target = torch.randint(classes, rows)
        made["target"] = target.masked_fill(torch.rand(rows) < ignored, options.get("ignore_index", -100)).to(device)
    if options.get("weight") is True:
        options["weight"] = (0.2 + torch.rand(classes)).to(device, wide)
    if options.get("sample_weight") is True:
        options["sample_weight"] = learned(0.2 + torch.rand(rows), wide)
    if options.get("temperature") == "by token":
        options["temperature"] = (0.4 + 1.6 * torch.rand(rows)).to(device, wide)
    for name, value in (("logit_scale", 0.8), ("normalizer", 11.0)):
        if options.get(name) == "learned":
            options[name] = learned(torch.tensor(value), wide)
    return made | options


def stats(input, index, linear_weight=None, **options):
    if linear_weight is None:
        return tfl.token_stats(input, index, **options)
    return tfl.linear_token_stats(input, linear_weight, index, **options)


def loss(**arguments):
    """Whichever of our functions takes these arguments, as one tensor."""
    if "index" in arguments:
        return blend(stats(**arguments))
    return (tfl.linear_cross_entropy if "linear_weight" in arguments else tfl.cross_entropy)(**arguments)
