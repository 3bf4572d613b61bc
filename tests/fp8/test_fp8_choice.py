"""How `precision` is asked for, and the notice where the exact op runs."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from cases import OPTIONS, arguments, loss
from eight_bits import PRECISIONS, forced, small
from expecttest import assert_expected_inline
from reference import results
from rewriting import KEEP
from torch.utils.flop_counter import FlopCounterMode

import torch_fused_losses as tfl
from torch_fused_losses._deferred import matmul
from torch_fused_losses._ops.fp8 import choice
from torch_fused_losses.compiler import _fused_models

CHOICES = "precision must be 'exact', 'fp8_gradients' or 'fp8'"


@contextlib.contextmanager
def notices():
    """Fills a list with the reasons given."""
    choice.noticed.clear()
    reasons = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield reasons
    reasons += [str(each.message).partition(": ")[2] for each in caught if "in spite of precision" in str(each.message)]


@contextlib.contextmanager
def fp8_calls():
    """Fills a list with each call of the 8-bit op."""
    calls = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield calls
    calls += [event for event in profile.events() if event.name == "fused_losses::_linear_cross_entropy_fp8"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_without_8_bit_cores_it_is_exact_and_says_so_once(precision):
    made = small("cpu")
    with notices() as reasons:
        found = [results(loss, made | {"precision": precision}) for _ in range(2)]
    torch.testing.assert_close(found, [results(loss, made)] * 2, rtol=0, atol=0)
    assert len(reasons) == 1 and "8-bit tensor cores" in reasons[0]


def _reason(sizes=(16384, 1024, 65536), dtype=torch.bfloat16, precision="fp8_gradients", **options):
    tokens, hidden, classes = sizes
    x, w = (torch.empty(rows, hidden, dtype=dtype, device="meta", requires_grad=True) for rows in (tokens, classes))
    y = torch.empty(tokens, dtype=torch.int64, device="meta")
    with notices() as reasons, fp8_calls() as calls:
        tfl.linear_cross_entropy(x, w, y, precision=precision, **options)
    assert len(reasons) + len(calls) == 1
    return reasons[0] if reasons else "8 bits"


def test_each_reason(monkeypatch):
    monkeypatch.setattr(choice, "has_fp8_cores", lambda _: True)
    reasons = [
        _reason(),
        _reason((16384, 768, 65536), precision="fp8"),
        _reason((16384, 576, 65536), precision="fp8"),
        _reason((16384, 4096, 8192)),
        _reason((16384, 768, 32000)),
        _reason((512, 4096, 128256)),
        _reason((1024, 4096, 32768)),
        _reason(workspace_bytes=2**26),
        _reason(dtype=torch.float16),
        _reason(reduction="none"),
        _reason(label_smoothing=0.1, softcap=30.0),
        _reason(logit_scale=torch.ones((), device="meta", requires_grad=True)),
    ]
    assert_expected_inline(
        "\n".join(reasons),
        """\
8 bits
8 bits
it gains nothing below a hidden size of 768
it gains nothing on so few classes
it gains nothing on so few classes
it gains nothing on so few tokens
it gains nothing on so few tokens
workspace_bytes holds too small a share of the tokens: raise it
the 8-bit matmuls start from bfloat16 operands, and these are torch.float16
the 8-bit matmuls run only where forward computes the gradients, and here a sum over tokens needs each token's upstream gradient
the 8-bit matmuls run only where forward computes the gradients, and here smoothing needs the transform's slope at every class, which forward does not keep
the 8-bit matmuls run only where forward computes the gradients, and here the gradient of a target or of the scale needs the raw logits""",
    )


def test_an_evaluation_is_exact_and_silent():
    made = small("cpu")
    with torch.no_grad(), notices() as reasons:
        assert forced("fp8")(**made) == loss(**made)
    assert not reasons
    frozen = made | {name: made[name].detach() for name in ("input", "linear_weight")}
    with notices() as reasons:
        assert loss(**frozen, precision="fp8") == loss(**made)
    assert not reasons


def test_a_sharded_head_is_exact(one_rank, where):
    made = small(where, group=one_rank)
    with notices() as reasons:
        torch.testing.assert_close(results(loss, made | {"precision": "fp8"}), results(loss, made), rtol=0, atol=0)
    assert reasons == ["a sharded head has no 8-bit form"]


def test_forcing_refuses_to_stay_exact():
    with pytest.raises(RuntimeError, match="is forced, but the 8-bit matmuls run only where"):
        forced("fp8")(**small("cpu", **OPTIONS["probabilities"]))


@pytest.mark.parametrize("precision", ["FP8", "bf16", None, torch.float8_e4m3fn])
def test_an_unknown_precision_lists_the_choices(precision):
    made = arguments("cpu", hidden=8) | {"precision": precision}
    calls = [
        lambda: tfl.linear_cross_entropy(**made),
        lambda: tfl.linear_cross_entropy_with_stats(**made),
        lambda: torch.compile(tfl.linear_cross_entropy, backend="eager")(**made),
        lambda: tfl.nn.LinearHead(2, 3, precision=precision),
        lambda: tfl.fuse(Model(), precision=precision),
        lambda: torch.compile(torch.sin, backend=KEEP, options={"fused_losses.precision": precision})(torch.ones(1)),
    ]
    for call in calls:
        with pytest.raises(Exception, match=CHOICES):
            call()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_one_graph_serves_each_token_count(where, precision):
    def step(input, linear_weight, target):
        return tfl.linear_cross_entropy(input, linear_weight, target, precision=precision)

    compiled = torch.compile(step, backend="inductor" if where == "cuda" else "aot_eager", fullgraph=True, dynamic=True)
    with choice.forcing():
        for tokens in (50, 150):
            made = small(where, (tokens,))
            with torch.compiler.set_stance("default" if tokens == 50 else "fail_on_recompile"), fp8_calls() as calls:
                ours = results(compiled, made)
            torch.testing.assert_close(ours, results(step, made), rtol=0, atol=0)
            assert calls


def test_the_op_passes_opcheck_and_counts_its_flops(where):
    made = small(where, (20,), 40, 16)
    operands = made["input"], made["linear_weight"], made["target"]
    with choice.forcing():
        torch.library.opcheck(torch.ops.fused_losses.linear_cross_entropy, operands, {"precision": "fp8"})
        with FlopCounterMode(display=False) as counter:
            torch.ops.fused_losses.linear_cross_entropy(*operands, precision="fp8").backward()
    assert counter.get_flop_counts()["Global"] == {torch.ops.fused_losses._linear_cross_entropy_fp8: 6 * 20 * 40 * 16}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(24, 301, bias=False, dtype=torch.bfloat16)

    def forward(self, x, y, use="loss"):
        logits = self.head(x).float()
        if use == "log-probs":
            return logits.log_softmax(-1).gather(1, y[:, None]).mean()
        value = F.cross_entropy(logits, y)
        return value + 0 * (logits.argmax(-1) == y).sum() if use == "loss and accuracy" else value


def _batch(device="cpu"):
    return torch.randn(60, 24, dtype=torch.bfloat16, device=device), torch.randint(301, (60,), device=device)


def _grad(model, value):
    return torch.autograd.grad(value, model.head.weight)[0]


WAYS = {
    "fuse": lambda model, precision: tfl.fuse(model, precision=precision, always=True),
    "fuse, compiled": lambda model, precision: torch.compile(WAYS["fuse"](model, precision), backend="aot_eager"),
    "backend": lambda model, precision: torch.compile(
        model, backend=KEEP, options={"fused_losses.precision": precision}
    ),
}


@pytest.mark.parametrize("use", ["loss", "loss and accuracy"])
@pytest.mark.parametrize(("way", "precision"), list(zip(WAYS, ["fp8", "fp8_gradients", "fp8"], strict=True)))
def test_fuse_and_the_backends_pass_it_on(graphs, where, way, precision, use):
    model, (x, y) = Model().to(where), _batch(where)
    exact = _grad(model, tfl.linear_cross_entropy(x, model.head.weight, y))
    with choice.forcing():
        direct = _grad(model, tfl.linear_cross_entropy(x, model.head.weight, y, precision=precision))
        ours = _grad(model, WAYS[way](model, precision)(x, y, use))
    assert torch.equal(ours, direct) and not torch.equal(ours, exact)


@pytest.mark.parametrize("way", WAYS)
def test_another_pattern_stays_exact_with_one_notice(graphs, way):
    model, batch = WAYS[way](Model(), "fp8"), _batch()
    with notices() as reasons:
        for _ in range(2):
            model(*batch, "log-probs").backward()
    assert reasons == ["linear_token_stats has no 8-bit form"]


def test_a_head_has_a_precision_that_a_call_may_replace():
    head, (x, y) = tfl.nn.LinearHead(24, 301, bias=False, dtype=torch.bfloat16, precision="fp8"), _batch()
    with choice.forcing():
        exported = torch.export.export(head, (x,), {"target": y}).module()
        values = [
            head(x, target=y),
            exported(x, target=y),
            tfl.linear_cross_entropy(x, head.weight, y, precision="fp8"),
        ]
        exact = head(x, target=y, precision="exact")
    assert values[0] == values[1] == values[2] != exact == tfl.linear_cross_entropy(x, head.weight, y)
    assert repr(head).endswith("precision='fp8')")


def _direct(model, x, y, precision):
    return _grad(model, tfl.linear_cross_entropy(x, model.head.weight, y, precision=precision))


def test_a_compiled_model_follows_each_fuse_and_so_does_its_twin():
    (x, y), models = _batch(), [Model(), Model()]
    with choice.forcing():
        for model, precision in zip([*models, *models], ["fp8", "exact", "fp8_gradients", "fp8"], strict=True):
            value = WAYS["fuse, compiled"](model, precision)(x, y)
            assert torch.equal(_grad(model, value), _direct(model, x, y, precision)), precision


@pytest.mark.parametrize("use", ["loss", "loss and accuracy"])
@pytest.mark.parametrize("precisions", [("fp8", "exact"), ("exact", "fp8")])
def test_each_head_of_a_graph_has_its_own(precisions, use):
    (x, y), models = _batch(), [tfl.fuse(Model(), precision=each) for each in precisions]
    with choice.forcing():
        torch.compile(lambda: models[0](x, y, use) + models[1](x, y, use), backend="aot_eager")().backward()
        for model, precision in zip(models, precisions, strict=True):
            assert torch.equal(model.head.weight.grad, _direct(model, x, y, precision))


def test_a_count_that_depends_on_data_may_be_zero(where):
    model, (x, y) = Model().to(where), _batch(where)

    def step(keep):
        return tfl.linear_cross_entropy(x[keep], model.head.weight, y[keep], reduction="sum", precision="fp8")

    with choice.forcing():
        value = torch.compile(step, backend="aot_eager", fullgraph=True)(y < 0)
    assert value == 0 and not _grad(model, value).any()


def test_a_narrow_head_stays_exact_in_a_graph_for_any_size(monkeypatch):
    monkeypatch.setattr(choice, "has_fp8_cores", lambda _: True)
    with notices() as reasons:
        torch.compile(tfl.linear_cross_entropy, backend="eager", dynamic=True)(**small("cpu"), precision="fp8")
    assert reasons == ["it gains nothing below a hidden size of 768"]


@pytest.mark.parametrize("way", ["fuse", "fuse, compiled"])
def test_small_batches_of_many_sizes_draw_one_notice(monkeypatch, way):
    for module in (matmul, _fused_models):
        monkeypatch.setattr(module, "is_too_small", lambda *_: True)
    model, (x, y) = WAYS[way](Model(), "fp8"), _batch()
    with notices() as reasons:
        for tokens in (7, 40, 60):
            model(x[:tokens], y[:tokens])
    assert len(reasons) == 1 and "PyTorch's own loss is as fast" in reasons[0]


@pytest.mark.filterwarnings("ignore:this fused model computes")
def test_logits_that_are_read_draw_a_notice_only_before_their_loss():
    head, (x, y) = tfl.fuse(Model(), precision="fp8").head, _batch()
    with choice.forcing():  # under which a notice is an error
        F.cross_entropy(logits := head(x), y)
        logits.std()
    with notices() as reasons:
        logits = head(x)
        with torch.no_grad():
            logits.std()
    assert reasons == ["the output layer is not fused: `std` needs them"]


def test_a_compiled_loss_that_is_not_recognised_draws_a_notice():
    head, (x, _) = tfl.fuse(Model(), precision="fp8").head, _batch()
    with notices() as reasons:
        torch.compile(lambda: head(x).square().mean(), backend="eager")()
    assert len(reasons) == 1 and "the output layer is not fused" in reasons[0]


@pytest.mark.parametrize("function", [tfl.linear_cross_entropy, tfl.linear_cross_entropy_with_stats, None])
def test_a_backend_says_that_a_fused_loss_keeps_its_own(graphs, function):
    model, batch = Model(), _batch()
    step = tfl.fuse(model) if function is None else lambda x, y: function(x, model.head.weight, y)
    with notices() as reasons:
        WAYS["backend"](step, "fp8")(*batch)
    assert reasons == ["a loss that is fused already keeps the precision of its own call, or of `fuse`"]


def test_fuse_gives_its_precision_to_a_head_that_takes_the_target():
    model, (x, y) = Model(), _batch()
    model.head = tfl.nn.LinearHead(24, 301, bias=False, dtype=torch.bfloat16)
    step = torch.compile(lambda: model.head(x, target=y), backend="aot_eager", fullgraph=True)
    with choice.forcing():
        for change, precision in ((lambda model: tfl.fuse(model, precision="fp8"), "fp8"), (tfl.unfuse, "exact")):
            change(model)
            for value in (model.head(x, target=y), step()):
                assert torch.equal(_grad(model, value), _direct(model, x, y, precision))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_head_that_trains_on_its_logits_says_that_they_are_exact(compiles):
    head, (x, _) = tfl.nn.LinearHead(24, 301, dtype=torch.bfloat16, precision="fp8"), _batch()
    call = torch.compile(head, backend="eager", fullgraph=True) if compiles else head
    with torch.no_grad(), choice.forcing():
        call(x)
    with notices() as reasons:
        assert torch.equal(call(x), F.linear(x, head.weight, head.bias))
    assert reasons == ["a LinearHead's own precision applies only to calls with a target"]
