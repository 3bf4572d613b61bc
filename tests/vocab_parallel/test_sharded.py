"""Every option gives the unsharded result on every rank."""

import itertools
import random

import pytest
import reference
import torch
from cases import DTYPES, OPTIONS, arguments, loss, stats
from helpers import Recorder
from ranks import on_ranks
from reference import assert_matches, assert_stats_match, results
from shards import over, shard_of, uneven

import torch_fused_losses as tfl

HEAD = {"hidden": 32, "bias": True}
# For 37 tokens, and shards of 100 to 200 classes in float32.
SCHEDULES = {
    "logits": {},
    "saved": HEAD,
    "saved without room for the gradient": HEAD | {"workspace_bytes": 40000},
    "recomputed": HEAD | {"workspace_bytes": 2**12},
}
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)
both_forms = pytest.mark.parametrize("form", [{}, HEAD], ids=["logits", "linear"])


@pytest.mark.parametrize("options", OPTIONS)
@both_forms
@on_ranks(2)
def test_each_option(group, device, form, options):
    made = arguments(device, torch.bfloat16, **form, **OPTIONS[options])
    assert_matches(over(group, loss, uneven(301, group)), made)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@each_schedule
@on_ranks(4)
def test_options_together(group, device, schedule, dtype):
    made = arguments(device, dtype, (3, 13), **SCHEDULES[schedule], **OPTIONS["everything"] | {"logit_scale": -0.7})
    assert_matches(over(group, loss, uneven(301, group)), made)


@pytest.mark.parametrize("options", ["everything", "weighted probabilities"])
@both_forms
@on_ranks(4, devices=["fallback"])
def test_float64(group, device, form, options):
    made = arguments(device, torch.float64, **form, **OPTIONS[options])
    assert_matches(over(group, loss, uneven(301, group)), made)


@pytest.mark.parametrize(
    ("schedule", "ids", "scale"),
    [
        *((schedule, ids, 1.3) for schedule in ("logits", "saved") for ids in ((), (5,))),
        ("logits", (5,), "learned"),
        ("recomputed", (5,), "learned"),
    ],
    ids=str,
)
@on_ranks(4)
def test_statistics(group, device, schedule, ids, scale):
    options = {"logit_scale": scale, "softcap": 6.0, "vocab_size": True}
    made = arguments(device, ids=ids, entropy=True, argmax=True, **SCHEDULES[schedule], **options)
    assert_stats_match(over(group, stats, uneven(301, group)), made)


@pytest.mark.parametrize("learned", ["lse", "entropy"])
@both_forms
@on_ranks(2)
def test_several_ids_whose_log_probs_get_no_gradient(group, device, form, learned):
    made = arguments(device, width=12, ids=(4,), entropy=True, softcap=5.0, **form)
    assert_stats_match(over(group, stats), made, [learned])


@on_ranks(2)
def test_the_loss_with_statistics(group, device):
    made = arguments(device, **HEAD, label_smoothing=0.1)
    value, found = tfl.linear_cross_entropy_with_stats(**shard_of(made, group, [200, 101]), entropy=True, argmax=True)
    torch.testing.assert_close(value, reference.loss(**made))
    expected = reference.token_stats(
        made["input"], made["target"], made["linear_weight"], linear_bias=made["linear_bias"], entropy=True, argmax=True
    )
    torch.testing.assert_close(tuple(found), tuple(expected))
    assert not any(field.requires_grad for field in found)


@pytest.mark.parametrize("seed", range(6))
@on_ranks(4)
def test_random_shards(group, device, seed):
    draw = random.Random(seed)
    width = draw.choice([5, 70, 700])
    edges = [0, *sorted(draw.randint(0, width) for _ in range(3)), width]
    options = draw.choice([*OPTIONS.values(), {"ids": (3,), "entropy": True}])
    form = draw.choice([{}, HEAD, {"hidden": 17, "workspace_bytes": draw.choice([2**12, 2**17])}])
    made = arguments(device, draw.choice(DTYPES), (draw.randint(20, 140),), width, **form, **options)
    assert_matches(over(group, loss, [b - a for a, b in itertools.pairwise(edges)]), made)


@on_ranks(2)
def test_saved_logits_in_blocks_of_classes_and_of_tokens(group, device):
    options = {"ids": (3,), "entropy": True}
    made = arguments(device, torch.bfloat16, (140,), 600, 16, bias=True, workspace_bytes=96000, **options)
    with Recorder() as recorder:
        assert_matches(over(group, loss), made)
    backward = [
        dict(zip((each.name for each in op._schema.arguments), args, strict=True))
        for op, args in recorder.calls
        if op.__name__.startswith("_linear_cross_entropy_backward")
    ]
    assert [args["maxima"] is not None for args in backward] == [True, True]


@pytest.mark.parametrize("trained", ["input", "linear_weight", "linear_bias"])
@on_ranks(2)
def test_one_trained_operand(group, device, trained):
    made = arguments(device, width=300, **HEAD)
    for name in {"input", "linear_weight", "linear_bias"} - {trained}:
        made[name].requires_grad_(False)
    assert_matches(over(group, loss), made)


@pytest.mark.parametrize("layout", ["shifted", "image", "vector"])
@on_ranks(2)
def test_layouts(group, device, layout):
    made = arguments(device, rows=(3, 10), width=22)
    if layout == "image":
        made |= {"input": made["input"].transpose(1, 2).contiguous(), "dim": 1}
    elif layout == "vector":
        made |= {"input": made["input"][0, 0], "target": torch.tensor(15, device=device)}

    def shifted(input, target, **options):
        return tfl.cross_entropy(input[:, :-1], target[:, 1:], **options)

    if layout == "shifted":
        assert_matches(over(group, shifted), made, lambda input, target, dim: reference.cross_entropy(
            input[:, :-1], target[:, 1:], dim=dim))  # fmt: skip
    else:
        assert_matches(over(group, loss), made)


@both_forms
@on_ranks(2)
def test_whole_probabilities_on_every_rank(group, device, form):
    made = arguments(device, width=300, **form, **OPTIONS["weighted probabilities"])
    made["target"].requires_grad_(False)
    assert_matches(lambda **made: loss(**shard_of(made, group) | {"target": made["target"]}), made)


@both_forms
@on_ranks(2)
def test_backward_twice_and_inputs_unchanged(group, device, form):
    made = shard_of(arguments(device, width=300, **form), group)
    operands = [made[name] for name in ("input", "linear_weight", "linear_bias") if name in made]
    before, value = [operand.detach().clone() for operand in operands], loss(**made)
    once, twice = (torch.autograd.grad(value, operands, value.new_tensor(g), retain_graph=True) for g in (1, 2))
    torch.testing.assert_close(twice, [2 * gradient for gradient in once], rtol=0, atol=0)
    torch.testing.assert_close(operands, before, rtol=0, atol=0)


@on_ranks(2)
def test_overwrite_input(group, device):
    made = shard_of(arguments(device, width=300, label_smoothing=0.1), group)
    expected = results(loss, made)["input"]
    results(loss, made | {"overwrite_input": True})
    torch.testing.assert_close(made["input"], expected, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2, devices=["fallback"])
def test_checkpointing(group, device, reentrant):
    made = shard_of(arguments(device, width=300, **HEAD), group)
    expected, input = results(loss, made)["input"], made.pop("input")
    made = {name: value.detach() if torch.is_tensor(value) else value for name, value in made.items()}
    torch.utils.checkpoint.checkpoint(lambda x: loss(input=x, **made), input, use_reentrant=reentrant).backward()
    torch.testing.assert_close(input.grad, expected, rtol=0, atol=0)


@on_ranks(2)
def test_autocast_with_master_weights(group, device):
    def mixed(function):
        def run(**made):
            with torch.autocast(device, torch.bfloat16, enabled=made["input"].dtype == torch.float32):
                return function(**made)

        return run

    assert_matches(over(group, mixed(loss)), arguments(device, width=300, **HEAD), mixed(reference.loss))


@both_forms
@on_ranks(2)
def test_ignored_rows_may_hold_anything(group, device, form):
    made = arguments(device, width=300, **form)
    expected = results(over(group, loss), made)
    made["input"].detach()[made["target"] == -100] = torch.nan
    torch.testing.assert_close(results(over(group, loss), made), expected, rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [0, 3])
@both_forms
@on_ranks(2)
def test_no_live_token(group, device, form, tokens):
    found = results(over(group, loss), arguments(device, rows=(tokens,), width=300, ignored=1, **form))
    assert found.pop("output").isnan()
    assert not any(gradient.any() for gradient in found.values())
