"""Sharded losses on values derived by hand. With the identity as its input, a head's weight is the logits."""

import math

import pytest
import torch
from cases import loss, stats
from helpers import assert_equals, each_mode, traced
from ranks import on_ranks
from reference import results
from shards import over


def by_hand(group, device, way, logits, target, widths=None, function=loss, **options):
    """The output, and the gradient of the whole logits."""
    logits = torch.as_tensor(logits, dtype=torch.float32, device=device)
    made = {"index" if function is stats else "target": torch.tensor(target, device=device), **options}
    if "linear" in way:
        made |= {"input": torch.eye(len(logits), device=device), "linear_weight": logits.T.requires_grad_()}
    else:
        made["input"] = logits.requires_grad_()
    run = over(group, traced(function, "compiled" in way), widths)
    if function is stats:
        return run(**made)
    found = results(run, made)
    return found["output"].cpu(), (found["linear_weight"].T if "linear" in way else found["input"]).cpu()


each_way = pytest.mark.parametrize("way", ["logits", "linear", "logits, compiled", "linear, compiled"])


@pytest.fixture(autouse=True)
def compile_once_for_each_size_and_implementation(request):
    """Each rank compiles for itself, and both implementations have the same graph."""
    case = request.node.callspec.params
    is_compiled = case.get("compiled") or "compiled" in case.get("way", "")
    if is_compiled and (case["ranks"], case["implementation"]) in [(2, "fallback"), (4, "kernels")]:
        if not torch.cuda.is_available():
            pytest.skip("the other pairs of size and implementation cover it")


@each_way
@on_ranks(2, 4)
def test_uneven_shards(group, device, way):
    widths, edges = [7, 3] if group.size() == 2 else [4, 4, 2, 0], [0, 3, 4, 6, 7, 8, 9]
    value, gradient = by_hand(group, device, way, torch.zeros(7, 10), edges, widths, reduction="none")
    assert_equals(value, [math.log(10)] * 7)
    assert_equals(gradient, (0.1 - torch.eye(10)[edges]).tolist())


@each_way
@on_ranks(4)
def test_an_empty_shard(group, device, way):
    value, gradient = by_hand(group, device, way, [[0, 0, 0]], [2], [1, 1, 1, 0])
    assert_equals(value, math.log(3))
    assert_equals(gradient, [[1 / 3, 1 / 3, -2 / 3]])


@each_way
@on_ranks(2, 4)
def test_padded_shards(group, device, way):
    value, gradient = by_hand(group, device, way, [[0] * 7 + [50]], [6], vocab_size=7)
    assert_equals(value, math.log(7))
    assert_equals(gradient, [[1 / 7] * 6 + [-6 / 7, 0]])


@pytest.mark.parametrize("way", ["logits", "linear"])
@on_ranks(4)
def test_shards_of_padding_alone(group, device, way):
    value, gradient = by_hand(group, device, way, [[0] * 3 + [50] * 5], [1], vocab_size=3, label_smoothing=0.3)
    assert_equals(value, math.log(3))
    assert_equals(gradient, [[7 / 30, -14 / 30, 7 / 30] + [0] * 5])


@each_way
@on_ranks(2, 4)
def test_shards_without_the_target(group, device, way):
    _, gradient = by_hand(group, device, way, [[0] * 4], [0])
    assert_equals(gradient, [[-0.75, 0.25, 0.25, 0.25]])


@each_mode
@on_ranks(2, 4)
def test_the_hidden_gradient_is_summed_once(group, device, compiled):
    weight = torch.tensor([[1.0], [2], [4], [8]], device=device)
    made = {"input": weight.new_zeros(1, 1).requires_grad_(), "target": torch.tensor([0], device=device)}
    found = results(over(group, traced(loss, compiled)), made | {"linear_weight": weight})
    assert_equals(found["input"].cpu(), [[15 / 4 - 1]])


@each_way
@on_ranks(2, 4)
def test_smoothing(group, device, way):
    logits, target = (
        (torch.tensor([[1], [1], [1000], [1000], [1]]) * torch.randn(5, 8)).requires_grad_(),
        [0, 3, 4, 7, -100],
    )
    options = {"label_smoothing": 0.1, "reduction": "none"}
    expected = torch.nn.functional.cross_entropy(logits.double(), torch.tensor(target), **options)
    found = by_hand(group, device, way, logits.detach(), target, **options)
    torch.testing.assert_close(found, (expected.float(), *torch.autograd.grad(expected.sum(), logits)))


@pytest.mark.parametrize("way", ["logits", "linear"])
@on_ranks(2)
def test_huge_and_confident_logits(group, device, way):
    value, gradient = by_hand(group, device, way, [[1e8, 1e8], [0, 30]], [0, 1], reduction="none")
    assert_equals(value, [math.log(2), math.exp(-30)], rtol=1e-5)
    assert_equals(gradient, [[-0.5, 0.5], [math.exp(-30), -math.exp(-30)]], rtol=1e-5)


@pytest.mark.parametrize("way", ["logits", "linear"])
@on_ranks(4)
def test_the_likeliest_of_several_ids_keeps_its_precision(group, device, way):
    found = by_hand(group, device, way, [[0, 0, 0, 0, 0, 30, 0, 0]], [[0, 4, 5, 7, 5]], function=stats)
    almost = -7 * math.exp(-30)
    assert_equals(found.log_prob.cpu(), [[-30, -30, almost, -30, almost]], rtol=1e-5)


@pytest.mark.parametrize("form", ["logits", "linear"])
@on_ranks(2)
def test_a_shard_that_is_masked_out(group, device, form):
    row, target = torch.tensor([-torch.inf, -torch.inf, 0, 0], device=device), torch.tensor([2], device=device)
    made = {"input": row[None].requires_grad_()}
    if form == "linear":
        made = {"input": row.new_ones(1, 1), "linear_weight": row.new_zeros(4, 1), "linear_bias": row.requires_grad_()}
    found = results(over(group, loss), made | {"target": target})
    assert_equals(found["output"].cpu(), math.log(2))
    assert_equals(found["linear_bias" if form == "linear" else "input"].cpu().flatten(), [0, 0, -0.5, 0.5])
    assert_equals(over(group, stats)(**made, index=target, entropy=True).entropy.cpu(), [math.log(2)])


@pytest.mark.parametrize("ids", [[2, 3, 0, 1], [[2, 1], [3, 0], [0, 0], [1, 3]]], ids=["one id", "two ids"])
@on_ranks(2)
def test_the_lowest_id_wins_a_tie_and_the_first_nan_all(group, device, ids):
    logits = [[0, 1, 1, 1], [0, 0, 1, 1], [9, 0, 0, torch.nan], [0, torch.nan, torch.nan, 9]]
    assert by_hand(group, device, "logits", logits, ids, function=stats, argmax=True).argmax.tolist() == [1, 2, 3, 1]
