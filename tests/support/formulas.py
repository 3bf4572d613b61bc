"""The unfused softmax and ranking losses, sharing no code with the package, and the comparison against them."""

import torch
import torch.nn.functional as F
from reference import assert_as_accurate, eager_errors_nearby, results


def widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def softmax(input, dim=-1, *, dtype=None, scale=1.0, mask=None, bias=None, causal=False, window=None, query_offset=0):
    """Its scores are float32, so that eager's error is only that of the softmax itself."""
    dtype = torch.float64 if input.dtype == torch.float64 else dtype or input.dtype
    z = widened(input.to(dtype)) * scale
    for added in (bias, mask):
        if added is not None:
            z = z.masked_fill(~added, -torch.inf) if added.dtype == torch.bool else z + added
    if causal or window:
        positions = torch.arange(z.shape[-2], device=z.device)[:, None] + query_offset
        keys = torch.arange(z.shape[-1], device=z.device)
        z = z.masked_fill(keys > positions, -torch.inf) if causal else z
        z = z.masked_fill(keys <= positions - window, -torch.inf) if window else z
    empty = (z == -torch.inf).all(dim, keepdim=True)
    return Rounded.apply(z.masked_fill(empty, 0), dim, dtype) * ~empty


def log_softmax(input, dim=-1, *, dtype=None):
    dtype = torch.float64 if input.dtype == torch.float64 else dtype or input.dtype
    return input.log_softmax(dim, dtype=dtype)


class Rounded(torch.autograd.Function):
    """As PyTorch's softmax does, backward starts from the result in its own dtype."""

    @staticmethod
    def forward(ctx, z, dim, dtype):
        result, ctx.dim = z.softmax(dim).to(dtype), dim
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, upstream):
        y, g = widened(ctx.saved_tensors[0]), widened(upstream)
        return y * (g - (g * y).sum(ctx.dim, keepdim=True)), None, None


def reduced(rows, weight, reduction):
    weight = torch.ones_like(rows) if weight is None else weight.to(rows.dtype)
    rows = rows * weight
    return rows if reduction == "none" else rows.sum() / (weight.sum() if reduction == "mean" else 1)


def softmax_loss(pos_scores, neg_scores, weight=None, *, reduction="sum"):
    scores = torch.cat([widened(pos_scores)[:, None], widened(neg_scores)], 1)
    return reduced(-scores.log_softmax(1)[:, 0], weight, reduction)


def ranking_loss(pos_scores, neg_scores, weight=None, *, margin, reduction="sum"):
    violations = widened(neg_scores) - widened(pos_scores)[:, None] + margin
    # Not `clamp`, whose gradient at zero changes between versions of PyTorch. Ours is documented to be active there.
    hinges = violations.masked_fill(violations < 0, 0)
    return reduced(hinges.sum(1), weight, reduction)


def logistic_loss(pos_scores, neg_scores, weight=None, *, reduction="sum"):
    of_negatives = -F.logsigmoid(-widened(neg_scores)).sum(1) / max(neg_scores.shape[1], 1)
    return reduced(of_negatives - F.logsigmoid(widened(pos_scores)), weight, reduction)


def sampled_softmax_loss(
    query, positive, negatives, weight=None, *, positive_log_q=None, negative_log_q=None, positive_ids=None,
    negative_ids=None, logit_scale=1.0, reduction="mean", workspace_bytes=None,
):  # fmt: skip
    own, others = logit_scale * widened((query * positive).sum(1)), logit_scale * widened(query @ negatives.T)
    own = own if positive_log_q is None else own - positive_log_q
    others = others if negative_log_q is None else others - negative_log_q
    if positive_ids is not None:
        others = others.masked_fill(positive_ids[:, None] == negative_ids, -torch.inf)
    return softmax_loss(own, others, weight, reduction=reduction)


def assert_matches(function, formula, arguments, precision=None, upstream=None, any_size=False):
    """Compare the result and every gradient under a random upstream gradient. `precision` is the operands' dtype."""
    if upstream is None:
        with torch.no_grad():
            upstream = torch.randn_like(formula(**arguments))
    exact = results(formula, arguments, upstream, torch.float64)
    eager, ours = (results(each, arguments, upstream) for each in (formula, function))
    for name in exact:
        assert ours[name].dtype == eager[name].dtype, name
        dtype = max(ours[name].dtype, precision or ours[name].dtype, key=lambda dtype: torch.finfo(dtype).eps)
        nearby = eager_errors_nearby(formula, arguments, upstream, name, exact[name]) if any_size else ()
        assert_as_accurate(name, ours[name], eager[name], exact[name], dtype, nearby)
    return ours


def learned(*shape, device, dtype=torch.float32, spread=2.0):
    return (spread * torch.randn(shape, device=device)).to(dtype).requires_grad_()
