"""The embedding bag refuses bad input, with the types of PyTorch's errors."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from bags import MODES, arguments
from expecttest import assert_expected_inline
from helpers import each_mode, messages_of, traced

import torch_fused_losses as tfl

IDS, TABLE, OFFSETS = torch.tensor([0, 1, 2, 1]), torch.zeros(3, 2), torch.tensor([0, 2])
JAGGED = torch.nested.nested_tensor_from_jagged(IDS, torch.tensor([0, 2, 4]))
KINDS = TypeError, ValueError, RuntimeError

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU trips a device assert instead")


def test_arguments():
    changes = [
        {"input": IDS.float()},
        {"input": IDS.view(2, 2)},
        {"input": IDS.view(1, 2, 2)},
        {"input": IDS[:1].expand(2**30 + 1)},
        {"input": IDS + 1},
        {"input": IDS - 1},
        {"weight": TABLE[0]},
        {"weight": TABLE.long()},
        {"weight": TABLE.to("meta")},
        {"offsets": None},
        {"offsets": OFFSETS[None]},
        {"offsets": OFFSETS.float()},
        {"offsets": OFFSETS[:0], "include_last_offset": True},
        {"offsets": OFFSETS + 1},
        {"offsets": torch.tensor([0, 3, 2])},
        {"offsets": torch.tensor([0, 5])},
        {"mode": "min"},
        {"mode": "max", "sparse": True},
        {"mode": "max", "scale_grad_by_freq": True},
        {"per_sample_weights": torch.ones(4)},
        {"per_sample_weights": torch.ones(3), "mode": "sum"},
        {"per_sample_weights": torch.ones(4).half(), "mode": "sum"},
        {"per_sample_weights": JAGGED.float(), "mode": "sum"},
        {"per_sample_weights": torch.ones(4), "mode": "sum", "input": JAGGED},
        {"padding_idx": 3},
        {"padding_idx": 1.0},
        {"max_norm": -1.0},
        {"max_norm": 1.0, "norm_type": 0},
    ]
    defaults = {"input": IDS, "weight": TABLE, "offsets": OFFSETS}
    found = messages_of((partial(tfl.embedding_bag, **defaults | change) for change in changes), KINDS)
    assert_expected_inline(
        found,
        """\
TypeError: input has dtype torch.float32; convert it to one of int64, int32
ValueError: a 2-D input has one bag a row, so offsets must be None
ValueError: input must be 1-D, with offsets, or 2-D, got shape (1, 2, 2)
ValueError: one call takes at most 1073741824 indices and as many bags: split the batch
RuntimeError: an index is not one of the table's 3 rows: got 3 at position 2
RuntimeError: an index is not one of the table's 3 rows: got -1 at position 0
ValueError: weight must be a table of shape (rows, width), got (2,)
TypeError: weight has dtype torch.int64; convert it to one of float32, bfloat16, float16, float64
ValueError: weight is on meta and the first argument on cpu; move them to one device
ValueError: a 1-D input needs offsets, which say where each bag starts
ValueError: offsets must be 1-D, got shape (1, 2)
TypeError: offsets has dtype torch.float32; convert it to one of int64, int32
ValueError: with include_last_offset, offsets must hold at least the end of the last bag
RuntimeError: offsets must start at 0, never decrease, and end within input: got 1 at position 0
RuntimeError: offsets must start at 0, never decrease, and end within input: got 2 at position 2
RuntimeError: offsets must start at 0, never decrease, and end within input: got 5 at position 1
ValueError: mode must be 'sum', 'mean' or 'max', got 'min'
ValueError: sparse gradients need mode 'sum' or 'mean', got 'max'
ValueError: scale_grad_by_freq needs mode 'sum' or 'mean', got 'max'
NotImplementedError: per_sample_weights needs mode 'sum', got 'mean'
ValueError: per_sample_weights must have input's shape (4,), got (3,)
TypeError: per_sample_weights has dtype torch.float16; convert it to one of float32
ValueError: per_sample_weights may be nested only if input is
ValueError: per_sample_weights must be nested like input, on the same offsets tensor
RuntimeError: padding_idx must name one of the table's 3 rows, got 3
TypeError: padding_idx must be an int, got float
ValueError: max_norm must not be negative and norm_type must be positive, got -1.0, 2
ValueError: max_norm must not be negative and norm_type must be positive, got 1.0, 0""",
    )


def test_backward():
    def backward(create_graph=False, **options):
        table = TABLE.clone().requires_grad_()
        torch.autograd.grad(tfl.embedding_bag(IDS, table, OFFSETS, **options).sum(), table, create_graph=create_graph)

    calls = partial(backward, create_graph=True), partial(backward, sparse=True, scale_grad_by_freq=True)
    assert_expected_inline(
        messages_of(calls, KINDS),
        """\
RuntimeError: torch_fused_losses has no second derivatives: call backward without create_graph=True, or use the unfused formula here
RuntimeError: scale_grad_by_freq does not work with sparse gradients: turn one of them off""",
    )


def test_fuse_optimizer():
    def fused(kind="sgd", lr=0.1, eps=1e-10, **options):
        return tfl.nn.EmbeddingBag(3, 2, **options).fuse_optimizer(kind, lr, eps)

    def assigned(name, value):
        module = fused("rowwise_adagrad")
        module.load_state_dict({name: value}, strict=False, assign=True)
        module(IDS, OFFSETS)

    calls = [
        lambda: fused("lion"),
        lambda: fused(lr=-1),
        lambda: fused(lr=float("nan")),
        lambda: fused(lr=torch.ones(2)),
        lambda: fused(lr=torch.ones((), device="meta")),
        lambda: fused(eps=1e-50),
        lambda: fused(device="meta"),
        lambda: assigned("weight", TABLE.to("meta")),
        lambda: assigned("adagrad_sum", torch.zeros(3).half()),
        lambda: fused(max_norm=1.0),
        lambda: fused().to("meta").to_empty(device="cpu")(IDS, OFFSETS),
        lambda: torch.nn.ModuleList([fused()]).requires_grad_()[0](IDS, OFFSETS),
    ]
    assert_expected_inline(
        messages_of(calls, KINDS),
        """\
ValueError: kind must be one of 'sgd', 'rowwise_adagrad', 'adagrad', 'adam', got 'lion'
ValueError: lr must not be negative, got -1
ValueError: lr must be finite, got nan
ValueError: lr must be a number or a 0-d tensor, got shape (2,)
ValueError: lr is on meta and the first argument on cpu; move them to one device
ValueError: eps must be positive in float32, got 1e-50
ValueError: the meta device cannot hold a learning rate: call fuse_optimizer once the table has data
RuntimeError: lr is torch.float32 on cpu, and must have 32 bits or more on the table's device: call fuse_optimizer again after casting or assigning
RuntimeError: adagrad_sum is torch.float16 on cpu, and must have 32 bits or more on the table's device: call fuse_optimizer again after casting or assigning
ValueError: fuse_optimizer does not work with max_norm: use sparse=True and an optimizer
RuntimeError: lr is torch.float32 on meta, and must have 32 bits or more on the table's device: call fuse_optimizer again after casting or assigning
RuntimeError: after fuse_optimizer the table has no gradient: call requires_grad_(False) on each table's weight""",
    )


@each_mode
def test_a_refused_call_shrinks_no_row(compiled):
    table = torch.ones(3, 2)
    with pytest.raises(RuntimeError, match="not one of the table's 3 rows"):
        traced(tfl.embedding_bag, compiled)(IDS + 1, table, OFFSETS, max_norm=0.1)
    assert table.eq(1).all()


@without_gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("name", "place", "value", "spoilt"),
    [
        ("input", 3, 11, [1]),
        ("input", 300, -1, [1]),
        ("input", 0, 2**32, [0]),
        ("offsets", 0, 1, [0]),
        ("offsets", 2, -(2**40), [1, 2]),
        ("offsets", 2, 2**40, [1, 2]),
    ],
)
def test_kernels_built_without_asserts_give_nan_for_a_bad_bag(
    kernel_device, monkeypatch, mode, name, place, value, spoilt
):
    from triton.runtime.interpreter import InterpreterBuilder

    monkeypatch.setattr(InterpreterBuilder, "create_assert", lambda *_: None)
    made = arguments(kernel_device, lengths=(2, 520 if place == 300 else 5, 3, 1), width=2, **MODES[mode])
    made[name][place] = value
    output = tfl.embedding_bag(**made)
    assert output.isnan().all(1).nonzero()[:, 0].tolist() == spoilt
    if place != 300:
        output.backward(torch.ones_like(output))
        assert made["weight"].grad.isfinite().all()


SCRIPT = """
import torch, torch_fused_losses as tfl
ids, offsets, table = torch.arange(4).cuda(), torch.tensor([0, 2]).cuda(), torch.zeros(4, 4).cuda()
print({call}.sum().item())
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("tfl.embedding_bag(ids + 1, table, offsets)", "an index is not a row of the table"),
        ("torch.compile(tfl.embedding_bag)(ids - 1, table, offsets)", "an index is not a row of the table"),
        ("tfl.embedding_bag(ids, table, torch.tensor([0, 3, 2]).cuda())", "offsets must start at 0, never decrease"),
        ("tfl.embedding_bag(ids + 1, table.double(), offsets)", "an index is not one of the table's 4 rows"),
    ],
)
def test_bad_data_trips_a_device_assert(call, message):
    finished = subprocess.run([sys.executable, "-c", SCRIPT.format(call=call)], capture_output=True, text=True)
    assert finished.returncode != 0
    assert message in finished.stdout + finished.stderr
