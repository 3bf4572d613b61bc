"""Each logit option in every form of the loss, alone and beside the options that change how it is computed."""

import pytest
import reference
import torch
from cases import EVERY_SCHEDULE, LOGIT_SAMPLES, arguments, loss
from ranks import on_ranks
from reference import assert_matches, results
from shards import over, uneven

import torch_fused_losses as tfl
from torch_fused_losses._ops.common import transform
from torch_fused_losses._ops.common.loss import OPTIONS

BESIDE = {
    "alone": {},
    "smoothing": {"label_smoothing": 0.1},
    "others": LOGIT_SAMPLES | {"temperature": "by token"},
    "learned": LOGIT_SAMPLES | {"logit_scale": "learned"},
}
each_option = pytest.mark.parametrize("option", LOGIT_SAMPLES)


def test_each_declared_option_has_a_sample_that_changes_the_loss():
    assert set(LOGIT_SAMPLES) == {name for name, each in OPTIONS.items() if each.check.__module__ == transform.__name__}
    made = arguments("cpu")
    for option, value in LOGIT_SAMPLES.items():
        assert not reference.loss(**made, **{option: value}).isclose(reference.loss(**made)), option


@pytest.mark.parametrize(
    ("schedule", "beside"),
    [(s, b) for s in EVERY_SCHEDULE for b in BESIDE if not (b == "smoothing" and "ids" in EVERY_SCHEDULE[s])],
)
@each_option
def test_each_schedule(device, option, schedule, beside):
    options = BESIDE[beside] | {option: LOGIT_SAMPLES[option]}
    assert_matches(loss, arguments(device, **EVERY_SCHEDULE[schedule], **options))


@pytest.mark.parametrize("schedule", ["statistics of logits", "linear statistics"])
@each_option
@on_ranks(2)
def test_sharded_statistics(group, device, option, schedule):
    made = arguments(device, **EVERY_SCHEDULE[schedule], **{option: LOGIT_SAMPLES[option]})
    assert_matches(over(group, loss, uneven(301, group)), made)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_option
@on_ranks(2)
def test_each_class_of_a_sharded_head(group, device, option, dtype):
    """A norm over all classes would hide one that rounding has moved across a jump of the slope, such as at zero."""
    made = arguments(device, dtype, hidden=32, bias=True, **{option: LOGIT_SAMPLES[option]})
    made["linear_weight"].detach()[::10], made["linear_bias"].detach()[::10] = 0, 0
    assert_matches(over(group, loss, uneven(301, group)), made)
    upstream = torch.tensor(1024.0, device=device)  # as a GradScaler would, it keeps float16 from underflowing
    exact = results(reference.loss, made, upstream, torch.float64)["linear_weight"]
    ours, eager = (
        ((results(function, made, upstream)["linear_weight"] - exact).norm(dim=1) / exact.norm(dim=1)).max()
        for function in (over(group, loss, uneven(301, group)), reference.loss)
    )
    assert ours <= 2 * eager


@each_option
def test_the_module(where, option):
    made = arguments(where)
    module = tfl.nn.CrossEntropyLoss(dim=made.pop("dim"), **{option: LOGIT_SAMPLES[option]})
    assert_matches(module, made, lambda **made: reference.loss(**made, **{option: LOGIT_SAMPLES[option]}))


def test_a_shard_takes_the_exact_tanh_where_sample_weights_would_show_the_hardwares(kernel_device, kernel_rank):
    made = arguments(kernel_device, torch.bfloat16, (64,), 300, softcap=3.0, sample_weight=True, reduction="sum")
    sharded, whole = (
        torch.autograd.grad(loss(**made, group=group), made["sample_weight"]) for group in (kernel_rank, None)
    )
    torch.testing.assert_close(sharded, whole, rtol=5e-7, atol=0)
