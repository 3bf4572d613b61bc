"""An op's repeated calls, which replay its recorded steps."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import bags
import numpy as np
import pytest
import torch
from cases import EVERY_SCHEDULE, OPTIONS, arguments, loss
from formulas import learned
from helpers import any_alive
from reference import results
from score_cases import embeddings
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves

import torch_fused_losses as tfl
from torch_fused_losses._ops.linear.finishing_ops import rescale
from torch_fused_losses._ops.linear.spec import RescaleArgs
from torch_fused_losses._runtime import launch_cache
from torch_fused_losses._runtime.launch import launch
from torch_fused_losses._runtime.lengths import length_of, new_rows

REPLAY = launch_cache.CALLS_BEFORE_RECORDING + 2  # the first call that is one
WIDENED_BY_AUTOCAST = {"sum"}  # to float32, so they must get no narrower floats


def _sampled(device):
    return embeddings(device, rows=9, negatives=20, width=16) | {
        f"{name}_ids": torch.randint(9, (n,), device=device) for name, n in [("positive", 9), ("negative", 20)]
    }


# Each is a function, and what draws its arguments.
CALLS = {
    **{name: (loss, partial(arguments, dtype=torch.bfloat16, **options)) for name, options in EVERY_SCHEDULE.items()},
    "every option": (loss, partial(arguments, hidden=7, **OPTIONS["everything"])),
    "chunks": (loss, partial(arguments, dtype=torch.float16, rows=(260,), hidden=16, workspace_bytes=1)),
    "bags": (tfl.embedding_bag, partial(bags.arguments, mode="sum", weighted=True, scale_grad_by_freq=True)),
    "softmax": (partial(tfl.softmax, causal=True), lambda device: {"input": learned(2, 5, 9, device=device)}),
    "hinge": (
        partial(tfl.ranking_loss, margin=0.1),
        lambda device: {"pos_scores": learned(5, device=device), "neg_scores": learned(5, 9, device=device)},
    ),
    "sampled": (tfl.sampled_softmax_loss, _sampled),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_on_new_data_gives_the_bits_of_a_first_call(kernel_device, name):
    function, draw = CALLS[name]
    batches = [draw(kernel_device) for _ in range(REPLAY)]
    first = results(function, batches[-1])
    launch_cache.known_calls.clear()
    found = [results(function, batch) for batch in batches]
    assert launch_cache.known_calls and all(map(callable, launch_cache.known_calls.values()))
    torch.testing.assert_close(found[-1], first, rtol=0, atol=0)


def _stepped(input, weight, offsets):
    module = tfl.nn.EmbeddingBag.from_pretrained(weight.detach().clone()).fuse_optimizer("rowwise_adagrad", 0.1)
    module(input, offsets).sum().backward()
    return {"weight": module.weight, "state": module.adagrad_sum}


def _looked_up(weight, **made):
    return results(tfl.embedding_bag, made | {"weight": weight.detach().clone().requires_grad_()})


BAGS = {
    **{name: (_looked_up, options) for name, options in bags.MODES.items()},
    "by frequency": (_looked_up, {"scale_grad_by_freq": True}),
    "sparse": (_looked_up, {"sparse": True, **bags.MODES["weighted"]}),
    "max_norm": (_looked_up, {"max_norm": 1.0}),
    "optimizer": (_stepped, {}),
}


@pytest.mark.parametrize("name", BAGS)
def test_one_recording_serves_other_counts_of_ids(kernel_device, monkeypatch, name):
    """The later count needs more pieces and slices than the recorded one."""
    function, options = BAGS[name]
    draw = partial(bags.arguments, kernel_device, width=4, **options)
    recorded, later = (draw(lengths=(5, count - 5)) for count in (513, 800))
    expected = function(**later)
    launch_cache.known_calls.clear()
    monkeypatch.setattr(launch_cache, "CALLS_BEFORE_RECORDING", 0)
    function(**recorded)
    monkeypatch.setattr("torch_fused_losses._runtime.launch._start", None)  # so that only a replay can launch
    torch.testing.assert_close(function(**later), expected, rtol=0, atol=0)


def test_a_replay_gives_up_where_a_length_would_choose_other_steps(kernel_device):
    def body(vector):
        planned.append(len(vector))
        return new_rows(vector, 2 * length_of(vector) + 1 if length_of(vector) < 7 else 0)

    planned, lengths = [], [5] * REPLAY + [6, 7, 8, 6]
    found = [len(launch_cache.run_or_replay(body, [torch.ones(n, device=kernel_device)], (0,))) for n in lengths]
    assert found[REPLAY:] == [13, 0, 0, 13]
    assert [length for length in planned if length != 5] == [7, 8]


def test_a_use_of_a_length_that_no_replay_could_repeat_is_an_error(kernel_device):
    with pytest.raises(TypeError):
        launch_cache._record(lambda vector: range(length_of(vector)), [torch.ones(3, device=kernel_device)], (0,))


def test_another_layout_is_another_recording(kernel_device):
    memory = torch.randn(2 * 4 * 16 + 1, device=kernel_device)
    views = (
        memory[:64].view(4, 16),
        memory[1:65].view(4, 16),
        memory[:64].view(16, 4).T,
        memory[:-1].view(4, 32)[:, ::2],
    )
    for view in views * REPLAY:
        torch.testing.assert_close(tfl.softmax(view), view.softmax(-1))
    assert len(launch_cache.known_calls) == len(views)


@pytest.mark.parametrize(("first", "second"), [(1, 1.0), (1, True), (0, False), (0.0, -0.0), (0.5, np.float32(0.5))])
def test_equal_numbers_that_a_kernel_tells_apart_do_not_share_a_replay(kernel_device, first, second):
    def body(tensor, number):
        return repr(number)

    tensor = torch.ones(1, device=kernel_device)
    for number in [first] * REPLAY + [second] * REPLAY:
        assert launch_cache.run_or_replay(body, [tensor, number]) == repr(number)


def test_calls_with_nan_are_alike(kernel_device):
    for _ in range(REPLAY):
        launch_cache.run_or_replay(torch.Tensor.fill_, [torch.ones(1, device=kernel_device), float("nan")])
    assert [*map(callable, launch_cache.known_calls.values())] == [True]


def test_a_change_of_float32_precision_is_another_recording(kernel_device, allow_tf32):
    made = arguments(kernel_device, hidden=32)
    with torch.no_grad():
        exact = [loss(**made) for _ in range(REPLAY)][-1]
        allow_tf32()
        rounded = loss(**made)
        launch_cache.known_calls.clear()
        assert rounded == loss(**made) != exact


@pytest.mark.parametrize("name", CALLS)
def test_no_step_depends_on_autocast_or_the_default_dtype(kernel_device, monkeypatch, name):
    """Neither is part of what makes calls alike. A step that changed its dtype would give a kernel the wrong memory."""

    def check(recorder, op, types, args=(), kwargs=None):
        tensors = [value for value in tree_leaves(args) if isinstance(value, torch.Tensor)]
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA):
            assert op.overloadpacket.__name__ in WIDENED_BY_AUTOCAST, op
            assert all(tensor.itemsize != 2 for tensor in tensors if tensor.is_floating_point()), op
        result = dispatch(recorder, op, types, args, kwargs)
        dtypes.update(value.dtype for value in tree_leaves(result) if isinstance(value, torch.Tensor))
        return result

    function, draw = CALLS[name]
    made, dispatch, dtypes = draw(kernel_device), launch_cache._Recorder.__torch_dispatch__, set()
    monkeypatch.setattr(launch_cache._Recorder, "__torch_dispatch__", check)
    monkeypatch.setattr(launch_cache, "CALLS_BEFORE_RECORDING", 0)
    torch.set_default_dtype(torch.float64)
    try:
        results(function, made)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.float32 in dtypes and torch.float64 not in dtypes


def test_threads_share_a_replay(kernel_device):
    """Each has tensors of its own, and waits in the middle of the replay for the others."""

    def body(tensor):
        doubled = tensor * 2
        launch(Meeting(), (1,))
        return doubled + tensor

    class Meeting:
        arg_names, function, packed_metadata = (), None, None

        def warmup(self, grid):
            pass

        def __getitem__(self, grid):
            return lambda: self

        def run(self, *_):
            barrier.wait(60)

    barrier, inputs = threading.Barrier(3), torch.arange(12.0, device=kernel_device).view(3, 4)
    for _ in range(REPLAY - 1):
        launch_cache.run_or_replay(body, [inputs[0]])
    with ThreadPoolExecutor(3) as pool:
        found = [*pool.map(lambda row: launch_cache.run_or_replay(body, [row]), inputs)]
    assert torch.equal(torch.stack(found), 3 * inputs)


def test_arguments_that_were_one_tensor_may_differ_later(kernel_device):
    gradient, two, eight = (torch.tensor(value, device=kernel_device) for value in ([1.0, 3.0], 2.0, 8.0))
    for _ in range(REPLAY):
        rescale(RescaleArgs(gradient, two, two, torch.float32))
    assert rescale(RescaleArgs(gradient, eight, two, torch.float32)).tolist() == [4, 12]


def test_a_recording_keeps_no_tensor(kernel_device):
    made = arguments(kernel_device, torch.bfloat16, hidden=32)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in made.values()]
    for _ in range(REPLAY):
        storages += [weakref.ref(tensor.untyped_storage()) for tensor in results(loss, made).values()]
    del made
    assert not any_alive(storages)


def test_a_recording_made_in_inference_mode_serves_training(kernel_device):
    made = arguments(kernel_device, sample_weight=True)
    made["target"] = made["target"].repeat_interleave(2)[::2]  # so that the op copies it
    expected = results(loss, made)
    with torch.inference_mode():
        for _ in range(REPLAY):
            loss(**made)
    torch.testing.assert_close(results(loss, made), expected, rtol=0, atol=0)


def test_calls_that_never_come_back_are_forgotten(kernel_device, monkeypatch):
    monkeypatch.setattr(launch_cache, "_MOST_KNOWN_CALLS", 4)
    for rows in range(1, 11):
        tfl.softmax(torch.zeros(rows, 8, device=kernel_device))
    assert list(launch_cache.known_calls.values()) == [1, 1]


def test_recording_is_no_concern_of_other_threads(kernel_device):
    seen = []
    launch_cache._record(lambda tensor: seen.append(is_in_torch_dispatch_mode()), [torch.ones(1, device=kernel_device)])
    assert seen == [False]


@pytest.mark.gpu
def test_a_replay_runs_on_the_current_stream():
    scores = torch.zeros(4, 8, device="cuda")
    for _ in range(REPLAY):
        tfl.softmax(scores)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        scores[:, 1:].fill_(-torch.inf)
        assert tfl.softmax(scores)[:, 0].tolist() == [1] * 4
