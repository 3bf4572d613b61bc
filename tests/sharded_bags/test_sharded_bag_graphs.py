"""Where a sharded collection puts its tables, what it sends, and how it compiles."""

from functools import partial

import pytest
import torch
from capture import assert_two_graph_launches, host_never_waits
from ranks import fake_world, on_ranks
from sharded_tables import BATCH, CAPACITY, FEATURES, MIXED_MODES, batch_of, collection, held_rows, mesh_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.distributed.tensor import DTensor

import torch_fused_losses as tfl
from benchmarks.traffic import Sent
from torch_fused_losses._ops.sharded_bags.layout import BY_ROW, choose_owners


def test_only_a_table_above_a_ranks_share_is_split_and_the_others_are_dealt_evenly():
    shapes = {"huge": (10**6, 8), "large": (10**5, 8)} | {f"tiny{number}": (10, 8) for number in range(14)}
    owners = choose_owners(shapes, [*shapes], {}, 4)
    assert [name for name, owner in owners.items() if owner == BY_ROW] == ["huge"]
    assert [list(owners.values()).count(rank) for rank in range(4)] == [3, 4, 4, 4] and owners["large"] == 0
    assert choose_owners(shapes, [*shapes], {"huge": "table", "tiny0": "row"}, 4).items() >= {
        ("huge", 0),
        ("tiny0", BY_ROW),
    }
    assert BY_ROW not in choose_owners(shapes, [*shapes], {}, 1).values()


def test_a_rank_allocates_only_its_own_rows():
    with fake_world(1, 4) as group:
        shapes = {"split": (10, 3), "theirs": (2**40, 8), "ours": (7, 5)}
        sharding = {"split": "row", "theirs": "table"}
        module = tfl.nn.EmbeddingBagCollection(shapes, mesh=mesh_of(group), sharding=sharding, capacity=4)
        state = module.fuse_optimizer("adam", 0.1).state_dict()
    for name, elements in {"split": 3 * 3, "theirs": 0, "ours": 7 * 5}.items():
        for key in (f"embedding_bags.{name}.{kind}" for kind in ("weight", "exp_avg", "exp_avg_sq")):
            assert (state[key].shape, held_rows(state[key]).numel()) == (shapes[name], elements)


@pytest.mark.parametrize(("rows", "id_bytes"), [(2**31, 4), (2**31 + 1, 8)])
def test_the_bytes_are_those_that_the_manual_states_and_the_host_reads_no_data(rows, id_bytes):
    with fake_world(0, 4) as group, torch.device("meta"):
        shapes, sharding = {"split": (rows, 3), "ours": (50, 8), "theirs": (7, 5)}, {"split": "row"}
        options = {"sharding": sharding, "capacity": CAPACITY, "dtype": torch.bfloat16}
        with torch.device("cpu"):
            mesh = mesh_of(group)
        module = tfl.nn.EmbeddingBagCollection(shapes, mesh=mesh, **options)
        batch = (
            torch.empty(9, dtype=torch.int64),
            torch.empty(3, BATCH, dtype=torch.int64),
            torch.empty(9, requires_grad=True),
        )
        with Sent(4) as sent:
            module(*batch).sum().backward()
    ids, weights = id_bytes * 3 * (3 * BATCH + CAPACITY), 3 * CAPACITY * 4
    assert sent.sizes == [40 * 3, ids, weights, 2 * BATCH * 3 * (3 + 8), 2 * BATCH * (3 * 3 + 5), weights]


@on_ranks(2)
def test_one_graph_serves_any_count_of_ids_and_any_batch_size(group):
    counter = CompileCounterWithBackend("aot_eager")
    module, alone = (
        collection(each, mode=MIXED_MODES, **own) for each, own in ((group, {"capacity": 200}), (None, {}))
    )
    compiled = torch.compile(module, backend=counter, fullgraph=True, dynamic=True)
    for step, size in enumerate((6, 2, 10)):
        values, lengths = batch_of(group.rank(), step, size)
        values = torch.cat([values, values.new_zeros(250 * (step == 1))])  # more than capacity, as padding
        output = compiled(values, lengths)
        output.sum().backward()
        torch.testing.assert_close(output, alone(values, lengths))
    assert counter.frame_count == 1


@on_ranks(2)
def test_a_batch_without_ids_or_samples(group):
    module = collection(group, mode="mean")
    for size in (3, 0):
        output = module(torch.zeros(0, dtype=torch.int32), torch.zeros(len(FEATURES), size, dtype=torch.int32))
        output.sum().backward()
        assert len(output) == size and not output.any()
    assert not any(held_rows(table.grad).any() for table in module.parameters())


def _twins_and_batches(group, device, kind):
    """A collection on a mesh, the same in one piece, and batches of one shape."""
    twins = [collection(each, device=device, mode=MIXED_MODES) for each in (group, None)]
    batches = [batch_of(0, step, device=device) for step in range(6)]
    padded = [(torch.nn.functional.pad(values, (0, CAPACITY - len(values))), lengths) for values, lengths in batches]
    return *(each.fuse_optimizer(kind, 0.1, eps=1e-3) if kind else each for each in twins), padded


def _step(call, batch):
    """The result, and each table's gradient or, with a fused optimizer, its new values."""
    torch.compiler.cudagraph_mark_step_begin()
    output = call(*batch)
    output.sin().sum().backward()
    tables = [holder.weight for holder in call.embedding_bags.values()]
    found = [output, *(table.grad if table.requires_grad else table for table in tables)]
    call.zero_grad()
    return [(each.to_local() if isinstance(each, DTensor) else each).detach().clone() for each in found]


assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [None, "rowwise_adagrad"])
@pytest.mark.parametrize("where", ["cuda"])
def test_the_host_never_waits_and_a_step_replays(where, one_rank, kind):
    module, alone, batches = _twins_and_batches(one_rank, where, kind)
    assert_close(_step(module, batches[0]), _step(alone, batches[0]))  # NCCL connects
    with host_never_waits():
        found = _step(module, batches[1])
    assert_close(found, _step(alone, batches[1]))
    counters.clear()
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    for batch in batches[2:]:
        assert_close(_step(compiled, batch), _step(alone, batch))
    assert_two_graph_launches(lambda: _step(compiled, batches[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda"])
def test_a_captured_step_follows_new_batches(where, one_rank):
    module, alone, (static, *batches) = _twins_and_batches(one_rank, where, "rowwise_adagrad")
    assert_close(_step(module, static), _step(alone, static))
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has a thread that polls events
            found = _step(module, static)
        for batch in batches:
            for old, new in zip(static, batch, strict=True):
                old.copy_(new)
            graph.replay()
            assert_close(found, _step(alone, batch))
    finally:
        graph.reset()  # NCCL cannot close while a graph holds its collectives
