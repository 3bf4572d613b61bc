"""`temperature` divides the logits last, as a sampler does. `test_options.py` has it in each loss and dtype."""

import pytest
import reference
import torch
from capture import assert_replays_without_a_skip, assert_the_host_never_waits
from cases import EVERY_SCHEDULE, arguments, loss, stats
from ranks import on_ranks
from reference import assert_matches, assert_stats_match, results
from shards import over, uneven

import torch_fused_losses as tfl

both_forms = pytest.mark.parametrize("form", [{}, {"hidden": 32, "bias": True}], ids=["logits", "linear"])
BY_TOKEN = {"temperature": "by token", "softcap": 4.0}


def test_it_divides_after_the_cap(device):
    logits, index = torch.tensor([[60.0, 20.0]], device=device), torch.tensor([1], device=device)
    gap = 30 * (torch.tensor(2.0).tanh() - torch.tensor(2 / 3).tanh()).item() / 0.7
    for temperature in (0.7, *(torch.full(shape, 0.7, device=device) for shape in ((), (1,), (1, 1)))):
        found = tfl.token_stats(logits, index, softcap=30.0, temperature=temperature)
        assert found.log_prob.item() == pytest.approx(-gap, rel=1e-5)


@both_forms
@pytest.mark.parametrize("ids", [(), (5,)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.6, "softcap": 4.0}, {"temperature": "by token"}, BY_TOKEN],
    ids=["a number", "by token", "capped"],
)
def test_statistics(device, form, ids, options):
    made = arguments(device, rows=(3, 13), ids=ids, entropy=True, argmax=True, logit_scale="learned", **form, **options)
    assert_stats_match(stats, made)


@pytest.mark.parametrize("width", [1104, 1101])
@pytest.mark.parametrize("options", [{"probabilities": True}, {"overwrite_input": True}], ids=str)
def test_long_rows_of_logits(device, width, options):
    made = arguments(device, torch.bfloat16, (2, 5), width, **BY_TOKEN, **options)
    assert_matches(lambda input, **rest: loss(input=input.clone(), **rest), made)


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}], ids=["gradients in forward", "recomputed"])
def test_each_token_keeps_its_own_over_several_chunks(device, options):
    made = arguments(device, torch.bfloat16, (2100,), 40, hidden=16, workspace_bytes=130000, **BY_TOKEN, **options)
    assert_matches(loss, made)


def test_a_frozen_head_and_temperatures_that_overflow_the_first_shift(device):
    made = arguments(device, hidden=32, ids=(), temperature="by token")
    made |= {"temperature": made["temperature"] / 30, "linear_weight": made["linear_weight"].detach()}
    assert_stats_match(stats, made, ["log_prob"])


@pytest.mark.parametrize("schedule", EVERY_SCHEDULE)
def test_the_values_at_ignored_tokens_are_not_read(device, schedule):
    made = arguments(device, **EVERY_SCHEDULE[schedule], **BY_TOKEN)
    ignored = (made.get("target", made.get("index")).view(37, -1) == -100).all(1)
    junk = torch.tensor([0, -1, torch.nan, torch.inf], device=device).repeat(10)[:37]
    found = results(loss, made | {"temperature": junk.where(ignored, made["temperature"])})
    assert ignored.sum() >= 4
    torch.testing.assert_close(found, results(loss, made), rtol=0, atol=0)


def test_the_loss_with_statistics(device):
    made = arguments(device, hidden=32, **BY_TOKEN)
    value, found = tfl.linear_cross_entropy_with_stats(**made, entropy=True)
    expected = reference.token_stats(index=made["target"], **{k: made[k] for k in made if k != "target"}, entropy=True)
    torch.testing.assert_close((value, *found[:3]), (reference.loss(**made), *expected[:3]))


@both_forms
@on_ranks(4)
def test_sharded_statistics(group, device, form):
    made = arguments(device, ids=(5,), entropy=True, argmax=True, **form, **BY_TOKEN)
    assert_stats_match(over(group, stats, uneven(301, group)), made)


@pytest.mark.parametrize("schedule", EVERY_SCHEDULE)
def test_one_graph_serves_every_temperature_and_token_count(where, schedule):
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="inductor" if where == "cuda" else "aot_eager")
    for tokens in (7, 130):
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            assert_matches(compiled, arguments(where, rows=(tokens,), **EVERY_SCHEDULE[schedule], **BY_TOKEN))


def test_a_compiled_call_still_checks_it():
    made = arguments("cpu", temperature=torch.tensor(0.0))
    with pytest.raises(RuntimeError, match="temperature must be positive"):
        torch.compile(loss, fullgraph=True, backend="aot_eager")(**made)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["logits", "gradients in forward", "linear statistics"])
def test_it_can_be_captured(schedule):
    def batch(ignored):
        return arguments("cuda", ignored=ignored, **EVERY_SCHEDULE[schedule], **BY_TOKEN)

    assert_the_host_never_waits(batch(0.3))
    assert_replays_without_a_skip(batch, dynamic=False)
