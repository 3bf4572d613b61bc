"""A collection as a module: what it stores, and that it works after PyTorch has moved, copied or wrapped it."""

import copy
import pickle

import pytest
import torch
from helpers import each_mode, traced
from many_tables import FEATURES, TABLES, Training, assert_matches, batch, collection, upstream_for
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

KEYS = [f"embedding_bags.{name}.weight" for name in TABLES]


def test_parameters_and_state_dicts_have_torchrecs_keys():
    module = collection("cpu")
    assert [*module.state_dict()] == [*dict(module.named_parameters())] == [*get_model_state_dict(module)] == KEYS
    assert module.features == FEATURES and collection("cpu", {"b": (1, 2), "a": (1, 2)}).features == {
        "b": "b",
        "a": "a",
    }
    assert [*module.fuse_optimizer("sgd", 0.1).state_dict()] == KEYS


def test_a_table_named_items_alone_hides_that_method():
    named, other = collection("cpu"), collection("cpu", {"a": (1, 2)})
    assert named.get_parameter("embedding_bags.items.weight") is named.embedding_bags["items"].weight
    assert dict(other.embedding_bags.items()) == {"a": other.embedding_bags.a}


def _from_meta(module, assign):
    made = collection("meta")
    if not assign:
        made.to_empty(device=next(module.parameters()).device)
    made.load_state_dict(copy.deepcopy(module.state_dict()), assign=assign)
    return made


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "there and back": lambda module: copy.deepcopy(module).double().cpu().to(next(module.parameters())),
    "filled from meta": lambda module: _from_meta(module, assign=False),
    "assigned from meta": lambda module: _from_meta(module, assign=True),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_gives_the_same_and_trains_on_its_own(device, how):
    module = collection(device)
    made, before = batch(module, size=2), copy.deepcopy(module.state_dict())
    expected, twin = module(**made), COPIES[how](module)
    assert torch.equal(twin(**made), expected)
    Training(twin, "adagrad").assert_step(made)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "there and back"])
def test_a_copy_keeps_its_optimizer(where, how):
    module = collection(where).fuse_optimizer("adam", 0.1, betas=(0.5, 0.6), weight_decay=0.2)
    made = batch(module)
    upstream = upstream_for(module, made)
    module(**made).backward(upstream)
    twin = COPIES[how](module)
    for each in (module, twin):
        each(**made).backward(upstream)
    torch.testing.assert_close(twin.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_tables_from_meta_are_drawn_as_pytorchs_bags_draw_theirs():
    module = collection("meta").to_empty(device="cpu")
    torch.manual_seed(3)
    module.reset_parameters()
    torch.manual_seed(3)
    torch.testing.assert_close(
        [*module.parameters()], [torch.nn.EmbeddingBag(*shape).weight for shape in TABLES.values()]
    )


def test_a_table_may_be_replaced_by_a_longer_one(device):
    module = collection(device)
    module(**batch(module, size=1))
    module.embedding_bags["users"].weight = torch.nn.Parameter(torch.randn(500, 20, device=device))
    assert_matches(module, batch(module))


def test_an_ordinary_optimizer_and_accumulated_gradients(where):
    module = collection(where)
    made, before = batch(module), [table.detach().clone() for table in module.parameters()]
    upstream = upstream_for(module, made)
    found = assert_matches(module, made, upstream=upstream)
    for _ in range(2):
        module(**made).backward(upstream)
    torch.optim.SGD(module.parameters(), 0.5).step()
    torch.testing.assert_close(
        [*module.parameters()], [old - found[name] for old, name in zip(before, TABLES, strict=True)]
    )


@each_mode
def test_a_parametrized_table(where, compiled):
    module = collection(where, {"a": (3, 2)})
    table = module.embedding_bags["a"].weight
    parametrize.register_parametrization(module.embedding_bags["a"], "weight", torch.nn.Tanh())
    output = traced(module, compiled)(torch.tensor([2], device=where), torch.tensor([[1]], device=where))
    torch.testing.assert_close(torch.autograd.grad(output.sum(), table)[0][2], 1 - table[2].tanh() ** 2)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
def test_ordinary_gradients_under_data_parallelism(where, one_rank, wrapper):
    module = collection(where)
    made = batch(module)
    upstream = upstream_for(module, made)
    expected = assert_matches(module, made, upstream=upstream)
    if wrapper == "DDP":
        wrapped = DistributedDataParallel(module, process_group=one_rank)
    else:
        wrapped = fully_shard(module, mesh=DeviceMesh.from_group(one_rank, where))
    wrapped(**made).backward(upstream)
    found = [table.grad.full_tensor() if wrapper == "FSDP" else table.grad for table in module.parameters()]
    torch.testing.assert_close(found, [expected[name] for name in TABLES])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_between_steps(device, mode):
    training = Training(collection(device, {"a": (13, 4), "b": (17, 8)}), "adagrad")
    made = batch(training.module)
    with mode():
        evaluated = training.module(**made)
    assert torch.equal(evaluated, training.module(**made))
    training.assert_step(made)
    assert training.module.step == 1
