"""What the softmax, the ranking losses and their adapters say to bad arguments."""

import torch
from expecttest import assert_expected_inline
from helpers import messages_of
from score_cases import deepspeed_call

import torch_fused_losses as tfl

KINDS = (TypeError, ValueError)


def test_softmax():
    x = torch.zeros(2, 3, 4)
    calls = [
        lambda: tfl.softmax([1.0]),
        lambda: tfl.softmax(x.long()),
        lambda: tfl.log_softmax(x, 3),
        lambda: tfl.log_softmax(x, None),
        lambda: tfl.log_softmax(x, dtype=torch.int32),
        lambda: tfl.softmax(x, scale=torch.tensor(2.0)),
        lambda: tfl.softmax(x, scale=float("nan")),
        lambda: tfl.softmax(x, mask=torch.ones(4, dtype=torch.int64)),
        lambda: tfl.softmax(x, mask=torch.ones(2, 4, dtype=torch.bool)),
        lambda: tfl.softmax(x, bias=torch.zeros(1, 2, 3, 4)),
        lambda: tfl.softmax(x, bias=torch.zeros(4, dtype=torch.bool)),
        lambda: tfl.softmax(x, bias=torch.zeros(4, device="meta")),
        lambda: tfl.softmax(x, causal=torch.tensor(True)),
        lambda: tfl.softmax(x, 1, causal=True),
        lambda: tfl.softmax(x[0, 0], window=2),
        lambda: tfl.softmax(x, window=0),
        lambda: tfl.softmax(x, causal=True, query_offset=1.5),
        lambda: tfl.softmax(torch.zeros(()).expand(2**31)),
    ]
    assert_expected_inline(
        messages_of(calls, KINDS),
        """\
TypeError: input must be a tensor, got list
TypeError: input has dtype torch.int64; convert it to one of float32, bfloat16, float16, float64
ValueError: dim must name one of input's 3 dimensions, got 3
TypeError: dim must be an int, got NoneType
TypeError: dtype must be float32, bfloat16, float16, float64 or None, got torch.int32
TypeError: scale must be a number, got Tensor
ValueError: scale must be finite, got nan
TypeError: mask has dtype torch.int64; convert it to one of bool, float32, bfloat16, float16, float64
ValueError: mask must broadcast to the input's shape (2, 3, 4), got (2, 4)
ValueError: bias must broadcast to the input's shape (2, 3, 4), got (1, 2, 3, 4)
TypeError: bias has dtype torch.bool; convert it to one of float32, bfloat16, float16, float64
ValueError: bias is on meta and the first argument on cpu; move them to one device
TypeError: causal must be a bool, got Tensor
ValueError: causal and window need (..., queries, keys) scores and dim=-1, got shape (2, 3, 4) and dim=1
ValueError: causal and window need (..., queries, keys) scores and dim=-1, got shape (4,) and dim=0
ValueError: window must be at least 1, or None for no window, got 0
TypeError: query_offset must be an int, got float
ValueError: a row may have at most 2147418112 elements, got 2147483648""",
    )


def test_ranking_losses():
    pos, neg = torch.zeros(3), torch.zeros(3, 5)
    calls = [
        lambda: tfl.softmax_loss(pos[:, None], neg),
        lambda: tfl.softmax_loss(pos, neg.T),
        lambda: tfl.logistic_loss(pos, pos),
        lambda: tfl.logistic_loss(pos, neg.long()),
        lambda: tfl.logistic_loss(pos, neg.double()),
        lambda: tfl.logistic_loss(pos, neg.to("meta")),
        lambda: tfl.softmax_loss(pos, neg, neg),
        lambda: tfl.softmax_loss(pos, neg, 2.0),
        lambda: tfl.softmax_loss(pos, neg, reduction="avg"),
        lambda: tfl.ranking_loss(pos, neg, margin=None),
    ]
    assert_expected_inline(
        messages_of(calls, KINDS),
        """\
ValueError: pos_scores must have shape (P,), got (3, 1)
ValueError: neg_scores must have shape (3, N), got (5, 3)
ValueError: neg_scores must have shape (3, N), got (3,)
TypeError: neg_scores has dtype torch.int64; convert it to one of float32, bfloat16, float16, float64
TypeError: neg_scores is torch.float64 and pos_scores is torch.float32; cast one
ValueError: neg_scores is on meta and the first argument on cpu; move them to one device
ValueError: weight must hold one value per row, shape (3,), got (3, 5)
TypeError: weight must be a tensor, got float
ValueError: reduction must be 'mean', 'sum' or 'none', got 'avg'
TypeError: margin must be a number, got NoneType""",
    )


def test_sampled_softmax_loss():
    q, n, ids = torch.zeros(3, 4), torch.zeros(5, 4), torch.zeros(3, dtype=torch.int64)
    calls = [
        lambda: tfl.sampled_softmax_loss(q[None], q[None], n),
        lambda: tfl.sampled_softmax_loss(q, n, n),
        lambda: tfl.sampled_softmax_loss(q, q, n.T),
        lambda: tfl.sampled_softmax_loss(q, q, n.expand(3, 5, 4)),
        lambda: tfl.sampled_softmax_loss(q, q, n.half()),
        lambda: tfl.sampled_softmax_loss(q, q, n, torch.ones(5)),
        lambda: tfl.sampled_softmax_loss(q, q, n, positive_log_q=torch.zeros(5)),
        lambda: tfl.sampled_softmax_loss(q, q, n, negative_log_q=torch.zeros(3, 5)),
        lambda: tfl.sampled_softmax_loss(q, q, n, positive_ids=ids),
        lambda: tfl.sampled_softmax_loss(q, q, n, positive_ids=ids, negative_ids=ids),
        lambda: tfl.sampled_softmax_loss(q, q, q, positive_ids=ids, negative_ids=ids.float()),
        lambda: tfl.sampled_softmax_loss(q, q, n, logit_scale=torch.ones(3)),
        lambda: tfl.sampled_softmax_loss(q, q, n, workspace_bytes=0),
    ]
    assert_expected_inline(
        messages_of(calls, KINDS),
        """\
ValueError: query must have shape (P, D), got (1, 3, 4)
ValueError: positive must have query's shape (3, 4), got (5, 4)
ValueError: negatives must have shape (N, 4), got (4, 5)
ValueError: negatives must have shape (N, 4), got (3, 5, 4)
TypeError: negatives is torch.float16 and query is torch.float32; cast one, or use torch.autocast
ValueError: weight must hold one value per row, shape (3,), got (5,)
ValueError: positive_log_q must hold one value per positive, shape (3,), got (5,)
ValueError: negative_log_q must hold one value per negative, shape (5,), got (3, 5)
ValueError: positive_ids and negative_ids must be given together
ValueError: negative_ids must hold one value per negative, shape (5,), got (3,)
TypeError: negative_ids has dtype torch.float32; convert it to one of int64, int32, uint8
ValueError: logit_scale must be a number or a tensor of one element, got shape (3,)
ValueError: workspace_bytes must be positive, got 0""",
    )


def test_deepspeed_refuses_before_it_writes():
    scores = torch.zeros(2, 3, 4, 5)
    changes = [
        {"attn_scores": scores.half()},
        {"attn_scores": scores[0]},
        {"attn_mask": torch.zeros(1, 1, 4, 5)},
        {"attn_mask": torch.zeros(2, 3, 4, 5)},
        {"attn_mask": torch.zeros(2, 5, dtype=torch.bool)},
        {"alibi": torch.zeros(6, 1, 5), "mp_size": 2},
        {"alibi": torch.zeros(12, 1, 5), "mp_size": 2, "head_offset": 4},
        {"local_attention": True, "window_size": 0},
        {"layer_scale": None},
    ]
    calls = [
        lambda change=change: tfl.compat.deepspeed.softmax_fp32(**deepspeed_call(scores, **change))
        for change in changes
    ]
    assert_expected_inline(
        messages_of(calls, KINDS),
        """\
TypeError: attn_scores has dtype torch.float16; convert it to one of float32
ValueError: attn_scores must have shape (batch, heads, queries, keys), got (3, 4, 5)
ValueError: attn_mask must have shape (2, 5), (2, 1, 1, 5) or (2, 1, 4, 5), got (1, 1, 4, 5)
ValueError: attn_mask must have shape (2, 5), (2, 1, 1, 5) or (2, 1, 4, 5), got (2, 3, 4, 5)
TypeError: attn_mask has dtype torch.bool; convert it to one of float32, bfloat16, float16, float64
ValueError: alibi must have shape (12, 1, 5), got (6, 1, 5)
ValueError: head_offset must be between 0 and 3, got 4
ValueError: window_size must be at least 1 with local_attention, got 0
TypeError: scale must be a number, got NoneType""",
    )
    assert not scores.any()
