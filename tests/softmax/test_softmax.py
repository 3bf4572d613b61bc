"""`softmax` and `log_softmax` against float64."""

import random
import sys

import formulas
import pytest
import torch
from cases import DTYPES
from formulas import learned
from layouts import LAYOUTS, laid_out
from reference import results
from score_cases import attention

import torch_fused_losses as tfl

each_function = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


def check(name, upstream=None, **arguments):
    precision = arguments.get("dtype") or arguments["input"].dtype
    return formulas.assert_matches(getattr(tfl, name), getattr(formulas, name), arguments, precision, upstream)


@pytest.mark.parametrize("width", [1, 4000, 4097, 65537, 262145])
def test_rows_of_zeros(device, width):
    zeros = torch.zeros(3, width, device=device)
    torch.testing.assert_close(tfl.softmax(zeros), torch.full_like(zeros, 1 / width), rtol=1e-6, atol=0)
    check("softmax", input=learned(3, width, device=device))


# Each side of: a vector, the shortest ragged row, one warp, and each limit in `launch_plan`.
@pytest.mark.parametrize(
    "width",
    [2, 7, 8, 63, 65, 1024, 1032, 8199, 8200, 12288, 12296, 16391, 16392, 24576, 24584, 32775, 32776, 98304, 98312],
)
@each_function
def test_widths(kernel_device, name, width):
    for dtype in DTYPES[:2] if name == "softmax" else DTYPES[2:]:
        check(name, input=learned(3, width, device=kernel_device, dtype=dtype))


@pytest.mark.parametrize(("width", "spare"), [(2, 0), (10, 0), (12, 0), (12, 2), (8, 4), (20, 1), (17, 0), (60, 0)])
def test_short_rows_that_fill_their_tiles(kernel_device, width, spare):
    """The spare columns between rows decide, with the width, how wide a vector may be."""
    stored = torch.full((1024 // width + 7, width + spare), torch.nan, device=kernel_device, dtype=torch.bfloat16)
    check("softmax", input=stored[:, :width].normal_().requires_grad_())


@pytest.mark.parametrize("shape", [(1, 200003), (2, 100000), (None, 50001)], ids=str)
@each_function
def test_long_rows_split_and_streamed(kernel_device, name, shape):
    rows = shape[0] or (300 if kernel_device == "cuda" else 4)  # enough for every multiprocessor
    input = learned(rows, shape[1], device=kernel_device, dtype=torch.bfloat16)
    with torch.no_grad():
        input[0, 20000:] += 5
        input[-1, :40000] = -torch.inf if name == "softmax" else -30
    check(name, input=input)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@each_function
def test_dtypes(device, name, dtype):
    check(name, input=learned(5, 77, device=device, dtype=dtype))
    for other in (torch.float32, torch.bfloat16) if dtype != torch.float64 else ():
        input = learned(5, 80, device=device, dtype=dtype).detach().to(other).to(dtype).requires_grad_()
        assert check(name, input=input, dtype=other)["output"].dtype == other


def test_the_input_is_converted_first(device):
    input = 8 * torch.randn(3, 40, device=device)
    assert torch.equal(tfl.softmax(input, dtype=torch.bfloat16), tfl.softmax(input.bfloat16()))
    counts = torch.arange(4, device=device)
    torch.testing.assert_close(tfl.softmax(counts, dtype=torch.float64), counts.softmax(0, dtype=torch.float64))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_function
def test_autocast_gives_pytorchs_dtype(where, name, dtype):
    input = torch.randn(3, 40, device=where, dtype=dtype)
    with torch.autocast(where, torch.bfloat16):
        torch.testing.assert_close(getattr(tfl, name)(input, -1), getattr(torch, name)(input, -1))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((9,), 0),
        ((3, 21, 4, 8), 1),
        ((2, 70, 3), -2),
        ((33, 5), 0),
        ((2, 3, 1), 1),
        ((2500, 33), 0),
        ((2, 1100, 48), 1),
    ],
    ids=str,
)
@each_function
def test_any_dim(device, name, shape, dim):
    assert check(name, input=learned(*shape, device=device), dim=dim)["output"].is_contiguous()


OPTIONS = {
    "scale": dict(scale=-0.3),
    "padding mask": dict(mask=(2, 1, 1, None)),
    "mask of queries": dict(mask=(5, 1)),
    "learned mask and bias": dict(additive=(2, 1, 5, None), bias=(3, 1, None), scale=0.5),
    "whole bias": dict(bias=(2, 3, 5, None)),
    "causal": dict(causal=True),
    "decoding in a window": dict(causal=True, window=20, query_offset=60),
    "window alone": dict(window=3, query_offset=9),
    "queries before the keys": dict(causal=True, query_offset=-2),
    "everything": dict(mask=(2, 1, 5, None), bias=(3, 5, None), scale=0.7, causal=True, window=50, query_offset=55),
}


def with_keys(options, keys):
    return {k: tuple(s or keys for s in v) if isinstance(v, tuple) else v for k, v in options.items()}


@pytest.mark.parametrize(
    ("keys", "dtype"), [(13, torch.float16), (44, torch.float16), (72, torch.bfloat16), (75, torch.float32)], ids=str
)
@pytest.mark.parametrize("options", OPTIONS)
def test_options(device, options, keys, dtype):
    check("softmax", **attention(device, dtype, (2, 3, 5, keys), **with_keys(OPTIONS[options], keys)))


@pytest.mark.parametrize("keys", [40000, 40003])
def test_options_on_long_rows(kernel_device, keys):
    options = dict(mask=(keys,), bias=(2, keys), scale=0.5, causal=True, window=17000, query_offset=35001)
    check("softmax", **attention(kernel_device, torch.float32, (2, keys), **options))


def test_a_mask_along_another_dim(device):
    check("softmax", **attention(device, torch.float32, (2, 19, 16), mask=(19, 1), bias=(2, 1, 16), dim=1))


@pytest.mark.parametrize("rank", [5, 6])
def test_operands_that_broadcast_in_turns(device, rank):
    shape = (2, 2, 3, 2, 3, 9)[-rank:]
    mask, bias = ([size if d % 2 == turn else 1 for d, size in enumerate(shape[:-1])] for turn in (0, 1))
    check("softmax", **attention(device, torch.float32, shape, mask=(*mask, 9), bias=(*bias, 9), causal=True))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("operand", ["input", "mask", "bias", "upstream"])
@pytest.mark.parametrize("short", [False, True])
def test_layouts(kernel_device, short, operand, layout):
    shape = (2, 3, 12 if short else 72 if LAYOUTS.index(layout) % 2 else 79)
    made = attention(kernel_device, torch.bfloat16, shape, mask=shape, bias=shape)
    made["upstream"] = torch.randn_like(made["input"])
    check("softmax", **made | {operand: laid_out(made[operand], layout)})


@pytest.mark.parametrize(("shape", "dim"), [((1500, 33), 0), ((48, 1500), 1), ((2, 20001), 1)], ids=str)
@pytest.mark.parametrize(
    ("operand", "layout"),
    [
        ("input", "transposed"),
        ("input", "a column short"),
        ("upstream", "transposed"),
        ("upstream", "expanded rows"),
        ("mask", "transposed"),
    ],
)
def test_layouts_of_streamed_rows(kernel_device, operand, layout, shape, dim):
    made = attention(kernel_device, torch.bfloat16, shape, mask=shape if operand == "mask" else None, dim=dim)
    made["upstream"] = torch.randn_like(made["input"]) + 1
    if layout == "expanded rows" and dim == 0:  # the gradient of a constant would be rounding alone
        layout = "expanded columns"
    check("softmax", **made | {operand: laid_out(made[operand], layout)})


def test_a_transposed_batch_of_few_long_rows(kernel_device):
    """Its tile is two long rows. Where each thread was given all of one, Triton 3.6 never finished compiling."""
    check("log_softmax", input=laid_out(learned(3, 2, 9001, device=kernel_device), "transposed"))


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(device, seed):
    rng = random.Random(seed)
    shape = (*(rng.randint(1, 4) for _ in range(rng.randint(1, 3))), rng.choice([8, 9, 64, 100, 257, 1000]))
    options = {
        "mask" if rng.random() < 0.6 else "additive": tuple(rng.choice([1, size]) for size in shape[:-1]) + shape[-1:],
        "bias": shape[rng.randrange(len(shape)) :],
        "scale": rng.uniform(-1, 1),
        "causal": True,
        "window": rng.randint(2, shape[-1]),
        "query_offset": rng.randint(1, shape[-1] - 1),
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.6}
    check("softmax", **attention(device, rng.choice(DTYPES), shape, **chosen))


def test_extremes(device):
    def of(function, *row, **options):
        return function(torch.tensor(row, device=device), **options).tolist()

    assert of(tfl.softmax, -torch.inf, 0, 0) == [0, 0.5, 0.5]
    assert of(tfl.log_softmax, -1e7, -1e7, -1e7) == pytest.approx([-1.0986123] * 3)
    assert of(tfl.log_softmax, -torch.inf, 3) == [-torch.inf, 0]
    assert of(tfl.softmax, 1e14, 2e14) == of(tfl.softmax, 1.0, 2.0, scale=1e14) == [0, 1]


@pytest.mark.parametrize("width", [3, 70, 40000])
@each_function
def test_rows_that_are_not_finite_are_as_in_pytorch(device, name, width):
    input = torch.randn(4, width, device=device)
    input[0], input[1, -1], input[2, 1] = -torch.inf, torch.nan, torch.inf
    torch.testing.assert_close(getattr(tfl, name)(input), getattr(input, name)(-1), equal_nan=True)


@pytest.mark.parametrize("width", [3, 72, 75])
def test_a_row_without_an_allowed_key_gives_zeros(device, width):
    first = torch.arange(2, device=device)[:, None].expand(2, width) == 0
    blocked = torch.zeros(2, width, device=device).masked_fill(first, -torch.inf)
    for options in ({"mask": ~first}, {"mask": blocked}, {"bias": blocked}, {"causal": True, "query_offset": -1}):
        found = check("softmax", input=learned(2, width, device=device), **options)
        assert not found["output"][0].any() and not found["input"][0].any()
    assert not tfl.softmax(blocked, window=1, query_offset=2**40).any()


@pytest.mark.parametrize("width", [9, 72, 75])
def test_excluded_scores_and_upstream_gradients_outside_the_window_play_no_part(device, width):
    made = attention(device, torch.float32, (9, width), mask=(width,), causal=True, window=4)
    upstream, band = torch.randn_like(made["input"]), torch.ones(9, width, device=device).tril().triu(-3) > 0
    poisoned = made["input"].detach().where(band & made["mask"], torch.nan).requires_grad_()
    found = results(tfl.softmax, made | {"input": poisoned}, upstream.where(band, torch.inf))
    torch.testing.assert_close(found, results(tfl.softmax, made, upstream), rtol=0, atol=0)


@pytest.mark.parametrize("width", [75, 40000])
def test_limits_near_the_largest_integer(device, width):
    input = torch.randn(3, width, device=device)
    for options in ({"window": sys.maxsize}, {"causal": True, "query_offset": sys.maxsize, "window": 2**70}):
        torch.testing.assert_close(tfl.softmax(input, **options), input.softmax(-1))
    assert not tfl.softmax(input, causal=True, query_offset=-sys.maxsize).any()


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_each_operand_accumulates_a_gradient_of_its_own(where, scale):
    made, upstream = attention(where, torch.float32, (4, 8), additive=(4, 8), bias=(4, 8)), torch.randn(4, 8).to(where)
    for _ in range(2):
        tfl.softmax(**{name: leaf.view(4, 8) for name, leaf in made.items()}, scale=scale).backward(upstream)
    once = results(formulas.softmax, made | {"scale": scale}, upstream)
    torch.testing.assert_close(
        {name: leaf.grad for name, leaf in made.items()}, {name: 2 * once[name] for name in made}
    )


def test_only_the_bias_is_learned(device):
    made = attention(device, torch.bfloat16, (4, 3, 24), scale=0.0)
    check("softmax", **made | {"input": made["input"].detach(), "bias": learned(3, 24, device=device)})


@pytest.mark.parametrize("shape", [(), (0,), (0, 5), (5, 0), (2, 0, 3)], ids=str)
@each_function
def test_empty_and_scalar_inputs(device, name, shape):
    input = learned(*shape, device=device)
    expected = results(lambda input: getattr(input, name)(-1), {"input": input})
    torch.testing.assert_close(results(getattr(tfl, name), {"input": input}), expected)


def test_the_fallback_in_chunks(monkeypatch):
    monkeypatch.setattr("torch_fused_losses._ops.common.slices._ELEMENTS", 150)
    check("softmax", **attention("cpu", torch.float32, (2, 3, 5, 72), **with_keys(OPTIONS["everything"], 72)))
    check("log_softmax", input=learned(200, 3, device="cpu"), dim=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dim"), [((16385, 131072), 1), ((2**21 + 1, 1024), 1), ((129, 2**24), 0)], ids=str)
def test_offsets_past_two_to_the_31(shape, dim):
    input = torch.zeros(shape, device="cuda", dtype=torch.bfloat16)
    last = input.select(1 - dim, -1).normal_().clone().requires_grad_()
    output = tfl.softmax(input.requires_grad_(), dim)
    (gradient,) = torch.autograd.grad(output, input, input.detach())
    expected = results(lambda last: formulas.softmax(last), {"last": last}, last.detach())
    found = {"output": output.select(1 - dim, -1), "last": gradient.select(1 - dim, -1)}
    torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-5)
