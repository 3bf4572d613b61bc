"""Replaying builtins changes nothing that Triton's interpreter computes."""

import bags
import pytest
import torch
from cases import OPTIONS, arguments, loss
from reference import results

import torch_fused_losses as tfl

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no interpreter")

CALLS = {
    "logits": lambda: (loss, arguments("cpu", torch.float16, (9,), **OPTIONS["everything"])),
    "linear": lambda: (loss, arguments("cpu", torch.bfloat16, hidden=32, ids=(3,), entropy=True)),
    "bags": lambda: (tfl.embedding_bag, bags.arguments("cpu", **bags.MODES["weighted"])),
}


@pytest.mark.parametrize("call", CALLS)
def test_results_have_the_same_bits(kernel_device, monkeypatch, call):
    function, made = CALLS[call]()
    replayed = results(function, made)
    monkeypatch.setattr("replay.enabled", False)
    torch.testing.assert_close(replayed, results(function, made), rtol=0, atol=0)
