"""Shapes and strides."""

import random

import pytest
import torch
from cases import DTYPES, OPTIONS, arguments, loss, stats
from layouts import LAYOUTS, laid_out
from reference import assert_matches, results


@pytest.mark.parametrize("layout", LAYOUTS[:-1])
@pytest.mark.parametrize(
    ("hidden", "reduction"), [(None, "none"), (32, "none"), (32, "mean"), (None, "statistics"), (32, "statistics")]
)
def test_each_tensor_in_any_layout(device, layout, hidden, reduction):
    options = {"weight": True, "sample_weight": True, "reduction": reduction}
    if reduction == "statistics":
        options = {"ids": (2,), "entropy": True}
    made = arguments(device, torch.bfloat16, (3, 7), 48, hidden, bias=True, ignored=0.1, **options)
    upstream = torch.randn(3, 7, device=device) if reduction == "none" else None
    unchanged = results(loss, made, upstream)
    for name in [name for name, value in made.items() if isinstance(value, torch.Tensor)]:
        strided = laid_out(made[name], layout)
        dense = strided.detach().clone(memory_format=torch.contiguous_format).requires_grad_(strided.requires_grad)
        found = results(loss, made | {name: strided}, upstream)
        expected = unchanged if torch.equal(dense, made[name]) else results(loss, made | {name: dense}, upstream)
        torch.testing.assert_close(found, expected, msg=lambda text, name=name: f"strided {name}: {text}")
    if upstream is not None:
        strided = laid_out(upstream, layout)
        torch.testing.assert_close(
            results(loss, made, strided), results(loss, made, strided.contiguous()), rtol=0, atol=0
        )


@pytest.mark.parametrize("hidden", [None, 32])
@pytest.mark.parametrize("ids", [(), (2,)], ids=str)
def test_upstream_gradients_of_statistics_in_any_layout(device, hidden, ids):
    made = arguments(device, torch.bfloat16, (7,), 48, hidden, ids=ids, entropy=True)
    fields = stats(**made)[:3]
    for layout in LAYOUTS:
        strided = [laid_out(torch.randn_like(field), layout) for field in fields]
        found, expected = (
            torch.autograd.grad(fields, made["input"], upstream, retain_graph=True)
            for upstream in (strided, [gradient.contiguous() for gradient in strided])
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", ["smoothing", "none", "weighted probabilities"])
@pytest.mark.parametrize(
    ("rows", "dim"), [((), 0), ((5,), 0), ((2, 9), 1), ((2, 5, 3), 1), ((2, 3, 4), -2), ((2, 3, 4), -1)]
)
def test_the_class_dimension(device, options, rows, dim):
    made = arguments(device, rows=rows, width=21, ignored=0.25 if rows else 0, **OPTIONS[options])
    for name in ("input", "target"):
        if made[name].is_floating_point():
            made[name] = made[name].detach().movedim(-1, dim).contiguous().requires_grad_()
    assert_matches(loss, made | {"dim": dim})


def test_shifted_logits_are_not_copied(device):
    made = arguments(device, torch.bfloat16, rows=(3, 9))
    made |= {"input": made["input"][:, :-1], "target": made["target"][:, 1:]}
    assert_matches(loss, made)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss(**made)
    assert [t.data_ptr() for t in saved if t.shape[-1:] == (301,)] == [made["input"].data_ptr()]


@pytest.mark.parametrize("width", [2, 7, 8, 9, 15, 17, 1023, 1024, 1025, 4096, 4097, 9001])
def test_widths_around_each_threshold(device, width):
    assert_matches(loss, arguments(device, torch.bfloat16, (9,), width, label_smoothing=0.1))


@pytest.mark.parametrize("rows", [(), (1,), (2, 3, 4)])
def test_hidden_states_of_any_rank(device, rows):
    assert_matches(loss, arguments(device, torch.bfloat16, rows, hidden=32, ignored=0, reduction="none"))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
@pytest.mark.parametrize("hidden", [None, 32])
def test_narrow_targets(device, dtype, hidden):
    made = arguments(device, torch.bfloat16, width=200, hidden=hidden, ignored=0)
    made["target"][0] = 156  # -100 as a byte
    assert_matches(loss, made | {"target": made["target"].to(dtype)})


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_and_options(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    made = arguments(
        device,
        draw.choice(DTYPES),
        rows=(draw.randint(1, 3), draw.randint(8, 60)),
        width=draw.randint(13, 600),
        hidden=draw.choice([None, 7, 64, 77, 136]),
        ignored=draw.choice([0, 0.3, 0.7]),
        bias=draw.random() < 0.5,
        **draw.choice(list(OPTIONS.values())),
    )
    if "linear_weight" in made:
        made["workspace_bytes"] = draw.choice([2**17, 2**30])
    assert_matches(loss, made)
