"""Which schedule the fused head takes, and why."""

import pytest
import torch
from expecttest import assert_expected_inline

from torch_fused_losses._ops.common.loss import Loss
from torch_fused_losses._ops.common.transform import LogitTransform
from torch_fused_losses._ops.linear import schedule
from torch_fused_losses._ops.linear.spec import Head

CLASSES, HIDDEN, GIB = 128256, 4096, 2**30


def choose(
    tokens=8192, dtype=torch.bfloat16, trained=("input", "weight"), workspace_bytes=GIB, several_ids=False,
    shard_classes=None, **loss,
):  # fmt: skip
    input, weight = (
        torch.empty(rows, HIDDEN, dtype=dtype, device="meta", requires_grad=name in trained)
        for name, rows in (("input", tokens), ("weight", shard_classes or CLASSES))
    )
    loss = {"target": torch.empty(tokens, dtype=torch.int64, device="meta"), "reduction": "mean"} | loss
    kind = {"several_ids": several_ids, "shard_classes": shard_classes}
    return schedule.choose_schedule(Head(input, weight, None), Loss(classes=CLASSES, **loss), workspace_bytes, **kind)


def described(chosen):
    early = ", ".join(name for name, is_early in chosen.in_forward._asdict().items() if is_early)
    way = f"{early} in forward" if early else "saved logits" if chosen.saves_logits else "recomputed logits"
    return f"{way}, since {chosen.reason}"


def test_each_reason():
    calls = {
        "the usual loss": {},
        "a frozen head": {"trained": ["input"]},
        "per token, with a frozen head": {"trained": ["input"], "reduction": "none"},
        "per token": {"reduction": "none"},
        "evaluation": {"trained": []},
        "float16": {"dtype": torch.float16},
        "several ids": {"several_ids": True},
        "probabilities": {"target": torch.empty(8192, CLASSES, device="meta")},
        "a learned scale": {"transform": LogitTransform(logit_scale=torch.ones((), requires_grad=True))},
        "a cap and smoothing": {"transform": LogitTransform(softcap=30.0), "label_smoothing": 0.1},
        "a small workspace": {"workspace_bytes": GIB // 8},
        "a tiny workspace": {"workspace_bytes": GIB // 32},
        "very many tokens": {"tokens": 2**18, "workspace_bytes": GIB // 2},
        "an eighth of the classes": {"shard_classes": CLASSES // 8},
        "two thirds of the classes": {"shard_classes": CLASSES * 2 // 3},
    }
    assert_expected_inline(
        "\n".join(f"{name}: {described(choose(**call))}" for name, call in calls.items()),
        """\
the usual loss: grad_input, grad_weight in forward, since forward can compute the gradients up to a factor
a frozen head: grad_input in forward, since forward can compute the gradients up to a factor
per token, with a frozen head: grad_input in forward, since forward can compute the gradients up to a factor
per token: recomputed logits, since a sum over tokens needs each token's upstream gradient
evaluation: recomputed logits, since no operand of the head needs a gradient
float16: recomputed logits, since float16 gradients would underflow before backward scales them
several ids: recomputed logits, since the logits' gradient is a multiple of the softmax only where a token has one target id
probabilities: recomputed logits, since the logits' gradient is a multiple of the softmax only where a token has one target id
a learned scale: recomputed logits, since the gradient of a target or of the scale needs the raw logits
a cap and smoothing: recomputed logits, since smoothing needs the transform's slope at every class, which forward does not keep
a small workspace: grad_input, grad_weight in forward, since forward can compute the gradients up to a factor
a tiny workspace: recomputed logits, since the workspace holds too few tokens for a chunk to pay
very many tokens: recomputed logits, since a 16-bit sum over so many chunks would be too coarse, and a wider one exceeds the workspace
an eighth of the classes: saved logits, since the shard's logits fit in the workspace
two thirds of the classes: recomputed logits, since the shard's logits exceed the workspace""",
    )


def test_a_shard_saves_its_logits_only_under_a_transform_that_is_known_to_be_smooth(monkeypatch):
    call = {"shard_classes": CLASSES // 8, "transform": LogitTransform(softcap=30.0)}
    assert choose(**call).saves_logits
    monkeypatch.setattr("torch_fused_losses._ops.common.transform._SMOOTH", ())
    assert not choose(**call).saves_logits


def test_nothing_is_computed_ahead_without_grad_mode():
    with torch.no_grad():
        assert not any(choose().in_forward)


@pytest.mark.parametrize(
    ("tokens", "dtype", "in_factors"),
    [(1024, torch.bfloat16, True), (HIDDEN, torch.bfloat16, False), (1024, torch.float32, False)],
)
def test_fewer_tokens_than_the_hidden_size_leave_a_matmul_to_backward(monkeypatch, tokens, dtype, in_factors):
    monkeypatch.setattr(schedule, "runs_kernels", lambda _: True)
    assert choose(tokens, dtype).in_factors == in_factors


def test_the_kernels_save_as_many_logits_as_fit(monkeypatch):
    assert choose(reduction="none").most_saved == 0
    monkeypatch.setattr(schedule, "runs_kernels", lambda _: True)
    assert 0.98 * GIB < choose(reduction="none").most_saved * 2 * CLASSES <= GIB
    assert choose().most_saved == 0


@pytest.mark.parametrize(("shards", "holds_grad_logits"), [(8, True), (3, False)])
def test_saved_logits_come_out_of_the_workspace(shards, holds_grad_logits):
    chosen = choose(shard_classes=CLASSES // shards)
    assert (chosen.saves_logits, chosen.holds_grad_logits) == (True, holds_grad_logits)
    assert 0 < chosen.workspace_bytes <= GIB - 8192 * 2 * CLASSES // shards
