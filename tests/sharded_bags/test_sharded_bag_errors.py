"""Bad arguments of a collection on a mesh, and bad batches, which must fail on every rank."""

import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from helpers import ROOT, each_mode, messages_of, traced
from ranks import fake_world, on_ranks
from sharded_tables import CAPACITY, TABLES, batch_of, collection, held_rows, mesh_of, whole, whole_tables
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import torch_fused_losses as tfl
from torch_fused_losses._ops.sharded_bags import agreement


def with_id(values, lengths, id):
    """As the first of the feature "b0", whose table has 41 rows."""
    return values.index_fill(0, lengths[:2].sum(), id), lengths


def with_length(values, lengths, length):
    return values, lengths.index_put((torch.tensor(0), torch.tensor(2)), torch.tensor(length))


# What rank 1 passes, and what every rank then says.
IN_THE_DATA = [
    (lambda v, n: with_id(v, n, 41), "rank 1 is bad: an id is not a row of its table: got 41 in feature 2"),
    (lambda v, n: with_id(v, n, -1), "got -1 in feature 2"),
    (lambda v, n: with_id(v, n, 2**32 + 1), "got 4294967297 in feature 2"),  # as an int32 it would be a row
    (lambda v, n: with_length(v, n, -1), "rank 1 is bad: a length is negative"),
    (lambda v, n: with_length(v, n, 20), "rank 1 is bad: its lengths sum past the end of values"),
    (lambda v, n: (v, torch.full_like(n, 2**62)), "sum past the end of values"),
]
IN_THE_SHAPES = [
    (lambda v, n: (v.new_zeros(175), torch.full_like(n, 5)), "rank 1 is bad: it has more ids than capacity"),
    (lambda v, n: (v.clamp(0, 2), n[:, :3]), "the ranks' batches differ in size"),
    (lambda v, n: (v, n, torch.ones(len(v))), "in having per_sample_weights"),
    (lambda v, n: (v.float(), n), "values has dtype|the wrong type or shape"),
    (lambda v, n: (v, n[1:]), "lengths must have shape|the wrong type or shape"),
    (lambda v, n: (v, None), "lengths must be a tensor|the wrong type or shape"),
]


def assert_all_fail_and_go_on(group, call, module, faults):
    batch = batch_of(group.rank())
    for spoil, message in faults:
        with pytest.raises(RuntimeError, match=message) as caught:
            call(*(spoil(*batch) if group.rank() == 1 else batch)).sum().backward()
        assert caught.type is RuntimeError, caught.value  # and not the compiler's, which would leave the others waiting
    for name, table in whole_tables().items():
        assert torch.equal(whole(module.embedding_bags[name].weight, group), table)
    torch.testing.assert_close(call(*batch), collection(None)(*batch))


@on_ranks(2, 4)
def test_a_bad_batch_fails_on_every_rank(group):
    module = collection(group).fuse_optimizer("adam", 0.1)
    assert_all_fail_and_go_on(group, module, module, IN_THE_DATA + IN_THE_SHAPES)


@on_ranks(2)
def test_a_bad_batch_fails_on_every_rank_when_compiled(group):
    module = collection(group).requires_grad_(False)
    assert_all_fail_and_go_on(group, traced(module, True), module, [*IN_THE_DATA, IN_THE_SHAPES[-2]])


@on_ranks(2)
def test_ranks_that_are_set_up_differently_fail(group):
    is_odd, batch = group.rank() == 1, batch_of(group.rank())
    for module in (
        collection(group, capacity=CAPACITY + is_odd),
        collection(group, "row" if is_odd else "table"),
        collection(group, mode="mean" if is_odd else "sum"),
        collection(group, dtype=torch.float16 if is_odd else torch.bfloat16),
        collection(group).requires_grad_(is_odd),
    ):
        with pytest.raises(RuntimeError, match="the ranks differ in their tables"):
            module(*batch)


@on_ranks(4)
def test_a_replaced_or_unfrozen_table_fails_on_every_rank(group):
    module, batch = collection(group).fuse_optimizer("sgd", 0.1), batch_of(group.rank())
    elsewhere = DeviceMesh.from_group(group, "cpu", mesh_dim_names=("another",))
    for name, other in (
        ("a", collection(group, "row")),
        ("b", collection(group, "table")),
        ("b", collection(group, mesh=elsewhere)),
    ):
        holder, own = module.embedding_bags[name], module.embedding_bags[name].weight
        holder.weight = other.embedding_bags[name].weight.requires_grad_(False)
        with pytest.raises(RuntimeError, match="laid out otherwise"):
            module(*batch)
        holder.weight = own
    module.embedding_bags["a"].weight.requires_grad_()
    with pytest.raises(RuntimeError, match="the table has no gradient"):
        module(*batch)


@on_ranks(2)
def test_padding_does_not_count_against_capacity(group):
    values, lengths = batch_of(group.rank())
    padded = torch.cat([values, values.new_full((CAPACITY,), -1)])
    exact = max(int(batch_of(rank)[1].sum()) for rank in range(2))
    torch.testing.assert_close(collection(group, capacity=exact)(padded, lengths), collection(None)(values, lengths))


def test_the_checks_that_a_gpu_makes():
    sound = torch.tensor([[0, 5, 77, 0, 0], [0, 5, 77, 3, 9]])
    assert agreement._assert_on_device(sound)
    changes = [*((0, fault) for fault in range(1, 6)), (1, 4), (2, 78)]
    spoilt = [sound.index_put((torch.tensor(1), torch.tensor(field)), torch.tensor(to)) for field, to in changes]
    assert_expected_inline(
        messages_of([lambda each=each: agreement._assert_on_device(each) for each in spoilt], RuntimeError),
        """\
RuntimeError: torch_fused_losses: a rank's batch is bad: its arguments have the wrong type or shape, or its module is another rank's
RuntimeError: torch_fused_losses: a rank's batch is bad: a length is negative
RuntimeError: torch_fused_losses: a rank's batch is bad: its lengths sum past the end of values
RuntimeError: torch_fused_losses: a rank's batch is bad: it has more ids than capacity
RuntimeError: torch_fused_losses: a rank's batch is bad: an id is not a row of its table
RuntimeError: torch_fused_losses: the ranks' batches differ in size: drop the last batch, or pad it with empty bags
RuntimeError: torch_fused_losses: the ranks differ in their tables, features, sharding, capacity or dtype, in having per_sample_weights, or in what needs a gradient""",
    )


def test_bad_arguments():
    with fake_world(0, 4) as group:
        mesh = mesh_of(group)
        options = [
            {"capacity": 8},
            {"mesh": group, "capacity": 8},
            {"mesh": init_device_mesh("cpu", (2, 2)), "capacity": 8},
            {"mesh": DeviceMesh("cpu", [1, 0, 2, 3]), "capacity": 8},
            {"mesh": mesh},
            {"mesh": mesh, "capacity": 0},
            {"mesh": mesh, "capacity": 2**28 + 1},
            {"mesh": mesh, "capacity": 8.0},
            {"mesh": mesh, "capacity": 8, "sharding": {"e": "row"}},
            {"mesh": mesh, "capacity": 8, "sharding": {"a": "column"}},
            {"mesh": mesh, "capacity": 8, "device": "cuda"},
        ]
        calls = [lambda each=each: tfl.nn.EmbeddingBagCollection(TABLES, **each) for each in options]
        replaced = collection(group)
        replaced.embedding_bags["b"].weight = torch.nn.Parameter(torch.ones(41, 3))
        assert_expected_inline(
            messages_of([*calls, lambda: replaced(*batch_of(0))], Exception),
            """\
ValueError: sharding and capacity describe the ranks of a mesh: pass mesh too, or leave them out
TypeError: mesh must be a DeviceMesh, got ProcessGroup
ValueError: mesh must be 1-D, over all the ranks that bring a batch, got 2 dimensions
ValueError: mesh must list its ranks in ascending order, as its group does, got [1, 0, 2, 3]
ValueError: a mesh needs capacity, the most ids that a rank may pass in a call
ValueError: capacity must be from 1 to 268435456 on this mesh, got 0
ValueError: capacity must be from 1 to 268435456 on this mesh, got 268435457
TypeError: capacity must be an int, got float
ValueError: sharding must map names in tables to 'table' or 'row', got {'e': 'row'}
ValueError: sharding must map names in tables to 'table' or 'row', got {'a': 'column'}
ValueError: device is cuda, and the mesh's is cpu: leave device out
RuntimeError: a table of a sharded collection, or its optimizer's state, has been replaced by one that is laid out otherwise: load checkpoints without assign=True, and keep the collection out of DistributedDataParallel and fully_shard""",
        )


BAD_ID_SCRIPT = """
import sys, torch, torch.distributed as dist, torch_fused_losses as tfl
from torch.distributed.device_mesh import DeviceMesh
rank, device = int(sys.argv[2]), sys.argv[3]
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[1], 2), rank=rank, world_size=2)
bags = tfl.nn.EmbeddingBagCollection({"t": (4, 2)}, mesh=DeviceMesh.from_group(dist.group.WORLD, device), capacity=1)
print(bags(torch.tensor([4 * rank], device=device), torch.tensor([[1]], device=device)).sum().item())
"""


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda"])
def test_a_bad_id_on_one_gpu_rank_ends_both(tmp_path, where):
    commands = ([sys.executable, "-c", BAD_ID_SCRIPT, tmp_path / "store", str(rank), where] for rank in range(2))
    processes = [
        subprocess.Popen(each, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for each in commands
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode for process in processes)
    assert all("an id is not a row of its table" in output for output in outputs)


@each_mode
@on_ranks(2)
def test_a_change_before_a_backward_that_reads_the_tables(group, compiled):
    values, lengths = batch_of(group.rank())
    for kind, weights in (("sgd", None), (None, torch.ones(len(values), requires_grad=True))):
        module = collection(group) if kind is None else collection(group).fuse_optimizer(kind, 0.1)
        call = traced(module, compiled)
        for name in ("a", "b"):  # sharded by table, and by row
            pooled, table = call(values, lengths, weights), module.embedding_bags[name].weight
            with torch.no_grad():
                table.mul_(2)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                pooled.sum().backward()
            assert torch.equal(whole(table, group), 2 * whole_tables()[name])


@each_mode
@on_ranks(2)
def test_a_backward_that_would_read_a_table_after_its_step(group, compiled):
    module = collection(group).fuse_optimizer("sgd", 0.1)
    table = module.embedding_bags["b"].weight
    queries = distribute_tensor(torch.ones(2, 3), table.device_mesh, [Replicate()]).requires_grad_()
    scores = (queries @ table.T).full_tensor()  # before the lookup, so its backward comes after the step
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (scores.sum() + traced(module, compiled)(*batch_of(group.rank())).sum()).backward()


@each_mode
@on_ranks(2)
def test_a_pickle_serves_only_the_rank_that_wrote_it(group, compiled):
    pickles, batch = [None, None], batch_of(group.rank())
    dist.all_gather_object(pickles, pickle.dumps(collection(group)), group)
    torch.testing.assert_close(traced(pickle.loads(pickles[group.rank()]), compiled)(*batch), collection(None)(*batch))
    with pytest.raises(RuntimeError, match="pickled by another rank" if group.rank() else "module is another rank's"):
        traced(pickle.loads(pickles[0]), compiled)(*batch)


@each_mode
@on_ranks(2)
def test_the_rows_of_a_whole_table_count_their_changes(group, compiled):
    module, (values, lengths) = collection(group, "table").fuse_optimizer("sgd", 0.1), batch_of(group.rank())
    call, tables = traced(module, compiled), [holder.weight for holder in module.embedding_bags.values()]
    scale = torch.ones((), requires_grad=True)
    for penalty in (
        sum((scale * held_rows(table)).sum() for table in tables),
        (scale * tables[0]).to_local().rows.sum(),
    ):
        call(values, lengths).sum().backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            penalty.backward()
    pooled = call(values, lengths)
    for table in tables:
        held_rows(table).mul_(2)
    with pytest.raises(RuntimeError, match=r"the table has changed|modified by an inplace operation"):
        pooled.sum().backward()


@on_ranks(2)
def test_a_lookup_from_before_the_last_step_is_told_so(group):
    module = collection(group).fuse_optimizer("sgd", 0.1)
    first, second = (module(*batch_of(group.rank(), step)).sum() for step in range(2))
    first.backward()
    with pytest.raises(RuntimeError, match="each backward changes the tables"):
        second.backward()


@on_ranks(2)
def test_another_ranks_shard_is_refused_however_it_was_split(group):
    module, table = collection(group, "row"), 2 * whole_tables()["a"]

    def load_from_the_other_rank(placement):
        stored = [None, None]
        dist.all_gather_object(stored, pickle.dumps(distribute_tensor(table, mesh_of(group), [placement])), group)
        module.load_state_dict({"embedding_bags.a.weight": pickle.loads(stored[1 - group.rank()])}, strict=False)

    for placement in (Shard(0), Shard(1), Replicate()):
        with pytest.raises(RuntimeError, match="another rank's shard"):
            load_from_the_other_rank(placement)
    assert torch.equal(whole(module.embedding_bags["a"].weight, group), whole_tables()["a"])
