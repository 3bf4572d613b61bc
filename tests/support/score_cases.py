"""Seeded arguments for the softmax and the ranking losses."""

import torch
from formulas import learned

LOSSES = {"softmax_loss": {}, "ranking_loss": {"margin": 0.25}, "logistic_loss": {}}


def attention(device, dtype, shape, *, mask=None, bias=None, additive=None, **options):
    """`mask`, `additive` and `bias` are shapes."""
    made = {"input": learned(*shape, device=device, dtype=dtype), **options}
    if mask is not None:
        made["mask"] = torch.rand(mask, device=device) < 0.7
    if additive is not None:
        made["mask"] = learned(*additive, device=device, dtype=dtype)
    if bias is not None:
        made["bias"] = learned(*bias, device=device, dtype=dtype)
    return made


def scores(device, rows, width, dtype=torch.float32, weighted=False):
    made = {
        "pos_scores": learned(rows, device=device, dtype=dtype),
        "neg_scores": learned(rows, width, device=device, dtype=dtype),
    }
    return made | {"weight": (torch.rand(rows, device=device) + 0.5).requires_grad_()} if weighted else made


def embeddings(device, dtype=torch.float32, rows=37, negatives=150, width=24):
    sizes = {"query": rows, "positive": rows, "negatives": negatives}
    return {name: learned(size, width, device=device, dtype=dtype, spread=0.6) for name, size in sizes.items()}


def corrections(made, ids=torch.int64):
    rows, negatives, device = len(made["query"]), len(made["negatives"]), made["query"].device
    return made | {
        "weight": (torch.rand(rows, device=device) + 0.5).requires_grad_(),
        "positive_log_q": learned(rows, device=device),
        "negative_log_q": learned(negatives, device=device),
        "positive_ids": torch.randint(9, (rows,), device=device).to(ids),
        "negative_ids": torch.randint(7, (negatives,), device=device).to(ids),
        "logit_scale": torch.tensor(1.7, device=device, requires_grad=True),
    }


def deepspeed_call(scores, **changes):
    absent = torch.empty(1)
    return dict(
        attn_scores=scores, attn_mask=absent, alibi=absent, triangular=False, recompute=False, local_attention=False,
        window_size=1, async_op=False, layer_scale=1.0, head_offset=0, mp_size=1,
    ) | changes  # fmt: skip
