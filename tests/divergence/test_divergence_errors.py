"""Each error names the argument that is wrong."""

import torch
from distilling import arguments
from expecttest import assert_expected_inline
from helpers import messages_of
from ranks import fake_world

import torch_fused_losses as tfl


def errors(*changes):
    made = arguments("cpu", rows=(2, 3), width=10, hidden=4, teacher_hidden=6)
    return messages_of([lambda c=c: tfl.linear_divergence(**made | c) for c in changes], (TypeError, ValueError))


def test_options():
    found = errors(
        {"beta": 1.5},
        {"beta": -0.1},
        {"beta": torch.nan},
        {"beta": torch.tensor(0.5)},
        {"temperature": 0},
        {"temperature": torch.zeros(2, 3)},
        {"mask": torch.ones(2, 3, dtype=torch.int64)},
        {"mask": torch.ones(6, dtype=torch.bool)},
        {"mask": torch.ones(2, 3, dtype=torch.bool, device="meta")},
        {"softcap": -1.0},
        {"teacher_softcap": -1.0},
        {"teacher_logit_scale": "2"},
        {"teacher_logit_scale": torch.ones(2)},
        {"reduction": "batchmean"},
        {"reduction": "sum", "normalizer": 3},
        {"sample_weight": torch.ones(6)},
        {"workspace_bytes": 0},
    )
    assert_expected_inline(
        found,
        """\
ValueError: beta must be between 0 (forward KL) and 1 (reverse KL), got 1.5
ValueError: beta must be between 0 (forward KL) and 1 (reverse KL), got -0.1
ValueError: beta must be finite, got nan
TypeError: beta must be a number, got Tensor
ValueError: temperature must be positive, got 0.0
ValueError: temperature must be positive and finite at each token that is not ignored
TypeError: mask has dtype torch.int64; convert it to one of bool
ValueError: mask must hold one value per token, shape (2, 3), got (6,)
ValueError: mask is on meta and the first argument on cpu; move them to one device
ValueError: softcap must be positive, or None for no cap, got -1.0
ValueError: teacher_softcap must be positive, or None for no cap, got -1.0
TypeError: teacher_logit_scale must be a number, got str
ValueError: teacher_logit_scale must be a number or a tensor of one element, got shape (2,)
ValueError: reduction must be 'mean', 'sum' or 'none', got 'batchmean'
ValueError: normalizer replaces the mean's divisor, so reduction must be 'mean', got 'sum'
ValueError: sample_weight must hold one value per row, shape (2, 3), got (6,)
ValueError: workspace_bytes must be positive, got 0""",
    )


def test_the_teacher():
    found = errors(
        {"teacher_weight": torch.ones(12, 6)},
        {"teacher_weight": torch.ones(8, 6), "vocab_size": 9},
        {"teacher_weight": torch.ones(6, 10)},
        {"teacher_weight": torch.ones(10, 6).half()},
        {"teacher_weight": torch.nn.Linear(6, 10)},
        {"teacher_bias": torch.ones(6)},
        {"teacher_input": torch.ones(3, 2, 6)},
        {"teacher_input": torch.ones(2, 3, 6, device="meta")},
        {"teacher_input": None},
        {"teacher_input": torch.ones(2, 3, 6).double(), "teacher_weight": torch.ones(10, 6).double()},
    )
    assert_expected_inline(
        found,
        """\
ValueError: linear_weight has 10 rows and teacher_weight has 12: the models must share a vocabulary, and vocab_size must say where padding begins
ValueError: vocab_size is 9, but linear_weight has 10 rows and teacher_weight has 8
ValueError: teacher_weight must have shape (classes, 6) for teacher_input (2, 3, 6), got (6, 10); pass its transpose
TypeError: teacher_weight is torch.float16 and teacher_input is torch.float32; cast one, or use torch.autocast
TypeError: teacher_weight must be a tensor, got Linear
ValueError: teacher_bias must have shape (10,), got (6,)
ValueError: teacher_input must have a row for each of input's tokens, (2, 3), got shape (3, 2, 6)
ValueError: teacher_input is on meta and the first argument on cpu; move them to one device
TypeError: teacher_input must be a tensor, got NoneType
TypeError: teacher_input is torch.float64 and input is torch.float32; float64 needs both""",
    )


def test_shards_that_hold_different_classes():
    with fake_world(0, 2) as group:
        wider = {"teacher_weight": torch.ones(12, 6), "group": group, "vocab_size": 20}
        found = errors(wider, wider | {"vocab_start": 0})
    assert_expected_inline(
        found,
        """\
ValueError: linear_weight has 10 rows and teacher_weight has 12, so these shards hold different classes: split both vocabularies at the same ids
ValueError: linear_weight has 10 rows and teacher_weight has 12, so these shards hold different classes: split both vocabularies at the same ids""",
    )
