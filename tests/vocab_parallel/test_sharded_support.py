"""A support whose classes lie on several ranks."""

import pytest
import torch
from capture import assert_replays_without_a_skip
from cases import OPTIONS, arguments, loss, stats
from helpers import each_mode, traced
from ranks import on_ranks
from reference import assert_matches, assert_stats_match
from shards import over, shard_of, uneven

EVERYTHING = {**OPTIONS["learned scale"], "temperature": "by token", "vocab_size": True, "ids": (2,)}
each_op = pytest.mark.parametrize("hidden", [None, 16], ids=["logits", "linear"])


def draw(device, hidden, dtype=torch.float32, **options):
    return arguments(device, dtype, (2, 7), 44, hidden, bias=True, **{"ids": (), "support": 9} | options)


@each_op
@on_ranks(2, 4)
def test_uneven_and_empty_shards(group, device, hidden):
    assert_stats_match(over(group, stats, uneven(44, group)), draw(device, hidden, **EVERYTHING), ["log_prob", "lse"])


@each_op
@on_ranks(2)
def test_beside_entropy_and_argmax(group, device, hidden):
    assert_stats_match(over(group, stats), draw(device, hidden, torch.bfloat16, entropy=True, argmax=True))


@each_op
@on_ranks(4, devices=["fallback"])
def test_compiled_with_an_empty_shard(group, device, hidden):
    made = draw(device, hidden, entropy=True, **EVERYTHING)
    assert_matches(over(group, traced(loss, True), uneven(44, group)), made)


@on_ranks(2)
def test_ignored_tokens_may_differ_between_the_ranks(group):
    made = draw("cpu", 16)
    expected, made, ignored = loss(**made), shard_of(made, group), made["index"] == -100
    if group.rank():
        made["input"] = made["input"].masked_fill(ignored[..., None], torch.nan)
        made["support"] = made["support"].masked_fill(ignored[..., None], 999)
    assert ignored.any()
    torch.testing.assert_close(loss(**made), expected)


@each_mode
@pytest.mark.parametrize("name", ["support", "index", "input", "softcap"])
@on_ranks(2)
def test_an_argument_that_differs_fails_on_every_rank(group, name, compiled):
    made = draw("cpu", 16, softcap=3.0) | {"index": torch.ones(2, 7, dtype=torch.int64)}
    made = shard_of(made | {"support": torch.tensor([1, 2, 30]).repeat(2, 7, 1)}, group)
    others = {"support": made["support"].clamp(max=29), "index": made["index"] + 1, "input": made["input"].flip(0)}
    if group.rank():
        made[name] = others.get(name, 4.0)
    with pytest.raises(RuntimeError, match="the ranks have different"):
        traced(loss, compiled)(**made)


@on_ranks(2)
def test_a_target_outside_its_support_fails_on_every_rank(group):
    made = draw("cpu", 16) | {"index": torch.full((2, 7), 40), "support": torch.zeros(2, 7, 1, dtype=torch.int64)}
    with pytest.raises(IndexError, match="not in that token's support"):
        stats(**shard_of(made, group))


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("where", ["cuda"])
def test_it_replays_as_a_cuda_graph(one_rank, hidden):
    assert_replays_without_a_skip(
        lambda ignored: draw("cuda", hidden, torch.bfloat16, ignored=ignored, group=one_rank), dynamic=False
    )
