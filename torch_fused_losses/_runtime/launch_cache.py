"""Repeating an op's allocations and launches without the Python that planned them.

That Python takes several times as long as the kernels of a small loss. Since no op's kernel path reads a tensor's data
on the host, what it does follows from its arguments' layouts alone. So one call's steps serve all calls like it.
They are written out as a function, in which the constants are the allocator, Triton's launchers and the like::

    def replay(args):
        (argument0, argument1) = args
        stream = constant0()
        tensor0 = constant1((128, 256), (256, 1), constant2)
        constant3(128, 1, 1, stream, ..., argument0.data_ptr(), tensor0.data_ptr(), 256)
        return tensor0
"""

import dataclasses
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import NoneType
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .launch import has_launch_hooks, launching_through
from .launcher import descriptor_by_address, launcher_of
from .lengths import Arithmetic, Length, noting, value_of
from .precompile import precompile_op
from .source import Source, as_tuple
from .torch_internals import TorchDispatchMode, allocator_of, float32_precision, in_this_thread, stream_getter_of

CALLS_BEFORE_RECORDING = 2  # a shape that does not come back is not worth it
_MOST_KNOWN_CALLS = 1024
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")

known_calls: dict[tuple[Any, ...], Any] = {}  # how often each was made, and then its replay


class _Place(NamedTuple):
    """Where a replay finds a tensor."""

    owner: str  # the variable of the argument or the new tensor whose memory it has
    offset: int  # in bytes, from the owner's address
    expression: str


def _holds_tensor(value: Any) -> bool:
    """A dataclass is a tensor descriptor."""
    if isinstance(value, tuple | list):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor) or dataclasses.is_dataclass(value)


class _Recorder(TorchDispatchMode):
    """Writes each step of one call as a line of its replay, and keeps none of its tensors alive."""

    def __init__(self, body: Callable[..., Any], args: Sequence[Any], any_length: Sequence[int]) -> None:
        super().__init__()
        self._source, self._steps = Source(), list[str]()
        self._places = WeakIdKeyDictionary()
        self._last_uses: dict[str, int] = {}  # the step, by owner
        self._addressed: set[str] = set()  # the owners whose address has a variable
        self._arguments = [f"argument{position}" for position in range(len(args))]
        self._current_stream = self._source.name(stream_getter_of(args[0]))
        self.arithmetic = Arithmetic(give_up=f"return {self._source.name(body)}(*args)")
        for position, (name, value) in enumerate(zip(self._arguments, args, strict=True)):
            if isinstance(value, Tensor):
                self._places[value] = _Place(name, 0, name)
                if position in any_length:
                    self.arithmetic.lengths[value] = self.arithmetic.assign(f"{name}.shape[0]", value.shape[0])

    def _new_variable(self, tensor: Tensor) -> str:
        name = f"tensor{len(self._last_uses)}"
        self._places[tensor], self._last_uses[name] = _Place(name, 0, name), len(self._steps)
        return name

    def _use(self, tensor: Tensor) -> _Place:
        place = self._places[tensor]
        self._last_uses[place.owner] = len(self._steps)
        return place

    def _for_pytorch(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._use(value).expression
        return as_tuple([*map(self._for_pytorch, value)]) if _holds_tensor(value) else self._source.name(value)

    def _for_triton(self, value: Any, expand: Callable[[Any], list[Any]] | None = None) -> str:
        """Its launcher takes a tensor fastest as a bare address."""
        if isinstance(value, Tensor):
            owner, offset, _ = self._use(value)
            address = f"{owner}_at" if owner in self._addressed else f"({owner}_at := {owner}.data_ptr())"
            self._addressed.add(owner)
            return f"{address} + {offset}" if offset else address
        if dataclasses.is_dataclass(value):  # a tensor descriptor
            by_address = self._source.name(descriptor_by_address(value, expand))
            return f"*{by_address}({self._for_triton(vars(value)['base'])})"
        if _holds_tensor(value):
            return as_tuple([*map(self._for_triton, value)])
        return str(value) if type(value) is Length else self._source.name(value)

    def _note_allocation(self, tensor: Tensor) -> None:
        name, shape = self._source.name, [*map(str, tensor.shape)]
        if (rows := self.arithmetic.rows_to_allocate) is not None:
            shape[0] = str(rows)
        layout = f"{as_tuple(shape)}, {tensor.stride()}, {name(tensor.dtype)}"
        self._steps.append(f"{self._new_variable(tensor)} = {name(allocator_of(tensor))}({layout})")

    def _note_call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        named = [f"{name}={self._for_pytorch(value)}" for name, value in kwargs.items()]
        call = f"{self._source.name(op)}{as_tuple([*map(self._for_pytorch, args), *named])}"
        is_sequence = isinstance(result, tuple | list)
        results = {f"[{index}]": each for index, each in enumerate(result)} if is_sequence else {"": result}
        new = {index: each for index, each in results.items() if isinstance(each, Tensor) and each not in self._places}
        base, first = next(iter(args), None), next(iter(new.values()), None)
        if first is None:
            self._steps.append(call)
        elif isinstance(base, Tensor) and first.untyped_storage() is base.untyped_storage():
            # A view is no step: most are only needed as an address.
            owner, offset, _ = self._places[base]
            for index, view in new.items():
                shift = view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize
                self._places[view] = _Place(owner, offset + shift, call + index)
        else:
            assignments = [f"{self._new_variable(tensor)} = result{index}" for index, tensor in new.items()]
            self._steps.append("; ".join([f"result = {call}", *assignments, "del result"]))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ in _ALLOCATIONS:
            self._note_allocation(result)
        else:
            self._note_call(op, args, kwargs or {}, result)
        return result

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # The interpreter's kernels have no `params`.
        for parameter, value in zip(getattr(kernel, "params", ()), arguments, strict=False):
            assert type(value) is not Length or parameter.do_not_specialize, f"{parameter.name} chooses the code"
        compiled = kernel[tuple(map(value_of, grid))](*map(value_of, arguments), **options)
        self._source.name(compiled)  # Triton unloads the code of a kernel that nothing holds
        run, header, expanders = launcher_of(compiled)
        values = [*map(self._for_triton, (*grid, 1, 1)[:3]), "stream", *map(self._source.name, header)]
        values += [self._for_triton(value, expanders.get(position)) for position, value in enumerate(arguments)]
        self._steps.append(self._source.name(run) + as_tuple(values))

    def replay(self, result: Any) -> Callable[[Sequence[Any]], Any]:
        """It frees each tensor after the last step that uses it."""
        steps = [*self._steps, f"return {self._for_pytorch(result)}"]
        for owner, last in self._last_uses.items():
            if last < len(self._steps):
                steps[last] += f"; del {owner}"
        start = [f"{as_tuple(self._arguments)} = args", *self.arithmetic.lines, f"stream = {self._current_stream}()"]
        return self._source.define("replay", "args", start + steps)


class _Noted(NamedTuple):
    """A kernel whose launches go to a recorder."""

    recorder: _Recorder
    kernel: Any

    def __getitem__(self, grid: Any) -> Any:
        return partial(self.recorder.launch, self.kernel, grid)


def _record(
    body: Callable[..., Any], args: Sequence[Any], any_length: Sequence[int] = ()
) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
    """The result, and what replays the call on other arguments."""
    # One tensor may be two arguments of this call, and not of the next.
    args = [value.detach() if isinstance(value, Tensor) else value for value in args]
    recorder = _Recorder(body, args, any_length)
    with in_this_thread(recorder), launching_through(partial(_Noted, recorder)), noting(recorder.arithmetic):
        result = body(*args)
    return result, recorder.replay(result)


@cache
def _describer(any_length: tuple[int, ...], *types: type) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """For arguments of these types, a function that gives all that their steps may follow from."""
    source, names = Source(), [f"argument{position}" for position in range(len(types))]
    precision = f"{source.name(float32_precision)}()"
    # Python takes 1, 1.0 and True for one key, and 0.0 and -0.0 too, but a kernel does not. NaN would match no key.
    facts = [source.name(object()), "argument0.get_device()", precision]  # the object stands for the types
    for position, (name, kind) in enumerate(zip(names, types, strict=True)):
        if issubclass(kind, Tensor):
            # Plans change at powers of two, so a replay for lengths between two of them seldom has to give up.
            shape = f"({name}.shape[0] - 1).bit_length()" if position in any_length else f"{name}.shape"
            facts += [shape, f"{name}.stride()", f"{name}.dtype", f"{name}.data_ptr() % 16"]
        elif issubclass(kind, float):
            facts.append(f"{source.name(struct.Struct('d').pack)}({name})")
        elif kind is not NoneType:
            facts.append(name)
    return source.define("describe", "args", [f"{as_tuple(names)} = args", f"return {as_tuple(facts)}"])


def run_or_replay(body: Callable[..., Any], args: Sequence[Any], any_length: tuple[int, ...] = ()) -> Any:
    """The first argument is a tensor on the current device. The vectors at the positions `any_length` may have any."""
    call = body, _describer(any_length, *map(type, args))(args)
    known = known_calls.get(call, 0)
    # Only Triton's own launch calls the hooks. Their owner may also have it instrument kernels, which must not be kept.
    if known and has_launch_hooks():
        return body(*args)
    if type(known) is not int:
        return known(args)
    if known == CALLS_BEFORE_RECORDING:
        result, known_calls[call] = _record(body, args, any_length)
        return result
    if known == 0:
        precompile_op(body, args)
        if len(known_calls) >= _MOST_KNOWN_CALLS:
            known_calls.clear()
    known_calls[call] = known + 1
    return body(*args)
