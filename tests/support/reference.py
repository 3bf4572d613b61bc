"""The unfused formulas, sharing no code with the package, and the comparison against them."""

from collections import namedtuple
from functools import partial

import torch
import torch.nn.functional as F

Stats = namedtuple("Stats", "log_prob lse entropy argmax")


def cross_entropy(
    input, target, weight=None, *, dim=1, reduction="mean", label_smoothing=0.0, sample_weight=None, z_loss=0.0,
    normalizer=None, ignore_index=-100, logit_scale=1.0, softcap=None, vocab_size=None, overwrite_input=False,
    group=None, temperature=1.0,
):  # fmt: skip
    dim = 0 if input.dim() == 1 else dim
    z = transformed(input.movedim(dim, -1), logit_scale, softcap, vocab_size, temperature)
    shape, classes = z.shape[:-1], z.shape[-1]
    z = z.reshape(-1, classes)
    weight = None if weight is None else weight[:classes].to(z.dtype)
    if target.is_floating_point():
        target = target.movedim(dim, -1)[..., :classes].reshape(-1, classes).to(z.dtype)
        live = share = torch.ones(len(z), dtype=z.dtype, device=z.device)
    else:
        target = target.reshape(-1).long()
        live = (target != ignore_index).to(z.dtype)
        share = live if weight is None else live * weight[target.clamp(0, classes - 1)]
    rows = F.cross_entropy(
        z, target, weight, reduction="none", ignore_index=ignore_index, label_smoothing=label_smoothing
    )
    if z_loss:
        rows = rows + z_loss * live * z.logsumexp(1).square()
    if sample_weight is not None:
        rows, share = rows * sample_weight.reshape(-1), share * sample_weight.reshape(-1)
    if reduction == "none":
        return rows.view(shape)
    return rows.sum() if reduction == "sum" else rows.sum() / (share.sum() if normalizer is None else normalizer)


def transformed(logits, logit_scale=1.0, softcap=None, vocab_size=None, temperature=1.0):
    """Like a careful eager program, this takes the loss of 16-bit logits in float32."""
    z = logits[..., :vocab_size].to(torch.promote_types(logits.dtype, torch.float32)) * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    return z / (temperature[..., None] if torch.is_tensor(temperature) else temperature)


def linear_cross_entropy(
    input, linear_weight, target, *, linear_bias=None, weight=None, workspace_bytes=None, **options
):
    return cross_entropy(F.linear(input, linear_weight, linear_bias), target, weight, dim=-1, **options)


def token_stats(
    input, index, linear_weight=None, *, linear_bias=None, entropy=False, argmax=False, workspace_bytes=None,
    ignore_index=-100, support=None, **options,
):  # fmt: skip
    z = transformed(input if linear_weight is None else F.linear(input, linear_weight, linear_bias), **options)
    ids = (index if index.dim() == z.dim() else index[..., None]).long()
    wanted, log_probs = ids != ignore_index, z.log_softmax(-1)
    live, drawn = wanted.any(-1), z
    if support is not None:
        listed = (support.long() != ignore_index) & live[..., None]
        counts = torch.zeros_like(z, dtype=torch.int32).scatter_add_(-1, support.long() * listed, listed.int())
        drawn = z.masked_fill((counts == 0) & live[..., None], -torch.inf)
    return Stats(
        drawn.log_softmax(-1).gather(-1, ids * wanted).where(wanted, 0).view(index.shape),
        live * drawn.logsumexp(-1),
        live * -(log_probs.exp() * log_probs).sum(-1) if entropy else None,
        live * z.argmax(-1) if argmax else None,
    )


def blend(stats):
    """One scalar from the differentiable statistics, with a different weight on each entry."""
    fields = [-stats.log_prob, stats.lse, *([] if stats.entropy is None else [stats.entropy])]
    values = torch.cat([field.flatten() for field in fields])
    weights = 1.5 + torch.arange(len(values), device=values.device, dtype=torch.float64).cos()
    return (values * weights).mean().to(values.dtype)


def loss(**arguments):
    """Whichever formula takes these arguments, as one tensor."""
    if "index" in arguments:
        return blend(token_stats(**arguments))
    return (linear_cross_entropy if "linear_weight" in arguments else cross_entropy)(**arguments)


def results(function, arguments, upstream=None, dtype=None):
    """The output and the gradient of every argument that requires one, by name. `dtype` converts the floats first."""

    def leaf(value):
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        return value.detach().to(dtype or value.dtype).requires_grad_(value.requires_grad)

    arguments = {name: leaf(value) for name, value in arguments.items()}
    wanted = {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}
    output = function(**arguments)
    gradients = ()
    if wanted:
        upstream = torch.ones_like(output) if upstream is None else upstream.to(output.dtype)
        gradients = torch.autograd.grad(output, list(wanted.values()), upstream)
    return {"output": output.detach(), **dict(zip(wanted, gradients, strict=True))}


def relative_error(value, exact):
    difference = (value.double() - exact).norm().item()
    return difference and difference / max(exact.norm().item(), 1e-300)


def assert_as_accurate(name, ours, eager, exact, dtype, eager_errors=()):
    """Within twice eager's error of float64, or a few roundings to `dtype` if that is more."""
    assert ours.shape == exact.shape, name
    floor = torch.finfo(dtype).eps * {2: 1, 4: 8, 8: 64}[dtype.itemsize]
    error, allowed = relative_error(ours, exact), max(2 * relative_error(eager, exact), floor)
    if not error <= allowed:
        allowed = max([allowed, *(2 * each for each in eager_errors)])
    assert error <= allowed, f"{name}: relative error {error:.3g} exceeds {allowed:.3g}"


def eager_errors_nearby(formula, arguments, upstream, name, exact, entries=...):
    """Eager's error in these `entries` of a result on slightly different inputs, relative to `exact`.

    Where a result rests on a few rows, or on one sum whose terms cancel, a single run's error is one random draw, and
    two equally good methods would often differ by more than a factor of two.
    """
    (operand,) = arguments.keys() & {"input", "neg_scores", "query"}
    for step in range(1, 7):
        nearby = arguments | {operand: arguments[operand] * (1 + step / 64)}
        eager, wide = (results(formula, nearby, upstream, dtype)[name][entries] for dtype in (None, torch.float64))
        yield (eager - wide).norm().item() / max(exact.norm().item(), 1e-300)


def _non_target_entries(arguments):
    """The gradient entries that no target touches. They are tiny, so a norm over everything would hide them."""
    target, input = arguments.get("target", arguments.get("index")), arguments["input"]
    if target.is_floating_point():
        return {}
    if "linear_weight" in arguments:
        unused = ~torch.isin(
            torch.arange(len(arguments["linear_weight"]), device=target.device), target.long().flatten().contiguous()
        )
        return {"linear_weight": unused, "linear_bias": unused}
    dim = -1 if input.dim() == 1 or "index" in arguments else arguments.get("dim", 1)
    columns = torch.arange(input.shape[dim], device=target.device)
    ids = target if target.dim() == input.dim() else target[..., None]
    return {"input": (columns != ids[..., None]).all(-2).movedim(-1, dim)}


def assert_matches(function, arguments, formula=loss, any_size=False):
    """Compare a loss and all its gradients with the formula, under a random upstream gradient.

    With `any_size`, which allows a single row, eager's error is estimated on nearby inputs for every result.
    """
    with torch.no_grad():
        upstream = torch.randn_like(formula(**arguments))
    if upstream.dim() and upstream.numel():
        upstream[(0,) * upstream.dim()] = 0
    exact = results(formula, arguments, upstream, torch.float64)
    eager = results(formula, arguments, upstream)
    ours = results(function, arguments, upstream)
    dtype = arguments["input"].dtype

    def judge(title, name, entries, precision):
        found = [each[name][entries] for each in (ours, eager, exact)]
        is_one_draw = any_size or name in ("logit_scale", "sample_weight", "normalizer")
        nearby = eager_errors_nearby(formula, arguments, upstream, name, found[2], entries) if is_one_draw else ()
        assert_as_accurate(title, *found, precision, nearby)

    for name in exact:
        assert ours[name].dtype == eager[name].dtype, name
        # The loss on logits in memory is all float32; with a linear layer, eager's own logits are rounded.
        # So may ours be under a soft cap, where a sum of few rows shows the hardware's tanh.
        is_rounded = "linear_weight" in arguments or (
            any_size and "softcap" in arguments and name in ("output", "normalizer") and not upstream.dim()
        )
        judge(name, name, ..., dtype if is_rounded else ours[name].dtype)
    for name, entries in _non_target_entries(arguments).items():
        if name in exact:
            judge(f"non-target {name}", name, entries, dtype)
    return ours


def assert_stats_match(function, arguments, learned=("log_prob", "lse", "entropy"), any_size=False):
    """Compare each statistic with the formula, and the gradients that flow through the `learned` ones."""

    def joined(function):
        def values(**arguments):
            stats = function(**arguments)
            return torch.cat([getattr(stats, name).flatten() for name in learned])

        return values

    assert_matches(joined(function), arguments, joined(token_stats), any_size)
    wide = {k: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in arguments.items()}
    found = function(**arguments), token_stats(**arguments), token_stats(**wide)
    for name, ours, eager, exact in zip(Stats._fields, *found, strict=True):
        assert (ours is None) == (exact is None), name
        if ours is not None:
            assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), name
        if ours is not None and name == "argmax":
            assert ((ours == exact) | (ours == eager)).all()  # rounding may make a tie
        elif ours is not None:
            precision = arguments["input"].dtype if "linear_weight" in arguments else ours.dtype
            field = partial(lambda name, **arguments: getattr(token_stats(**arguments), name), name)
            nearby = eager_errors_nearby(field, arguments, None, "output", exact) if any_size else ()
            assert_as_accurate(name, ours.detach(), eager.detach(), exact.detach(), precision, nearby)
