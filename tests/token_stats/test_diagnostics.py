"""The mean logit and the log of the summed squared probabilities, which come from the statistics' own matmul."""

from functools import partial

import pytest
import reference
import torch
import torch.nn.functional as F
from cases import LOGIT_SAMPLES, arguments
from helpers import Recorder, traced
from torch.utils.flop_counter import FlopCounterMode

import torch_fused_losses as tfl
from torch_fused_losses.functional._diagnostics import stats_with_diagnostics

both = partial(stats_with_diagnostics, mean_logit=True, log_sum_squares=True)


def formulas(dtype, input, linear_weight, index, linear_bias=None, **options):
    logits = F.linear(*(each if each is None else each.to(dtype) for each in (input, linear_weight, linear_bias)))
    z = reference.transformed(logits, **{name: options[name] for name in LOGIT_SAMPLES if name in options})
    live = (index.view(len(index), -1) != -100).any(1)
    return z.mean(1).where(live, 0), (2 * z.log_softmax(1)).logsumexp(1).where(live, 0)


def assert_right(found, made):
    dtype = made["input"].dtype
    with torch.no_grad():
        eager, exact = formulas(dtype, **made), formulas(torch.float64, **made)
    for name, ours, *others in zip(found._fields, found, eager, exact, strict=True):
        if ours is not None:
            assert ours.dtype == torch.float32 and not ours.requires_grad
            reference.assert_as_accurate(name, ours, *others, dtype)


def frozen(made):
    """Forward then computes the input's gradient, from exponentials that are relative to the target's logit."""
    return made | {name: made[name].detach() for name in ("linear_weight", "linear_bias") if name in made}


CASES = {
    "saved logits": (torch.bfloat16, {"entropy": True, "argmax": True}, dict),
    "several chunks": (torch.float32, {"rows": (150,), "workspace_bytes": 2**12, **LOGIT_SAMPLES}, dict),
    "frozen head": (torch.float32, {"rows": (150,), "workspace_bytes": 2**18, "softcap": 3.0}, frozen),
    "frozen head with the argmax": (torch.bfloat16, {"entropy": True, "argmax": True}, frozen),
    "several ids": (torch.float16, {"ids": (3,), "entropy": True}, dict),
}


@pytest.mark.parametrize("case", CASES)
def test_they_match_float64_and_change_nothing_else(device, any_chunk_pays, case):
    dtype, options, change = CASES[case]
    made = change(arguments(device, dtype, hidden=24, bias=True, **{"ids": ()} | options))
    found = []

    def ours(**made):
        stats, diagnostics = both(**made)
        found.append(diagnostics)
        return stats.log_prob

    results = reference.results(ours, made)
    assert_right(found[0], made)
    torch.testing.assert_close(results, reference.results(lambda **made: tfl.linear_token_stats(**made).log_prob, made))


@pytest.mark.parametrize("change", [dict, frozen])
def test_logits_far_apart(device, change):
    """Relative to a target 40 below the maximum, the squares near float32's limit. At 300 the shift is raised."""
    made = change(arguments(device, hidden=24, bias=True, ids=(), rows=(4,)))
    with torch.no_grad():
        made["input"] /= 8
        made["linear_bias"][:3] = torch.tensor([-300.0, -31.0, 10.0])
    for targets in ([1, 1, 2, 3], [0, 1, 2, 3]):
        made["index"] = torch.tensor(targets, device=device)
        found, exact = both(**made)[1], formulas(torch.float64, **made)
        torch.testing.assert_close(tuple(found), exact, check_dtype=False, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", ["mean_logit", "log_sum_squares"])
def test_each_alone_costs_no_further_matmul(device, name):
    made = arguments(device, hidden=24, ids=())
    with FlopCounterMode(display=False) as counter, Recorder() as recorder:
        _, found = stats_with_diagnostics(**made, **{name: True})
    assert [field for field, values in found._asdict().items() if values is not None] == [name]
    assert_right(found, made)
    assert len(recorder.calls) == 1 and counter.get_total_flops() == 2 * 37 * 24 * 301


def test_a_replay_gives_the_same_bits(kernel_device):
    made = arguments(kernel_device, hidden=24, ids=(), width=70)
    first, *_, replayed = (both(**made)[1] for _ in range(4))
    assert all(map(torch.equal, first, replayed))


def test_the_op_traces():
    made = arguments("cpu", hidden=24, bias=True, ids=(), entropy=True, **LOGIT_SAMPLES)
    assert_right(traced(both, True)(**made)[1], made)
    with Recorder() as recorder:
        both(**made)
    ((op, args),) = recorder.calls
    torch.library.opcheck(op, args)
