"""`sampled_softmax_loss` against float64 and by hand."""

import math

import formulas
import pytest
import torch
from cases import DTYPES
from layouts import LAYOUTS, laid_out
from reference import assert_as_accurate, results
from score_cases import corrections, embeddings

import torch_fused_losses as tfl

# With less than 3072 bytes a negative, backward computes the scores again.
SCHEDULES = {"gradients in forward": {}, "recomputed": {"workspace_bytes": 2**17}}
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def check(made, **options):
    functions = tfl.sampled_softmax_loss, formulas.sampled_softmax_loss
    return formulas.assert_matches(*functions, made | options, made["query"].dtype)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@each_schedule
def test_dtypes(device, schedule, dtype):
    check(corrections(embeddings(device, dtype)), **SCHEDULES[schedule])


@each_schedule
def test_without_corrections(device, schedule):
    check(embeddings(device, torch.bfloat16, width=17), **SCHEDULES[schedule])


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_reductions(device, reduction):
    check(corrections(embeddings(device), torch.int32), reduction=reduction)


@pytest.mark.parametrize("scale", [-2.0, 0.0, "learned zero"])
@each_schedule
def test_scales(device, schedule, scale):
    scale = torch.zeros((), device=device, requires_grad=True) if scale == "learned zero" else scale
    check(corrections(embeddings(device, negatives=60)), logit_scale=scale, **SCHEDULES[schedule])


@pytest.mark.parametrize("trained", ["query", "positive", "negatives", "negative_log_q", "logit_scale", None])
def test_one_argument_learned(device, trained):
    made = corrections(embeddings(device, negatives=60))
    made = {name: tensor if name == trained else tensor.detach() for name, tensor in made.items()}
    check(made, reduction="none" if trained == "logit_scale" else "mean")


@pytest.mark.parametrize(("rows", "negatives", "workspace_bytes"), [(1700, 64, 3072 * 64), (300, 600, 2**16)])
def test_several_chunks(device, rows, negatives, workspace_bytes):
    check(corrections(embeddings(device, torch.bfloat16, rows, negatives, 16)), workspace_bytes=workspace_bytes)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(kernel_device, layout):
    made = corrections(embeddings(kernel_device, negatives=40))
    spared = ("positive", "negative_ids") if "expanded" in layout else ()  # or gradients would be rounding alone
    check({k: laid_out(t, layout) if t.dim() and k not in spared else t for k, t in made.items()})


@each_schedule
def test_ids_are_compared_whole(device, schedule):
    made = corrections(embeddings(device, negatives=60))
    check(made | {name: (made[name] - 3) << 32 for name in ("positive_ids", "negative_ids")}, **SCHEDULES[schedule])


def test_in_batch_negatives(device):
    def in_batch(loss):
        return lambda query, items: loss(query, items, items, positive_ids=ids, negative_ids=ids)

    ids, (query, items, _) = torch.arange(37, device=device), embeddings(device).values()
    made = {"query": query, "items": items}
    formulas.assert_matches(
        in_batch(tfl.sampled_softmax_loss),
        lambda query, items: torch.nn.functional.cross_entropy(query @ items.T, ids),
        made,
    )


def test_a_row_drawn_twice_gets_both_gradients(device):
    table = torch.zeros(3, 1, device=device, requires_grad=True)
    loss = tfl.sampled_softmax_loss(torch.ones(1, 1, device=device), table[[0]], table[[1, 1, 2]])
    assert loss.item() == pytest.approx(math.log(4))
    assert torch.autograd.grad(loss, table)[0].flatten().tolist() == pytest.approx([-0.75, 0.5, 0.25])


@each_schedule
def test_every_negative_is_a_hit(device, schedule):
    made = corrections(embeddings(device, negatives=60))
    found = check(made | {name: made[name] * 0 for name in ("positive_ids", "negative_ids")}, **SCHEDULES[schedule])
    assert not any(value.any() for value in found.values())


@pytest.mark.parametrize(("rows", "negatives", "width"), [(3, 0, 4), (0, 3, 4), (3, 2, 0)])
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_empty_operands(device, reduction, dtype, rows, negatives, width):
    check(corrections(embeddings(device, dtype, rows, negatives, width)), reduction=reduction)


def test_a_negative_far_above_the_positive(device):
    made = corrections(embeddings(device, negatives=60))
    check(made | {"positive_log_q": made["positive_log_q"].detach() + 200})


def test_confident_rows(device):
    made = embeddings(device, torch.bfloat16, negatives=60)
    check(made | {"positive_log_q": torch.full((37,), -25.0, device=device)})


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 1e-4)], ids=str)
@each_schedule
def test_the_scale_learns_from_embeddings_that_are_nearly_alike(device, schedule, dtype, scale):
    """Its gradient is then a small difference of two sums, and every row would round its own the same way."""

    def in_16_bits(query, positive, negatives, logit_scale):
        own, others = logit_scale * (query * positive).sum(1), logit_scale * (query @ negatives.T)
        return formulas.softmax_loss(own, others, reduction="mean")

    common = torch.randn(24, device=device) / 5
    made = {name: (common + tensor.detach() / 20).to(dtype) for name, tensor in embeddings(device, rows=120).items()}
    made |= {"positive": made["query"], "logit_scale": torch.tensor(scale, device=device, requires_grad=True)}
    found = results(tfl.sampled_softmax_loss, made | SCHEDULES[schedule])["logit_scale"]
    eager, exact = (results(in_16_bits, made, dtype=wide)["logit_scale"] for wide in (None, torch.float64))
    assert_as_accurate("logit_scale", found, eager, exact, dtype)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("upstream", "scale"), [(1e-4, 1.0), (1e-6, 300.0), (1e6, 1e-3)])
def test_float16_has_room_for_the_gradient_of_any_scores(device, upstream, scale, reduction):
    """Those of log Q are float32, and the embeddings' come back into range once they are scaled."""
    made = corrections(embeddings(device, torch.float16, negatives=60))
    made["query"].detach().div_(max(scale, 1))
    made |= {"logit_scale": scale, "reduction": reduction}
    upstream *= torch.rand(37 if reduction == "none" else (), device=device) / 2 + 0.5
    formulas.assert_matches(tfl.sampled_softmax_loss, formulas.sampled_softmax_loss, made, torch.float16, upstream)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_float16_row_that_overflowed_spares_the_other_queries(device, poison):
    made, upstream = embeddings(device, torch.float16, 5, 60) | {"reduction": "none"}, torch.ones(5, device=device)
    expected = results(formulas.sampled_softmax_loss, made, upstream, torch.float64)["query"]
    upstream[0] = poison
    found = results(tfl.sampled_softmax_loss, made, upstream)["query"]
    assert not found[0].isfinite().any()
    torch.testing.assert_close(found[1:].double(), expected[1:], rtol=0, atol=2e-3)


def test_autocast(device):
    made = embeddings(device, negatives=60)
    with torch.autocast(device, torch.bfloat16):
        found = results(tfl.sampled_softmax_loss, made)
    expected = results(tfl.sampled_softmax_loss, made, dtype=torch.bfloat16)
    torch.testing.assert_close(found, {name: value.float() for name, value in expected.items()}, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_many_tiles(dtype):
    made = corrections(embeddings("cuda", dtype, 5001, 7003, 256))
    check(made, logit_scale=0.3, reduction="sum", workspace_bytes=2**25)
