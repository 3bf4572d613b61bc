"""The per-token statistics and their gradients against float64."""

import itertools
import random

import pytest
import reference
import torch
from cases import DTYPES, OPTIONS, arguments, loss, stats
from helpers import Recorder
from reference import assert_as_accurate, assert_matches, assert_stats_match, results

FIELDS = "log_prob", "lse", "entropy"
ALL = {"entropy": True, "argmax": True}
LOGIT_OPTIONS = {
    "none": {},
    "temperature": OPTIONS["scale"],
    "softcap": OPTIONS["softcap alone"],
    "everything": {**OPTIONS["learned scale"], "vocab_size": True, "ignore_index": 0},
}

each_op = pytest.mark.parametrize("hidden", [None, 32], ids=["logits", "linear"])
each_index = pytest.mark.parametrize("ids", [(), (5,)], ids=["one id", "five ids"])


@each_op
@each_index
@pytest.mark.parametrize(
    ("options", "dtype"),
    [*zip(["none", "softcap", "temperature"], DTYPES, strict=True), *(("everything", dtype) for dtype in DTYPES)],
    ids=str,
)
def test_every_option(device, hidden, ids, dtype, options):
    made = arguments(device, dtype, (3, 11), hidden=hidden, bias=True, ids=ids, **ALL, **LOGIT_OPTIONS[options])
    assert_stats_match(stats, made)


@each_op
@each_index
@pytest.mark.parametrize("options", ["none", "everything"])
def test_float64(where, hidden, ids, options):
    made = arguments(where, torch.float64, hidden=hidden, bias=True, ids=ids, **ALL, **LOGIT_OPTIONS[options])
    assert_stats_match(stats, made)


@each_op
@each_index
@pytest.mark.parametrize("learned", [c for n in (1, 2) for c in itertools.combinations(FIELDS, n)], ids="+".join)
def test_gradients_through_some_outputs(device, hidden, ids, learned):
    made = arguments(device, hidden=hidden, ids=ids, entropy="entropy" in learned, **OPTIONS["learned scale"])
    assert_stats_match(stats, made, learned)


@each_op
@pytest.mark.parametrize(("rows", "ids"), [((), ()), ((), (3,)), ((5,), (1,)), ((2, 3, 4), (2,)), ((3,), (700,))])
def test_shapes_of_the_index(device, hidden, rows, ids):
    assert_stats_match(stats, arguments(device, torch.bfloat16, rows, hidden=hidden, ids=ids, ignored=0, **ALL))


@each_op
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_narrow_ids(device, hidden, dtype):
    made = arguments(device, torch.bfloat16, width=200, hidden=hidden, ids=(5,), ignored=0, **ALL)
    made["index"][0] = 156  # -100 as a byte
    assert_stats_match(stats, made | {"index": made["index"].to(dtype)})


@pytest.mark.parametrize("width", [2, 9, 1025, 9001])
def test_widths_around_each_threshold(device, width):
    assert_stats_match(stats, arguments(device, torch.bfloat16, (9,), width, ids=(), **ALL))


@pytest.mark.parametrize("layout", ["shifted", "classes first"])
def test_strided_logits(device, layout):
    made = arguments(device, rows=(3, 10), width=77, ids=(5,), **ALL)
    if layout == "shifted":
        made |= {"input": made["input"][:, :-1], "index": made["index"][:, 1:]}
    else:
        made["input"] = made["input"].transpose(1, 2).contiguous().transpose(1, 2)
    assert_stats_match(stats, made)


@each_index
def test_blocks_of_tokens_and_classes(device, ids):
    options = {"workspace_bytes": 1, "ignored": 0.05, "entropy": True, **LOGIT_OPTIONS["everything"]}
    assert_matches(loss, arguments(device, torch.bfloat16, (270,), 601, 32, bias=True, ids=ids, **options))


def test_distilling_the_likeliest_ids(device):
    """These ids hold most of the probability, so their gradients are differences of like terms."""
    made = arguments(device, torch.bfloat16, ids=(8,), logit_scale=2.0)
    teacher, made["index"] = (
        (2 * made["input"].detach().float() + 0.1 * torch.randn(37, 301).to(device)).softmax(1).topk(8)
    )

    def distil(function):
        return lambda **made: -(teacher * function(**made).log_prob).sum()

    assert_matches(distil(stats), made, distil(reference.token_stats))


@each_op
@each_index
def test_ignored_tokens_and_masked_gradients_may_hold_anything(device, hidden, ids):
    made = arguments(device, hidden=hidden, ids=ids, **ALL, **OPTIONS["learned scale"])
    masked = made["index"] == -100
    ignored = masked.all(1) if ids else masked
    leaves = [value for value in made.values() if getattr(value, "requires_grad", False)]

    def run(filler):
        made["input"].detach()[ignored] = filler
        found = stats(**made)
        upstream = [torch.where(mask, filler, 1.0) for mask in (masked, ignored, ignored)]
        return found, torch.autograd.grad(found[:3], leaves, upstream)

    assert ignored.any()
    torch.testing.assert_close(run(torch.nan), run(0.0), rtol=0, atol=0)


@each_op
@each_index
@pytest.mark.parametrize("tokens", [0, 3])
def test_no_live_token(device, hidden, ids, tokens):
    made = arguments(device, rows=(tokens,), hidden=hidden, bias=True, ids=ids, ignored=1, **ALL)
    found = stats(**made)
    assert [field.shape for field in found] == [(tokens, *ids), (tokens,), (tokens,), (tokens,)]
    gradients = results(lambda **made: sum(field.sum() for field in stats(**made)[:3]), made)
    assert not any(tensor.any() for tensor in (*found, *gradients.values()))


@each_op
@each_index
def test_outputs_may_be_changed_in_place(device, hidden, ids):
    def doubled_and_halved(**made):
        found = stats(**made)
        return found._replace(**{name: getattr(found, name).mul_(2) / 2 for name in FIELDS})

    assert_stats_match(doubled_and_halved, arguments(device, hidden=hidden, ids=ids, entropy=True))


@pytest.mark.parametrize("learned", [("log_prob",), ("lse",), FIELDS], ids="+".join)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_frozen_head(device, learned, dtype):
    made = arguments(device, dtype, hidden=32, ids=(), **ALL, **OPTIONS["softcap"])
    assert_stats_match(stats, made | {"linear_weight": made["linear_weight"].detach()}, learned)


@pytest.mark.parametrize("name", ["linear_weight", "linear_bias", "logit_scale"])
def test_one_operand_alone_is_learned(device, name):
    made = arguments(device, hidden=32, bias=True, ids=(5,), entropy=True, logit_scale="learned")
    assert_matches(loss, {k: v.detach() if torch.is_tensor(v) and k != name else v for k, v in made.items()})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("frozen", "learned", "expected"),
    [
        (False, "log_prob", ("_linear_cross_entropy_backward", "ids", "entries")),
        (False, "lse", ("_linear_cross_entropy_backward",)),
        (False, "entropy", ("_linear_cross_entropy_backward", "entropy_rate")),
        (True, "log_prob", ("_rescale",)),
    ],
)
def test_outputs_without_a_gradient_add_nothing_to_backward(compiled, frozen, learned, expected):
    def step(**made):
        found = stats(**made)
        return getattr(found, learned).sum(), found.entropy.detach()

    made = arguments("cpu", hidden=32, ids=() if frozen else (5,), **ALL)
    made["linear_weight"].requires_grad_(not frozen)
    value, _ = (torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step)(**made)
    with Recorder() as recorder:
        value.backward()
    if compiled and frozen:  # a compiler is given a formula
        assert not recorder.calls
        return
    op, args = recorder.calls[-1]
    given = [formal.name for formal, value in zip(op._schema.arguments, args, strict=True) if value is not None]
    assert (op._opname, *(name for name in given if name in ("entropy_rate", "ids", "entries"))) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_float32_weights(device, dtype):
    made = arguments(device, hidden=32, bias=True, ids=(5,), entropy=True)
    exact = results(reference.loss, made, dtype=torch.float64)
    ours, eager = (results(torch.autocast(device, dtype)(function), made) for function in (loss, reference.loss))
    for name in exact:
        assert ours[name].dtype == torch.float32
        assert_as_accurate(name, ours[name], eager[name], exact[name], dtype)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_options(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    made = arguments(
        device,
        draw.choice(DTYPES),
        rows=(draw.randint(1, 3), draw.randint(8, 50)),
        width=draw.randint(13, 600),
        hidden=draw.choice([None, 7, 77, 264]),
        ignored=draw.choice([0, 0.3, 0.6]),
        bias=draw.random() < 0.5,
        ids=draw.choice([(), (2,), (11,)]),
        entropy=True,
        argmax=draw.random() < 0.5,
        **draw.choice(list(LOGIT_OPTIONS.values())),
    )
    if "linear_weight" in made:
        made["workspace_bytes"] = draw.choice([2**16, 2**30])
    assert_stats_match(stats, made, draw.sample(FIELDS, draw.randint(1, 3)))
