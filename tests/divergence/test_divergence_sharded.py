"""The divergence with both vocabularies sharded over real ranks."""

import pytest
import torch
from distilling import BETAS, OPTIONS, arguments, assert_matches
from helpers import traced
from ranks import on_ranks
from reference import results
from shards import over, shard_of, uneven
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import torch_fused_losses as tfl

each_beta = pytest.mark.parametrize("beta", BETAS.values(), ids=BETAS)


@each_beta
@on_ranks(2)
def test_each_option(group, device, beta):
    for options in OPTIONS.values():
        made = arguments(device, rows=(3, 4), width=90, beta=beta, **options | {"teacher_padding": 0})
        assert_matches(made, over(group, tfl.linear_divergence))


@each_beta
@on_ranks(4)
def test_ragged_and_empty_shards(group, device, beta):
    for dtype in (torch.float32, torch.bfloat16):
        made = arguments(device, dtype, (9,), 200, beta=beta, bias=True, workspace_bytes=2**14)
        assert_matches(made, over(group, tfl.linear_divergence, uneven(200, group)))


@each_beta
@on_ranks(2)
def test_a_close_student_and_an_equal_one(group, device, beta):
    sharded = over(group, tfl.linear_divergence)
    assert_matches(arguments(device, width=90, beta=beta, distance=1e-4), sharded)
    assert not any(each.any() for each in results(sharded, arguments(device, width=90, beta=beta, distance=0)).values())


@each_beta
@on_ranks(2)
def test_a_shard_that_a_model_rules_out(group, device, beta):
    for biases in (["linear_bias" if beta == 1 else "teacher_bias"], ["teacher_bias", "linear_bias"]):
        made = arguments(device, rows=(7,), width=90, beta=beta, bias=True)
        for name in biases:
            made[name].detach()[:50] = -torch.inf
        assert_matches(made, over(group, tfl.linear_divergence))


@each_beta
@on_ranks(2)
def test_one_graph(group, device, beta):
    made = arguments(device, rows=(9,), width=90, beta=beta, sample_weight=True, logit_scale="learned", bias=True)
    assert_matches(made, over(group, traced(tfl.linear_divergence, True)))


@pytest.mark.parametrize(("beta", "count"), [(0.0, 2), (1.0, 2), (0.5, 3)])
@on_ranks(2)
def test_how_many_collectives_a_step_takes(group, beta, count):
    mine = shard_of(arguments("cpu", width=90, beta=beta), group)
    with CommDebugMode() as collectives:
        results(tfl.linear_divergence, mine)
    assert collectives.get_total_counts() == count


@pytest.mark.parametrize("tokens_too", [False, True])
@on_ranks(2)
def test_dtensors(group, tokens_too):
    made, mesh = arguments("cpu", rows=(10,), width=91, beta=0.5, bias=True), DeviceMesh.from_group(group, "cpu")
    names = ["linear_weight", "linear_bias", "teacher_weight", "teacher_bias", *["input", "teacher_input"] * tokens_too]
    spread = {name: distribute_tensor(made[name], mesh, [Shard(0)], src_data_rank=None) for name in names}
    found = results(tfl.linear_divergence, made | spread)
    whole = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}
    torch.testing.assert_close(whole, results(tfl.linear_divergence, made))
    with pytest.raises(TypeError, match="linear_weight is a DTensor and teacher_weight is not"):
        tfl.linear_divergence(**made | spread | {"teacher_weight": made["teacher_weight"]})
    with pytest.raises(TypeError, match="teacher_weight is a DTensor and linear_weight is not"):
        tfl.linear_divergence(**made | {"teacher_weight": spread["teacher_weight"]})


@pytest.mark.parametrize("name", ["input", "teacher_input", "mask", "beta", "teacher_softcap", "teacher_logit_scale"])
@on_ranks(2)
def test_ranks_that_disagree_all_fail(group, name):
    mine = shard_of(arguments("cpu", width=90, teacher_softcap=4.0, teacher_logit_scale=2.0, beta=1.0), group)
    if group.rank():
        mine[name] = mine[name].flip(0) if torch.is_tensor(mine[name]) else mine[name] / 4
    with pytest.raises(RuntimeError, match="the ranks have different"):
        tfl.linear_divergence(**mine)
