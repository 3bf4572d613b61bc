"""What a fused model's logits fuse with, and what makes them real. Either way the program gets its own results."""

import copy

import pytest
import torch
from fusing import Model, batch, compare, findings, outcome
from patterns import COMPUTED, FUSED, LOSS, REAL, SHARING, STATS, flat_loss, lse_less_gather, z_loss
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FUSED)
def test_what_fuses(device, name, dtype):
    program, ops = FUSED[name]
    assert compare(program, device, dtype) == ops


@pytest.mark.parametrize("name", COMPUTED)
def test_what_computes_the_logits(where, name):
    assert compare(COMPUTED[name], where) == [REAL]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SHARING)
def test_later_uses_share_the_first_ones_pass_once_they_are_expected(device, name, dtype):
    program, ops, _ = SHARING[name]
    compare(program, device, dtype)
    assert compare(program, device, dtype, earlier_calls=1) == ops


def multiplied_rows(program, model, x, y, monkeypatch):
    """How many rows the fallback multiplies by the weight to get their logits, in forward and backward together."""
    from torch_fused_losses._ops.common.objective import live_rows
    from torch_fused_losses._ops.linear import fallback

    counted, logit_chunks = [], fallback.logit_chunks

    def counting(head, loss, *args, **kwargs):
        counted.append(int(live_rows(loss).sum()))
        return logit_chunks(head, loss, *args, **kwargs)

    monkeypatch.setattr(fallback, "logit_chunks", counting)
    outcome(program, model, x, y)
    return sum(counted)


@pytest.mark.parametrize(("name", "passes"), [("accuracy", 1), ("z-loss", 2), ("logsumexp first", 3)])
def test_each_token_is_multiplied_as_seldom_as_can_be(monkeypatch, name, passes):
    model, (x, y), program = tfl.fuse(Model()), batch("cpu"), SHARING[name][0]
    x, y = x.repeat(3, 1, 1), y.repeat(3, 1)
    outcome(program, model, x, y)
    assert multiplied_rows(program, model, x, y, monkeypatch) == passes * y.numel()


def test_a_confident_rows_gradient_survives_a_logsumexp_that_comes_first(device):
    def program(m, x, y):
        with torch.no_grad():
            y = torch.nn.functional.linear(m.body(x), m.head.weight).argmax(-1)
        return lse_less_gather(lambda x: m(x) * 8, x, y)

    compare(program, device, torch.bfloat16)


def test_a_pass_that_waited_for_its_labels_can_run_backward_twice_if_asked():
    model, (x, y) = tfl.fuse(Model()), batch("cpu")
    loss = lse_less_gather(model, x, y).sum()
    first, second = (torch.autograd.grad(loss, model.head.weight, retain_graph=again) for again in (True, False))
    assert torch.equal(*first, *second)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(lse_less_gather(model, x, y).sum(), model.head.weight, create_graph=True)


@pytest.mark.parametrize("inside", [z_loss, lse_less_gather])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_repeat_runs_the_passes_that_it_ran_at_first(inside, reentrant):
    def program(m, x, y):
        return checkpoint(inside, m, x, y, use_reentrant=reentrant)

    plain, (x, y) = Model(), batch("cpu")
    fused = tfl.fuse(copy.deepcopy(plain))
    for _ in range(2):
        torch.testing.assert_close(outcome(program, fused, x, y), outcome(program, plain, x, y))


def test_a_use_that_has_stopped_is_soon_not_expected():
    model, (x, y), ops = tfl.fuse(Model()), batch("cpu"), []
    for program in [z_loss, *[lambda m, x, y: flat_loss(m(x), y)] * 5]:
        with findings() as found:
            program(model, x, y)
        ops.append(found)
    assert ops == [[LOSS, STATS], *[[STATS]] * 4, [LOSS]]


@pytest.mark.parametrize(
    "name", ["flat", "capped", "classes second", "log-probs", "gather less logsumexp", "z-loss", "bias"]
)
def test_autocast(device, name):
    program, ops = FUSED[name]

    def mixed(m, x, y):
        with torch.autocast(device, torch.bfloat16):
            return program(m, x, y)

    assert compare(mixed, device, precision=torch.bfloat16) == ops


@pytest.mark.parametrize("frozen", ["head", "body"])
def test_frozen_parts(device, frozen):
    model = Model(bias=False)
    getattr(model, frozen).requires_grad_(False)
    assert compare(FUSED["flat"][0], device, model=model) == [LOSS]
