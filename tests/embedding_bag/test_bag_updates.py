"""`nn.EmbeddingBag.fuse_optimizer`."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from bag_steps import assert_steps, batch, fused, look_up
from bags import MODES
from capture import assert_two_graph_launches, host_never_waits
from helpers import Recorder, each_mode, traced
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

KINDS = ["sgd", "rowwise_adagrad"]
each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
@pytest.mark.parametrize("mode", MODES)
def test_each_mode(device, kind, mode):
    module = fused(device, kind, mode=MODES[mode]["mode"], padding_idx=0, scale_grad_by_freq=mode == "sum")
    assert_steps(module, weighted=mode == "weighted")


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 34), (torch.float64, 3), (torch.float32, 700)], ids=str)
def test_dtypes_and_widths(device, dtype, width):
    assert_steps(fused(device, width=width, dtype=dtype), steps=1, lengths=(2, 9, 7))


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_hot_row_takes_one_step_across_blocks(device, mode):
    assert_steps(fused(device, rows=2, mode=mode), steps=1, lengths=(70, 90))


@pytest.mark.gpu
@each_kind
def test_many_lookups(kind):
    assert_steps(fused("cuda", kind, rows=3000), steps=1, lengths=(20,) * 1000)


@pytest.mark.parametrize("lengths", [(), (0, 0)], ids=str)
def test_no_lookups(where, lengths):
    assert_steps(fused(where), lengths=lengths)


@each_kind
def test_compiled_steps_change_the_table_without_a_copy(where, kind):
    module = fused(where, kind, rows=31, mode="sum")
    compiled = torch.compile(module, fullgraph=True)
    _, sources = run_and_get_code(assert_steps, module, compiled, steps=3, weighted=True)
    assert len(sources) == 2, "a new learning rate compiled again"
    allocations = [line for source in sources for line in source.splitlines() if "= empty_strided" in line]
    assert not [line for line in allocations if "((31," in line or "((620," in line]


def test_the_ops_pass_opcheck(where):
    module = fused(where, mode="sum")
    with Recorder() as recorder:
        look_up(module, batch(module, weighted=True)).sum().backward()
    (forward, args), backward = recorder.calls
    torch.library.opcheck(forward, args, test_utils=["test_schema", "test_autograd_registration", "test_faketensor"])
    module._updates.zero_()
    torch.library.opcheck(backward[0], [a.detach() if isinstance(a, torch.Tensor) else a for a in backward[1]])


def twice(module, made):
    return look_up(module, made).sum() + look_up(module, made | {"input": made["input"].flip(0)}).square().sum()


@each_mode
def test_two_lookups_in_a_step_raise(compiled):
    module = fused("cpu")
    with pytest.raises(RuntimeError, match="look a table up once for each backward"):
        traced(twice, compiled)(module, batch(module)).backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_lookup_raises_and_leaves_the_table(where, reentrant):
    module, scale = fused(where), torch.ones((), device=where, requires_grad=True)
    made = batch(module)
    total = checkpoint(lambda scale: (look_up(module, made) * scale).sum(), scale, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="move the lookup out of the checkpoint"):
        total.backward()
    assert torch.equal(module.weight, made["weight"])


def test_sparse_means_nothing_once_fused():
    module = fused("cpu", mode="max", sparse=True)
    made = batch(module)
    with torch.no_grad():
        evaluated = look_up(module, made)
    assert torch.equal(evaluated, look_up(module, made))


@each_mode
def test_a_second_backward_raises_and_leaves_the_table(compiled):
    module = fused("cpu")
    call, made = traced(module, compiled), batch(module)
    first, second = look_up(call, made).sum(), look_up(call, made).sum()
    first.backward(retain_graph=True)
    after = copy.deepcopy(module.state_dict())
    for total in (first, second):
        with pytest.raises(RuntimeError, match=r"look a table up once|modified by an inplace operation"):
            total.backward()
    torch.testing.assert_close(module.state_dict(), after, rtol=0, atol=0)
    assert_steps(module, call)


@each_mode
def test_lookups_that_get_no_gradient_do_not_count(compiled):
    def step(*arguments):
        with torch.no_grad():
            module(*arguments)
        return module(*arguments) + 0 * module(*arguments).detach()

    module = fused("cpu")
    assert_steps(module, traced(step, compiled))


def test_a_frozen_module_stays_as_it_is():
    module = fused("cpu", mode="sum").requires_grad_(False)
    made = batch(module, weighted=True)
    look_up(module, made).sum().backward()
    assert torch.equal(module.weight, made["weight"]) and made["per_sample_weights"].grad.any()


def test_an_optimizer_over_all_parameters_leaves_the_table_to_backward():
    module = fused("cpu")
    optimizer, twin, made = torch.optim.AdamW(module.parameters(), lr=1.0), copy.deepcopy(module), batch(module)
    for each in (module, twin):
        look_up(each, made).sum().backward()
    optimizer.step()
    assert torch.equal(module.weight, twin.weight) and not torch.equal(module.weight, made["weight"])


def test_a_tensor_learning_rate_is_shared():
    lr = torch.tensor(0.5)
    module = tfl.nn.EmbeddingBag.from_pretrained(torch.zeros(2, 1), freeze=False).fuse_optimizer("sgd", lr)
    module.to_empty(device="cpu").double().float().weight.zero_()
    lr.fill_(3)
    module(torch.tensor([[1]])).sum().backward()
    assert module.weight.tolist() == [[0], [-3]]


def test_training_resumes_from_a_state_dict():
    module, resumed, stored = fused("cpu"), fused("cpu"), io.BytesIO()
    made = batch(module)
    look_up(module, made).sum().backward()
    torch.save(module.state_dict(), stored)
    stored.seek(0)
    resumed.load_state_dict(torch.load(stored))
    for each in (module, resumed):
        look_up(each, made).sum().backward()
    assert list(module.state_dict()) == ["weight", "adagrad_sum"]
    torch.testing.assert_close(resumed.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_sgd_has_pytorchs_state_dict():
    ours, stock = torch.nn.Sequential(fused("cpu", "sgd")), torch.nn.Sequential(torch.nn.EmbeddingBag(30, 20))
    stock.load_state_dict(ours.state_dict())
    ours.load_state_dict(stock.state_dict(), assign=True)
    assert_steps(ours[0])


@pytest.mark.gpu
@each_kind
def test_a_step_replays_as_a_cuda_graph(kind):
    module = fused("cpu", kind).cuda()
    made = batch(module)
    with host_never_waits():
        look_up(module, made).sum().backward()
    counters.clear()
    compiled = torch.compile(module, mode="reduce-overhead", fullgraph=True)
    assert_steps(module, compiled, steps=5)
    assert_two_graph_launches(lambda: look_up(compiled, made).sum().backward())


TWO_LOOKUPS_SCRIPT = """
import torch, torch_fused_losses as tfl
module, ids = tfl.nn.EmbeddingBag(4, 4, device="cuda").fuse_optimizer("sgd", 0.1), torch.arange(4).cuda()[None]
torch.compile(lambda: module(ids).sum() + module(ids // 2).square().sum(), mode="reduce-overhead")().backward()
torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_two_lookups_in_one_compiled_graph_fail_on_a_gpu():
    finished = subprocess.run([sys.executable, "-c", TWO_LOOKUPS_SCRIPT], capture_output=True, text=True)
    assert finished.returncode != 0
    assert "look a table up once for each backward" in finished.stdout + finished.stderr
