"""Bad input is refused at once, with a message that names the argument."""

import math
from functools import partial

import pytest
import torch
from cases import arguments, loss, stats
from expecttest import assert_expected_inline
from helpers import messages_of

import torch_fused_losses as tfl

LOGITS, IDS = torch.zeros(3, 5), torch.zeros(3, dtype=torch.int64)
HIDDEN, WEIGHT = torch.zeros(3, 4), torch.zeros(5, 4)


def messages(function, defaults, *changes):
    calls = (partial(function, **defaults | change) for change in changes)
    return messages_of(calls, (TypeError, ValueError, IndexError))


def test_cross_entropy():
    found = messages(
        tfl.cross_entropy,
        {"input": LOGITS, "target": IDS},
        {"input": [0.0]},
        {"input": LOGITS.long()},
        {"input": LOGITS[0, 0]},
        {"input": LOGITS[:, :0]},
        {"input": torch.zeros(2, 3, 5), "target": IDS.expand(2, 3)},
        {"input": LOGITS[:1].expand(3, 5), "overwrite_input": True},
        {"dim": 2},
        {"target": IDS[:2]},
        {"target": IDS.float()},
        {"target": IDS.bool()},
        {"target": IDS.to("meta")},
        {"target": IDS + 5},
        {"target": IDS - 1},
        {"target": IDS + 4, "vocab_size": 4},
    )
    assert_expected_inline(
        found,
        """\
TypeError: input must be a tensor, got list
TypeError: input has dtype torch.int64; convert it to one of float32, bfloat16, float16, float64
ValueError: input must have a class dimension, got a 0-d tensor
ValueError: there are no classes: the class dimension must not be empty
ValueError: target must have shape (2, 5) for input (2, 3, 5) with classes in dim 1, got (2, 3); pass dim=-1 if the classes come last
ValueError: overwrite_input needs an input whose elements do not share memory; this one is expanded
ValueError: dim must name one of input's 2 dimensions, got 2
ValueError: target must have shape (3,) for input (3, 5) with classes in dim 1, got (2,)
ValueError: a floating-point target holds probabilities and must have input's shape (3, 5), got (3,); for class ids pass target.long()
TypeError: target has dtype torch.bool; convert it to one of int64, int32, uint8, float32, bfloat16, float16, float64
ValueError: target is on meta and the first argument on cpu; move them to one device
IndexError: class id 5 is out of bounds: a target or index must be in [0, 5) or equal ignore_index (-100)
IndexError: class id -1 is out of bounds: a target or index must be in [0, 5) or equal ignore_index (-100)
IndexError: class id 4 is out of bounds: a target or index must be in [0, 4) or equal ignore_index (-100)""",
    )


def test_nested_tensors():
    logits, ids = (torch.nested.nested_tensor_from_jagged(each, torch.tensor([0, 1, 3])) for each in (LOGITS, IDS))
    found = messages(tfl.cross_entropy, {"input": LOGITS, "target": IDS}, {"input": logits}, {"target": ids})
    assert_expected_inline(
        found,
        """\
TypeError: input is a nested tensor; pass input.values(), which has a row for each token
TypeError: target is a nested tensor; pass target.values(), which has a row for each token""",
    )


def test_linear_cross_entropy():
    found = messages(
        tfl.linear_cross_entropy,
        {"input": HIDDEN, "linear_weight": WEIGHT, "target": IDS},
        {"input": HIDDEN[0, 0]},
        {"linear_weight": WEIGHT.T},
        {"linear_weight": WEIGHT.bfloat16()},
        {"linear_weight": WEIGHT.to("meta")},
        {"linear_bias": torch.zeros(4)},
        {"linear_bias": torch.zeros(5).double()},
        {"target": IDS[:, None]},
        {"target": IDS + 5},
        {"workspace_bytes": 0},
        {"workspace_bytes": 1e9},
        {"options": object()},
    )
    assert_expected_inline(
        found,
        """\
ValueError: input must have a hidden dimension, got a 0-d tensor
ValueError: linear_weight must have shape (classes, 4) for input (3, 4), got (4, 5); pass its transpose
TypeError: linear_weight is torch.bfloat16 and input is torch.float32; cast one, or use torch.autocast
ValueError: linear_weight is on meta and the first argument on cpu; move them to one device
ValueError: linear_bias must have shape (5,), got (4,)
TypeError: linear_bias is torch.float64 and input is torch.float32; cast one, or use torch.autocast
ValueError: target must be integer class ids of shape (3,) or floating-point probabilities of shape (3, 5), got torch.int64 of shape (3, 1)
IndexError: class id 5 is out of bounds: a target or index must be in [0, 5) or equal ignore_index (-100)
ValueError: workspace_bytes must be positive, got 0
TypeError: workspace_bytes must be an int, got float
TypeError: options sets how PyTorch's own function chunks the logits: leave it out, and set workspace_bytes""",
    )


def test_token_stats():
    pairs = IDS[:, None] + torch.arange(2)
    on_logits = messages(
        tfl.token_stats,
        {"logits": LOGITS, "index": IDS},
        {"logits": LOGITS.long()},
        {"logits": LOGITS[0, 0]},
        {"logits": LOGITS[:, :0], "index": pairs},
        {"index": None},
        {"index": IDS.float()},
        {"index": IDS[:2]},
        {"index": pairs[..., None]},
        {"index": pairs[:, :0]},
        {"index": IDS - 1},
        {"index": pairs + 4},
        {"index": pairs + 3, "vocab_size": 4},
        {"softcap": -1},
    )
    fused = messages(
        tfl.linear_token_stats,
        {"input": HIDDEN, "linear_weight": WEIGHT, "index": IDS},
        {"linear_weight": WEIGHT.T},
        {"index": pairs.T},
        {"index": pairs - 1},
        {"workspace_bytes": -1},
    )
    assert_expected_inline(
        f"{on_logits}\n{fused}",
        """\
TypeError: logits has dtype torch.int64; convert it to one of float32, bfloat16, float16, float64
ValueError: logits must have a class dimension, got a 0-d tensor
ValueError: there are no classes: the class dimension must not be empty
TypeError: index must be a tensor, got NoneType
TypeError: index has dtype torch.float32; convert it to one of int64, int32, uint8
ValueError: index must have shape (3,), or one more dimension for several ids a token, got (2,)
ValueError: index must have shape (3,), or one more dimension for several ids a token, got (3, 2, 1)
ValueError: index must hold at least one id a token, got shape (3, 0)
IndexError: class id -1 is out of bounds: a target or index must be in [0, 5) or equal ignore_index (-100)
IndexError: class id 5 is out of bounds: a target or index must be in [0, 5) or equal ignore_index (-100)
IndexError: class id 4 is out of bounds: a target or index must be in [0, 4) or equal ignore_index (-100)
ValueError: softcap must be positive, or None for no cap, got -1.0
ValueError: linear_weight must have shape (classes, 4) for input (3, 4), got (4, 5); pass its transpose
ValueError: index must have shape (3,), or one more dimension for several ids a token, got (2, 3)
IndexError: class id -1 is out of bounds: a target or index must be in [0, 5) or equal ignore_index (-100)
ValueError: workspace_bytes must be positive, got -1""",
    )


def test_options():
    found = messages(
        tfl.cross_entropy,
        {"input": LOGITS, "target": IDS},
        {"reduction": "average"},
        {"label_smoothing": 1.5},
        {"label_smoothing": math.nan},
        {"z_loss": -1},
        {"softcap": 0},
        {"softcap": torch.tensor(30.0)},
        {"vocab_size": 6},
        {"ignore_index": 1.5},
        {"ignore_index": 0, "target": LOGITS},
        {"weight": torch.ones(4)},
        {"weight": torch.ones(5, requires_grad=True)},
        {"sample_weight": torch.ones(3, 1)},
        {"normalizer": 4, "reduction": "sum"},
        {"normalizer": torch.ones(2)},
        {"logit_scale": torch.ones(5)},
        {"logit_scale": 1e39},
        {"softcap": 1e-39},
        {"temperature": 0},
        {"temperature": 1e-40},
        {"temperature": torch.ones(5)},
        {"temperature": torch.ones(3, requires_grad=True)},
        {"temperature": torch.tensor([1.0, 0.0, 1.0])},
        {"temperature": torch.tensor(-1.0)},
    )
    assert_expected_inline(
        found,
        """\
ValueError: reduction must be 'mean', 'sum' or 'none', got 'average'
ValueError: label_smoothing must be between 0 and 1, got 1.5
ValueError: label_smoothing must be finite, got nan
ValueError: z_loss must not be negative, got -1.0
ValueError: softcap must be positive, or None for no cap, got 0.0
TypeError: softcap must be a number, got Tensor
ValueError: vocab_size must be between 1 and the 5 columns of logits, got 6
TypeError: ignore_index must be an int, got float
ValueError: ignore_index needs class ids as the target; with probabilities, use sample_weight
ValueError: weight must hold one value per class, shape (5,), got (4,)
ValueError: the class weight has no gradient here: pass weight.detach(), or use sample_weight
ValueError: sample_weight must hold one value per row, shape (3,), got (3, 1)
ValueError: normalizer replaces the mean's divisor, so reduction must be 'mean', got 'sum'
ValueError: normalizer must be a number or a tensor of one element, got shape (2,)
ValueError: logit_scale must be a number or a tensor of one element, got shape (5,)
ValueError: logit_scale / temperature must fit in torch.float32, got 1e+39
ValueError: softcap / temperature is too small for float32, got 1e-39
ValueError: temperature must be positive, got 0.0
ValueError: logit_scale / temperature must fit in torch.float32, got 1e+40
ValueError: temperature must be one number, or have the tokens' shape (3,), got (5,)
ValueError: temperature gets no gradient: detach it, or learn its inverse as logit_scale
ValueError: temperature must be positive and finite at each token that is not ignored
ValueError: temperature must be positive and finite at each token that is not ignored""",
    )


def test_a_number_and_a_tensor_for_one_option():
    with pytest.raises(ValueError, match="either logit_scale or logit_scale_tensor"):
        torch.ops.fused_losses.cross_entropy(LOGITS, IDS, logit_scale=2.0, logit_scale_tensor=torch.tensor(2.0))


def test_a_compiled_call_still_checks_its_targets():
    with pytest.raises(IndexError, match="class id 5 is out of bounds"):
        torch.compile(tfl.cross_entropy, fullgraph=True)(LOGITS, IDS + 5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU trips a device assert instead")
@pytest.mark.parametrize("hidden", [None, 32])
@pytest.mark.parametrize("target", [301, -1, 2**32])
def test_kernels_built_without_asserts_give_nan_for_a_bad_target(kernel_device, monkeypatch, hidden, target):
    from triton.runtime.interpreter import InterpreterBuilder

    monkeypatch.setattr(InterpreterBuilder, "create_assert", lambda *_: None)
    made = arguments(kernel_device, hidden=hidden, reduction="none", weight=True)
    made["target"][3] = target
    assert loss(**made).isnan().nonzero().tolist() == [[3]]
    made = arguments(kernel_device, hidden=hidden, ids=(3,))
    made["index"][3] = torch.tensor([0, target, 1])
    assert stats(**made).log_prob.isnan().nonzero().tolist() == [[3, 0], [3, 1], [3, 2]]
