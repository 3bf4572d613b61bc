"""A model whose tables are sharded beside a dense part under DDP or FSDP2, and its checkpoints."""

import io
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import examples_of
from ranks import on_ranks
from sharded_tables import TABLES, WIDTH, batch_of, collection, in_one_batch, mesh_of, whole, whole_tables
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_fused_losses as tfl

SAMPLES = 4  # a step trains on this many ranks' batches, however many ranks there are


class Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        torch.manual_seed(0)
        self.tables = tables
        self.dense = torch.nn.Sequential(torch.nn.Linear(WIDTH, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def forward(self, values, lengths):
        return (self.dense(self.tables(values, lengths))[:, 0] - lengths[0]).square().mean()


def _ddp_around_all(model, group):
    ignored = [f"tables.{name}" for name, _ in (*model.tables.named_parameters(), *model.tables.named_buffers())]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return DistributedDataParallel(model, process_group=group)


def _ddp(model, group):
    model.dense = DistributedDataParallel(model.dense, process_group=group)
    return model


WRAPPERS = {
    "ddp": _ddp,
    "ddp around all": _ddp_around_all,
    "fsdp": lambda model, group: fully_shard(model, mesh=mesh_of(group), ignored_params=set(model.tables.parameters())),
}


class Run:
    def __init__(self, group, kind, wrapper="ddp", sharding="mixed", compiled=False):
        self.group = group
        tables = collection(group, sharding, **({} if group is None else {"capacity": 300}))
        self.model = model = Model(tables.fuse_optimizer(kind, 0.05) if kind else tables)
        if compiled:
            tables.compile(fullgraph=True, backend="aot_eager")
        self.call = model if group is None else WRAPPERS[wrapper](model, group)
        # `foreach` is the default on a GPU.
        groups = [{"params": part.parameters()} for part in (model.dense, *([] if kind else [tables]))]
        self.optimizer = torch.optim.Adam(groups, lr=0.05, foreach=True)

    def losses(self, steps):
        """The mean over the ranks."""
        rank, ranks = (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        found = []
        for step in steps:
            loss = self.call(*in_one_batch([batch_of(each, step % 2) for each in range(rank, SAMPLES, ranks)]))
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            found.append(loss.detach())
        found = torch.stack(found) / ranks
        if self.group is not None:
            dist.all_reduce(found, group=self.group)
        return found

    def state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, folder):
        dcp.save(self.state(), checkpoint_id=folder, process_group=self.group, no_dist=self.group is None)

    def load(self, folder):
        state = self.state()
        dcp.load(state, checkpoint_id=folder, process_group=self.group, no_dist=self.group is None)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def assert_same_curve(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(2, 4)
def test_the_loss_curve_is_one_ranks(group, wrapper):
    for kind in (None, "rowwise_adagrad"):
        expected = Run(None, kind).losses(range(8))
        assert expected[-2] < expected[0] / 2
        assert_same_curve(Run(group, kind, wrapper).losses(range(8)), expected)


@pytest.mark.parametrize(("wrapper", "kind"), [("ddp", "adam"), ("fsdp", None)])
@on_ranks(2)
def test_the_curve_of_compiled_tables(group, wrapper, kind):
    assert_same_curve(Run(group, kind, wrapper, compiled=True).losses(range(6)), Run(None, kind).losses(range(6)))


def _resume(group, folder, kind, wrapper, sharding, first):
    """Takes two steps from the checkpoint of step `first`, and saves the next."""
    run = Run(group, kind, wrapper, sharding)
    if first:
        run.load(f"{folder}/{first}")
    assert_same_curve(run.losses(range(first, first + 2)), Run(None, kind).losses(range(first + 2))[first:])
    run.save(f"{folder}/{first + 2}")


resume = on_ranks()(_resume)


@pytest.mark.parametrize("kind", [None, "rowwise_adagrad", "adam"])
def test_training_resumes_on_other_ranks_with_another_sharding(pool, tmp_path, kind):
    stages = [
        (2, "ddp", "mixed"),
        (4, "fsdp", "row"),
        (2, "fsdp", "table"),
        (4, "ddp", "table"),
        (1, "", ""),
        (4, "ddp", "mixed"),
    ]
    for number, (ranks, wrapper, sharding) in enumerate(stages):
        arguments = {
            "folder": str(tmp_path),
            "kind": kind,
            "wrapper": wrapper,
            "sharding": sharding,
            "first": 2 * number,
        }
        if ranks == 1:
            _resume(None, **arguments)
        else:
            pool.run(__name__, "resume", ranks, arguments)


@on_ranks(4)
def test_ranks_that_are_seeded_alike_draw_different_rows_and_stay_alike(group):
    with torch.device("meta"):
        late = tfl.nn.EmbeddingBagCollection(TABLES, mesh=mesh_of(group), sharding={"b": "row"}, capacity=9)
    late.to_empty(device="cpu").reset_parameters()
    early = tfl.nn.EmbeddingBagCollection(TABLES, mesh=mesh_of(group), sharding={"b": "row"}, capacity=9)
    drawn = [None] * 4
    dist.all_gather_object(drawn, torch.rand(()).item(), group)
    assert len(set(drawn)) == 1
    values = torch.cat([whole(table, group).flatten() for module in (late, early) for table in module.parameters()])
    assert len(values) == 2 * sum(rows * width for rows, width in TABLES.values())
    assert len(values.unique()) == len(values) and abs(values.mean()) < 0.15 and abs(values.std() - 1) < 0.15


@on_ranks(2)
def test_a_cast_keeps_the_shards(group):
    module, batch = collection(group).double(), batch_of(group.rank())
    torch.testing.assert_close(module(*batch), collection(None).double()(*batch))
    for name, table in whole_tables().items():
        assert torch.equal(whole(module.embedding_bags[name].weight, group), table.double())


@on_ranks(2)
def test_the_shards_of_a_table_round_differently(group):
    shape, mesh = {"t": (2, 256)}, mesh_of(group)
    module = tfl.nn.EmbeddingBagCollection(shape, mesh=mesh, capacity=2, dtype=torch.bfloat16)
    module.load_state_dict({"embedding_bags.t.weight": torch.ones(2, 256, dtype=torch.bfloat16)})
    module.fuse_optimizer("sgd", 2**-9, stochastic_rounding=True)
    module(torch.tensor([0, 1]), torch.tensor([[2]])).sum().backward()
    first, second = whole(module.embedding_bags["t"].weight, group).float()
    assert not torch.equal(first, second) and abs(first.mean() - (1 - 2**-9)) < 2**-11


@on_ranks(2)
def test_clipping_is_right_or_raises(group):
    batches = [batch_of(rank) for rank in range(2)]
    by_row, by_table, alone = collection(group, "row"), collection(group, "table"), collection(None)
    for module, batch in (
        (by_row, batches[group.rank()]),
        (by_table, batches[group.rank()]),
        (alone, in_one_batch(batches)),
    ):
        module(*batch).square().mean().backward()
    norms = [torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1) for module in (by_row, alone)]
    torch.testing.assert_close(norms[0].full_tensor(), norms[1])
    with pytest.raises(RuntimeError, match="sharded by table"):
        torch.nn.utils.clip_grad_norm_(by_table.parameters(), 0.1)

    names = {"torch": torch, "dist": dist, "mesh": mesh_of(group)}
    exec(next(each for each in examples_of("docs/sharded-tables.md") if "def clip_tables_" in each), names)
    mixed = collection(group)
    mixed(*batches[group.rank()]).square().mean().backward()
    for module in (by_table, mixed):
        names["clip_tables_"](module, 0.1)
        for ours, expected in zip(module.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad, group), expected.grad)


@pytest.mark.parametrize("sharding", ["table", "row"])
@on_ranks(2)
def test_a_rank_loads_its_own_file_and_no_others(group, sharding):
    tables, file, files = {"d": (8, 8)}, io.BytesIO(), [None] * 2
    saved, module = (collection(group, sharding, tables=tables).fuse_optimizer("rowwise_adagrad", 0.1) for _ in files)
    saved(*batch_of(group.rank(), step=2, tables=tables)).sum().backward()
    torch.save(saved.state_dict(), file)
    dist.all_gather_object(files, file.getvalue(), group)
    with pytest.raises(RuntimeError, match="is another rank's shard"):
        module.load_state_dict(torch.load(io.BytesIO(files[1 - group.rank()])))
    assert torch.equal(whole(module.embedding_bags["d"].weight, group), whole_tables(tables=tables)["d"])
    module.load_state_dict(torch.load(io.BytesIO(files[group.rank()])))
    for ours, expected in zip(module.state_dict().values(), saved.state_dict().values(), strict=True):
        assert torch.equal(whole(ours, group), whole(expected, group))


@on_ranks(2)
def test_autocast_to_the_other_16_bit_dtype_changes_nothing(group):
    module, batch = collection(group, dtype=torch.float16), batch_of(group.rank())
    with torch.autocast("cpu", torch.bfloat16):
        found = module(*batch)
    assert found.dtype == torch.float16 and torch.equal(found, module(*batch))


@pytest.mark.parametrize("sharding", ["table", "row"])
@on_ranks(2)
def test_data_parallelism_over_the_shards_raises(group, sharding):
    for wrap in (
        lambda m: DistributedDataParallel(m, process_group=group),
        lambda m: fully_shard(m, mesh=mesh_of(group)),
    ):
        model = Model(collection(group, sharding))
        with pytest.raises((RuntimeError, TypeError, AssertionError, ValueError)):  # PyTorch's own
            wrap(model)


@on_ranks()
def run_the_page(group, folder):
    names, before = {}, os.getcwd()
    os.chdir(folder)
    try:
        for example in examples_of("docs/sharded-tables.md"):
            exec(example, names)
    finally:
        os.chdir(before)
    assert whole(names["state"]["model"]["tables.embedding_bags.city.adagrad_sum"], group).any()


def test_the_examples_of_the_manual(pool, tmp_path):
    pool.run(__name__, "run_the_page", 4, {"folder": str(tmp_path)})
