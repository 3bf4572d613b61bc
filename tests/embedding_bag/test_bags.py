"""`embedding_bag` against the loop reference."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from bags import MODES, arguments, assert_matches, upstream_for
from layouts import LAYOUTS, SAME_VALUES, laid_out
from reference import assert_as_accurate, results
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl
from torch_fused_losses import embedding_bag

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def plans():
    pytest.importorskip("triton")
    from torch_fused_losses._ops.embedding_bag.kernels import plans

    return plans


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_and_dtype(device, mode, dtype):
    assert_matches(embedding_bag, arguments(device, dtype, padding_idx=-2, **MODES[mode]))


@pytest.mark.parametrize("mode", MODES)
def test_float64_on_each_device_agrees_with_pytorch(where, mode):
    made = arguments(where, torch.float64, padding_idx=3, **MODES[mode])
    upstream = upstream_for(made)
    torch.testing.assert_close(assert_matches(embedding_bag, made, upstream), results(F.embedding_bag, made, upstream))


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_and_options(device, seed):
    draw = random.Random(seed)
    options = dict(draw.choice(list(MODES.values())))
    rows, longest = draw.choice([1, 5, 128, 129, 40000]), draw.choice([2, 9, 40])
    if draw.random() < 0.5:
        options |= {"include_last_offset": True, "tail": draw.choice([0, 5])}
    if draw.random() < 0.5:
        options["padding_idx"] = draw.choice([0, -1])
    if options["mode"] != "max" and draw.random() < 0.5:
        options[draw.choice(["scale_grad_by_freq", "sparse"])] = True
    lengths = [draw.randrange(longest) for _ in range(draw.randint(1, 12))]
    made = arguments(device, draw.choice(DTYPES), lengths, rows, draw.choice([1, 3, 8, 20, 34]), **options)
    for name in ("input", "offsets"):
        made[name] = made[name].to(draw.choice([torch.int32, torch.int64]))
    made["input"][::3] = rows - 1  # a hot row, and the highest key of its type
    assert_matches(embedding_bag, made)


@pytest.mark.parametrize(("width", "mode"), [(64, "sum"), (130, "mean"), (257, "max"), (600, "weighted")])
def test_widths(device, width, mode):
    assert_matches(embedding_bag, arguments(device, lengths=(2, 0, 17), width=width, **MODES[mode]))


@pytest.mark.parametrize("mode", ["mean", "max", "weighted"])
def test_blocks_of_long_bags(device, mode):
    """Bags that hold whole pieces: from a piece's start, and with lookups on either side."""
    made = arguments(device, lengths=(256, 250, 526, 2), rows=300, width=5, padding_idx=0, **MODES[mode])
    made["input"][506:780] = 0  # the first lookup that counts lies within a piece
    assert_matches(embedding_bag, made)


@pytest.mark.parametrize("width", [3, 40], ids=["fewer maxima than lookups", "more"])
def test_blocks_of_maxima_with_empty_bags(device, width):
    made = arguments(device, lengths=(0, 30, 2, 50, 0), width=width, mode="max", padding_idx=0)
    made["input"][30:32] = 0
    assert_matches(embedding_bag, made)


def test_blocks_on_every_level(kernel_device, monkeypatch, plans):
    monkeypatch.setattr(plans, "levels", lambda *_, **__: (100, 4, 2, 1))
    assert_matches(embedding_bag, arguments(kernel_device, lengths=(90, 110), rows=3, width=4))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", [3, 128])
def test_many_lookups_agree_with_float64_and_repeat_bit_for_bit(mode, width):
    lengths = [*torch.randint(40, (20000,)).tolist(), 300000, 1000]
    made = arguments("cuda", lengths=lengths, rows=50000, width=width, **MODES[mode])
    made["input"] = (50000 ** torch.rand(sum(lengths), device="cuda")).long() - 1
    upstream = upstream_for(made)
    torch.use_deterministic_algorithms(True)
    try:
        ours, again = (results(embedding_bag, made, upstream) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    eager, exact = (results(F.embedding_bag, made, upstream, dtype) for dtype in (None, torch.float64))
    for name in exact:
        assert torch.equal(ours[name], again[name])
        assert_as_accurate(name, ours[name], eager[name], exact[name], torch.float32)


def test_slices_cover_the_lookups_in_whole_steps(plans):
    for width in (1, 16, 100, 512, 5000, 70000):
        tiling = plans.walk_tiling(torch.empty(0, width), whole_rows=True)
        assert tiling.stripes * tiling.columns >= width
        for count in (1, 16, 17, 4097, 2**16, 2**18 + 1, 2**30):
            for most in plans.levels(count):
                length = plans.slice_length(count, most)
                assert length % tiling.steps == 0 and math.ceil(count / length) <= most
                count = 2 * math.ceil(count / length)
            assert length <= 256


@pytest.mark.parametrize("shape", [(5, 4), (1, 1), (3, 0), (0, 2)], ids=str)
def test_a_matrix_has_one_bag_a_row(device, shape):
    made = arguments(device, lengths=[math.prod(shape)], include_last_offset=True, **MODES["weighted"])
    del made["offsets"]
    for name in ("input", "per_sample_weights"):
        made[name] = made[name].view(shape[::-1]).T
    assert assert_matches(embedding_bag, made)["output"].shape == (shape[0], 20)


def test_jagged_input(device):
    def jagged(input, offsets, per_sample_weights, include_last_offset, **rest):
        input, weights = (torch.nested.nested_tensor_from_jagged(t, offsets) for t in (input, per_sample_weights))
        return embedding_bag(input, per_sample_weights=weights, **rest)

    assert_matches(jagged, arguments(device, include_last_offset=True, **MODES["weighted"]))


@pytest.mark.parametrize("frozen", ["weight", "per_sample_weights"])
def test_one_trained_operand(device, frozen):
    made = arguments(device, **MODES["weighted"])
    made[frozen].requires_grad_(False)
    assert_matches(embedding_bag, made)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    made = arguments(device, width=16, **MODES["weighted"])
    for name in ("weight", "per_sample_weights", *(("input", "offsets") if layout in SAME_VALUES else ())):
        made[name] = laid_out(made[name], layout)
    assert_matches(embedding_bag, made, laid_out(torch.randn(8, 16, device=device), layout))


@pytest.mark.parametrize("mode", MODES)
def test_backward_twice_and_inputs_unchanged(device, mode):
    made = arguments(device, lengths=(3, 0, 9), **MODES[mode])
    tensors = [value for value in made.values() if torch.is_tensor(value)]
    before = [tensor.detach().clone() for tensor in tensors]
    output = embedding_bag(**made).mul_(1)  # backward does not need the result
    (first,) = torch.autograd.grad(output.sum(), made["weight"], retain_graph=True)
    kept = first.clone()
    (second,) = torch.autograd.grad(2 * output.sum(), made["weight"])
    assert torch.equal(first, kept) and torch.equal(second, 2 * first) and first.any()
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(where, reentrant):
    made = arguments(where, mode="max")
    expected = results(embedding_bag, made)["weight"]
    lookup = lambda weight: embedding_bag(**made | {"weight": weight})  # noqa: E731
    checkpoint(lookup, made["weight"], use_reentrant=reentrant).sum().backward()
    assert torch.equal(made["weight"].grad, expected)


def test_autocast_changes_nothing(where):
    made = arguments(where, **MODES["weighted"])
    with torch.autocast(where, torch.bfloat16):
        assert_matches(embedding_bag, made)


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf])
def test_max_norm(device, norm_type):
    """The padding row shrinks too. Rows that are small enough, or only named after the last bag, do not."""
    table = torch.randn(7, 300) * torch.tensor([1, 1, 0.001, 1, 1, 1, 0])[:, None]
    ids, expected = torch.tensor([3, 0, 3, 2, 3, 6, 4, 5]), table.double()
    for row in (0, 3, 4):
        expected[row] *= 1.5 / (expected[row].norm(norm_type) + 1e-7)
    weight, offsets = table.to(device).requires_grad_(), torch.tensor([0, 7], device=device)
    options = {"mode": "sum", "include_last_offset": True, "padding_idx": 0}
    output = embedding_bag(ids.to(device), weight, offsets, 1.5, norm_type, **options)
    torch.testing.assert_close(weight.detach().cpu(), expected.float(), rtol=2e-6, atol=0)
    torch.testing.assert_close(output[0].cpu(), (3 * expected[3] + expected[2] + expected[4]).float())
    output.sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 0, 1, 3, 1, 0, 1]


@pytest.mark.parametrize("options", [MODES["weighted"], {"mode": "mean", "padding_idx": 1}], ids=["weighted", "padded"])
def test_a_sparse_gradient_has_pytorchs_entries(device, options):
    made = arguments(device, sparse=True, **options)
    upstream = upstream_for(made)
    ours, stock = (results(function, made, upstream)["weight"] for function in (embedding_bag, F.embedding_bag))
    assert not ours.is_coalesced() and torch.equal(ours._indices(), stock._indices())
    torch.testing.assert_close(ours._values(), stock._values())


def test_the_module_stands_in_for_pytorchs_under_sparse_adam(device):
    options = {"mode": "sum", "sparse": True, "padding_idx": 2, "max_norm": 3.0, "device": device}
    stock, ours = torch.nn.EmbeddingBag(11, 20, **options), tfl.nn.EmbeddingBag(11, 20, **options)
    ours.load_state_dict(stock.state_dict())
    batches = [arguments(device) for _ in range(2)]
    for module in (stock, ours):
        optimizer = torch.optim.SparseAdam(module.parameters(), lr=0.1)
        for made in batches:
            optimizer.zero_grad()
            module(made["input"], made["offsets"]).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-4)
    assert type(tfl.nn.EmbeddingBag.from_pretrained(stock.weight)) is tfl.nn.EmbeddingBag
