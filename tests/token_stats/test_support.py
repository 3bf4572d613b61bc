"""Log-probs that are normalised over each token's support, and their gradients, against float64."""

import pytest
import reference
import torch
from cases import OPTIONS, arguments, loss, stats
from reference import assert_as_accurate, assert_matches, assert_stats_match, results

from torch_fused_losses.functional._token_stats import _linear_token_stats

NORMALISED = "log_prob", "lse"
ALL = {"entropy": True, "argmax": True}
EVERYTHING = {**OPTIONS["learned scale"], "temperature": "by token", "vocab_size": True, "ignore_index": 0}

each_op = pytest.mark.parametrize("hidden", [None, 32], ids=["logits", "linear"])


def draw(device, dtype=torch.float32, rows=(3, 5), width=61, hidden=None, ids=(), support=9, **options):
    return arguments(device, dtype, rows, width, hidden, bias=True, ids=ids, support=support, **options)


@each_op
@pytest.mark.parametrize(
    ("dtype", "ids", "options"),
    [
        (torch.float32, (), {}),
        (torch.bfloat16, (), OPTIONS["temperature"]),
        (torch.float16, (3,), {"temperature": torch.tensor([0.6]), "ignore_index": -1}),
        *[(dtype, (3,), EVERYTHING) for dtype in (torch.float32, torch.bfloat16, torch.float64)],
    ],
    ids=["plain", "temperature", "tensor temperature", "float32", "bfloat16", "float64"],
)
def test_every_option(device, hidden, dtype, ids, options):
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    assert_stats_match(stats, draw(device, dtype, hidden=hidden, ids=ids, **options), NORMALISED)


@each_op
@pytest.mark.parametrize("learned", [("log_prob",), ("lse",), ("entropy",), (*NORMALISED, "entropy")], ids="+".join)
def test_beside_entropy_and_argmax(device, hidden, learned):
    made = draw(device, hidden=hidden, ids=(2,) if "lse" in learned else (), **ALL, **OPTIONS["learned scale"])
    assert_stats_match(stats, made, learned)
    without = {name: value for name, value in made.items() if name != "support"}
    torch.testing.assert_close(stats(**made)[2:], stats(**without)[2:], rtol=0, atol=0)


@each_op
@pytest.mark.parametrize(
    ("rows", "ids", "support"), [((), (), 5), ((), (3,), 2), ((5,), (1,), 1), ((2, 3, 4), (), 33), ((3,), (70,), 150)]
)
def test_shapes(device, hidden, rows, ids, support):
    assert_stats_match(stats, draw(device, rows=rows, hidden=hidden, ids=ids, support=support, ignored=0), NORMALISED)


@each_op
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8], ids=str)
def test_narrow_ids(device, hidden, dtype):
    made = draw(device, width=200, hidden=hidden, ignored=0)
    made["support"] = made["support"].masked_fill(made["support"] < 0, 156)  # -100 as a byte, and no padding
    assert_stats_match(stats, made | {name: made[name].to(dtype) for name in ("index", "support")}, NORMALISED)


@each_op
def test_strided_arguments(device, hidden):
    made = draw(device, hidden=hidden)
    made |= {name: made[name][:, 1:] for name in ("input", "index", "support")}
    if hidden:
        made["linear_weight"] = made["linear_weight"].T.contiguous().T
    assert_stats_match(stats, made, NORMALISED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_classes_in_every_support_and_blocks_of_columns(device, dtype):
    made = draw(device, dtype, (50,), 301, 139, support=6, workspace_bytes=1)
    made["support"] = torch.cat([made["support"], torch.tensor([0, 300], device=device).expand(50, 2)], 1)
    assert_matches(loss, made)


@pytest.mark.parametrize("name", ["input", "linear_weight", "linear_bias", "logit_scale"])
def test_one_operand_alone_is_learned(device, name):
    made = draw(device, hidden=32, logit_scale="learned")
    assert_matches(loss, {k: v.detach() if torch.is_tensor(v) and k != name else v for k, v in made.items()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_float32_weights(device, dtype):
    made = draw(device, hidden=32)
    exact = results(reference.loss, made, dtype=torch.float64)
    ours, eager = (results(torch.autocast(device, dtype)(function), made) for function in (loss, reference.loss))
    for name in exact:
        assert ours[name].dtype == torch.float32
        assert_as_accurate(name, ours[name], eager[name], exact[name], dtype)


def test_ids_outside_the_support_where_they_are_allowed(device):
    made = draw(device, rows=(9,), hidden=32, ids=(2,), ignored=0, **OPTIONS["learned scale"])
    anywhere = torch.randint(61, (9, 3), device=device)
    made["index"] = torch.cat([made["index"], anywhere, anywhere[:, :1], torch.full_like(anywhere[:, :1], -100)], 1)
    assert not (anywhere[..., None] == made["support"][:, None]).any(-1).all()

    def formula(index, support, **rest):
        whole = reference.token_stats(index=index, **rest)
        lse = reference.token_stats(index=index[:, 0], support=support, **rest).lse
        return (whole.log_prob + (whole.lse - lse)[:, None]) * (index != -100)

    assert_matches(lambda **made: _linear_token_stats(**made, allows_outsiders=True)[0], made, formula)
