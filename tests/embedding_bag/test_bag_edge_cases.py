"""Faults of other embedding bags, each with the right value."""

import pytest
import torch
from bags import MODES, arguments, assert_matches
from reference import results

from torch_fused_losses import embedding_bag
from torch_fused_losses._runtime.runner import runs_kernels

NAN, INF = float("nan"), float("inf")


def run(device, table, ids, offsets, dtype=torch.float32, weights=None, **options):
    """The output and the gradients of its sum, as lists."""
    made = {
        "input": torch.tensor(ids, dtype=torch.int64, device=device),
        "weight": torch.tensor(table, dtype=dtype, device=device, requires_grad=True),
        "offsets": torch.tensor(offsets, dtype=torch.int64, device=device),
    }
    if weights is not None:
        made["per_sample_weights"] = torch.tensor(weights, dtype=dtype, device=device, requires_grad=True)
    return [value.tolist() for value in results(embedding_bag, made | options).values()]


@pytest.mark.parametrize(
    ("mode", "value", "gradient"), [("sum", -3, [1, 1]), ("mean", -1.5, [0.5, 0.5]), ("max", -1, [1, 0])]
)
def test_empty_bags(device, mode, value, gradient):
    output, of_table = run(device, [[-1], [-2]], [0, 1], [0, 0, 2, 2], mode=mode)
    assert output == [[0], [value], [0], [0]] and of_table == [[g] for g in gradient]
    assert run(device, [[-1], [-2]], [], [0, 0], mode=mode) == [[[0], [0]], [[0], [0]]]


@pytest.mark.parametrize("mode", [*MODES, "sparse"])
@pytest.mark.parametrize(
    "sizes", [{"lengths": ()}, {"lengths": (), "tail": 3}, {"lengths": (0, 0)}, {"width": 0}], ids=str
)
def test_nothing_to_do(where, mode, sizes):
    assert_matches(embedding_bag, arguments(where, **sizes, **MODES.get(mode, {"sparse": True})))


def test_a_hot_row_in_one_giant_bag_is_summed_in_float32(device):
    count = 1024 if runs_kernels(torch.ones(1)) else 65536  # the interpreter is slow
    assert run(device, [[0], [1]], [1] * count, [0], torch.bfloat16, mode="sum") == [[[count]], [[0], [count]]]


def test_a_float16_mean_does_not_overflow(device):
    assert run(device, [[60000]], [0] * 4, [0], torch.float16)[0] == [[60000]]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_padding_may_hold_anything(device, mode):
    found = run(device, [[NAN], [1], [-5]], [0, 2, 0, 0], [0, 2], mode=mode, padding_idx=0)
    assert found == [[[-5], [0]], [[0], [0], [1]]]


def test_the_weight_of_a_padded_lookup_may_hold_anything(device):
    found = run(device, [[INF], [3]], [0, 1], [0], weights=[NAN, 2], mode="sum", padding_idx=0)
    assert found == [[[6]], [[0], [2]], [0, 3]]


def test_the_last_offset_may_end_the_bags(device):
    assert run(device, [[1], [2]], [0, 1, 1, 1], [0, 2, 4], mode="sum", include_last_offset=True)[0] == [[3], [4]]


@pytest.mark.parametrize(
    ("mode", "value", "gradient"), [("sum", 3, [1, 1]), ("mean", 1.5, [0.5, 0.5]), ("max", 2, [0, 1])]
)
def test_indices_after_the_last_offset_are_not_read(device, mode, value, gradient):
    found = run(device, [[1], [2], [9]], [0, 1, 2, 77], [0, 2], mode=mode, include_last_offset=True)
    assert found == [[[value]], [[g] for g in (*gradient, 0)]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_per_sample_weights(device, dtype):
    found = run(device, [[1, 2], [3, 4]], [0, 1], [0], dtype, [2, -1], mode="sum")
    assert found == [[[-1, 0]], [[2, 2], [-1, -1]], [3, 7]]


def test_frequency_scaling(device):
    _, of_table = run(device, [[0]] * 4, [1, 1, 1, 2, 3, 3], [0, 3], mode="sum", scale_grad_by_freq=True)
    assert [row[0] for row in of_table] == pytest.approx([0, 1, 1, 1])


@pytest.mark.parametrize("gap", [0, 256], ids=["short", "across pieces"])
def test_the_first_maximum_wins_and_a_nan_only_when_it_is_first(device, gap):
    table = [[0, 0, 0, 0, 0], [5, NAN, 1, -INF, -INF], [5, 7, NAN, -INF, NAN], [5, 8, 2, -INF, -INF]]
    ids = [*[0] * gap, 0, 1, *[0] * gap, 2, 1, 3, *[0] * gap]
    (output,), of_table = run(device, table, ids, [0], mode="max", padding_idx=0)
    assert output == pytest.approx([5, NAN, 2, -INF, -INF], nan_ok=True)
    assert of_table == [[0] * 5, [1, 1, 0, 1, 1], [0] * 5, [0, 0, 1, 0, 0]]


def test_an_infinite_gradient_stays_in_its_own_rows(device):
    made = arguments(device, lengths=(20, 20, 20), width=2, mode="sum") | {
        "input": torch.arange(60, device=device) // 20
    }
    upstream = torch.tensor([[1, 1], [INF, NAN], [2, 2]], device=device)
    assert results(embedding_bag, made, upstream)["weight"][[0, 2, 3]].tolist() == [[20, 20], [40, 40], [0, 0]]


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_offsets_past_2_to_the_31(compiled):
    table = torch.zeros(2**24 + 1, 128, dtype=torch.bfloat16, device="cuda")
    table[-1] = 3
    made = {"input": torch.tensor([[2**24, 0, 2**24]], device="cuda"), "weight": table.requires_grad_(), "mode": "sum"}
    found = results(torch.compile(embedding_bag, fullgraph=True) if compiled else embedding_bag, made)
    assert found["output"].unique().tolist() == [6]
    assert found["weight"][-1].unique().tolist() == [2] and found["weight"].sum(dtype=torch.float32) == 3 * 128


@pytest.mark.gpu
def test_inputs_from_a_side_stream():
    made, stream = arguments("cuda"), torch.cuda.Stream()
    expected = results(embedding_bag, made)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        late = torch.zeros_like(made["input"])
        torch.cuda._sleep(10**8)
        found = results(embedding_bag, made | {"input": late.copy_(made["input"])})
    stream.synchronize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
