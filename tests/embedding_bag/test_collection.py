"""`nn.EmbeddingBagCollection` with ordinary gradients, against PyTorch's bags in float64."""

import pytest
import torch
from many_tables import TABLES, Training, assert_matches, batch, collection, upstream_for

from torch_fused_losses._ops.embedding_bag.collection import layout, table_lists
from torch_fused_losses._runtime import runner
from torch_fused_losses._runtime.launch_cache import CALLS_BEFORE_RECORDING, known_calls

MIXED = {"users": "mean", "items": "sum", "words": "mean"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False), (MIXED, False)], ids=str
)
def test_each_mode_with_mixed_widths_and_a_shared_table(device, dtype, mode, weighted):
    module = collection(device, mode=mode, dtype=dtype)
    assert_matches(module, batch(module, weighted=weighted, padding=3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_other_dtypes(device, dtype):
    module = collection(device, dtype=dtype)
    assert_matches(module, batch(module, weighted=True, ids=torch.int32))


def test_float32_weights_for_16_bit_tables_and_ids_of_two_dtypes(device):
    module = collection(device, dtype=torch.bfloat16)
    made = batch(module)
    weights = torch.randn(len(made["values"]), device=device, requires_grad=True)
    assert_matches(module, made | {"lengths": made["lengths"].int(), "per_sample_weights": weights})


@pytest.mark.parametrize("widths", [(1,), (16, 16, 16), (3, 1, 6), (2, 130), (300, 4, 64)], ids=str)
def test_widths(device, widths):
    module = collection(device, {f"t{number}": (7 + number, width) for number, width in enumerate(widths)})
    assert_matches(module, batch(module, size=3, weighted=True))


@pytest.mark.parametrize(
    "lengths",
    [[[2, 1], [0, 0], [0, 3], [1, 1]], [[0, 0]] * 3 + [[0, 2]], [[2]] * 4, [[0, 0]] * 4, [[]] * 4],
    ids=["an empty feature", "one bag", "one sample", "no ids", "no samples"],
)
@pytest.mark.parametrize("padding", [0, 40])
def test_empty_features_and_batches(device, lengths, padding):
    module = collection(device, mode="mean")
    assert_matches(module, batch(module, lengths=torch.tensor(lengths, dtype=torch.int64), padding=padding))


def test_long_bags_and_hot_rows_across_blocks(device):
    module = collection(device, {"wide": (3, 68), "narrow": (2, 4)}, mode="mean")
    assert_matches(module, batch(module, lengths=[[3, 520], [270, 1]], padding=100))


def test_lengths_in_several_blocks(kernel_device, monkeypatch):
    from torch_fused_losses._ops.embedding_bag.collection import kernels

    monkeypatch.setattr(kernels, "_BLOCK", 4)  # so that the blocks' totals take two blocks as well
    module = collection(kernel_device)
    assert_matches(module, batch(module, size=6, longest=2))


def test_tables_without_rows_or_features(device):
    tables = {"none": (0, 4), "unread": (3, 5), "read": (9, 8)}
    module = collection(device, tables, {"a": "read", "b": "none"})
    made = batch(module, lengths=[[3], [0]])  # two bags in one tile, so the empty one idles beside the other
    assert_matches(module, made)
    Training(module, "adam").assert_step(made)


def test_a_frozen_table_takes_no_room_in_the_gradients(device):
    module = collection(device)
    module.embedding_bags["items"].requires_grad_(False)
    found = assert_matches(module, batch(module, weighted=True))
    assert "items" not in found and found["users"].untyped_storage().nbytes() == 4 * (11 * 20 + 5 * 72)
    assert_matches(module.requires_grad_(False), batch(module, weighted=True))


def test_one_parameter_under_two_names(device):
    module = collection(device, {"a": (6, 4), "b": (6, 4)})
    module.embedding_bags["b"].weight = module.embedding_bags["a"].weight
    module(torch.tensor([1, 1], device=device), torch.tensor([[1], [1]], device=device)).sum().backward()
    assert module.embedding_bags["a"].weight.grad.sum(1).tolist() == [0, 8, 0, 0, 0, 0]


@pytest.mark.parametrize("kind", ["transposed", "unaligned", "negated"])
def test_tables_of_any_layout(device, kind):
    module = collection(device)
    for name, (rows, width) in list(TABLES.items())[1:]:
        memory = torch.randn(rows * width + 1, device=device)[1:]
        table = memory.view(width, rows).T if kind == "transposed" else memory.view(rows, width)
        module.embedding_bags[name].weight = torch.nn.Parameter(table._neg_view() if kind == "negated" else table)
    assert_matches(module, batch(module, weighted=True))


@pytest.mark.parametrize("view", [torch.t, torch._neg_view, lambda table: table.view(9, 4)], ids=["t", "neg", "view"])
def test_a_known_tables_memory_may_be_read_in_another_way(device, view):
    module = collection(device, {"a": (5, 4), "b": (6, 6)})
    holder = module.embedding_bags["b"]
    assert_matches(module, batch(module))
    holder.weight = torch.nn.Parameter(view(holder.weight.detach()))
    module.zero_grad()
    assert_matches(module, batch(module))


@pytest.mark.parametrize("is_tied", [False, True], ids=["distinct", "tied"])
def test_a_loop_surveys_its_tables_only_in_its_first_step(monkeypatch, is_tied):
    """Its calls differ in autocast, in the gradient mode, and in whether they go through the dispatcher."""
    module = collection("cpu", {"a": (6, 6), "b": (6, 6)})
    if is_tied:
        module.embedding_bags["b"].weight = module.embedding_bags["a"].weight
    values, lengths = torch.tensor([1, 2]), torch.tensor([[1], [1]])
    expected = torch.cat([module.embedding_bags[name].weight[row] for name, row in (("a", 1), ("b", 2))])
    for _ in range(2):
        with torch.autocast("cpu"):
            pooled = module(values, lengths, torch.ones(2, requires_grad=True))
        pooled.sum().backward()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert torch.equal(module(values, lengths)[0], expected)
        monkeypatch.setattr(table_lists, "_survey", lambda *_: pytest.fail("known tables were surveyed again"))


@pytest.mark.parametrize("view", [torch.t, torch._neg_view], ids=["t", "neg"])
def test_one_of_two_tied_tables_may_be_read_in_another_way(view):
    module = collection("cpu", {"a": (6, 6), "b": (6, 6)})
    table = module.embedding_bags["b"].weight = module.embedding_bags["a"].weight
    values, lengths = torch.tensor([1, 2]), torch.tensor([[1], [1]])
    module(values, lengths)
    module.embedding_bags["b"].weight = torch.nn.Parameter(view(table.detach()))
    assert torch.equal(module(values, lengths)[0], torch.cat([table[1], view(table)[2]]))


@pytest.mark.parametrize("kind", ["a slice", "an odd slice", "transposed", "expanded"])
def test_upstream_gradients_and_lengths_of_any_layout(device, kind):
    module = collection(device)
    made = batch(module, weighted=True)
    plain = upstream_for(module, made)
    upstream = {
        "a slice": torch.cat([plain, plain], 1)[:, 4:112],
        "an odd slice": torch.cat([plain, plain[:, :3]], 1)[:, 1:109],
        "transposed": plain.T.contiguous().T,
        "expanded": plain[0, 0].expand_as(plain),
    }
    assert_matches(module, made | {"lengths": made["lengths"].T.contiguous().T}, upstream=upstream[kind])


def test_a_table_in_several_slots(device, monkeypatch):
    monkeypatch.setattr(layout, "_MOST_SHIFT", 3)
    module = collection(device, {"long": (37, 12), "short": (3, 4)})  # no other test has these shapes
    assert layout.layout_of("37x12,3x4 0,1 sum").slots == 6
    assert_matches(module, batch(module, weighted=True))
    for kind in ("rowwise_adagrad", "adam"):
        Training(module, kind).assert_steps(1)


@pytest.mark.parametrize(
    ("rows", "slots", "is_narrow"),
    [([200_000] * 26, 26, True), ([10**8] + [1000] * 199, 211, True), ([2**31, 5], 3, False), ([2**40], 1024, False)],
    ids=["even", "skewed", "too many rows", "one huge table"],
)
def test_keys_have_32_bits_wherever_the_rows_allow(rows, slots, is_narrow):
    found = layout.Layout(layout.layout_text([(count, 4) for count in rows], "0", "sum"))
    assert (found.slots, found.slots << found.shift <= 2**31) == (slots, is_narrow)


@pytest.mark.parametrize(("rows", "width"), [(2**25 + 3, 64), (2**31 + 3, 1)], ids=["elements", "rows"])
def test_the_kernels_count_beyond_32_bits(kernel_device, rows, width):
    """On the CPU, the pages that are not touched take no memory."""
    module = collection("meta", {"first": (3, 4), "large": (rows, width)}, dtype=torch.bfloat16)
    first, large = module.to_empty(device=kernel_device).requires_grad_(False).parameters()
    first[:], large[:4], large[-4:] = 1, 2, 3
    values, lengths = torch.tensor([2, rows - 1, 0], device=kernel_device), first.new_ones((2, 1), dtype=torch.int64)
    output = module.fuse_optimizer("sgd", 0.5)(values, lengths.cumsum(0))
    output.sum().backward()
    assert output.tolist() == [[1] * 4 + [5] * width]
    assert torch.cat([large[:4], large[-4:]]).mean(1).tolist() == [1.5, 2, 2, 2, 3, 3, 3, 2.5]


def test_an_upstream_gradient_that_spans_more_than_32_bits(kernel_device):
    module = collection(kernel_device, {"a": (3, 2), "b": (4, 1)}, dtype=torch.bfloat16)
    made = batch(module, lengths=[[1, 2], [2, 1]], weighted=True)
    upstream = torch.empty(2**31 + 4, device=kernel_device, dtype=torch.bfloat16).as_strided((2, 3), (2**31 + 1, 1))
    assert_matches(module, made, upstream=upstream.copy_(upstream_for(module, made)))


def test_results_repeat_and_a_replay_serves_other_counts_of_ids(kernel_device):
    module = collection(kernel_device, {"a": (9, 8), "b": (4, 4)})
    made = batch(module, lengths=[[9, 9], [8, 9]], weighted=True)
    upstream = upstream_for(module, made)
    first = assert_matches(module, made, upstream=upstream)
    for _ in range(CALLS_BEFORE_RECORDING + 1):
        torch.testing.assert_close(assert_matches(module, made, upstream=upstream), first, rtol=0, atol=0)
    recorded = dict(known_calls)
    assert len(recorded) == 3 and all(map(callable, recorded.values()))
    assert_matches(module, batch(module, lengths=[[30, 2], [0, 25]], weighted=True, padding=5))
    assert known_calls == recorded


def test_a_replay_follows_a_table_that_has_moved(kernel_device):
    module = collection(kernel_device, {"a": (9, 8), "b": (4, 4)})
    made, kept = batch(module, size=2), module.embedding_bags["b"].weight.data
    for _ in range(CALLS_BEFORE_RECORDING + 1):
        module(**made)
    module.embedding_bags["b"].weight.data = kept + 1
    assert_matches(module, made)


def test_the_fallback_of_a_device_whose_lengths_the_host_may_not_read(monkeypatch):
    module = collection("cpu", mode=MIXED)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(runner, "warn_of_fallback", lambda reason: None)
    assert_matches(module, batch(module, padding=3))
    Training(collection("cpu"), "adam", 0.5).assert_steps(weighted=True, padding=3)


def test_backward_can_run_twice_and_changes_no_input(device):
    module = collection(device)
    made = batch(module, weighted=True)
    inputs = [*module.parameters(), *made.values()]
    before, total = [each.detach().clone() for each in inputs], module(**made).square().sum()
    first, second = (torch.autograd.grad(total, inputs[:3], retain_graph=True) for _ in range(2))
    torch.testing.assert_close([first, inputs], [second, before], rtol=0, atol=0)


def test_the_result_has_the_tables_dtype_under_autocast(device):
    module = collection(device)
    with torch.autocast(device, torch.bfloat16):
        assert_matches(module, batch(module, weighted=True))
