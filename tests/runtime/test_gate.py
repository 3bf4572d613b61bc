"""No op trusts a tensor's memory: in a first call, a recorded one or a replay."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from cases import arguments, loss, stats
from expecttest import assert_expected_inline
from formulas import assert_matches
from helpers import each_mode, messages_of, traced
from programs import PROGRAMS, floats_of, leaves
from reference import results
from torch.autograd.graph import saved_tensors_hooks

import torch_fused_losses as tfl
from torch_fused_losses._runtime.gate import overlaps_itself
from torch_fused_losses._runtime.launch_cache import CALLS_BEFORE_RECORDING

each_program = pytest.mark.parametrize("name", PROGRAMS)


def warmed(name, device):
    """The program, once its calls are replayed."""
    function, formula, draw = PROGRAMS[name]
    made = draw(device)
    for _ in range(CALLS_BEFORE_RECORDING + 1):
        expected = results(function, made)
    return function, formula, made, expected


def lazily_negated(tensor):
    """The same values and layout, over memory that holds their negatives."""
    return torch._neg_view(-tensor.detach()).requires_grad_(tensor.requires_grad)


def with_other_strides(tensor):
    spread = tensor.new_full((*tensor.shape[::-1], 2), 99)[..., 1]
    return spread.permute(tuple(range(tensor.dim()))[::-1]).copy_(tensor)


@each_program
def test_lazy_tensors(device, name):
    function, formula, made, expected = warmed(name, device)
    zeros = torch.autograd.grad(function(**made).sgn().sum(), leaves(made))
    assert not any(gradient.any() for gradient in zeros)

    output = function(**made)
    upstreams = [torch._efficientzerotensor(output.shape, device=device), lazily_negated(torch.ones_like(output))]
    zeros, found = (torch.autograd.grad(output, leaves(made), each, retain_graph=True) for each in upstreams)
    assert not any(gradient.any() for gradient in zeros)
    torch.testing.assert_close(list(found), list(expected.values())[1:], rtol=0, atol=0)

    negated = made | {key: lazily_negated(made[key]) for key in floats_of(made)}
    torch.testing.assert_close(results(function, negated), expected, rtol=0, atol=0)
    assert_matches(function, formula, negated, any_size=True)


@each_mode
def test_the_imaginary_part_of_a_conjugate(device, compiled):
    numbers, target = torch.randn(6, 20, dtype=torch.cfloat, device=device), torch.arange(6, device=device)
    for _ in range(CALLS_BEFORE_RECORDING + 2):
        for logits in (numbers.imag, numbers.conj().imag):
            found = traced(tfl.cross_entropy, compiled)(logits, target)
            torch.testing.assert_close(found, F.cross_entropy(logits, target))


def test_a_sparse_upstream_gradient(device):
    def picked(function):
        return lambda **made: F.embedding(torch.tensor([2, 0], device=device), function(**made), sparse=True)

    made = {"input": torch.randn(4, 9, device=device, requires_grad=True), "dim": -1}
    expected = results(lambda **made: torch.softmax(**made)[[2, 0]], made, upstream := torch.randn(2, 9, device=device))
    torch.testing.assert_close(results(picked(tfl.softmax), made, upstream), expected)


@each_program
def test_saved_tensors_that_come_back_with_other_strides(device, name):
    function, _, made, expected = warmed(name, device)
    with saved_tensors_hooks(with_other_strides, lambda packed: packed):
        torch.testing.assert_close(results(function, made), expected)


def test_a_weight_gradient_that_backward_multiplies_takes_other_strides(device):
    made = arguments(device, torch.bfloat16, (9,), 41, hidden=128)
    with saved_tensors_hooks(with_other_strides, lambda packed: packed):
        found = results(loss, made)
    torch.testing.assert_close(found, results(loss, made), rtol=0, atol=0)


@each_program
@pytest.mark.parametrize(
    "change",
    [lambda t: t[:1] if t.dim() else t, lambda t: t if t.itemsize == 1 else t.half()],
    ids=["shape", "dtype"],
)
def test_saved_tensors_that_come_back_as_something_else(where, name, change):
    function, _, draw = PROGRAMS[name]
    with saved_tensors_hooks(change, lambda packed: packed):
        output = function(**draw(where))
    with pytest.raises(RuntimeError, match="saved for backward was"):
        output.sum().backward()


def test_memory_that_is_gone(device):
    def after(change, **options):
        made = arguments(device, hidden=8, reduction="none", **options)
        for _ in range(CALLS_BEFORE_RECORDING + 1):
            results(loss, made)
        losses = loss(**made)
        change(made)
        losses.sum().backward()

    def shrink(made):
        made["linear_weight"].data = made["linear_weight"].data[:5]

    def free_and_call(made):
        made["target"].untyped_storage().resize_(8)
        loss(**made)

    calls = [
        lambda: after(lambda made: made["linear_weight"].untyped_storage().resize_(0)),
        lambda: after(free_and_call),
        lambda: after(shrink),
    ]
    assert_expected_inline(
        messages_of(calls, RuntimeError).replace("cuda:0", "cpu"),
        """\
RuntimeError: fused_losses::_linear_cross_entropy_backward: linear_weight has lost its memory, which was freed or shrunk. FSDP does that to a weight outside its module's call: compute the loss inside that module's forward, as LinearHead does
RuntimeError: fused_losses::_linear_cross_entropy: target has lost its memory, which was freed or shrunk. FSDP does that to a weight outside its module's call: compute the loss inside that module's forward, as LinearHead does
RuntimeError: a tensor that torch_fused_losses saved for backward was torch.float32 of shape (301, 8) on cpu, and is now torch.float32 of shape (5, 8) on cpu: do not replace its .data before backward, and have saved-tensor hooks unpack what they packed""",
    )


@each_program
def test_a_batch_of_upstream_gradients(device, name):
    function, _, draw = PROGRAMS[name]
    made = draw(device)
    output = function(**made)
    upstreams = torch.randn(2, *output.shape, device=device)
    found = torch.autograd.grad(output, leaves(made), upstreams, is_grads_batched=True, retain_graph=True)
    each = [torch.autograd.grad(output, leaves(made), upstream, retain_graph=True) for upstream in upstreams]
    torch.testing.assert_close(list(found), [torch.stack(pair) for pair in zip(*each, strict=True)])


@pytest.mark.parametrize("layout", ["every other column", "negated", "holds the scale"])
def test_overwritten_logits(device, layout):
    memory = torch.randn(6, 21, device=device, requires_grad=True)

    def step(function, input, **options):
        logits = input * 1
        logits = {"every other column": logits[:, ::2], "negated": torch._neg_view(logits)}.get(layout, logits)
        return function(logits, logits[0, 0].detach() if layout == "holds the scale" else 1.0)

    target = torch.arange(6, device=device)
    ours = results(
        lambda input: step(lambda z, s: tfl.cross_entropy(z, target, logit_scale=s, overwrite_input=True), input),
        {"input": memory},
    )
    torch.testing.assert_close(
        ours, results(lambda input: step(lambda z, s: F.cross_entropy(z * s, target), input), {"input": memory})
    )


def test_optimizer_state_with_other_strides(device):
    ids, upstream = torch.tensor([[1, 3], [3, 0]], device=device), torch.randn(2, 8, device=device)
    table = torch.randn(4, 8, device=device)
    dense, strided = (
        tfl.nn.EmbeddingBag.from_pretrained(table.clone()).fuse_optimizer("rowwise_adagrad", 0.1) for _ in range(2)
    )
    strided.adagrad_sum = with_other_strides(strided.adagrad_sum)
    for _ in range(CALLS_BEFORE_RECORDING + 2):
        for module in (dense, strided):
            module(ids).backward(upstream)
    assert dense.adagrad_sum.any()
    torch.testing.assert_close(strided.state_dict(), dense.state_dict(), rtol=0, atol=0)


def test_a_table_whose_rows_share_memory_is_not_written(device):
    row = torch.full((1, 8), 5.0, device=device)
    with pytest.raises(RuntimeError, match="table is changed in place, but its elements share memory"):
        tfl.embedding_bag(torch.tensor([[1, 3]], device=device), row.expand(4, 8), max_norm=1.0)
    assert (row == 5).all()


def test_no_overlap_is_missed():
    for shape, strides in itertools.product(
        itertools.product([1, 2, 3], repeat=3), itertools.product(range(6), repeat=3)
    ):
        addresses = torch.arange(64).as_strided(shape, strides)
        assert overlaps_itself(addresses) or addresses.unique().numel() == addresses.numel()


@pytest.mark.parametrize("hidden", [None, 8])
def test_a_hook_on_a_result_survives_a_change_in_place(where, hidden):
    """FSDP gathers weights in such a hook, which autograd would drop from a view."""
    losses = arguments(where, rows=(2, 3), hidden=hidden, reduction="none")
    results = [loss(**losses), *stats(**arguments(where, rows=(2, 3), hidden=hidden, ids=(), entropy=True))[:3]]
    if hidden is None:
        results.append(tfl.compat.megatron.vocab_parallel_cross_entropy(losses["input"], losses["target"]))
    calls = []
    for result in results:
        result.register_hook(calls.append)
        result *= 2
    sum(results).sum().backward()
    assert len(calls) == len(results)
