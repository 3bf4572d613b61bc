"""Calls that between them launch each kernel's largest tiles, and each matmul in each of its forms."""

import itertools
import typing
from functools import partial
from unittest import mock

import bags
import distilling
import eight_bits
import torch
from cases import OPTIONS, arguments, loss

import torch_fused_losses as tfl
from torch_fused_losses._ops.linear.kernels import forward_gradients, plans

# A dtype, and how float32 is multiplied.
PRECISIONS = {
    "bf16": (torch.bfloat16, "highest"),
    "fp16": (torch.float16, "highest"),
    "fp32": (torch.float32, "highest"),
    "tf32": (torch.float32, "high"),
}

# A weight that no descriptor can describe goes by pointer: in vectors if it is transposed, else element by element.
LAYOUTS = "aligned", "transposed", "odd"
_TOKENS, _CLASSES = 144, 1024


def _differentiate(output):
    output.backward(torch.ones_like(output))


def _zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def _with_temperature(made):
    return made | {"temperature": torch.ones(made["input"].shape[:-1])}


def _laid_out(weight, layout):
    return (weight.detach().T.contiguous().T if layout == "transposed" else weight.detach()).requires_grad_()


def _head_arguments(dtype, hidden, layout, **options):
    made = arguments("cpu", dtype, (_TOKENS,), _CLASSES - (layout == "odd"), hidden - (layout == "odd"), **options)
    return made | {"linear_weight": _laid_out(made["linear_weight"], layout)}


def _plain_head(*sizes, **options):
    _differentiate(loss(**_head_arguments(*sizes, **options)))


def _short_chunks(*sizes):
    with mock.patch.object(forward_gradients, "SHORT_CHUNK", 2**30):
        _head(*sizes, softcap=5.0)


def _head(*sizes, target_dtype=None, logit_scale=0.7, **options):
    made = _with_temperature(_head_arguments(*sizes, bias=True, logit_scale=logit_scale, **options))
    if target_dtype is not None:
        made["target"] = made["target"].to(target_dtype)
    if "index" in made:
        _differentiate(loss(**made, entropy=True, argmax=True))
    else:
        _differentiate(tfl.linear_cross_entropy_with_stats(**made, entropy=True, argmax=True)[0])


def _sampled(dtype, hidden, layout, **options):
    hidden, negatives = hidden - (layout == "odd"), _CLASSES - (layout == "odd")
    rows = [_zeros(_TOKENS, hidden, dtype=dtype)] * 2 + [_laid_out(_zeros(negatives, hidden, dtype=dtype), layout)]
    ids = {"positive_ids": _zeros(_TOKENS, dtype=torch.int64), "negative_ids": _zeros(negatives, dtype=torch.int64)}
    learned = {"negative_log_q": _zeros(negatives), "logit_scale": _zeros()}
    _differentiate(tfl.sampled_softmax_loss(*rows, **ids, **learned, **options))


def _divergence(dtype, hidden, layout):
    sizes = (_TOKENS,), _CLASSES - (layout == "odd"), hidden - (layout == "odd"), hidden - (layout == "odd")
    made = distilling.arguments("cpu", dtype, *sizes, beta=1.0, bias=True, softcap=5.0, logit_scale=0.7)
    made["linear_weight"] = _laid_out(made["linear_weight"], layout)
    _differentiate(tfl.linear_divergence(**_with_temperature(made)))


def _epilogues(group):
    """Each step of an epilogue may need shared memory of its own, so the calls take all the options that combine."""
    spread = {"weight": True, "label_smoothing": 0.1}
    every = {**spread, "softcap": 5.0, "logit_scale": "learned"}
    return {
        "smoothing": partial(_head, **spread),
        "everything": partial(_head, **every),
        "float64 probabilities": partial(_head, **every, probabilities=True, target_dtype=torch.float64),
        "probabilities": partial(_head, **every, probabilities=True),
        "probabilities, saved": partial(_head, **spread, softcap=5.0, probabilities=True),
        "no options": _plain_head,
        "no options, recomputed": partial(_plain_head, reduction="none", workspace_bytes=2**16),
        "no options, saved": partial(_plain_head, reduction="none"),
        "short chunks": _short_chunks,
        "cap": partial(_head, softcap=5.0),
        "statistics": partial(_head, ids=(3,), softcap=5.0),
        "statistics, recomputed": partial(_head, ids=(3,), softcap=5.0, workspace_bytes=2**16),
        "sharded": partial(_head, **spread, softcap=5.0, group=group),
        "divergence": _divergence,
        "sampled": _sampled,
        "sampled, recomputed": partial(_sampled, workspace_bytes=2**18),
    }


# The epilogues that need the most, which stand for the others outside the usual dtype and layout.
_NEEDIEST = {
    "aligned": ("smoothing", "everything", "probabilities", "divergence"),
    "transposed": ("smoothing", "probabilities", "divergence"),
    "odd": ("probabilities", "divergence"),
}


def _hidden_sizes(chip, itemsize, tf32):
    """The fewest that between them get every tiling of every matmul."""
    sizes_of = {}
    for hidden, epilogue in itertools.product(range(64, 8193, 64), typing.get_args(plans.Epilogue)):
        for matmul, tiling in enumerate(plans.matmul_tilings(chip, itemsize, hidden, epilogue, tf32)):
            sizes_of.setdefault((matmul, epilogue, tiling), []).append(hidden)
    chosen = set()
    for sizes in sorted(sizes_of.values(), key=len):
        if chosen.isdisjoint(sizes):
            chosen.add(sizes[0])
    return sorted(chosen)


def _matmuls(chip, precision, group, exhaustive):
    dtype = PRECISIONS[precision][0]
    for hidden, layout in itertools.product(_hidden_sizes(chip, dtype.itemsize, precision == "tf32"), LAYOUTS):
        for name, call in _epilogues(group).items():
            if exhaustive or (precision, layout) == ("bf16", "aligned") or name in _NEEDIEST[layout]:
                yield f"{layout} head of {hidden}, {name}", partial(call, dtype, hidden, layout)


def _fp8_matmuls(chip):
    """The first size has the narrow tiles of both precisions, and the second the wide ones."""
    options = {"smoothing": {"weight": True, "label_smoothing": 0.1}, "cap": {"softcap": 5.0}}
    has_fp8_cores = chip.has_tma or chip.shared_bytes < 128 * 1024
    for precision, hidden, layout, name in itertools.product(eight_bits.PRECISIONS, (1024, 4096), LAYOUTS, options):
        if has_fp8_cores and (layout == "aligned" or precision == "fp8_gradients"):
            call = partial(eight_bits.forced(precision, _head), **options[name])
            yield f"{precision} {layout} head of {hidden}, {name}", partial(call, torch.bfloat16, hidden, layout)


def _logits(dtype, width, transposed=False, **options):
    made = _with_temperature(arguments("cpu", dtype, (16,), width, **options))
    if transposed:
        made["input"] = _laid_out(made["input"], "transposed")
    _differentiate(loss(**made))


def _around_matmuls(dtype, group):
    """The kernels before and after the matmuls, at their widest tiles."""
    for name in ("smoothing", "sharded", "divergence"):
        _epilogues(group)[name](dtype, 1024, "aligned")
    _head(dtype, 1024, "aligned", ids=(32,))


def _softmax(dtype, *shape, dim=-1):
    mask, bias = _zeros(*shape, dtype=torch.bool), _zeros(*shape)
    _differentiate(tfl.softmax(_zeros(*shape, dtype=dtype), dim, scale=0.5, mask=mask, bias=bias))


def _ranking(dtype):
    for function in partial(tfl.ranking_loss, margin=0.1), tfl.softmax_loss, tfl.logistic_loss:
        _differentiate(function(_zeros(16, dtype=dtype), _zeros(16, 8192, dtype=dtype)))


def _bags(dtype, mode, **options):
    _differentiate(tfl.embedding_bag(**bags.arguments("cpu", dtype, width=1024, **bags.MODES[mode], **options)))


def _adagrad(dtype):
    """Its tile is a whole row."""
    made, table = bags.arguments("cpu"), tfl.nn.EmbeddingBag(11, 16384, dtype=dtype)
    _differentiate(table.fuse_optimizer("rowwise_adagrad", 0.1)(made["input"], made["offsets"]))


_EVERY_OPTION = OPTIONS["weighted probabilities"] | {"logit_scale": "learned"}
_OTHERS = {
    "logits in the most splits": partial(_logits, width=2**21 + 1, ids=(32,), entropy=True, argmax=True),
    "logits with probabilities": partial(_logits, width=8192, **_EVERY_OPTION),
    "transposed logits": partial(_logits, width=64, transposed=True, **_EVERY_OPTION),
    "softmax of the longest held rows": lambda dtype: [_softmax(dtype, 2, n) for n in (2**14, 2**13 * dtype.itemsize)],
    "softmax of streamed rows": lambda dtype: _softmax(dtype, 2, 2**18 + 1),
    "softmax of short odd rows": lambda dtype: _softmax(dtype, 128, 31),
    "softmax of held columns": lambda dtype: _softmax(dtype, 128 * dtype.itemsize, 64, dim=0),
    "softmax of streamed columns": lambda dtype: _softmax(dtype, 4096, 64, dim=0),
    "ranking": _ranking,
    "weighted bags": partial(_bags, mode="weighted", sparse=True, max_norm=1.0),
    "maxima of bags": partial(_bags, mode="max"),
    "bags with Adagrad": _adagrad,
}


def calls(chip, group, exhaustive=False):
    """Yields each call's name, whether it is there for its matmuls or for its other kernels, and what makes it."""

    def under(matmul_precision, call):
        torch.set_float32_matmul_precision(matmul_precision)
        call()

    for name, call in _fp8_matmuls(chip):
        yield name, True, call
    for precision, (dtype, matmul_precision) in PRECISIONS.items():
        for name, call in _matmuls(chip, precision, group, exhaustive):
            yield f"{precision} {name}", True, partial(under, matmul_precision, call)
        others = {"around the matmuls": partial(_around_matmuls, group=group)}
        for name, call in (others if precision == "tf32" else others | _OTHERS).items():
            yield f"{precision} {name}", False, partial(under, matmul_precision, partial(call, dtype))
