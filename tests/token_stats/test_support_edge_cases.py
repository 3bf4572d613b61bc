"""A support's log-probs derived by hand, what it does not read, and what it refuses."""

import dataclasses
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from cases import OPTIONS, arguments, loss, stats
from expecttest import assert_expected_inline
from helpers import assert_equals, each_mode, messages_of, traced
from reference import results

import torch_fused_losses as tfl
from torch_fused_losses._ops.support import logit_ops

INF, LN2 = math.inf, math.log(2)

each_form = pytest.mark.parametrize("fused", [False, True], ids=["logits", "linear"])
each_op = pytest.mark.parametrize("hidden", [None, 32], ids=["logits", "linear"])


def run(fused, device, row, index, support, dtype=torch.float32, **options):
    """One token's statistics, and a function from upstream gradients by name to the row's gradient."""
    logits = torch.as_tensor(row, dtype=dtype, device=device).requires_grad_()
    options |= {"index": torch.tensor(index, device=device), "support": torch.tensor(support, device=device)}
    zeros = logits.new_zeros(len(row), 16)
    found = stats(zeros[0], linear_weight=zeros, linear_bias=logits, **options) if fused else stats(logits, **options)

    def gradient(**upstream):
        total = sum((getattr(found, name) * torch.tensor(g, device=device)).sum() for name, g in upstream.items())
        return torch.autograd.grad(total, logits, retain_graph=True)[0].float().cpu()

    return tfl.TokenStats(*(None if field is None else field.tolist() for field in found)), gradient


@each_form
def test_a_repeated_id_counts_once_and_entropy_and_argmax_see_all_classes(device, fused):
    # Within the support the probabilities are 1/4, 1/4 and 1/2, and among all classes half of that.
    row, support = [0, 0, 2 * LN2, LN2], [3, 0, -100, 3, 1, 3, 0, -100]
    found, gradient = run(fused, device, row, [0, -100, 3, 0], support, entropy=True, argmax=True)
    assert found.log_prob == pytest.approx([-2 * LN2, 0, -LN2, -2 * LN2])
    assert found[1:] == pytest.approx((2 * LN2, 1.75 * LN2, 2))
    # Ids 0 and 3 get 1 + 6 and 1 of the total of 8.
    assert_equals(gradient(log_prob=[1, 100, 1, 6]), [7 - 2, -2, 0, 1 - 4])
    assert_equals(gradient(lse=4), [1, 1, 0, 2])


@each_form
@pytest.mark.parametrize("index", [3, [0, 3]], ids=str)
@pytest.mark.parametrize("options", [{}, {"softcap": 1e6, "temperature": torch.tensor(1.0)}], ids=["plain", "capped"])
def test_a_confident_prediction(device, fused, index, options):
    p, options = math.exp(-30), {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    found, gradient = run(fused, device, [0, 0, 99, 30], index, [3, 0, 3, 1], torch.bfloat16, **options)
    assert found.log_prob == pytest.approx(-2 * p if index == 3 else [-30, -2 * p], rel=1e-4, abs=0)
    assert_equals(gradient(log_prob=1 if index == 3 else [0, 1]), [-p, -p, 0, 2 * p], rtol=0.01)


@each_form
def test_a_greedy_sampler_is_certain(device, fused):
    found, gradient = run(fused, device, [0.3, 1.7, 0], 1, [1, -100, 1], softcap=3.0, temperature=0.7)
    assert found.log_prob == 0 and not gradient(log_prob=1).any()


@each_form
@pytest.mark.parametrize("outside", [1e30, INF, math.nan])
def test_classes_outside_the_support_may_hold_anything(device, fused, outside):
    found, gradient = run(fused, device, [outside, -1e8, -1e8, outside], 2, [-100, 2, 1])
    assert found[:2] == pytest.approx((-LN2, -1e8))
    assert_equals(gradient(log_prob=1), [0, -0.5, 0.5, 0])


@each_form
def test_masked_members(device, fused):
    scale = torch.ones((), device=device, requires_grad=True)
    found, gradient = run(fused, device, [-INF, 1, 1, -INF], [1, 3], [0, 1, 2, 3], logit_scale=scale)
    assert [*found.log_prob, found.lse] == pytest.approx([-LN2, -INF, 1 + LN2])
    assert_equals(gradient(log_prob=[1, 1]), [0, 0, -1, 1])
    logits = torch.tensor([-INF, 0, LN2], device=device)
    index, support = torch.tensor(2, device=device), torch.arange(3, device=device)
    tfl.token_stats(logits, index, support=support, logit_scale=scale).log_prob.backward()
    assert scale.grad.item() == pytest.approx(LN2 / 3)


@each_form
@pytest.mark.parametrize(("row", "lse"), [([0, math.nan, 0], math.nan), ([0, INF, 0], INF), ([-INF, -INF, 0], -INF)])
def test_a_support_without_a_distribution_gives_nan(device, fused, row, lse):
    """As `log_softmax` does, and as `GradScaler` needs to see an overflow."""
    found, gradient = run(fused, device, row, [0, 1], [0, 1, -100])
    assert all(map(math.isnan, found.log_prob)) and found.lse == pytest.approx(lse, nan_ok=True)
    assert gradient(log_prob=[1, 0]).isnan().tolist() == [True, True, False]


@each_op
def test_ignored_tokens_and_masked_gradients_may_hold_anything(device, hidden):
    options = {"temperature": "by token", **OPTIONS["learned scale"]}
    made = arguments(device, hidden=hidden, bias=True, ids=(2,), support=7, **options)
    masked = made["index"] == -100
    ignored, leaves = masked.all(1), [value for value in made.values() if getattr(value, "requires_grad", False)]

    def filled_with(number, id):
        made["input"].detach()[ignored] = made["temperature"][ignored] = number
        made["support"][ignored] = id
        found = stats(**made)[:2]
        return found, torch.autograd.grad(found, leaves, [torch.where(mask, number, 1.0) for mask in (masked, ignored)])

    assert ignored.any() and masked[~ignored].any()
    torch.testing.assert_close(filled_with(torch.nan, 2**40), filled_with(0.0, -100), rtol=0, atol=0)


@each_op
@pytest.mark.parametrize("tokens", [0, 3])
def test_no_live_token(device, hidden, tokens):
    made = arguments(device, rows=(tokens,), hidden=hidden, bias=True, ids=(), support=4, ignored=1, entropy=True)
    assert [field.shape for field in stats(**made)[:3]] == [(tokens,)] * 3
    found = results(lambda **made: torch.stack(stats(**made)[:3]), made)
    assert not any(tensor.any() for tensor in found.values())


@each_op
def test_the_order_of_a_support_changes_no_bit(device, hidden):
    made = arguments(device, hidden=hidden, bias=True, ids=(2,), support=40)
    shuffled = made | {"support": made["support"][:, torch.randperm(40)]}
    before = shuffled["support"].clone()
    torch.testing.assert_close(results(loss, shuffled), results(loss, made), rtol=0, atol=0)
    assert torch.equal(shuffled["support"], before)


@each_form
def test_errors(fused):
    index, support = torch.tensor([1, 2, -100]), torch.tensor([[0, 1], [2, -100], [77, -1]])
    head = {"linear_weight": torch.zeros(5, 5)} if fused else {}
    changes = [
        {"support": [[0, 1]] * 3},
        {"support": support.float()},
        {"support": torch.ones(3, 5, dtype=torch.bool)},
        {"support": support.to("meta")},
        {"support": support[:, 0]},
        {"support": support[:2]},
        {"support": support[None]},
        {"support": support[:, :0]},
        {"support": support.clamp(min=-1)},
        {"support": support + 4 * (support == 0), "vocab_size": 4},
        {"index": torch.tensor([1, 5, -100])},
        {"index": torch.tensor([1, 1, -100])},
        {"index": torch.tensor([[1, 0], [2, 0], [-100, -100]])},
        {"support": torch.full((3, 2), -100)},
    ]
    call = partial(stats, torch.zeros(3, 5), index=index, support=support, **head)
    assert call().lse.tolist() == pytest.approx([LN2, 0, 0])
    assert_expected_inline(
        messages_of([partial(call, **change) for change in changes], (TypeError, ValueError, IndexError)),
        """\
TypeError: support must be a tensor, got list
TypeError: support has dtype torch.float32; convert it to one of int64, int32, uint8
TypeError: support has dtype torch.bool; convert it to one of int64, int32, uint8
ValueError: support is on meta and the first argument on cpu; move them to one device
ValueError: support must hold K ids for each token, shape (3, K), got (3,)
ValueError: support must hold K ids for each token, shape (3, K), got (2, 2)
ValueError: support must hold K ids for each token, shape (3, K), got (1, 3, 2)
ValueError: support must hold at least one id a token, got shape (3, 0)
IndexError: support holds id -1 for token 1, which is neither a class id in [0, 5) nor ignore_index (-100)
IndexError: support holds id 4 for token 0, which is neither a class id in [0, 4) nor ignore_index (-100)
IndexError: index holds id 5 for token 1, which is neither a class id in [0, 5) nor ignore_index (-100)
IndexError: index holds id 1 for token 1, which is not in that token's support: add it there, or ignore it
IndexError: index holds id 0 for token 1, which is not in that token's support: add it there, or ignore it
IndexError: index holds id 1 for token 0, which is not in that token's support: add it there, or ignore it""",
    )


def test_more_ids_than_the_kernels_can_number(monkeypatch):
    monkeypatch.setattr(logit_ops, "MOST_LOOKUPS", 100)
    with pytest.raises(ValueError, match="support may hold at most 100 ids, got 111: split the batch"):
        stats(**arguments("cpu", hidden=8, ids=(), support=3))


@each_mode
def test_a_call_checks_its_ids_also_if_it_returns_only_lse(compiled):
    lse = traced(lambda index, support: tfl.token_stats(torch.zeros(1, 4), index, support=support).lse, compiled)
    with pytest.raises(IndexError, match="not in that token's support"):
        lse(torch.tensor([3]), torch.tensor([[0, 1]]))


# A token's index and support, and what the device says of them.
BAD_IDS = [
    (3, [0, 1], "an id in index is not in that token's support"),
    (2**32, [0, 1], "an id in index is neither a class id nor ignore_index"),
    (0, [0, -1], "an id in support is neither a class id nor ignore_index"),
    (0, [0, 2**32 + 1], "an id in support is neither a class id nor ignore_index"),
]
on_the_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU trips a device assert instead")


def with_a_bad_token(device, hidden, index, support):
    made = arguments(device, rows=(5,), hidden=hidden, bias=True, ids=(), support=2)
    made["index"][3], made["support"][3] = index, torch.tensor(support)
    return made


@on_the_interpreter
@pytest.mark.parametrize(("index", "support", "message"), BAD_IDS)
def test_the_kernels_assert_that_the_ids_are_good(kernel_device, monkeypatch, index, support, message):
    from triton.runtime import interpreter

    failed, builder = [], interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, debug=True))
    monkeypatch.setattr(type(builder), "create_assert", lambda _, holds, text: holds.data.all() or failed.append(text))
    stats(**with_a_bad_token(kernel_device, None, index, support))
    assert failed == [f"torch_fused_losses: {message}"]


@on_the_interpreter
@each_op
@pytest.mark.parametrize(("index", "support"), [bad[:2] for bad in BAD_IDS])
def test_kernels_built_without_asserts_give_nan_and_stay_in_bounds(kernel_device, monkeypatch, hidden, index, support):
    from triton.runtime.interpreter import InterpreterBuilder

    monkeypatch.setattr(InterpreterBuilder, "create_assert", lambda *_: None)
    found = results(lambda **made: stats(**made).log_prob, with_a_bad_token(kernel_device, hidden, index, support))
    assert found["output"].isnan().nonzero().tolist() == [[3]]
    assert found["input"][[0, 1, 2, 4]].isfinite().all()


BAD_IDS_SCRIPT = """
import torch, torch_fused_losses as tfl
x, index, support = (torch.tensor(each, device="cuda") for each in ([[0.0] * 4], [{index}], [{support}]))
print({function}(x, x.expand(4, 4), index, support=support).log_prob.item())
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "index", "support", "message"),
    [
        *(("tfl.linear_token_stats", *bad) for bad in BAD_IDS[:3]),
        ("torch.compile(tfl.linear_token_stats)", *BAD_IDS[0]),
    ],
)
def test_a_bad_id_trips_a_device_assert(function, index, support, message):
    script = BAD_IDS_SCRIPT.format(function=function, index=index, support=support)
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode != 0 and message in finished.stdout + finished.stderr


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    weight = torch.zeros(2**21 + 9, 1024, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight.detach()[-1, 0] = 1
    hidden = torch.zeros(1, 1024, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    hidden.detach()[0, 1] = 2
    support = torch.tensor([[7, len(weight) - 1]], device="cuda")
    tfl.linear_token_stats(hidden, weight, support[:, 1], support=support).log_prob.sum().backward()
    assert hidden.grad[0, 0] == 0.5 and weight.grad[[7, -1], 1].tolist() == [-1, 1]
    assert weight.grad.abs().sum() == 2
