"""The adapters for TransformerEngine, Megatron-Core and Paddle, against each system's own formula."""

import inspect
import math
import sys
import types
import warnings

import pytest
import reference
import torch
import torch.distributed as dist
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers import assert_equals, each_mode, messages_of, traced
from ranks import fake_world, on_ranks
from reference import assert_matches, results
from shards import over
from torch.distributed.device_mesh import DeviceMesh

from torch_fused_losses.compat import megatron, paddle
from torch_fused_losses.compat.transformer_engine import parallel_cross_entropy

softmax_with_loss = paddle._c_softmax_with_cross_entropy


def batch(device, dtype=torch.float32, labels=(), ignored=-100):
    target = torch.randint(24, (3, 5, *labels))
    if ignored is not None:
        target.view(15, -1)[[1, 7], 0] = ignored
    return {
        "input": (2 * torch.randn(3, 5, 24)).to(device, dtype).requires_grad_(),
        "target": target.to(device),
        "dim": -1,
    }


def test_signatures():
    def bare(function):
        parameters = inspect.signature(function).parameters.values()
        return function.__name__ + str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))

    functions = [parallel_cross_entropy, megatron.vocab_parallel_cross_entropy]
    functions += [megatron.fused_vocab_parallel_cross_entropy, paddle.ParallelCrossEntropy, softmax_with_loss]
    assert_expected_inline(
        "\n".join(map(bare, functions)),
        """\
parallel_cross_entropy(inp, target, label_smoothing=0.0, reduce_loss=False, dist_process_group=None, ignore_idx=-100, is_cg_capturable=False, *, overwrite_input=False, return_argmax=False, _input=None)
vocab_parallel_cross_entropy(vocab_parallel_logits, target, label_smoothing=0.0, tp_group=None, batch_invariant_tp_shards=None)
fused_vocab_parallel_cross_entropy(vocab_parallel_logits, target, tp_group, batch_invariant_tp_shards=None)
ParallelCrossEntropy(mp_group=None, name=None, ignore_index=-100)
_c_softmax_with_cross_entropy(logits, label, group=None, return_softmax=False, ignore_index=-100)""",
    )


@each_mode
@pytest.mark.parametrize("reduce", [False, True])
@on_ranks(2)
def test_transformer_engine(group, device, reduce, compiled):
    def ours(input, target, dim, group):
        return parallel_cross_entropy(input.transpose(0, 1), target.T.flatten(), 0.1, reduce, group, 3)

    def formula(**made):
        options = {"reduction": "mean" if reduce else "none", "label_smoothing": 0.1, "ignore_index": 3}
        value = reference.cross_entropy(**made, **options)
        return value[None] if reduce else value.T.contiguous()

    assert_matches(over(group, traced(ours, compiled)), batch(device, torch.bfloat16, ignored=3), formula)


@each_mode
@on_ranks(4)
def test_transformer_engine_gives_the_argmax_of_ignored_rows(group, device, compiled):
    logits = torch.tensor([[[0, 1, 1, 1], [0, 0, 0, 2], [9, torch.nan, torch.nan, 0]]], device=device)
    mine = logits.chunk(4, 2)[group.rank()].requires_grad_()
    target = torch.tensor([3, -100, -100], device=device)
    value, argmax = traced(parallel_cross_entropy, compiled)(mine, target, dist_process_group=group, return_argmax=True)
    value.sum().backward()
    assert (argmax.tolist(), argmax.dtype) == ([[1, 3, 1]], torch.int64)
    assert_equals(value.detach().cpu(), [[math.log(3 + 1 / math.e), 0, 0]])
    assert mine.grad[0, 1:].tolist() == [[0], [0]]


def test_transformer_engine_with_no_live_row_and_with_a_stray_target(device):
    logits = torch.zeros(1, 2, 4, device=device, requires_grad=True)
    assert parallel_cross_entropy(logits, torch.tensor([-100, -100], device=device), reduce_loss=True).tolist() == [0]
    value = parallel_cross_entropy(logits, torch.tensor([4, 0], device=device))
    value.sum().backward()
    assert_equals(value.detach().cpu(), [[math.inf, math.log(4)]])
    assert_equals(logits.grad.cpu(), [[[0.25] * 4, [-0.75, 0.25, 0.25, 0.25]]])


@each_mode
def test_transformer_engine_overwrites_in_backward(device, compiled):
    made = batch(device)
    logits, expected = made["input"] * 1, results(reference.loss, made | {"reduction": "sum"})["input"]
    value = traced(parallel_cross_entropy, compiled)(logits, made["target"], overwrite_input=True)
    version = logits._version
    assert torch.equal(logits, made["input"])
    value.sum().backward()
    torch.testing.assert_close((logits.detach(), made["input"].grad), (expected, expected))
    assert logits._version > version


@each_mode
def test_transformer_engines_deprecated_arguments(compiled):
    logits, target, function = torch.randn(2, 3, 4), torch.randint(4, (2, 3)), traced(parallel_cross_entropy, compiled)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        expected = parallel_cross_entropy(logits, target)
    with pytest.warns(FutureWarning, match="is_cg_capturable"):
        assert torch.equal(function(logits, target, is_cg_capturable=True), expected)
    with pytest.warns(FutureWarning, match="_input"):
        assert torch.equal(function(None, target, _input=logits), expected)


@each_mode
@pytest.mark.parametrize("smoothing", [0.0, 0.1, 0.99])
@on_ranks(2)
def test_megatron(group, device, smoothing, compiled):
    def ours(input, target, dim, group):
        if smoothing == 0:
            return megatron.fused_vocab_parallel_cross_entropy(input, target, group, 4)
        return megatron.vocab_parallel_cross_entropy(input, target, smoothing, group)

    def formula(input, target, dim):
        """The target keeps `1 - smoothing`, and the other classes share the rest."""
        log_probs = reference.transformed(input).log_softmax(-1)
        own = log_probs.gather(-1, target[..., None])[..., 0]
        return -(1 - smoothing) * own - smoothing / 23 * (log_probs.sum(-1) - own)

    assert_matches(over(group, traced(ours, compiled)), batch(device, ignored=None), formula)


@on_ranks(2)
def test_megatron_ignores_nothing(group, device):
    def ours(input, target, group):
        return megatron.vocab_parallel_cross_entropy(input, target, tp_group=group)

    logits = torch.tensor([[0, 0, 0, math.log(5)]] * 2, device=device, requires_grad=True)
    found = results(over(group, ours), {"input": logits, "target": torch.tensor([-100, 4], device=device)})
    assert_equals(found["output"].cpu(), [math.log(8 / 5)] * 2)
    assert_equals(found["input"].cpu(), [[1 / 8, 1 / 8, 1 / 8, 5 / 8]] * 2)


@each_mode
@on_ranks(2)
def test_megatrons_own_group_is_the_default(group, compiled):
    function = traced(megatron.vocab_parallel_cross_entropy, compiled)
    logits, target, state = torch.zeros(1, 2), torch.tensor([3]), types.ModuleType("megatron.core.parallel_state")
    with pytest.raises(ValueError, match="pass tp_group"):
        megatron.vocab_parallel_cross_entropy(logits, target)
    state.get_tensor_model_parallel_group = lambda: group
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, state.__name__, state)
        assert_equals(function(logits, target), [math.log(4)])


def paddles_formula(input, target, dim):
    labels = target if target.dim() == input.dim() else target[..., None]
    live = (labels != 5).all(-1, keepdim=True)
    return (-reference.transformed(input).log_softmax(-1).gather(-1, labels.long()).mean(-1, True) * live).to(
        input.dtype
    )


@each_mode
@pytest.mark.parametrize("labels", [(), (1,), (6,)], ids=str)
@on_ranks(2)
def test_paddle(group, device, labels, compiled):
    criterion = traced(paddle.ParallelCrossEntropy(group, ignore_index=5), compiled)
    made = batch(device, torch.float16, labels, ignored=5)
    made["target"] = made["target"].int()
    assert_matches(over(group, lambda input, target, **_: criterion(input, target)), made, paddles_formula)


@each_mode
@pytest.mark.parametrize("labels", [(), (3,)], ids=str)
@on_ranks(4)
def test_paddle_gives_the_softmax_of_ignored_rows(group, device, labels, compiled):
    made = batch(device, labels=labels, ignored=5)
    made["input"].detach()[0, 1, 0] = torch.nan  # in an ignored row
    mine = made["input"].detach().chunk(4, 2)[group.rank()].requires_grad_()
    value, softmax = traced(softmax_with_loss, compiled)(mine, made["target"], return_softmax=True, ignore_index=5)
    value.sum().backward()
    expected = F.softmax(made["input"], -1).chunk(4, 2)[group.rank()]
    torch.testing.assert_close(softmax, expected, equal_nan=True)
    assert not softmax.requires_grad and not value[0, 1] and not mine.grad[0, 1].any()


def test_paddle_outside_its_group():
    with fake_world(1, 4):
        assert softmax_with_loss(torch.zeros(2, 4), torch.zeros(2).long(), dist.new_group([0, 2])) is None


def test_paddles_rank_and_world_size():
    def place(group=None):
        criterion = paddle.ParallelCrossEntropy(group)
        return criterion.rank, criterion.world_size

    assert place() == (0, 1)
    with fake_world(3, 4):
        pair = dist.new_group([1, 3])
        assert place() == (3, 4) and place(pair) == place(DeviceMesh.from_group(pair, "cpu")) == (1, 2)
        assert place(dist.new_group([0, 2])) == (-1, -1)


def test_a_subclass_may_assign_paddles_rank():
    criterion = paddle.ParallelCrossEntropy()
    criterion.rank = 5
    assert criterion.rank == 5


def test_without_distributed_the_defaults_are_unsharded():
    logits, target = torch.zeros(1, 4, dtype=torch.float64), torch.tensor([3])
    values = megatron.vocab_parallel_cross_entropy(logits, target), paddle.ParallelCrossEntropy()(logits, target)
    assert [value.item() for value in values] == pytest.approx([math.log(4)] * 2, rel=1e-15)


def test_errors():
    logits, target = torch.zeros(2, 3, 4), torch.zeros(2, 3, dtype=torch.int64)
    calls = [
        lambda: parallel_cross_entropy(logits.int(), target),
        lambda: parallel_cross_entropy(logits, target.int()),
        lambda: parallel_cross_entropy(logits[0], target),
        lambda: parallel_cross_entropy(logits[:0], target[:0]),
        lambda: parallel_cross_entropy(logits, target.to("meta")),
        lambda: parallel_cross_entropy(logits, target[0]),
        lambda: parallel_cross_entropy(logits, target, 1.5),
        lambda: parallel_cross_entropy(logits[..., ::2], target, overwrite_input=True),
        lambda: megatron.vocab_parallel_cross_entropy(logits, target, 1.0),
        lambda: megatron.vocab_parallel_cross_entropy(logits, target.T),
        lambda: softmax_with_loss(logits, target[0]),
        lambda: softmax_with_loss(logits, target[..., None].expand(2, 3, 5)),
        lambda: softmax_with_loss(logits, target[..., None][..., :0]),
        lambda: softmax_with_loss(logits, target + 4),
    ]
    assert_expected_inline(
        messages_of(calls, (TypeError, ValueError, AssertionError, IndexError)),
        """\
TypeError: inp has dtype torch.int32; convert it to one of float32, bfloat16, float16, float64
TypeError: target has dtype torch.int32; convert it to one of int64
ValueError: inp must have three dimensions, none of them empty, got shape (3, 4)
ValueError: inp must have three dimensions, none of them empty, got shape (0, 3, 4)
ValueError: target is on meta and the first argument on cpu; move them to one device
ValueError: target must hold one id for each of inp's (2, 3) rows, got 3
ValueError: label_smoothing must be between 0 and 1, got 1.5
ValueError: overwrite_input needs a contiguous inp
AssertionError: label_smoothing must be below 1, got 1.0
ValueError: target must have shape (2, 3), got (3, 2)
ValueError: label must have shape (2, 3), or one more dimension for several labels a row, got (3,)
ValueError: a row must have between 1 and 4 labels, got 5
ValueError: a row must have between 1 and 4 labels, got 0
IndexError: class id 4 is out of bounds: a target or index must be in [0, 4) or equal ignore_index (-100)""",
    )
