"""A fused model under DDP and FSDP2 on two ranks, beside the unfused one."""

import copy
import warnings
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from fusing import B, Model, T, batch, findings, llama, text
from ranks import on_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_fused_losses as tfl

LOSS, STATS, REAL = "linear_cross_entropy", "linear_token_stats", None


def read_too(model, inputs):
    output = model(**inputs)
    return output.loss + output.logits.float().sin().mean()


def z_loss_first(model, inputs):
    logits = model(inputs["input_ids"]).logits.float()
    return 0.01 * logits.logsumexp(-1).square().mean() + F.cross_entropy(logits.mT, inputs["labels"])


# How a step gets its loss, and the ops that it then calls.
STEPS = {
    "inside": (lambda model, inputs: model(**inputs).loss, {LOSS}),
    "outside": (
        lambda model, inputs: F.cross_entropy(model(inputs["input_ids"]).logits.float().mT, inputs["labels"]),
        {LOSS},
    ),
    "read too": (read_too, {LOSS, REAL}),
    "z-loss first": (z_loss_first, {LOSS, STATS}),
}
each_step = pytest.mark.parametrize("step", STEPS)


def trained(model, step, batches):
    """The losses of some steps, and the parameters after them."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
    for inputs in batches:
        losses.append(STEPS[step][0](model, inputs))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        losses.append(STEPS[step][0](model, batches[0]))
    return losses, [each.to_local() if hasattr(each, "to_local") else each for each in model.parameters()]


def compare(group, wrap, step, tied, tolerance=1e-5):
    plain = llama(tie_word_embeddings=tied, use_cache=False)
    fused = tfl.fuse(copy.deepcopy(plain))
    torch.manual_seed(group.rank())
    batches = [text() for _ in range(3)]
    with findings() as found:
        ours = trained(wrap(fused), step, batches)
    torch.testing.assert_close(ours, trained(wrap(plain), step, batches), rtol=tolerance, atol=tolerance)
    return set(found)


@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "find_unused_parameters", "static_graph"])
@each_step
@on_ranks(2)
def test_ddp(group, step, option):
    found = compare(group, lambda m: DistributedDataParallel(m, process_group=group, **{option: True}), step, True)
    # A static graph needs the gradient of each output, so only a loss inside the model fuses.
    assert found == STEPS[step][1] | ({REAL} if option == "static_graph" and step != "inside" else set())


# The modules that are units besides the blocks, whether the weights are tied, and the root's options.
SHARDINGS = {
    "tied": (lambda m: [], True, {}),
    "tied, and the root reshards": (lambda m: [], True, {"reshard_after_forward": True}),
    "the head is a unit": (lambda m: [m.lm_head], False, {}),
    "the head is in a group": (lambda m: [[m.model.norm, m.lm_head]], False, {}),
}


@pytest.mark.parametrize(
    ("sharding", "dtype"), [*((name, None) for name in SHARDINGS), ("the head is a unit", torch.bfloat16)], ids=str
)
@each_step
@on_ranks(2)
def test_fsdp(group, step, sharding, dtype):
    units, tied, root = SHARDINGS[sharding]
    options = {"mesh": DeviceMesh.from_group(group, "cpu"), "mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}

    def wrap(model):
        for unit in (*model.model.layers, *units(model)):
            fully_shard(unit, **options)
        return fully_shard(model, **options, **root)

    assert compare(group, wrap, step, tied, 5e-2 if dtype else 1e-5) == STEPS[step][1]


@on_ranks(2)
def test_fsdp_gathers_once_for_each_use_however_many_passes_it_takes(group):
    """How many tokens a mask keeps decides whether two uses share a pass, and ranks that gathered apart would hang."""
    plain, mesh, inputs = Model(), DeviceMesh.from_group(group, "cpu"), batch("cpu")
    del plain.offset, plain.scale
    fused = tfl.fuse(copy.deepcopy(plain))
    for model in (plain, fused):
        fully_shard(model.head, mesh=mesh)
        fully_shard(model, mesh=mesh)

    def step(model, kept):
        logits, mask = model(inputs[0]), torch.arange(B * T).view(B, T) < kept
        model.zero_grad()
        with patch.object(model.head, "unshard", wraps=model.head.unshard) as unshard, findings() as found:
            loss = F.cross_entropy(logits[mask], inputs[1][mask], reduction="sum") + logits.logsumexp(-1).sum()
        loss.backward()
        return len(found), unshard.call_count, [each.grad.to_local() for each in model.head.parameters()]

    step(fused, B * T)
    assert [step(fused, kept)[:2] for kept in (2, B * T)] == [(2, 2), (1, 2)]
    kept = (2, B * T)[group.rank()]
    torch.testing.assert_close(step(fused, kept)[2], step(plain, kept)[2])


@on_ranks(2)
def test_fsdp_on_a_model_that_reads_its_logits_after_its_loss(group):
    def wrap(model):
        model.register_forward_hook(lambda _, __, output: output.logits.topk(2) and None)
        return fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))

    assert compare(group, wrap, "inside", tied=True) == {LOSS, REAL}


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("step", ["inside", "outside"])
@on_ranks(2)
def test_the_first_fsdp_is_left_alone_with_one_warning(group, step, tied, use_orig_params):
    def wrap(model):
        return FullyShardedDataParallel(model, group, device_id=torch.device("cpu"), use_orig_params=use_orig_params)

    plain = llama(tie_word_embeddings=tied, use_cache=False)
    fused = tfl.fuse(copy.deepcopy(plain))
    torch.manual_seed(group.rank())
    batches = [text() for _ in range(3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = trained(wrap(fused), step, batches)
    torch.testing.assert_close(ours, trained(wrap(plain), step, batches))
    (message,) = [str(each.message) for each in caught if "fused model" in str(each.message)]
    assert "FullyShardedDataParallel takes the weight away" in message


@on_ranks(2)
def test_late_reads_under_fsdp(group):
    model, mesh, inputs = llama(), DeviceMesh.from_group(group, "cpu"), text()
    expected = model(**inputs).logits.detach()
    fully_shard(model.lm_head, mesh=mesh)
    tfl.fuse(fully_shard(model, mesh=mesh))
    before, after = model(**inputs), model(**inputs)
    (before.loss + after.loss).backward()
    with findings():
        torch.testing.assert_close(before.logits.detach() + 0, expected)
        torch.optim.SGD(model.parameters(), 0.3).step()
        with pytest.raises(RuntimeError, match="read them before the optimizer's step"):
            after.logits.sum()
    assert type(tfl.unfuse(model)(**inputs).logits) is torch.Tensor
