"""DTensor arguments, and `LinearHead` under each kind of parallelism."""

import copy
import pickle
import weakref
from functools import partial

import pytest
import reference
import torch
import torch.distributed as dist
from capture import assert_replays_without_a_skip
from cases import OPTIONS, arguments, loss, stats
from helpers import any_alive, each_mode, examples_of, traced
from ranks import on_ranks
from reference import assert_matches, assert_stats_match
from torch._dynamo import compiled_autograd
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

# Gloo cannot gather tensors on a GPU, which DTensor and FSDP do.
ON_CPU = ["fallback", pytest.param("kernels", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="needs NCCL"))]


def distributed(function, group, placements):
    """`function` with these arguments as DTensors. Their gradients come back whole."""
    mesh = DeviceMesh.from_group(group, "cpu")

    def whole(**made):
        for name in sorted(placements.keys() & made.keys()):
            made[name] = DTensor.from_local(made[name], mesh, [Replicate()]).redistribute(placements=[placements[name]])
        return function(**made)

    return whole


def sharded_leaf(logits, group):
    return distribute_tensor(logits.detach(), DeviceMesh.from_group(group, "cpu"), [Shard(1)]).requires_grad_()


def changing(name, function):
    """`function`, after which this argument is changed in place."""

    def call(**made):
        made[name] = made[name].clone()
        value = function(**made)
        with torch.no_grad():
            made[name].zero_()
        return value

    return call


@each_mode
@pytest.mark.parametrize("options", ["everything", "weighted probabilities"])
@on_ranks(4, devices=["fallback"])
def test_logits_sharded_on_their_classes(group, device, options, compiled):
    made = arguments(device, rows=(3, 5), width=21, **OPTIONS[options])  # the last two shards are padding
    made["weight"] = torch.rand(21)
    placements = dict.fromkeys(["target", "weight", "sample_weight", "logit_scale"], Replicate()) | {"input": Shard(2)}
    if made["target"].is_floating_point():
        placements["target"] = Shard(2)
    assert_matches(distributed(traced(loss, compiled), group, placements), made)


@on_ranks(4, devices=ON_CPU)
def test_classes_in_the_middle_and_an_empty_shard(group, device):
    made = arguments(device, rows=(2, 5), width=3)
    made |= {"input": made["input"].transpose(1, 2), "dim": 1}
    assert_matches(distributed(loss, group, {"input": Shard(1)}), made)


@pytest.mark.parametrize("replicated", [False, True], ids=["plain", "replicated"])
@on_ranks(2, devices=["fallback"])
def test_whole_probabilities_with_padding(group, device, replicated):
    made = arguments(device, width=16, probabilities=True, vocab_size=13)
    made["target"].requires_grad_(False)
    placements = {"input": Shard(1)} | ({"target": Replicate()} if replicated else {})
    assert_matches(distributed(loss, group, placements), made)


@pytest.mark.parametrize(
    ("hidden", "changed"), [(None, "input"), (None, "target"), (8, "input"), (8, "linear_weight"), (8, "linear_bias")]
)
@each_mode
@on_ranks(2)
def test_a_change_before_backward_raises(group, hidden, changed, compiled):
    placements = {"input": Shard(1), "target": Replicate()} if hidden is None else head_placements("replicated")
    call = distributed(changing(changed, traced(loss, compiled)), group, placements)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        call(**arguments("cpu", width=6, hidden=hidden, bias=True)).backward()


@pytest.mark.parametrize("trained", ["logit_scale", "target"])
@on_ranks(2)
def test_a_change_raises_whichever_argument_is_trained(group, trained):
    made = arguments("cpu", width=6, probabilities=True) | {"logit_scale": torch.tensor(0.5)}
    for name in ("input", "target", "logit_scale"):
        made[name].requires_grad_(name == trained)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        distributed(changing("input", loss), group, {"input": Shard(1), "target": Shard(1)})(**made).backward()


@each_mode
@on_ranks(2)
def test_a_change_raises_in_a_graph_that_was_retained(group, compiled):
    made = arguments("cpu", width=6)
    logits = sharded_leaf(made["input"], group)
    with torch._functorch.config.patch(donated_buffer=False):
        value = traced(loss, compiled)(**made | {"input": logits})
        value.backward(retain_graph=True)
    logits.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@each_mode
@pytest.mark.parametrize("checkpointed", [False, True], ids=["saved", "checkpointed"])
@on_ranks(2)
def test_a_loss_holds_its_logits_no_longer_than_autograd_would(group, checkpointed, compiled):
    made, call, storages = arguments("cpu", width=6), traced(loss, compiled), []
    (expected,) = torch.autograd.grad(loss(**made | {"input": made["input"] * 2}), made["input"])

    def of_doubled(leaf):
        logits = leaf * 2
        storages.append(weakref.ref(logits.to_local().untyped_storage()))
        return call(**made | {"input": logits})

    leaf = sharded_leaf(made["input"], group)
    value = checkpoint(of_doubled, leaf, use_reentrant=False) if checkpointed else of_doubled(leaf)
    assert any_alive(storages) != checkpointed
    value.backward()
    assert not any_alive(storages)
    torch.testing.assert_close(leaf.grad.full_tensor(), expected)


@on_ranks(2)
def test_inductor_keeps_the_watch_and_lets_a_graph_overwrite_its_logits(group):
    made, compiled = arguments("cpu", width=6), torch.compile(partial(loss, overwrite_input=True), fullgraph=True)
    overwritten = distributed(compiled, group, {"input": Shard(1)})
    assert_matches(lambda input, **rest: overwritten(input=input.clone(), **rest), made)
    with pytest.raises(RuntimeError, match="a DTensor that this call reads"):
        distributed(changing("input", compiled), group, {"input": Shard(1)})(**made).backward()


@on_ranks(2)
def test_overwriting_logits_that_their_producer_needs_raises(group):
    def overwriting(input, **rest):
        return tfl.cross_entropy(input.tanh(), **rest, overwrite_input=True)

    value = distributed(overwriting, group, {"input": Shard(1)})(**arguments("cpu", width=6))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()
    overwritten = distributed(lambda **made: loss(**made, overwrite_input=True), group, {"input": Shard(1)})
    made = arguments("cpu", width=6, **OPTIONS["learned scale"])
    assert_matches(lambda input, **rest: overwritten(input=input.clone(), **rest), made)


@each_mode
@on_ranks(2)
def test_overwriting_such_logits_raises_under_a_checkpoint_too(group, compiled):
    made, call = arguments("cpu", width=6), traced(partial(loss, overwrite_input=True), compiled)
    capped = sharded_leaf(made["input"], group).tanh()
    value = checkpoint(lambda logits: call(**made | {"input": logits}), capped, use_reentrant=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@on_ranks(2)
def test_compiled_autograd_follows_a_compiled_loss(group):
    made = arguments("cpu", width=6)
    logits = sharded_leaf(made["input"], group)
    (expected,) = torch.autograd.grad(loss(**made), made["input"])
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        traced(loss, True)(**made | {"input": logits}).backward()
    torch.testing.assert_close(logits.grad.full_tensor(), expected)


HIDDEN = {"plain": None, "replicated": Replicate(), "by batch": Shard(0), "by sequence": Shard(1)}


def head_placements(hidden):
    placements = {"linear_weight": Shard(0), "linear_bias": Shard(0), "input": HIDDEN[hidden]}
    return {name: placement for name, placement in placements.items() if placement is not None}


@each_mode
@pytest.mark.parametrize("hidden", HIDDEN)
@on_ranks(4, devices=["fallback"])
def test_a_column_parallel_weight(group, device, hidden, compiled):
    """Neither token dimension divides evenly, and one rank has no batch."""
    made = arguments(device, rows=(3, 10), hidden=32, bias=True, sample_weight=True, label_smoothing=0.1)
    assert_matches(distributed(traced(loss, compiled), group, head_placements(hidden)), made)


@pytest.mark.parametrize("workspace_bytes", [2**12, 2**30])
@on_ranks(2, devices=ON_CPU)
def test_statistics_under_sequence_parallelism(group, device, workspace_bytes):
    options = {"ids": (3,), "entropy": True, "argmax": True, "workspace_bytes": workspace_bytes}
    made = arguments(device, torch.bfloat16, (2, 9), hidden=32, bias=True, **options)
    assert_stats_match(distributed(stats, group, head_placements("by sequence")), made)


@pytest.mark.parametrize(
    ("hidden", "compiled"), [(None, False), ("replicated", False), ("by sequence", False), ("by sequence", True)]
)
@on_ranks(2, devices=ON_CPU)
def test_a_support(group, device, hidden, compiled):
    made = arguments(device, rows=(2, 7), hidden=hidden and 16, bias=True, ids=(), support=9, entropy=not compiled)
    placements = head_placements(hidden) if hidden else {"input": Shard(2)}
    assert_matches(distributed(traced(loss, compiled), group, placements | {"support": Replicate()}), made)


@on_ranks(2, devices=["fallback"])
def test_one_graph_serves_every_sequence_length(group, device):
    mesh = DeviceMesh.from_group(group, "cpu")
    head = parallelize_module(tfl.nn.LinearHead(8, 11), mesh, tfl.nn.VocabParallel(input_layouts=Shard(1)))
    compiled = torch.compile(head, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (6, 10, 100):
        hidden, target = torch.randn(7, length, 8), torch.randint(11, (7, length))
        expected = reference.linear_cross_entropy(
            hidden, head.weight.full_tensor(), target, linear_bias=head.bias.full_tensor()
        )
        with torch.compiler.set_stance("default" if length == 6 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(hidden.chunk(2, 1)[group.rank()].clone(), target=target), expected)


@on_ranks(2, devices=["fallback"])
def test_a_mesh_as_the_group(group, device):
    made = arguments(device, width=300)
    criterion = tfl.nn.CrossEntropyLoss(group=DeviceMesh.from_group(group, "cpu"))
    found = criterion(made["input"].chunk(2, 1)[group.rank()], made["target"])
    torch.testing.assert_close(found, reference.loss(**made))


class Model(torch.nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embedding, self.body = torch.nn.Embedding(11, 8), torch.nn.Linear(8, 8)
        self.head = tfl.nn.LinearHead(8, 11, bias=not tied)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, target, fused=True):
        hidden = self.body(self.embedding(tokens)).tanh()
        return self.head(hidden, target=target) if fused else reference.cross_entropy(self.head(hidden), target, dim=-1)


def assert_trains_alike(parallel, single, part, parts):
    """`parallel` sees its `part` of each batch, and `single` all of it, with the unfused loss."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5, foreach=False) for model in (parallel, single)]
    for _ in range(3):
        tokens, target = torch.randint(11, (2, 4, 6))
        parallel(tokens.chunk(parts)[part], target.chunk(parts)[part]).backward()
        single(tokens, target, fused=False).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    trained = [p.full_tensor() if isinstance(p, DTensor) else p for p in parallel.parameters()]
    torch.testing.assert_close(trained, list(single.parameters()))


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@on_ranks(2, devices=ON_CPU)
def test_ddp(group, device, tied):
    single = Model(tied)
    parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(single), process_group=group)
    assert_trains_alike(parallel, single, group.rank(), 2)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@on_ranks(2, devices=ON_CPU)
def test_fsdp(group, device, tied):
    single, mesh = Model(tied), DeviceMesh.from_group(group, "cpu")
    parallel = copy.deepcopy(single)
    for module in (parallel.body, parallel) if tied else (parallel.body, parallel.head, parallel):
        fully_shard(module, mesh=mesh)
    assert_trains_alike(parallel, single, group.rank(), 2)


@each_mode
@on_ranks(4, devices=["fallback"])
def test_fsdp_and_vocab_parallel_on_a_2_by_2_mesh(group, device, compiled):
    single, mesh = Model(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    single.head = tfl.nn.LinearHead(8, 12)  # FSDP refuses a weight whose first sharding is uneven
    parallel = parallelize_module(copy.deepcopy(single), mesh["tp"], {"head": tfl.nn.VocabParallel()})
    parallel.head.forward = traced(parallel.head.forward, compiled)
    for module in (parallel.head, parallel):
        fully_shard(module, mesh=mesh["dp"])
    assert_trains_alike(parallel, single, mesh["dp"].get_local_rank(), 2)


@pytest.mark.parametrize("fused", [False, True], ids=["logits", "fused"])
@pytest.mark.parametrize("by_sequence", [False, True], ids=["replicated", "by sequence"])
@on_ranks(2, devices=["fallback"])
def test_vocab_parallel(group, device, by_sequence, fused):
    def mine(tokens):
        return tokens.chunk(2, 1)[group.rank()] if by_sequence else tokens

    single, hidden, target = tfl.nn.LinearHead(8, 11), torch.randn(3, 6, 8), torch.randint(11, (3, 6))
    single.bias.requires_grad_(False)
    style = tfl.nn.VocabParallel(input_layouts=Shard(1) if by_sequence else None)
    head = parallelize_module(copy.deepcopy(single), DeviceMesh.from_group(group, "cpu"), style)
    local = mine(hidden).clone().requires_grad_()
    value = head(local, target=target) if fused else tfl.cross_entropy(head(local), target, dim=-1)
    expected = reference.cross_entropy(single(hidden.requires_grad_()), target, dim=-1)
    (value + expected).backward()
    assert type(value) is torch.Tensor and not head.bias.requires_grad
    found = value, local.grad, head.weight.grad.full_tensor()
    torch.testing.assert_close(found, (expected, mine(hidden.grad), single.weight.grad))


@on_ranks(2, devices=["fallback"])
def test_colwise_parallel_gives_logits_and_refuses_the_loss(group, device):
    single, hidden, target = tfl.nn.LinearHead(8, 12), torch.randn(5, 8), torch.randint(12, (5,))
    head = parallelize_module(copy.deepcopy(single), DeviceMesh.from_group(group, "cpu"), ColwiseParallel())
    torch.testing.assert_close(tfl.cross_entropy(head(hidden), target, group=group), single(hidden, target=target))
    with pytest.raises(RuntimeError, match=r"shard it with torch_fused_losses\.nn\.VocabParallel"):
        head(hidden, target=target)


@on_ranks(2, devices=["fallback"])
def test_a_weight_that_fsdp_has_not_gathered_is_not_taken_for_a_sharded_vocabulary(group, device):
    head = fully_shard(tfl.nn.LinearHead(8, 12, bias=False), mesh=DeviceMesh.from_group(group, "cpu"))
    with pytest.raises(RuntimeError, match="the ranks have different targets"):
        tfl.linear_cross_entropy(torch.randn(5, 8), head.weight, torch.full((5,), dist.get_rank()))
    hidden, target = torch.randn(2, 5, 8)[group.rank()], torch.arange(5)
    for function in (tfl.linear_cross_entropy, tfl.linear_token_stats):
        with pytest.raises(RuntimeError, match=r"different hidden states.*FSDP has not gathered"):
            function(hidden, head.weight, target)


@on_ranks(2, devices=ON_CPU)
def test_losses_of_an_fsdp_unit_may_be_masked_in_place(group, device):
    single = tfl.nn.LinearHead(8, 12)
    head = fully_shard(copy.deepcopy(single), mesh=DeviceMesh.from_group(group, "cpu"), reshard_after_forward=True)
    for _ in range(4):  # the last is replayed
        hidden, target, mask = torch.randn(2, 3, 8, requires_grad=True), torch.randint(12, (2, 3)), torch.rand(2, 3)
        losses = head(hidden, target=target, reduction="none")
        losses *= mask
        losses.sum().backward()
        ours, hidden.grad = hidden.grad, None
        (reference.cross_entropy(single(hidden), target, dim=-1, reduction="none") * mask).sum().backward()
        torch.testing.assert_close((ours, head.weight.grad.full_tensor()), (hidden.grad, single.weight.grad))


@on_ranks(2, devices=["fallback"])
def test_a_normalizer_that_fsdp_rounds_gets_a_warning(group, device):
    policy, mesh = MixedPrecisionPolicy(torch.bfloat16), DeviceMesh.from_group(group, "cpu")
    head = fully_shard(tfl.nn.LinearHead(8, 12), mesh=mesh, mp_policy=policy)
    call = partial(head, torch.randn(5, 8), target=torch.arange(5))
    torch.testing.assert_close(call(normalizer=torch.tensor(257)), call(reduction="sum") / 257)
    for option in ("normalizer", "temperature"):
        with pytest.warns(UserWarning, match=f"{option} is torch.bfloat16.*FSDP's mixed-precision policy"):
            call(**{option: torch.tensor(257.0)})


@on_ranks(4)
def test_the_examples_in_the_docs_run(group):
    names = {}
    for example in examples_of("docs/sharding.md"):
        exec(example, names)
    torch.testing.assert_close(names["loss"], names["head"](names["hidden"], target=names["labels"]))


def sharded_head(group, head, **options):
    return parallelize_module(head, DeviceMesh.from_group(group, "cpu"), tfl.nn.VocabParallel(**options))


@on_ranks(2)
def test_a_head_loads_only_its_own_ranks_shard(group):
    head, stored = sharded_head(group, tfl.nn.LinearHead(8, 10)), [None, None]
    dist.all_gather_object(stored, pickle.dumps(head.state_dict()), group)
    head.load_state_dict(pickle.loads(stored[group.rank()]))
    with pytest.raises(RuntimeError, match="weight is another rank's shard"):
        head.load_state_dict(pickle.loads(stored[1 - group.rank()]))


@on_ranks(2)
def test_a_parametrized_weight_is_not_left_whole_in_silence(group):
    for bias, layout in ((True, Replicate()), (False, Shard(1))):
        with pytest.raises(ValueError, match="cannot shard a weight that is parametrized"):
            sharded_head(group, weight_norm(tfl.nn.LinearHead(8, 10, bias)), input_layouts=layout)
    with pytest.warns(UserWarning, match="cannot shard a weight that is parametrized"):
        sharded_head(group, weight_norm(tfl.nn.LinearHead(8, 10, bias=False)))


@on_ranks(2)
def test_functions_that_take_no_dtensor_say_so(group):
    logits, target = sharded_head(group, tfl.nn.LinearHead(8, 10))(torch.randn(3, 8)), torch.tensor([0, 4, 9])
    for call in (
        lambda: tfl.softmax(logits),
        lambda: tfl.softmax_loss(torch.zeros(3), logits),
        lambda: tfl.compat.megatron.vocab_parallel_cross_entropy(logits, target, tp_group=group),
    ):
        with pytest.raises(TypeError, match="takes no DTensor"):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda"])
def test_a_dtensor_head_replays_as_a_cuda_graph(one_rank):
    mesh = DeviceMesh.from_group(one_rank, "cuda")

    def sharded(linear_weight, **rest):
        return loss(linear_weight=DTensor.from_local(linear_weight, mesh, [Shard(0)]), **rest)

    assert_replays_without_a_skip(
        lambda ignored: arguments("cuda", torch.bfloat16, (300,), hidden=32, ignored=ignored), False, sharded
    )
