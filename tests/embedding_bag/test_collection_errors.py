"""What a collection refuses: bad arguments, bad data, and uses of `fuse_optimizer` that would train wrongly."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from bag_steps import refused
from expecttest import assert_expected_inline
from helpers import Recorder, each_mode, messages_of, traced
from many_tables import Training, batch, collection
from ranks import on_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

KINDS = RuntimeError, ValueError, TypeError, NotImplementedError
SHAPES = {"a": (3, 2), "b": (9, 4)}
VALUES, LENGTHS = torch.tensor([2, 0, 8, 5]), torch.tensor([[1, 1], [0, 2]])
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a device assert would end the process")


def fused(device="cpu", kind="adam"):
    return collection(device, SHAPES).fuse_optimizer(kind, 0.1)


def test_constructing():
    changes = [
        {"tables": {}},
        {"tables": [(3, 2)]},
        {"tables": {"a.b": (3, 2)}},
        {"tables": {"type": (3, 2)}},
        {"tables": {"a": 3}},
        {"tables": {"a": (3.0, 2)}},
        {"tables": {"a": (3, 0)}},
        {"mode": "max"},
        {"mode": {"a": "sum"}},
        {"features": ["a"]},
        {"features": {"x": "c"}},
        {"dtype": torch.int8},
    ]
    calls = [partial(tfl.nn.EmbeddingBagCollection, **{"tables": SHAPES} | change) for change in changes]
    assert_expected_inline(
        messages_of(calls, KINDS),
        """\
ValueError: tables must be a mapping with at least one name, got {}
ValueError: tables must be a mapping with at least one name, got [(3, 2)]
ValueError: a table's name must be a string without dots that no ModuleDict has as attribute, got 'a.b'
ValueError: a table's name must be a string without dots that no ModuleDict has as attribute, got 'type'
TypeError: tables['a'] must be (rows, width), got 3
TypeError: each size of tables['a'] must be an int, got float
ValueError: tables['a'] must have 0 rows or more, and a width of 1 or more, got (3, 0)
ValueError: mode must be 'sum' or 'mean', or map each table's name to one of them, got 'max'
ValueError: mode must be 'sum' or 'mean', or map each table's name to one of them, got {'a': 'sum'}
ValueError: features must be a mapping with at least one name, got ['a']
ValueError: features maps 'x' to 'c', which is not a name in tables
TypeError: dtype must be float32, bfloat16, float16 or float64, got torch.int8""",
    )


def test_calling():
    changes = [
        {"values": VALUES.float()},
        {"values": VALUES[None]},
        {"values": VALUES.to("meta")},
        {"values": VALUES[:1].expand(2**30 + 1)},
        {"values": VALUES + 1},
        {"values": VALUES * torch.tensor([1, 1, 1, -1])},
        {"values": VALUES[:3]},
        {"lengths": LENGTHS.tolist()},
        {"lengths": LENGTHS.flatten()},
        {"lengths": LENGTHS[:1]},
        {"lengths": torch.tensor([[2, -1], [1, 2]])},
        {"lengths": torch.tensor([[2**62] * 2] * 2)},
        {"per_sample_weights": torch.ones(3)},
        {"per_sample_weights": torch.ones(4).double()},
    ]
    calls = [partial(collection("cpu", SHAPES), **{"values": VALUES, "lengths": LENGTHS} | each) for each in changes]
    calls.append(partial(collection("cpu", SHAPES, mode="mean"), VALUES, LENGTHS, torch.ones(4)))
    op, table = torch.ops.fused_losses.embedding_bag_collection, torch.ones(9, 2)
    calls += [partial(op, [table], [0, 1], VALUES, LENGTHS), partial(op, [table], [0, 0], VALUES, LENGTHS, None, "max")]
    assert_expected_inline(
        messages_of(calls, KINDS),
        """\
TypeError: values has dtype torch.float32; convert it to one of int64, int32
ValueError: values must be 1-D, got shape (1, 4)
ValueError: lengths is on cpu and the first argument on meta; move them to one device
ValueError: one call takes at most 1073741824 indices and as many bags: split the batch
RuntimeError: an id of feature 0 is not one of its table's 3 rows: got 3 at position 0
RuntimeError: an id of feature 1 is not one of its table's 9 rows: got -5 at position 3
RuntimeError: lengths must not sum to more than len(values), which is 3: got 2 at position 3
TypeError: lengths must be a tensor, got list
ValueError: lengths must have shape (2, batch), a row for each feature, got (4,)
ValueError: lengths must have shape (2, batch), a row for each feature, got (1, 2)
RuntimeError: lengths must not be negative: got -1 at position 1
RuntimeError: lengths must not sum to more than len(values), which is 4: got 4611686018427387904 at position 0
ValueError: per_sample_weights must have values' shape (4,), got (3,)
TypeError: per_sample_weights has dtype torch.float64; convert it to one of float32
NotImplementedError: per_sample_weights needs mode 'sum', got 'mean'
ValueError: each feature must name one of the 1 tables, got [0, 1]
ValueError: mode must be 'sum' or 'mean', for all features or for each, got 'max'""",
    )


def test_changed_tables():
    def after(change, module):
        module(VALUES, LENGTHS)  # so that the checks have passed once
        change(module.embedding_bags["b"], module)
        module(VALUES, LENGTHS).sum().backward()

    def assign(table):
        return lambda holder, _: setattr(holder, "weight", torch.nn.Parameter(table, requires_grad=False))

    of_any = [
        lambda holder, _: holder.half(),
        assign(torch.ones(9)),
        lambda holder, _: holder.weight.untyped_storage().resize_(0),
        lambda holder, _: setattr(holder, "padding_idx", 0),
        lambda holder, _: prune.identity(holder, "weight"),
    ]
    of_fused = [
        lambda holder, _: holder.requires_grad_(),
        lambda holder, _: prune.identity(holder, "weight"),
        assign(torch.ones(4, 9).T),
        lambda holder, module: setattr(module.embedding_bags["a"].weight, "data", holder.weight.view(-1, 2)[5:8]),
        lambda holder, _: setattr(holder, "exp_avg", None),
        lambda holder, _: setattr(holder, "exp_avg", holder.exp_avg[:2]),
        lambda holder, _: setattr(holder, "exp_avg", holder.exp_avg.double()),
        lambda _, module: setattr(module, "step", torch.zeros(())),
        lambda _, module: setattr(module, "lr", module.lr.half()),
        lambda _, module: module.embedding_bags.update({"b": torch.nn.EmbeddingBag(9, 4, mode="sum")}),
    ]
    calls = [partial(after, change, collection("cpu", SHAPES)) for change in of_any]
    assert_expected_inline(
        messages_of(calls + [partial(after, each, fused()) for each in of_fused], KINDS),
        """\
ValueError: table 1 is torch.float16 on cpu, and table 0 torch.float32 on cpu: give a collection's tables one dtype and device, or make two collections
ValueError: table 1 must have shape (rows, width) and a column, got (9,)
RuntimeError: fused_losses::embedding_bag_collection: table 1 has lost its memory, which was freed or shrunk. FSDP does that to a weight outside its module's call: compute the loss inside that module's forward, as LinearHead does
ValueError: embedding_bags['b'] has another mode than the collection was built with, or padding_idx, max_norm or scale_grad_by_freq, which a collection would ignore: assign only its weight
RuntimeError: a hook computes this table, as pruning does, but a collection calls none of its tables' modules: use torch.nn.utils.parametrize, or make it a parameter again with prune.remove
RuntimeError: after fuse_optimizer the table has no gradient: call requires_grad_(False) on each table's weight
RuntimeError: this table is computed for each call, as by pruning, weight_norm or a parametrization, so fuse_optimizer's steps would be lost: make it a parameter again with prune.remove or remove_parametrizations, or train it with an optimizer
RuntimeError: fuse_optimizer needs a collection's tables and states to be contiguous: clone them so
RuntimeError: two of these tables or states share memory, so fuse_optimizer would step a row twice at once: keep one table, and map both features to it with `features`
RuntimeError: the tables have changed, or a state is None: call fuse_optimizer again
RuntimeError: exp_avg has shape (2, 4), and this table needs (9, 4): call fuse_optimizer again after resizing or assigning
RuntimeError: the optimizer's states differ in dtype: call fuse_optimizer again
RuntimeError: step is torch.float32 of shape () on cpu, and must be a 0-d int64 tensor on the table's device: call fuse_optimizer again after assigning
RuntimeError: lr is torch.float16 on cpu, and must have 32 bits or more on the table's device: call fuse_optimizer again after casting or assigning
TypeError: fuse_optimizer cannot train a table whose module has been replaced: keep it, and assign only its weight""",
    )


def test_a_table_whose_memory_shrinks_at_the_same_address(device):
    """Allocators tend to hand out the block that was just freed, so one of these rounds gets its address again."""
    module = collection(device, SHAPES)
    table, made = module.embedding_bags["b"].weight, batch(module)
    for _ in range(10):
        table.data = torch.ones(9, 4, device=device)
        module(**made)
        table.untyped_storage().resize_(0).resize_(table.nbytes - 4)
        with pytest.raises(RuntimeError, match="table 1 has lost its memory"):
            module(**made)


def test_one_table_cannot_be_frozen_under_a_fused_optimizer():
    module = collection("cpu", SHAPES)
    module.embedding_bags["b"].requires_grad_(False)
    with refused("some of these tables are frozen", module):
        module.fuse_optimizer("sgd", 0.1)
    module.requires_grad_().fuse_optimizer("sgd", 0.1)
    for part in (module.embedding_bags["b"], module.embedding_bags):
        with pytest.raises(RuntimeError, match="would go on training this table"):
            part.requires_grad_(False)
    assert not module.requires_grad_(False)(VALUES, LENGTHS).requires_grad


def test_the_optimizers_options():
    changes = [{"betas": (0.9, 1)}, {"betas": 0.9}, {"weight_decay": -1}, {"seed": -1}, {"seed": 0.5}, {"eps": 0}]
    module = collection("cpu", SHAPES)
    found = messages_of([partial(module.fuse_optimizer, "adam", 0.1, **change) for change in changes], KINDS)
    assert all(table.requires_grad for table in module.parameters()) and not [*module.buffers()]
    assert_expected_inline(
        found,
        """\
ValueError: betas must be two numbers from 0 to below 1, got (0.9, 1)
ValueError: betas must be two numbers from 0 to below 1, got 0.9
ValueError: weight_decay must not be negative, got -1
ValueError: seed must be from 0 to 2**64 - 1, got -1
TypeError: seed must be an int, got float
ValueError: eps must be positive in float32, got 0.0""",
    )


# Each spoils these bags, which are numbered feature by feature.
BAD_DATA = {
    "an id of the next table": ("values", 0, 3, [0]),
    "an id of the table before": ("values", 2, -1, [3]),
    "an id that 32 bits would wrap": ("values", 2, 2**32, [3]),
    "a negative length": ("lengths", 2, -1, [2, 3]),
    "too many ids": ("lengths", 3, 3, [3]),
    "a length that would overflow": ("lengths", 1, 2**63 - 1, [1, 2, 3]),
}


def spoilt(case):
    name, place, value, _ = BAD_DATA[case]
    made = {"values": VALUES.clone(), "lengths": LENGTHS.clone()}
    made[name].view(-1)[place] = value
    return made


def cause_of(case):
    return "an id is not a row of its feature's table" if "values" in BAD_DATA[case] else "lengths must not be negative"


@each_mode
@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data_raises_on_the_cpu(case, compiled):
    module = fused()
    with refused("is not one of its table's|lengths must not", module):
        traced(module, compiled)(**spoilt(case))


@pytest.fixture
def failed(kernel_device, monkeypatch):
    """The messages of the kernels' asserts that do not hold. The interpreter would drop them, as some builds do."""
    import triton.language as tl

    def note(holds, message):
        if not holds.handle.data.all():
            messages.add(getattr(message, "value", message))

    messages = set()
    collection(kernel_device, SHAPES)(VALUES, LENGTHS)  # the interpreter replaces the language at its first launch
    monkeypatch.setattr(tl, "device_assert", note)
    return messages


@without_gpu
@pytest.mark.parametrize("case", BAD_DATA)
def test_kernels_assert_and_reach_no_neighbours_rows(kernel_device, failed, case):
    module, memory = collection(kernel_device, {"a": (3, 2), "b": (9, 2)}), torch.ones(14, 2)
    module.embedding_bags["a"].weight.data, module.embedding_bags["b"].weight.data = memory[1:4], memory[4:13]
    output = module.fuse_optimizer("sgd", 0.5)(**spoilt(case))
    (message,) = failed
    assert cause_of(case) in message
    assert output.T.isnan().view(2, 2, 2).all(1).flatten().nonzero()[:, 0].tolist() == BAD_DATA[case][3]
    output.backward(torch.ones_like(output))
    assert set((memory != 1).any(1).nonzero()[:, 0].tolist()) <= {1, 3, 9, 12}


@without_gpu
def test_the_kernels_count_steps_and_assert_on_a_stale_one(failed):
    module = fused()
    with Recorder() as recorder:
        module(VALUES, LENGTHS).sum().backward()
    assert module.step == 1 and not failed
    update, args = recorder.calls[1]
    update(*args)
    assert len(failed) == 1 and "the table has changed since this lookup" in failed.pop()


SCRIPT = """
import torch, torch_fused_losses as tfl
module = tfl.nn.EmbeddingBagCollection(dict(a=(3, 2), b=(9, 4)), device="cuda")
print(module(torch.tensor({values}).cuda(), torch.tensor({lengths}).cuda()).sum().item())
"""


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["an id of the next table", "a negative length", "too many ids"])
def test_bad_data_trips_a_device_assert(case):
    script = SCRIPT.format(**{name: value.tolist() for name, value in spoilt(case).items()})
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode != 0 and cause_of(case) in finished.stdout + finished.stderr


@each_mode
def test_two_calls_in_one_backward(device, compiled):
    training = Training(collection(device, SHAPES), "adam")
    module, made = training.module, batch(training.module)
    total = traced(lambda: module(**made).sum() + module(**made | {"values": made["values"] // 2}).sum(), compiled)()
    with refused("two lookups of one table", module):
        total.backward()
    training.assert_step(made)


@pytest.mark.parametrize("change", ["in place", "resized", "state", "a step"])
def test_a_change_before_backward(device, change):
    module = fused(device)
    holder, made = module.embedding_bags["b"], batch(module)
    total = module(**made).sum()
    if change == "in place":
        holder.weight.mul_(2)
    elif change == "resized":
        holder.weight.data = holder.weight[:2].clone()
    elif change == "state":
        holder.exp_avg.data = holder.exp_avg[:2].clone()
    else:
        module(**made).sum().backward()
    with refused("has changed since this lookup|call fuse_optimizer again", module):
        total.backward()


def test_a_scaler_a_checkpoint_and_a_copying_hook(where):
    module = fused(where)
    made = batch(module)
    with refused("would step with the scaled gradient", module):
        torch.amp.GradScaler(where).scale(module(**made).sum())
    with refused("move the lookup out of the checkpoint", module):
        checkpoint(module, *made.values(), use_reentrant=False).sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        total = traced(module, compiled=True)(**made).sum()
    with refused("gave a compiled backward copies", module):
        total.backward()


@on_ranks(2)
def test_ddp_that_replicates_any_table(group, device):
    module = fused(device, "sgd")
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["embedding_bags.a.weight"])
    wrapped = DistributedDataParallel(module, process_group=group)
    with refused("DistributedDataParallel replicates this table", module):
        wrapped(**batch(module))


def test_fsdp(where, one_rank):
    module = fused(where)
    made = batch(module)
    fully_shard(module, mesh=DeviceMesh.from_group(one_rank, where))
    with pytest.raises(RuntimeError, match="pass this module's parameters to fully_shard as ignored_params"):
        module(**made)
