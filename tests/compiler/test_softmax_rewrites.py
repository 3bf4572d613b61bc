"""The backends take a softmax from Inductor only where ours is faster."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from rewriting import assert_same_meaning, tensors, used_by
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl
from torch_fused_losses.compiler import _gains


def under_autocast(x, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.linear(x, w).softmax(-1)


REWRITTEN = {
    "method": (lambda x: x.softmax(-1), "softmax"),
    "keywords": (lambda x: torch.softmax(input=x, dim=2, dtype=torch.float32), "softmax"),
    "module": (lambda x: torch.nn.LogSoftmax(-1)(x), "log_softmax"),
    "special": (lambda x: torch.special.log_softmax(x, -1), "log_softmax"),
    "after a product": (lambda x, w, b: F.softmax(F.linear(x, w, b).flatten(0, 1), -1).view(x.shape[0], -1), "softmax"),
    "before a product": (lambda x, w: x.softmax(-1) @ w.T, "softmax"),
    "autocast": (under_autocast, "softmax"),
}


@pytest.mark.parametrize("form", REWRITTEN)
def test_a_softmax_that_stands_alone_is_rewritten(where, graphs, any_softmax, form):
    program, op = REWRITTEN[form]
    assert_same_meaning(program, tensors(where), precision=torch.bfloat16 if form == "autocast" else None)
    assert graphs.ops() == [op]


def test_what_inductor_can_fuse_is_left_to_it(any_softmax):
    programs = [
        lambda x: (x / 3).softmax(-1),
        lambda x: F.dropout(x.softmax(-1)),
        lambda x: (x.softmax(-1), x.amax(-1)),
        lambda x: (x @ x.mT).softmax(-1) @ x,
        lambda x: checkpoint(lambda x: x.softmax(-1), x, use_reentrant=False),
        lambda x: x.log_softmax(-1).exp(),
    ]
    reports = [tfl.explain(program, **used_by(program, tensors())) for program in programs]
    assert not any(finding.op for report in reports for finding in report.findings)
    assert_expected_inline(
        "\n".join(str([finding.reason for finding in report.findings]) for report in reports),
        """\
['Inductor can share its passes with `truediv`']
['Inductor can share its passes with `dropout`']
['Inductor can share its passes with `amax`']
['Inductor may make fused attention of it and its two products']
['Inductor can share its passes with the code around its region']
[]""",
    )


def test_the_cpu_is_left_alone():
    (finding,) = tfl.explain(lambda x: x.softmax(-1), torch.randn(3, 5000)).findings
    assert (finding.op, finding.reason) == (None, "our kernels do not run on this device (cpu)")


@pytest.mark.parametrize(
    ("changes", "gains"),
    [
        ({}, True),
        ({"shape": (2**12, 4096)}, False),
        ({"shape": (2**12, 4096), "cuda_graphs": True}, True),
        ({"shape": (2**20, 1000)}, False),
        ({"shape": ()}, False),
        ({"dim": 0}, False),
        ({"trains": False}, False),
        ({"dtype": torch.float32}, False),
        ({"dtype": torch.float32, "shape": (2**13, 2**15)}, True),
    ],
    ids=str,
)
def test_the_sizes_that_gain(monkeypatch, changes, gains):
    def obstacle(shape=(2**16, 4096), dim=-1, dtype=torch.bfloat16, trains=True, cuda_graphs=False):
        scores = torch.empty(shape, device="meta", dtype=dtype, requires_grad=trains)
        return _gains.against_softmax(scores, scores, dim, cuda_graphs)

    monkeypatch.setattr(_gains, "against_device", lambda _: None)
    assert (obstacle(**changes) is None) == gains


@pytest.mark.gpu
def test_long_rows_are_rewritten_and_short_ones_are_not(graphs):
    for length in (128, 32768):
        scores = torch.randn(2**28 // length, length, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        found = torch.compile(lambda x: x.softmax(-1), backend="fused_losses", dynamic=False)(scores)
        torch.testing.assert_close(found[-9:], scores[-9:].softmax(-1))
        assert graphs.ops() == ["softmax"] * (length > 128)
