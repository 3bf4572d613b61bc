"""`compat.deepspeed`, against its contract written out element by element."""

import inspect
import pickle
from types import SimpleNamespace

import pytest
import torch
from helpers import each_mode, traced
from reference import assert_as_accurate
from score_cases import deepspeed_call as call

from torch_fused_losses.compat import deepspeed

FUNCTIONS = {
    torch.float16: deepspeed.softmax_fp16,
    torch.bfloat16: deepspeed.softmax_bf16,
    torch.float32: deepspeed.softmax_fp32,
}


def expected(made):
    scores, mask, alibi = made["attn_scores"], made["attn_mask"], made["alibi"]
    batch, heads, queries, keys = scores.shape
    b, h, q, k = torch.meshgrid(*(torch.arange(size, device=scores.device) for size in scores.shape), indexing="ij")
    z = scores.double() * made["layer_scale"]
    if alibi is not None and alibi.dim() > 1:
        z = z + alibi[b * heads * made["mp_size"] + made["head_offset"] + h, 0, k]
    if mask is not None and mask.dim() > 1:
        z = z + mask.reshape(batch, -1, keys).expand(batch, queries, keys)[b, q, k]
    if made["triangular"]:
        z = z.where(k <= q, -torch.inf)
    if made["local_attention"]:
        z = z.where(k > q + keys - queries - made["window_size"], -torch.inf)
    return z.softmax(-1).nan_to_num(0)


def check(made, function=None):
    scores, exact = made["attn_scores"], expected(made)
    found = (function or FUNCTIONS[scores.dtype])(**made)
    assert_as_accurate("probabilities", found, exact.to(scores.dtype), exact, scores.dtype)
    assert torch.equal(found == 0, exact.to(scores.dtype) == 0)
    return found


def test_signatures():
    names = list(call(None))
    assert all(list(inspect.signature(function).parameters) == names for function in FUNCTIONS.values())
    assert list(inspect.signature(deepspeed.SoftmaxOp.forward).parameters) == ["self", *names[:10]]


@pytest.mark.parametrize(
    ("dtype", "mask"),
    [(torch.float16, (2, 70)), (torch.bfloat16, (2, 1, 1, 70)), (torch.float32, (2, 1, 5, 70))],
    ids=str,
)
def test_masks_and_this_ranks_alibi(device, dtype, mask):
    scores, mask, alibi = (torch.randn(shape, device=device).to(dtype) for shape in ((2, 3, 5, 70), mask, (18, 1, 70)))
    assert check(call(scores, attn_mask=mask, alibi=alibi, layer_scale=0.3, head_offset=3, mp_size=3)) is scores


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (1, 9), (7, 9), (2, 9), (9, 5)])
@pytest.mark.parametrize(("triangular", "local"), [(True, False), (False, True), (True, True)])
def test_triangles_and_windows(device, triangular, local, queries, keys):
    scores = torch.randn(1, 2, queries, keys, device=device)
    check(call(scores, attn_mask=None, alibi=None, triangular=triangular, local_attention=local, window_size=4))


def test_a_window_keeps_all_its_keys(where):
    made = call(torch.zeros(1, 1, 512, 512, device=where), triangular=True, local_attention=True, window_size=256)
    assert check(made)[0, 0, [100, 300, 511]].count_nonzero(1).tolist() == [101, 256, 256]


@pytest.mark.parametrize("keys", [4096, 8193, 40001])
def test_any_number_of_keys(kernel_device, keys):
    check(call(torch.randn(1, 2, 1, keys, device=kernel_device).bfloat16()))


def test_a_fully_masked_row_gives_zeros(device):
    mask = torch.tensor([[-torch.inf] * 3, [0, 0, -torch.inf]], device=device)
    found = check(call(torch.zeros(2, 1, 1, 3, device=device), attn_mask=mask))
    assert found.flatten().tolist() == [0, 0, 0, 0.5, 0.5, 0]


@each_mode
def test_only_contiguous_scores_are_overwritten(where, compiled):
    function = traced(deepspeed.softmax_fp32, compiled)
    scores = torch.randn(1, 2, 9, 9, device=where)
    before = scores.clone()
    check(call(scores.mT, triangular=True), function)
    assert torch.equal(scores, before)
    assert check(call(scores, triangular=True), function) is scores


@pytest.mark.gpu
def test_compiled_between_two_products():
    def attend(query, keys, mask):
        made = call(query @ keys.mT, attn_mask=mask, triangular=True, local_attention=True, window_size=20)
        return deepspeed.softmax_fp32(**made) @ keys

    made = [torch.randn(shape, device="cuda") for shape in ((2, 3, 70, 8), (2, 3, 70, 8), (2, 70))]
    torch.testing.assert_close(torch.compile(attend, fullgraph=True)(*made), attend(*made))


def test_scores_that_need_a_gradient_get_the_right_one(device):
    leaf, upstream = torch.randn(1, 1, 4, 4, device=device, requires_grad=True), torch.randn(1, 1, 4, 4, device=device)
    outputs = expected(call(leaf, triangular=True)).float(), deepspeed.softmax_fp32(**call(leaf * 1, triangular=True))
    torch.testing.assert_close(*(torch.autograd.grad(output, leaf, upstream) for output in outputs))


@pytest.mark.parametrize("dtype", [*FUNCTIONS, torch.int8], ids=str)
def test_the_op_reads_its_config(dtype):
    op = pickle.loads(pickle.dumps(deepspeed.SoftmaxOp(SimpleNamespace(dtype=dtype, mp_size=2))))
    scores = torch.randn(2, 2, 3, 5).to(dtype if dtype.is_floating_point else torch.float16)
    check(call(scores, alibi=torch.randn(8, 1, 5), head_offset=2, mp_size=2), lambda mp_size, **made: op(**made))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_fallback_has_the_kernels_semantics_and_leaves_the_scores(device, dtype):
    op = deepspeed.SoftmaxOp(SimpleNamespace(dtype=torch.float16, mp_size=2))
    scores, mask, alibi = (torch.randn(shape, device=device).to(dtype) for shape in ((2, 2, 7, 7), (2, 7), (8, 1, 7)))
    before, band = scores.clone(), dict(triangular=True, local_attention=True, window_size=3)
    made = call(scores, attn_mask=mask, alibi=alibi, head_offset=2, mp_size=2, layer_scale=0.5, **band)
    assert list(inspect.signature(op.softmax_fallback).parameters) == list(made)
    check(made, op.softmax_fallback)
    assert torch.equal(scores, before)


def test_the_op_has_upstreams_attributes(where):
    op = deepspeed.SoftmaxOp(SimpleNamespace(dtype=torch.float16, mp_size=2, heads=12))
    assert op.num_attention_heads_per_partition == 6 and op.inference_module.softmax_fp16 is op.softmax_func
    op.softmax_func = op.softmax_fallback
    made = call(torch.randn(1, 6, 3, 5, device=where), triangular=True, mp_size=2)
    check(made, traced(lambda mp_size, **made: op(**made), compiled=True))
