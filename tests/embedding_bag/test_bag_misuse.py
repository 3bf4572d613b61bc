"""Uses of `fuse_optimizer` that would train wrongly raise before a table changes. Similar right uses train."""

import copy
import pickle
import warnings

import pytest
import torch
from bag_steps import EPS, assert_steps, batch, fused, look_up, refused
from expecttest import assert_expected_inline
from helpers import Recorder, each_mode, messages_of, traced
from ranks import on_ranks
from torch._dynamo import compiled_autograd
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, parametrize, prune

import torch_fused_losses as tfl

TWICE = "passes through two lookups of one table"


def compiled_if(function, compiled):
    """Without `fullgraph`, which would wrap an error of the module's in one of Dynamo's."""
    return torch.compile(function, backend="aot_eager", disable=not compiled)


def resize(module, rows):
    table = torch.randn(rows, module.embedding_dim, device=module.weight.device)
    module.weight = torch.nn.Parameter(table, requires_grad=False)


@each_mode
def test_a_grown_table_raises_until_its_state_has_grown(device, compiled):
    module = fused(device, rows=12)
    call = compiled_if(module, compiled)
    assert_steps(module, call, steps=1)
    sums = module.adagrad_sum.clone()
    resize(module, 4000)
    with refused(r"adagrad_sum has shape \(12,\), and this table needs \(4000,\)", module):
        call(torch.tensor([[3999]], device=device))
    module.fuse_optimizer("rowwise_adagrad", 0.5, EPS)
    assert module.adagrad_sum.tolist() == sums.tolist() + [0] * 3988
    assert_steps(module, call, steps=1)


def test_a_shrunk_table_needs_the_sums_of_its_rows(device):
    module = fused(device)
    resize(module, 10)
    with refused("assign it the sums of the rows that were kept", module):
        module.fuse_optimizer("rowwise_adagrad", 0.1)
    module.adagrad_sum = module.adagrad_sum[::3]
    assert_steps(module.fuse_optimizer("rowwise_adagrad", 0.5, EPS))


@each_mode
@pytest.mark.parametrize(
    ("name", "shape"),
    [("weight", (40, 20)), ("weight", (3, 20)), ("weight", (30, 64)), ("adagrad_sum", (3,)), ("lr", (0,))],
    ids=str,
)
def test_data_swapped_before_backward(device, name, shape, compiled):
    module = fused(device)
    total = look_up(traced(module, compiled), batch(module)).sum()
    getattr(module, name).data = torch.ones(shape, device=device)
    with refused("call fuse_optimizer again", module):
        total.backward()


@pytest.mark.parametrize(("place", "shape"), [(0, (30, 64)), (2, (3,)), (3, (0,))], ids=["table", "state", "lr"])
def test_the_op_itself_checks_shapes(device, place, shape):
    module = fused(device)
    with Recorder() as recorder:
        look_up(module, batch(module)).sum().backward()
    update, args = recorder.calls[1]
    module._updates.zero_()
    with refused("call fuse_optimizer again", module):
        update(*args[:place], torch.ones(shape, device=device), *args[place + 1 :])


COMPUTED = {
    "pruned": lambda module: prune.l1_unstructured(module, "weight", 0.5),
    "weight_norm": parametrizations.weight_norm,
    "parametrized": lambda module: parametrize.register_parametrization(module, "weight", torch.nn.Tanh()),
}


@each_mode
@pytest.mark.parametrize("kind", COMPUTED)
def test_a_computed_table(where, kind, compiled):
    before, after = tfl.nn.EmbeddingBag(30, 20, device=where), fused(where)
    call, made = compiled_if(after, compiled), batch(after)
    assert_steps(after, call, steps=1)
    for module in (before, after):
        COMPUTED[kind](module)
    with refused("computed for each call", before):
        before.fuse_optimizer("sgd", 0.1)
    assert all(parameter.requires_grad for parameter in before.parameters())
    with refused("computed for each call", after):
        look_up(call, made)


def test_a_table_trains_once_its_pruning_is_permanent(where):
    module = COMPUTED["pruned"](fused(where))
    assert_steps(prune.remove(module, "weight"))


@each_mode
def test_an_expanded_table_raises_and_a_strided_one_trains(device, compiled):
    module = fused(device)
    made = batch(module)
    module.weight.data = torch.randn(20, device=device).expand(30, 20)
    for call in (lambda: module.fuse_optimizer("sgd", 0.1), lambda: look_up(compiled_if(module, compiled), made)):
        with refused("elements share memory", module):
            call()
    module.weight.data = torch.randn(20, 30, device=device).T
    assert_steps(module, compiled_if(module, compiled), steps=1)


def test_a_table_trains_when_dynamo_skips_its_forward(device):
    """Dynamo then compiles each function that forward calls on its own."""
    module = fused(device)
    skipped = torch.compiler.disable(module.forward, recursive=False)
    assert_steps(module, compiled_if(lambda *args, **kwargs: skipped(*args, **kwargs), True), steps=1)


def test_a_tied_table_warns(where):
    module, head = tfl.nn.EmbeddingBag(30, 20, device=where), torch.nn.Linear(20, 30, device=where)
    optimizer = torch.optim.SGD(module.parameters())  # which refers to the table, and is no tie
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        module.fuse_optimizer("sgd", 0.1).weight.requires_grad_()
        head.weight = optimizer.param_groups[0]["params"][0]
        with pytest.raises(UserWarning, match="tied to another Linear, which fuse_optimizer freezes"):
            module.fuse_optimizer("sgd", 0.1)
        module.weight.requires_grad_(False)
        assert_steps(module.fuse_optimizer("sgd", 0.1))


def test_a_data_parallel_replica(where):
    module = fused(where)
    replica = module._replicate_for_data_parallel()  # `replicate` would need two GPUs
    replica.weight, replica._anchor = module.weight.clone(), module._anchor.clone()
    with refused("DataParallel copies this table", module):
        look_up(replica, batch(module))


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.table, self.gain = fused(device), torch.nn.Parameter(torch.ones((1,), device=device))

    def forward(self, *arguments):
        return self.table(*arguments) * self.gain


def ddp_ignoring(names, model, group, **options):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [f"table.{name}" for name in names])
    return DistributedDataParallel(model, process_group=group, **options)


@pytest.mark.parametrize("compiled", ["eager", "inside", "outside"])
@on_ranks(2)
def test_ddp_that_replicates_the_table(group, device, compiled):
    model = Model(device)
    inner = compiled_if(model, compiled == "inside")
    assert_steps(model.table, inner, steps=1)  # so that a graph compiled before DDP is there to be reused
    wrapped = compiled_if(DistributedDataParallel(inner, process_group=group), compiled == "outside")
    with refused("DistributedDataParallel replicates this table", model):
        look_up(wrapped, batch(model.table))
    with torch.no_grad():
        assert look_up(wrapped, batch(model.table)).any()


@each_mode
@on_ranks(2)
def test_ddp_that_ignores_the_table(group, device, compiled):
    torch.manual_seed(group.rank())
    model = Model(device)
    with refused("replicates this table or its adagrad_sum", model):
        look_up(ddp_ignoring(["weight"], copy.deepcopy(model), group), batch(model.table))
    wrapped = ddp_ignoring(["weight", "adagrad_sum"], model, group)
    assert_steps(model.table, compiled_if(wrapped, compiled), steps=3)


def test_ddp_on_one_rank(where, one_rank):
    model = Model(where)
    assert_steps(model.table, DistributedDataParallel(model, process_group=one_rank), steps=3)


@each_mode
def test_fsdp_raises_unless_it_ignores_the_table(where, one_rank, compiled):
    mesh, sharded, ignoring = DeviceMesh.from_group(one_rank, where), Model(where), Model(where)
    made = batch(sharded.table)
    fully_shard(sharded, mesh=mesh)
    for call in (lambda: sharded.table.fuse_optimizer("sgd", 1), lambda: look_up(compiled_if(sharded, compiled), made)):
        with pytest.raises(RuntimeError, match="pass this module's parameters to fully_shard as ignored_params"):
            call()
    fully_shard(ignoring, mesh=mesh, ignored_params=set(ignoring.table.parameters()))
    assert_steps(ignoring.table, compiled_if(ignoring, compiled))


def test_a_dtensor_table(where, one_rank):
    module = fused(where)
    made, mesh = batch(module), DeviceMesh.from_group(one_rank, where)
    shards = distribute_tensor(module.weight.detach(), mesh, [Shard(0)])
    module.register_parameter("weight", torch.nn.Parameter(shards, requires_grad=False))
    with pytest.raises(RuntimeError, match="cannot update a table that is a DTensor"):
        look_up(module, made)


@pytest.mark.parametrize("compiled", ["eager", "lookup", "step"])
def test_a_scaled_loss(where, compiled):
    def step():
        scaler.scale(look_up(compiled_if(module, compiled == "lookup"), made).sum()).backward()

    module, scaler = pickle.loads(pickle.dumps(fused(where))), torch.amp.GradScaler(where)
    made = batch(module)
    with refused("would step with the scaled gradient", module):
        compiled_if(step, compiled == "step")()


@each_mode
def test_a_scaler_that_is_off_or_scales_another_loss(where, compiled):
    def call(*arguments):
        output = traced(module, compiled)(*arguments)
        scaler.scale(traced(other_loss, compiled)(*arguments)).backward()
        return torch.amp.GradScaler(where, enabled=False).scale(output)

    def other_loss(*arguments):
        return (module(*arguments).detach() * 0).sum() + gain

    module, scaler = fused(where), torch.amp.GradScaler(where, init_scale=8.0)
    gain = torch.ones((), device=where, requires_grad=True)
    assert_steps(module, call)
    assert gain.grad == 2 * 8


def two_lookups(first, second, bystander, *arguments):
    return first(*arguments) * second(*arguments) + bystander(*arguments)  # backward comes to the bystander first


@pytest.mark.parametrize("graphs", ["none", "one", "each", "first", "second"])
def test_two_lookups_raise_before_any_step(device, graphs):
    module, bystander = fused(device), fused(device)
    first, second = (traced(module, graphs in ("each", place)) for place in ("first", "second"))
    made = batch(module)
    output = traced(two_lookups, graphs == "one")(first, second, bystander, made["input"], made["offsets"])
    with refused(TWICE, module, bystander):
        output.sum().backward()
    assert_steps(module, first, steps=1)


def test_two_lookups_in_inductors_graphs(where):
    module = fused(where)
    call, made = torch.compile(module), batch(module)
    both = torch.compile(lambda: look_up(module, made) * module(made["input"].flip(0), made["offsets"]))
    for output in (both(), look_up(call, made) * look_up(call, made)):
        with refused(TWICE, module):
            output.sum().backward()


@each_mode
def test_two_modules_on_one_table(where, compiled):
    module = fused(where)
    twin, made = tfl.nn.EmbeddingBag.from_pretrained(module.weight.detach()).fuse_optimizer("sgd", 0.5), batch(module)
    with refused(TWICE, module):
        (look_up(traced(module, compiled), made) + look_up(traced(twin, compiled), made)).sum().backward()
    assert_steps(module)
    assert_steps(twin)


def test_a_compiled_function_with_two_lookups_may_be_evaluated(where):
    module = fused(where)
    made = batch(module)
    arguments = module, module, module, made["input"], made["offsets"]
    torch.testing.assert_close(traced(two_lookups, compiled=True)(*arguments), two_lookups(*arguments))


@pytest.mark.parametrize("detached_in", ["its graph", "a later graph", "a log"])
@each_mode
def test_a_second_lookup_without_a_gradient_does_not_count(device, detached_in, compiled):
    def call(*arguments):
        output = traced(module, compiled and detached_in != "a later graph")(*arguments)
        if detached_in == "a log":
            log.append(traced(module, compiled)(*arguments))
            return output
        if detached_in == "its graph":
            return traced(lambda output: output + 0 * module(*arguments).detach(), compiled)(output)
        return traced(lambda output, other: output + 0 * other.detach(), compiled)(output, module(*arguments))

    module, log = fused(device, mode="sum"), []
    assert_steps(module, call, weighted=True)


@each_mode
def test_compiled_autograd(where, compiled):
    module = fused(where, mode="sum")
    call = traced(module, compiled)
    with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        assert_steps(module, call, steps=3, weighted=True)


def test_an_activation_memory_budget_is_named(where):
    module = fused(where)
    made = batch(module)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        total = traced(lambda: look_up(module, made).square().sum(), compiled=True)()
    with refused("activation_memory_budget, repeats this lookup in backward", module):
        total.backward()


def under_hooks(pack, call):
    def hooked(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return call(*arguments)

    return hooked


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_saved_tensor_hooks_that_copy_a_compiled_table(where, backend):
    module = fused(where)
    call = torch.compile(module, backend=backend, fullgraph=True)
    with refused("such as save_on_cpu, gave a compiled backward copies", module):
        look_up(under_hooks(torch.clone, call), batch(module)).sum().backward()
    assert_steps(module, under_hooks(torch.detach, call))
    assert_steps(module, under_hooks(torch.clone, module))


def test_the_messages():
    def changed(change):
        module = fused("cpu")
        made = batch(module)
        change(module)
        look_up(module, made)

    def backward(loss_of):
        module = fused("cpu")
        loss_of(lambda: look_up(module, batch(module)).sum(), module).backward()

    calls = [
        lambda: changed(lambda module: resize(module, 40)),
        lambda: changed(lambda module: resize(module, 3) or module.fuse_optimizer("rowwise_adagrad", 0.1)),
        lambda: changed(lambda module: setattr(module, "lr", torch.ones(2))),
        lambda: changed(COMPUTED["pruned"]),
        lambda: backward(lambda loss, module: [loss(), setattr(module.weight, "data", torch.ones(3, 20))][0]),
        lambda: backward(lambda loss, _: loss() + loss()),
        lambda: backward(lambda loss, _: torch.amp.GradScaler("cpu").scale([loss()])),
    ]
    assert_expected_inline(
        messages_of(calls, (RuntimeError, ValueError)),
        """\
RuntimeError: adagrad_sum has shape (30,), and this table needs (40,): call fuse_optimizer again after resizing or assigning
ValueError: adagrad_sum has shape (30,), and the table 3 rows: assign it the sums of the rows that were kept, or None to start anew
RuntimeError: lr has shape (2,), and this table needs (): call fuse_optimizer again after resizing or assigning
RuntimeError: this table is computed for each call, as by pruning, weight_norm or a parametrization, so fuse_optimizer's steps would be lost: make it a parameter again with prune.remove or remove_parametrizations, or train it with an optimizer
RuntimeError: the table's shape has changed since this lookup: resize it after backward, and call fuse_optimizer again
RuntimeError: this backward passes through two lookups of one table. With fuse_optimizer, look a table up once for each backward: join the lookups into one call, and split its result
RuntimeError: this loss comes from a table with fuse_optimizer, which would step with the scaled gradient: train without GradScaler, in bfloat16 or float32, or use sparse=True and an optimizer""",
    )
