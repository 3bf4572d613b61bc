"""The fallback keeps the kernels' bound, also where a 16-bit weight's float32 sum would not fit the workspace."""

import distilling
import pytest
import torch
from cases import OPTIONS, arguments, loss
from reference import assert_matches

import torch_fused_losses as tfl
from benchmarks.cpu import cost
from torch_fused_losses._ops.linear import fallback_sums

MIB = 2**20


@pytest.fixture
def blocks(monkeypatch):
    """Has even a tiny sum taken in blocks, and lists their first classes."""
    firsts, finish = [], fallback_sums.Sums.finish

    def noting(self, sweep):
        finish(self, lambda classes, room: firsts.append(classes.start) or sweep(classes, room))

    monkeypatch.setattr(fallback_sums, "_FREE_BYTES", 0)
    monkeypatch.setattr(fallback_sums.Sums, "finish", noting)
    return firsts


def head(**options):
    return arguments("cpu", torch.bfloat16, hidden=32, bias=True, workspace_bytes=2**15, **options)


@pytest.mark.parametrize("options", OPTIONS)
def test_a_loss_in_blocks_of_classes(blocks, any_chunk_pays, options):
    assert_matches(loss, head(**OPTIONS[options]))
    assert blocks == [0, 128, 256]


def test_statistics_in_blocks_of_classes(blocks):
    assert_matches(loss, head(ids=(3,), entropy=True, softcap=5.0))
    assert blocks == [0, 128, 256]


@pytest.mark.parametrize("where", ["cpu"])
def test_a_shards_saved_logits_in_blocks_of_classes(blocks, one_rank):
    assert_matches(lambda **made: loss(**made, group=one_rank), head(label_smoothing=0.1) | {"workspace_bytes": 40000})
    assert len(blocks) > 1


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("beta", distilling.BETAS.values())
def test_a_divergence_in_blocks_of_classes(blocks, beta, reduction):
    options = {"beta": beta, "reduction": reduction, "workspace_bytes": 2**15, **distilling.OPTIONS["padding"]}
    distilling.assert_matches(distilling.arguments("cpu", torch.bfloat16, **options))
    assert blocks == [0, 128, 256]


@pytest.mark.parametrize("workspace_mib", [64, 192], ids=["a second sweep", "the sum fits"])
@pytest.mark.parametrize("use", ["mean", "none", "divergence"])
def test_the_bound(use, workspace_mib):
    """The float32 sum would take 128 MiB."""
    x, w = (torch.zeros(rows, 64, dtype=torch.bfloat16, requires_grad=True) for rows in (12, 2**19))
    y, options = torch.zeros(12, dtype=torch.int64), {"workspace_bytes": workspace_mib * MIB}

    def step(x, w):
        if use == "divergence":
            return tfl.linear_divergence(x, w, x, w, beta=0.5, **options)
        return tfl.linear_cross_entropy(x, w, y, reduction=use, label_smoothing=0.1, **options).sum()

    assert cost(step, x, w)[1] <= w.nbytes / MIB + workspace_mib + 32
