"""Which devices and sizes the backends leave alone."""

import pytest
import torch
import torch.nn.functional as F
from rewriting import KEEP, loss_only, tensors, used_by

import torch_fused_losses as tfl


def test_a_device_without_kernels_is_left_alone():
    (finding,) = tfl.explain(loss_only, **used_by(loss_only, tensors("meta"))).findings
    assert (finding.op, finding.reason) == (None, "our kernels do not run on this device (meta)")


@pytest.mark.gpu
def test_float64_on_a_gpu_is_left_alone():
    (finding,) = tfl.explain(loss_only, **used_by(loss_only, tensors("cuda", torch.float64))).findings
    assert (finding.op, finding.reason) == (None, "float64 has no kernels")


def log_probs(x, w, ids):
    return F.linear(x, w).float().log_softmax(-1).gather(-1, ids[..., None])


def with_z_loss(x, w, y):
    logits = F.linear(x, w).float()
    return F.cross_entropy(logits.flatten(0, 1), y.flatten()) + logits.logsumexp(-1).square().mean()


def capped(x, w, y):
    logits = 30 * torch.tanh(F.linear(x, w) / 30)
    return F.cross_entropy(logits.mT, y), logits.argmax(-1)


def classes_first(x, w, y):
    return F.cross_entropy(w @ x.mT, y)


@pytest.mark.parametrize(
    ("program", "sizes", "changes", "op"),
    [
        (loss_only, (8192, 768, 50257), {}, "linear_cross_entropy"),
        (loss_only, (4096, 768, 50257), {}, "cross_entropy"),
        (loss_only, (8192, 256, 8192), {}, None),
        (loss_only, (8192, 256, 8192), {"mode": "reduce-overhead"}, "linear_cross_entropy"),
        (loss_only, (65536, 512, 2048), {"mode": "reduce-overhead"}, "cross_entropy"),
        (loss_only, (64, 768, 50257), {"dynamic": True}, "linear_cross_entropy"),
        (loss_only, (2048, 4096, 128256), {}, "cross_entropy"),
        (loss_only, (2**18, 64, 1000), {}, None),
        (loss_only, (8192, 768, 50257), {"dtype": torch.float16}, "cross_entropy"),
        (loss_only, (16384, 768, 50257), {"dtype": torch.float16}, "linear_cross_entropy"),
        (loss_only, (5120, 1152, 50257), {"dtype": torch.float32}, "linear_cross_entropy"),
        (loss_only, (5120, 1152, 50257), {"dtype": torch.float32, "tf32": True}, "cross_entropy"),
        (loss_only, (8192, 768, 50257), {"dtype": torch.float32, "tf32": True}, "linear_cross_entropy"),
        (log_probs, (8192, 768, 50257), {}, "token_stats"),
        (log_probs, (8192, 768, 50257), {"frozen": True}, "linear_token_stats"),
        (capped, (8192, 768, 50257), {}, "cross_entropy"),
        (classes_first, (8192, 768, 50257), {}, None),
        (loss_only, (8192, 768, 50257), {"capability": 8}, "cross_entropy"),
        (loss_only, (16384, 768, 50257), {"capability": 8}, "linear_cross_entropy"),
        (loss_only, (8192, 770, 50257), {}, "cross_entropy"),
        (with_z_loss, (8192, 768, 50257), {}, None),
    ],
)
def test_a_gpu_graph_is_rewritten_only_for_a_gain(monkeypatch, allow_tf32, program, sizes, changes, op):
    # Meta tensors stand in for a GPU's, so this needs none.
    monkeypatch.setattr("torch_fused_losses.compiler._gains.against_device", lambda logits: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (changes.get("capability", 9), 0))
    if "tf32" in changes:
        allow_tf32()
    with torch.device("meta"):
        made = tensors("meta", changes.get("dtype", torch.bfloat16), (2, sizes[0] // 2), *sizes[1:])
    made["w"].requires_grad_("frozen" not in changes)
    compiled = torch.compile(program, backend=KEEP, mode=changes.get("mode"), dynamic=changes.get("dynamic"))
    (finding,) = tfl.explain(compiled, **used_by(program, made)).findings
    assert finding.op == op, finding
    assert (finding.remedy is None) == (op or "").startswith("linear")
