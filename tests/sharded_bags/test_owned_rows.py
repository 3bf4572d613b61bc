"""PyTorch's tools on a table that lies whole on one rank: each is right on every rank, or raises on every rank."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from sharded_tables import batch_of, collection, in_one_batch, mesh_of
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.utils import clip_grad_norm_, get_total_norm

import torch_fused_losses as tfl

BY_TABLE = "sharded by table takes only elementwise ops"
FULL = StateDictOptions(full_state_dict=True)
BROADCAST = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


def backward(module, alone, group, step=0):
    batches = [batch_of(rank, step) for rank in range(group.size())]
    module(*batches[group.rank()]).sin().mean().backward()
    alone(*in_one_batch(batches)).sin().mean().backward()


def stepped(group, sharding, kind=None):
    """A sharded collection and one in one piece, after the same backward."""
    pair = collection(group, sharding), collection(None)
    for each in pair if kind else ():
        each.fuse_optimizer(kind, 0.1, eps=1e-3)
    backward(*pair, group)
    return pair


def assert_same_state(module, alone):
    torch.testing.assert_close(get_model_state_dict(module, options=FULL), dict(alone.state_dict()))


NOT_ELEMENTWISE = [
    lambda t: t.sum().item(),
    lambda t: t.sum(0),
    lambda t: t.mean().item(),
    lambda t: t.detach()[1].zero_(),
    lambda t: float(t.norm()),
    lambda t: bool(t.norm() == 0),
    lambda t: t.abs().max().item(),
    lambda t: t.isfinite().all(),
    lambda t: t.to_local().sum(),
    lambda t: torch.equal(t, t + 1),
    lambda t: get_total_norm([t]),
    lambda t: get_total_norm([t], torch.inf, foreach=False),
    lambda t: torch._foreach_max([t]),
]


@on_ranks(2, 4)
def test_a_gather_is_right_and_what_is_not_elementwise_raises(group):
    """On four ranks, one has no share of "tiny"."""
    (module, alone), (fused, fused_alone) = stepped(group, "table"), stepped(group, "table", "rowwise_adagrad")
    for name in ("a", "tiny"):
        ours, expected = (
            (
                each.embedding_bags[name].weight,
                each.embedding_bags[name].weight.grad,
                other.embedding_bags[name].adagrad_sum,
            )
            for each, other in ((module, fused), (alone, fused_alone))
        )
        for tensor, whole in zip(ours, expected, strict=True):
            torch.testing.assert_close(tensor.full_tensor(), whole)
            torch.testing.assert_close((2 * tensor).double().full_tensor(), 2 * whole.double(), rtol=1e-5, atol=1e-6)
            for use in NOT_ELEMENTWISE:
                with pytest.raises(RuntimeError, match=BY_TABLE):
                    use(tensor)


@on_ranks(2)
def test_shardings_do_not_mix_and_a_refusal_changes_nothing(group):
    (module, alone), by_row = stepped(group, "mixed"), collection(group, "row")
    ours, theirs = (each.embedding_bags["a"].weight for each in (module, by_row))
    twins = tfl.nn.EmbeddingBagCollection({"x": (4, 2), "y": (4, 2)}, mesh=mesh_of(group), capacity=1)
    for misuse in (
        lambda: clip_grad_norm_(module.parameters(), 1e-3),
        lambda: clip_grad_norm_(module.parameters(), 1e-3, foreach=False),
        lambda: ours + theirs,
        lambda: theirs.detach().add_(ours),
        lambda: torch.add(*twins.parameters()),
        lambda: twins.embedding_bags["x"].weight.mean().item(),
    ):
        with pytest.raises(RuntimeError, match=BY_TABLE):
            misuse()
    for table, expected in zip(module.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(table.grad.full_tensor(), expected.grad)


@on_ranks(2)
def test_a_penalty_on_a_ranks_own_rows_reaches_the_tables(group):
    module, alone = stepped(group, "mixed")
    shares = [table.to_local() for table in module.parameters()]
    sum(getattr(share, "rows", share).square().sum() for share in shares).backward()
    for table, expected in zip(module.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(table.grad.full_tensor(), expected.grad + 2 * expected.detach())


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "Adagrad": {"eps": 1e-3, "initial_accumulator_value": 0.1},
    "AdamW": {"eps": 1e-3, "amsgrad": True},
    "RMSprop": {"eps": 1e-3},
}


@on_ranks(2)
def test_pytorchs_optimizers_with_accumulated_gradients(group):
    ways = [(kind, {"foreach": foreach}) for kind in OPTIMIZERS for foreach in (False, True)]
    for kind, way in [*ways, ("AdamW", {"fused": True})]:
        pair = stepped(group, "mixed")
        optimizers = [getattr(torch.optim, kind)(m.parameters(), 0.01, **OPTIMIZERS[kind], **way) for m in pair]
        for step in (1, 2):
            backward(*pair, group, step)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        assert_same_state(*pair)


@on_ranks(2)
def test_a_scaler_skips_on_every_rank_what_overflows_on_an_owner(group):
    module, scaler = collection(group, "table"), torch.amp.GradScaler("cpu")
    scaler.scale(module(*batch_of(group.rank())).sum()).backward()
    module.embedding_bags["d"].weight.grad.to_local().rows.fill_(torch.inf)
    scaler.step(torch.optim.SGD(module.parameters(), 0.1))
    assert_same_state(module, collection(None))


@on_ranks(2)
def test_a_copy_has_rows_of_its_own_and_serves_inference(group):
    module, batch = collection(group), batch_of(group.rank())
    twin = copy.deepcopy(module)
    for table in module.parameters():
        torch.nn.init.constant_(table, 3.0)
    assert all(table.full_tensor().eq(3).all() for table in module.parameters())
    with torch.inference_mode():
        torch.testing.assert_close(twin(*batch), collection(None)(*batch))


@on_ranks(2)
def test_a_state_dict_loads_into_the_other_sharding(group):
    for saved, loading in (("table", "row"), ("row", "table")):
        module, alone = stepped(group, saved, "rowwise_adagrad")
        other = collection(group, loading).fuse_optimizer("rowwise_adagrad", 0.1)
        other.load_state_dict(module.state_dict())
        assert_same_state(other, alone)


@pytest.mark.parametrize("options", [FULL, BROADCAST], ids=["on each rank", "from rank 0"])
@pytest.mark.parametrize("sharding", ["table", "mixed"])
@on_ranks(4)
def test_a_full_state_dict_loads(group, sharding, options):
    def given(state):
        return {} if options is BROADCAST and group.rank() else dict(state)

    _, alone = stepped(group, sharding, "rowwise_adagrad")
    module = collection(group, sharding).fuse_optimizer("rowwise_adagrad", 0.1, eps=1e-3)
    set_model_state_dict(module, given(alone.state_dict()), options=options)
    backward(module, alone, group, 1)
    assert_same_state(module, alone)

    late, alone = collection(group, sharding).to("meta"), collection(None)
    set_model_state_dict(late, given(alone.state_dict()), options=options)
    torch.testing.assert_close(late(*batch_of(group.rank())), alone(*batch_of(group.rank())))


@on_ranks(4)
def test_an_optimizers_full_state_is_gathered_and_broadcast(group):
    module, alone = stepped(group, "mixed")
    resumed = collection(group)
    optimizers = [torch.optim.Adam(each.parameters(), 0.1, eps=1e-3) for each in (module, alone, resumed)]
    for optimizer in optimizers[:2]:
        optimizer.step()
        optimizer.zero_grad()
    weights, moments = get_state_dict(module, optimizers[0], options=FULL)
    torch.testing.assert_close(moments["state"], get_state_dict(alone, optimizers[1])[1]["state"])
    weights, moments = ({}, {}) if group.rank() else (weights, moments)
    set_model_state_dict(resumed, weights, options=BROADCAST)
    set_optimizer_state_dict(resumed, optimizers[2], moments, options=BROADCAST)
    backward(resumed, alone, group, 1)
    for optimizer in optimizers[1:]:
        optimizer.step()
    assert_same_state(resumed, alone)


@on_ranks()
def save_in_the_background(group, folder):
    module, alone = stepped(group, "mixed", "rowwise_adagrad")
    for way in ({"checkpoint_id": f"{folder}/0"}, {"storage_writer": dcp.FileSystemWriter(f"{folder}/1")}):
        dcp.async_save(module.state_dict(), process_group=group, **way).result()
    dist.barrier(group)
    for number in range(2):
        found = {key: torch.zeros_like(value) for key, value in alone.state_dict().items()}
        dcp.load(found, checkpoint_id=f"{folder}/{number}", no_dist=True)
        torch.testing.assert_close(found, dict(alone.state_dict()))


def test_either_staging_of_an_asynchronous_save(pool, tmp_path):
    pool.run(__name__, "save_in_the_background", 2, {"folder": str(tmp_path)})
