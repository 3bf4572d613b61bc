"""Which buffers a call allocates. The benchmark measures the peaks at full size."""

import pytest
import torch
from cases import arguments, loss
from reference import results

pytestmark = pytest.mark.gpu

TOKENS, CLASSES, HIDDEN = 4096, 32768, 1024
WEIGHT_BYTES, INPUT_BYTES = 2 * CLASSES * HIDDEN, 2 * TOKENS * HIDDEN


def head(tokens=TOKENS, **options):
    return arguments("cuda", torch.bfloat16, (tokens,), CLASSES, HIDDEN, **options)


def peak_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("options", [{}, {"ids": (4,), "entropy": True, "argmax": True}], ids=",".join)
def test_no_gradients_and_no_logits_without_autograd(mode, options):
    made = head(**options)
    expected = loss(**made).detach()
    with mode():
        torch.testing.assert_close(loss(**made), expected)
        assert peak_bytes(lambda: loss(**made)) < WEIGHT_BYTES / 2


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"ids": (), "entropy": True}], ids=",".join)
def test_a_frozen_weight_has_no_gradient_buffer(options):
    made = head(256, **options)
    made["linear_weight"].requires_grad_(False)
    assert peak_bytes(lambda: results(loss, made)) < WEIGHT_BYTES


@pytest.mark.parametrize("tokens", [1024, TOKENS, 8 * TOKENS])
@pytest.mark.parametrize("options", [{}, {"ids": (4,), "entropy": True}], ids=",".join)
def test_a_small_workspace_bounds_the_peak(tokens, options):
    made, input_bytes = head(tokens, workspace_bytes=2**25, **options), 2 * tokens * HIDDEN
    assert peak_bytes(lambda: results(loss, made)) <= WEIGHT_BYTES + input_bytes + 2**25 + 3 * input_bytes


@pytest.mark.parametrize("workspace_mib", [32, 300, 540], ids=["recomputed", "saved", "saved with their gradient"])
@pytest.mark.parametrize("where", ["cuda"])
def test_the_workspace_bounds_the_peak_of_a_shard(one_rank, workspace_mib):
    made = head(workspace_bytes=workspace_mib * 2**20, group=one_rank)
    assert peak_bytes(lambda: results(loss, made)) <= WEIGHT_BYTES + workspace_mib * 2**20 + 6 * INPUT_BYTES
