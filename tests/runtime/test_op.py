"""What an op gets from its spec, shown on one that takes and returns lists of tensors."""

from types import SimpleNamespace

import pytest
import torch
from helpers import each_mode, traced

from torch_fused_losses._runtime import launch_cache
from torch_fused_losses._runtime.autograd import backward_by_name

pytest.importorskip("triton")

from toy_op import SquaresArgs, squares


def ours(scale, *inputs):
    return torch.ops.fused_losses._toy_squares(scale, list(inputs))


def draw(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((), *shapes)]


@each_mode
@pytest.mark.parametrize("shapes", [[(70,)], [(3, 5), (130,), (2,)]], ids=len)
def test_each_tensor_of_a_list_gets_its_own_gradient(device, shapes, compiled):
    scale, *inputs = leaves = draw(device, *shapes)
    found, expected = traced(ours, compiled)(*leaves), [scale * input.square() for input in inputs]
    upstream = [torch.randn_like(each) for each in expected]
    torch.testing.assert_close(list(found), expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, upstream) for each in (found, expected)))


def test_a_list_may_hold_frozen_tensors_and_unused_results(device):
    scale, trained, frozen, unused = draw(device, (4,), (5,), (6,))
    values = squares(SquaresArgs(scale, [trained, frozen.requires_grad_(False), unused])).values
    (values[0].sum() + values[1].sum()).backward()
    torch.testing.assert_close(trained.grad, 2 * scale * trained)
    assert frozen.grad is None and not unused.grad.any()


def test_each_tensor_of_a_list_passes_the_gate(device):
    scale, first, second = (each.detach() for each in draw(device, (4,), (5, 3)))
    torch.testing.assert_close(squares(SquaresArgs(scale, [first, second.T])).values[1], scale * second.T.square())
    second.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"_toy_squares: inputs\[1\] has lost its memory"):
        squares(SquaresArgs(scale, [first, second]))


def test_a_saved_list_may_not_change_before_backward(device):
    scale, first, second = draw(device, (4,), (5,))
    values = squares(SquaresArgs(scale, [first, second])).values
    second.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        values[0].sum().backward()


def test_lists_of_each_length_are_replayed_on_new_tensors(kernel_device):
    for _ in range(launch_cache.CALLS_BEFORE_RECORDING + 2):
        for shapes in [(70,)], [(70,), (9,)]:
            scale, *inputs = draw(kernel_device, *shapes)
            found = squares(SquaresArgs(scale, inputs)).values
            torch.testing.assert_close(found, [scale * input.square() for input in inputs])
    assert [callable(known) for known in launch_cache.known_calls.values()] == [True, True]


def test_opcheck(where):
    scale, *inputs = draw(where, (4,), (5, 3))
    assert set(torch.library.opcheck(squares.definition, (scale, inputs)).values()) == {"SUCCESS"}


def test_gradients_go_by_name():
    ctx, upstream = SimpleNamespace(needs_input_grad=(True, [False, True])), ([torch.ones(1), None],)

    def ordered(gradients):
        return backward_by_name(lambda *_: gradients, squares.arguments, squares.results, ctx, upstream)

    assert ordered({"inputs": ["first", "second"], "scale": "scale"}) == ("scale", [None, "second"])
    assert ordered({}) == (None, [None, None])
    with pytest.raises(KeyError, match="scales"):
        ordered({"scales": "scale"})
