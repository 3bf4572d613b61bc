"""Compares what Triton's launcher gets from a replay with what it gets from Triton's own launch, without a GPU.

Usage: python tests/support/launches.py. Prints one JSON object. Triton's binder, caches and compiled kernels are the
real ones; only the driver, the launcher and the machine code are stand-ins.
"""

import copy
import dataclasses
import gc
import itertools
import json
from types import SimpleNamespace
from unittest import mock

import bags
import many_tables
import torch
import triton
from absent_gpu import AbsentDriver, pretend, stopping_at_allocation
from cases import arguments, loss
from triton.runtime.jit import JITFunction

import torch_fused_losses as tfl
from torch_fused_losses._ops.softmax.kernels.scores import softmax_rows
from torch_fused_losses._runtime import launch_cache, runner
from torch_fused_losses._runtime.launcher import Address

HEADER = "x", "y", "z", "stream", "function", "packed metadata"  # then three places for hooks, and the arguments
_tensors = []  # a call's arguments, and then those that it makes, in their order


class Driver(AbsentDriver):
    """Gives each kernel a handle of its own, and notes each launch."""

    stream, launches, handles, unloaded = 0, [], itertools.count(1), []
    scramble = tuple
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 2**20},
        load_binary=lambda *_: (handle := next(Driver.handles), 1000 + handle, 0, 0, 1024),
        unload_module=unloaded.append,
    )

    def get_current_stream(self, device):
        return Driver.stream

    def launcher_cls(self, source, metadata):
        def launch(*values):
            facts, enter, leave = values[6:9]
            if enter is None and leave is None:  # only a replay passes no chains of hooks
                values = Driver.scramble(values)
            for hook in filter(None, (enter, leave)):
                hook(facts)
            names = *HEADER, *source.fn.arg_names
            given = zip(names, values[:6] + values[9:], strict=True)
            kinds = dict.fromkeys(HEADER, "") | source.signature
            Driver.launches.append({"kernel": metadata.name} | {n: _as_read(v, kinds[n]) for n, v in given})

        return launch


def _name(pointer):
    """By the tensor that it points into, since two calls have the same tensors at different addresses."""
    for number, tensor in enumerate(_tensors):
        storage = tensor.untyped_storage()
        if 0 <= pointer.address - storage.data_ptr() < storage.nbytes():
            return f"tensor {number} + {pointer.address - tensor.data_ptr()}"
    assert not pointer.address, "a pointer to no tensor of this call"
    return "null"


def _as_read(value, kind):
    """An argument as the launcher reads it. It takes a pointer as a tensor or as a number."""
    if isinstance(kind, tuple):
        return [_as_read(*each) for each in zip(value, kind, strict=True)]
    if kind.startswith("*"):
        return _Pointer(value if isinstance(value, int) else value.data_ptr())
    if kind.startswith("tensordesc"):
        fields = {field.name: repr(getattr(value, field.name)) for field in dataclasses.fields(value)[1:]}
        return {"descriptor": type(value).__name__, "base": _Pointer(value.base.data_ptr()), **fields}
    return repr(value)


@dataclasses.dataclass
class _Pointer:
    address: int


def _moved(value):
    """A copy at another address, with the same strides and alignment."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.new_empty(0).set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())


class _Keeping(torch.utils._python_dispatch.TorchDispatchMode):
    """Keeps every new tensor, so that no address is used twice."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.keep(op(*args, **kwargs or {}))

    @staticmethod
    def keep(result):
        known = {tensor.untyped_storage().data_ptr() for tensor in _tensors}
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage().data_ptr() not in known | {0}:
                _tensors.append(tensor)
        return result


def _launches(start, args):
    """What the launcher gets from a call on new memory."""
    args = [*map(_moved, args)]
    _tensors[:] = [value for value in args if isinstance(value, torch.Tensor)]
    Driver.launches.clear()
    with _Keeping():
        start(args)
    return json.loads(json.dumps(Driver.launches, default=_name))


def _not_by_triton(*_, **__):
    raise AssertionError("a replay went through Triton's own launch")


def differences(body, args, any_length=()):
    """Each kernel's launches, and the places in which a replay's differ, on another stream and for other lengths."""
    launch_cache.known_calls.clear()
    for _ in range(launch_cache.CALLS_BEFORE_RECORDING + 1):
        launch_cache.run_or_replay(body, args, any_length)
    Driver.stream += 7
    args = [value[:-7] if position in any_length else value for position, value in enumerate(args)]
    normal = _launches(lambda args: body(*args), args)
    with mock.patch.object(JITFunction, "run", _not_by_triton):
        replayed = _launches(lambda args: launch_cache.run_or_replay(body, args, any_length), args)
    pairs = zip(normal, replayed, strict=True)
    return normal, sorted({name for ours, theirs in pairs for name in ours if ours[name] != theirs[name]})


def op_calls(function):
    """What each op that a step runs gives to `run_or_replay`."""
    calls = []

    def note(body, args, any_length):
        detached = [value.detach() if isinstance(value, torch.Tensor) else value for value in args]
        calls.append((body, detached, any_length))
        return body(*args)

    with mock.patch.object(runner, "run_or_replay", note):
        output = function()
        output.backward(torch.ones_like(output))
    return calls


def _head(hidden, **options):
    return loss(**arguments("cpu", torch.bfloat16, (260,), 600, hidden, bias=True, **options))


def _collection():
    module = many_tables.collection("cpu").fuse_optimizer("adam", 0.1)
    return module(**many_tables.batch(module, lengths=[[3, 9]] * 4, weighted=True))


STEPS = {
    "logits": lambda: loss(**arguments("cpu", torch.bfloat16, softcap=3.0, logit_scale="learned")),
    "descriptors": lambda: _head(32),
    "tuples, in chunks": lambda: _head(7, workspace_bytes=1),
    "bags": lambda: tfl.embedding_bag(**bags.arguments("cpu", lengths=(20, 28), **bags.MODES["weighted"])),
    "collection": _collection,
    "softmax": lambda: tfl.softmax(torch.zeros(2, 20001, requires_grad=True)),
}


def _scrambled(place, change):
    """Makes a replay pass `change(value)` at this place."""

    def scramble(values):
        return *values[:place], change(values[place]), *values[place + 1 :]

    return mock.patch.object(Driver, "scramble", scramble)


def _shifted(value):
    """The same kind of argument, a little further on."""
    if isinstance(value, tuple):
        return _shifted(value[0]), *value[1:]
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)  # a replay passes the same one again
        vars(value)["base"] = Address(_shifted(value.base))
        return value
    return value if value is None else value + 2


SCRAMBLES = {
    "grid": (1, _shifted),
    "stream": (3, lambda stream: stream - 7),  # that of the recording
    "function": (4, _shifted),
    "packed metadata": (5, lambda packed: packed[::-1]),
    "first argument": (9, _shifted),
    "second argument": (10, _shifted),
}


def hooked_launches(body, args):
    """The kernels that a hook hears of, in a call that has a recording and in calls that have none yet."""
    settings, heard = triton.knobs.runtime, {}

    def listen(name, calls=1):
        names.clear()
        for _ in range(calls):
            launch_cache.run_or_replay(body, args)
        heard[name] = [*names]

    def hook(facts):
        names.append(facts.get()["name"])

    names = []
    differences(body, args)
    for name in ("launch_enter_hook", "launch_exit_hook"):
        getattr(settings, name).add(hook)
        listen(name)
        getattr(settings, name).remove(hook)
    with mock.patch.object(settings, "launch_enter_hook", hook):
        listen("assigned")
        launch_cache.known_calls.clear()
        listen("from the first call", calls=5)
        heard["recorded meanwhile"] = any(map(callable, launch_cache.known_calls.values()))
    return heard


def unloaded_from_under_a_replay(body, args):
    """The handles that Triton unloads when its own caches are emptied."""
    differences(body, args)
    softmax_rows.device_caches.clear()
    gc.collect()
    return [*Driver.unloaded]


def report():
    calls = {name: op_calls(step) for name, step in STEPS.items()}
    found = {"launches": [], "differences": {}, "scrambled": {}}
    for name, ops in calls.items():
        results = [differences(*call) for call in ops]
        found["launches"] += [launch for launches, _ in results for launch in launches]
        found["differences"][name] = [place for _, places in results for place in places]
    for name, scramble in SCRAMBLES.items():
        with _scrambled(*scramble):
            found["scrambled"][name] = differences(*calls["tuples, in chunks"][0])[1]
    found["hooks"] = hooked_launches(*calls["softmax"][0][:2])
    found["unloaded"] = unloaded_from_under_a_replay(*calls["softmax"][0][:2])
    return found


if __name__ == "__main__":
    pretend(Driver(90))
    launch_cache.precompile_op = lambda *_: None  # it would only compile more
    launch_cache.stream_getter_of = lambda tensor: lambda: Driver.stream
    allocator_of = launch_cache.allocator_of
    launch_cache.allocator_of = lambda like: lambda *layout: _Keeping.keep(allocator_of(like)(*layout).zero_())
    with stopping_at_allocation():
        print(json.dumps(report()))
