"""Repeating an op's allocations and launches without the Python that planned them.

That Python takes several times as long as the kernels of a small loss. Since no op's kernel path reads a tensor's data
on the host, what it does follows from its arguments' layouts alone. So one call's steps serve all calls like it.
"""

import dataclasses
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .launch import has_launch_hooks, launching_through
from .precompile import precompile_op
from .torch_internals import TorchDispatchMode, allocator_of, in_this_thread, stream_getter_of

CALLS_BEFORE_RECORDING = 2  # a shape that does not come back is not worth it
_MOST_KNOWN_CALLS = 1024
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")
_NO_TENSORS = frozenset((float, bool, str, torch.dtype))  # `isinstance` is slow to say no
_STREAM = 3  # its place among the values that Triton's launcher takes, after the grid
_bits = struct.Struct("d").pack

known_calls: dict[tuple[Any, ...], Any] = {}  # how often each was made, and then its replay

# A replay keeps each argument and each new tensor in a numbered slot, with its address beside it.
Slots = list[Any]
Addresses = list[int]
Step = Callable[[Slots, Addresses, int], None]  # the number is the stream
Maker = Callable[[Slots], Any]


class _Source(NamedTuple):
    """Where a replay finds a tensor."""

    slot: int
    offset: int  # in bytes, from the slot's address
    make: Maker


class _Address(int):
    """All that a launch needs of a descriptor's tensor."""

    data_ptr = int.__int__


def _allocate(new: Callable[[], Tensor], slots: Slots, addresses: Addresses, _: int) -> None:
    slots.append(tensor := new())
    addresses.append(tensor.data_ptr())


def _call(run: Maker, new: Sequence[int], slots: Slots, addresses: Addresses, _: int) -> None:
    results = _as_sequence(run(slots))
    for place in new:
        slots.append(results[place])
        addresses.append(results[place].data_ptr())


def _launch(
    run: Callable[..., None],
    values: list[Any],
    pointers: Sequence[tuple[int, int, int]],
    nested: Sequence[tuple[int, Callable[[Addresses], Any]]],
    _: Slots,
    addresses: Addresses,
    stream: int,
) -> None:
    values = values.copy()
    values[_STREAM] = stream
    for place, slot, offset in pointers:
        values[place] = addresses[slot] + offset
    for place, make in nested:
        values[place] = make(addresses)
    run(*values)


def _as_sequence(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def _holds_tensor(value: Any) -> bool:
    """A dataclass is a tensor descriptor."""
    if isinstance(value, tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor) or dataclasses.is_dataclass(value)


def _at_address(descriptor: Any, source: _Source, addresses: Addresses) -> Any:
    moved = object.__new__(type(descriptor))  # its fields have been checked
    vars(moved).update(vars(descriptor), base=_Address(addresses[source.slot] + source.offset))
    return moved


class _Recorder(TorchDispatchMode):
    """Notes the steps of one call, and keeps none of its tensors alive."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.last_uses: list[int] = []  # by slot
        self.sources = WeakIdKeyDictionary()
        for tensor in arguments:
            self._give_slot(tensor)

    def _give_slot(self, tensor: Tensor) -> None:
        slot = len(self.last_uses)
        self.sources[tensor] = _Source(slot, 0, lambda slots: slots[slot])
        self.last_uses.append(len(self.steps))

    def _use(self, tensor: Tensor) -> _Source:
        source = self.sources[tensor]
        self.last_uses[source.slot] = len(self.steps)
        return source

    def maker(self, value: Any) -> Maker:
        if isinstance(value, Tensor):
            return self._use(value).make
        if isinstance(value, tuple | list) and any(isinstance(each, Tensor | tuple | list) for each in value):
            parts = [self.maker(each) for each in value]
            return lambda slots: tuple([make(slots) for make in parts])
        return lambda _: value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op.overloadpacket.__name__ in _ALLOCATIONS:
            self._give_slot(result)
            allocate = partial(allocator_of(result), tuple(result.shape), result.stride(), result.dtype)
            self.steps.append(partial(_allocate, allocate))
            return result
        positional, names, named = self.maker(args), tuple(kwargs), self.maker(tuple(kwargs.values()))

        def run(slots: Slots) -> Any:
            return op(*positional(slots), **dict(zip(names, named(slots), strict=True)))

        results = enumerate(_as_sequence(result))
        new = {place: each for place, each in results if isinstance(each, Tensor) and each not in self.sources}
        base = next(iter(args), None)
        if 0 in new and isinstance(base, Tensor) and new[0].untyped_storage() is base.untyped_storage():
            # A view is no step: most are only needed as an address.
            slot, offset, _ = self.sources[base]
            for place, view in new.items():
                shift = view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize
                self.sources[view] = _Source(slot, offset + shift, partial(lambda p, s: _as_sequence(run(s))[p], place))
            return result
        for tensor in new.values():
            self._give_slot(tensor)
        self.steps.append(partial(_call, run, tuple(new)))
        return result

    def _by_address(self, value: Any) -> Callable[[Addresses], Any]:
        if isinstance(value, Tensor):
            slot, offset, _ = self._use(value)
            return lambda addresses: addresses[slot] + offset
        if isinstance(value, tuple):
            parts = [self._by_address(each) for each in value]
            return lambda addresses: tuple([make(addresses) for make in parts])
        if dataclasses.is_dataclass(value):  # a tensor descriptor
            blank = object.__new__(type(value))
            vars(blank).update(vars(value), base=None)
            return partial(_at_address, blank, self._use(vars(value)["base"]))
        return lambda _: value

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        compiled = kernel[grid](*arguments, **options)
        # What Triton's own launch passes to `run`: the grid, a stream, the code, no hooks, and the arguments.
        values = [*(*grid, 1, 1)[:3], 0, compiled.function, compiled.packed_metadata, None, None, None, *arguments]
        pointers, nested = [], []
        for place, value in enumerate(arguments, len(values) - len(arguments)):
            if isinstance(value, Tensor):  # the usual case, spared a call
                source = self._use(value)
                pointers.append((place, source.slot, source.offset))
                values[place] = None
            elif _holds_tensor(value):
                nested.append((place, self._by_address(value)))
                values[place] = None
        step = partial(_launch, compiled.run, values, pointers, nested)
        vars(step)["kernel"] = compiled  # Triton unloads the code of a kernel that nothing holds
        self.steps.append(step)


class _Noted(NamedTuple):
    """A kernel whose launches go to a recorder."""

    recorder: _Recorder
    kernel: Any

    def __getitem__(self, grid: Any) -> Any:
        return partial(self.recorder.launch, self.kernel, grid)


def _record(body: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Callable[[Slots, Addresses], Any]]:
    """The result, and what replays the call from its tensors and their addresses."""
    # One tensor may be two arguments of this call, and not of the next.
    args = [value.detach() if isinstance(value, Tensor) else value for value in args]
    recorder = _Recorder([value for value in args if isinstance(value, Tensor)])
    with in_this_thread(recorder), launching_through(partial(_Noted, recorder)):
        result = body(*args)
    make_result, current_stream = recorder.maker(result), stream_getter_of(args[0])
    steps: list[tuple[Step, list[int]]] = [(step, []) for step in recorder.steps]
    for slot, last in enumerate(recorder.last_uses):
        if last < len(steps):
            steps[last][1].append(slot)

    def replay(slots: Slots, addresses: Addresses) -> Any:
        stream = current_stream()
        for step, spent in steps:
            step(slots, addresses, stream)
            for slot in spent:
                slots[slot] = None
        return make_result(slots)

    return result, replay


def run_or_replay(body: Callable[..., Any], args: Sequence[Any]) -> Any:
    """The first argument is a tensor on the current device."""
    first, slots, addresses = args[0], [], []
    facts = [body, first.get_device(), first.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision]
    # Python takes 1, 1.0 and True for one key, and 0.0 and -0.0 too, but a kernel does not. NaN would match no key.
    for value in args:
        if value is None or (kind := type(value)) is int:
            facts.append(value)
        elif kind is Tensor or (kind not in _NO_TENSORS and isinstance(value, Tensor)):
            slots.append(value)
            addresses.append(address := value.data_ptr())
            facts.append((value.shape, value.stride(), value.dtype, address % 16))
        elif kind is float:
            facts.append(_bits(value))
        elif kind is bool:
            facts.append(b"true" if value else b"false")
        else:
            facts.append((kind, value))
    known = known_calls.get(call := tuple(facts), 0)
    # Only Triton's own launch calls the hooks. Their owner may also have it instrument kernels, which must not be kept.
    if known and has_launch_hooks():
        return body(*args)
    if type(known) is not int:
        return known(slots, addresses)
    if known == CALLS_BEFORE_RECORDING:
        result, known_calls[call] = _record(body, args)
        return result
    if known == 0:
        precompile_op(body, args)
        if len(known_calls) >= _MOST_KNOWN_CALLS:
            known_calls.clear()
    known_calls[call] = known + 1
    return body(*args)
