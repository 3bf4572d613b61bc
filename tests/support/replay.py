"""Spares Triton's interpreter its type checks, promotions and broadcasts, which take most of its time.

As in the compiler, what a builtin asks of the builder depends only on the types and constants that it is given. So
the first such call is recorded, and later ones repeat the builder's steps on their own data.
"""

from unittest import mock

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne neg invert getitem".split()
BUILTINS = {f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")}
BUILTINS |= set("to cast load store atomic_add full arange broadcast_to expand_dims reshape".split())
BUILTINS |= set("where maximum minimum abs exp exp2 log log2 sqrt sqrt_rn div_rn fma dot".split())

enabled = True


class _Recording:
    """Values are numbered: first the tensor arguments, then constants and results as they appear."""

    active = None

    def __init__(self, handles):
        self.values, self.steps = list(handles), []
        self.varying = {id(handle): place for place, handle in enumerate(handles)}

    def place_of(self, value):
        if id(value) in self.varying:
            return self.varying[id(value)]
        self.values.append(value)
        return len(self.values) - 1

    def step(self, name, *args):
        interpreter_builder.__class__ = InterpreterBuilder  # its calls of itself are part of this step
        result = getattr(interpreter_builder, name)(*args)
        interpreter_builder.__class__ = _RecordedBuilder
        if any(id(value) in self.varying for value in args):
            places = [self.place_of(value) for value in args]
            self.steps.append((name, places, len(self.values)))
            if isinstance(result, TensorHandle):
                self.varying[id(result)] = len(self.values)
            self.values.append(result)
        return result

    def finish(self, output):
        self.output, self.fields = self.place_of(output.handle), vars(output) | {"handle": None}
        for place in self.varying.values():
            self.values[place] = None

    def replay(self, handles):
        values = handles + self.values[len(handles) :]
        for name, places, result in self.steps:
            values[result] = getattr(interpreter_builder, name)(*[values[place] for place in places])
        return _tensor(self.fields, values[self.output])


class _RecordedBuilder(InterpreterBuilder):
    def __getattribute__(self, name):
        if name.startswith("create_"):
            return lambda *args: _Recording.active.step(name, *args)
        return super().__getattribute__(name)


def _tensor(fields, handle):
    tensor = object.__new__(tl.tensor)
    tensor.__dict__ = {**fields, "handle": handle}
    return tensor


def _record(builtin, args, kwargs):
    handles = []

    def distinct(value):
        """One tensor may be two arguments of this call, and not of the next."""
        if type(value) is not tl.tensor:
            return value
        handles.append(TensorHandle(value.handle.data, value.handle.dtype))
        return _tensor(vars(value), handles[-1])

    args, kwargs = [*map(distinct, args)], {name: distinct(value) for name, value in kwargs.items()}
    recording = _Recording.active = _Recording(handles)
    interpreter_builder.__class__ = _RecordedBuilder
    try:
        # The language's `if tensor` asks whether there is one.
        with mock.patch.object(tl.tensor, "__bool__", lambda _: True, create=True):
            output = builtin(*args, **kwargs)
    finally:
        interpreter_builder.__class__, _Recording.active = InterpreterBuilder, None
    if type(output) is not tl.tensor:
        return output, None
    recording.finish(output)
    return output, recording


def replayed(builtin):
    recordings = {}

    def call(*args, **kwargs):
        if _Recording.active or not enabled:
            return builtin(*args, **kwargs)
        kwargs.pop("_semantic", None)
        key, handles = [*kwargs], []
        for value in (*args, *kwargs.values()):
            if type(value) is tl.tensor:
                key.append(value.type.name)
                handles.append(value.handle)
            else:
                key.append(repr(value))
        key = tuple(key)
        if recording := recordings.get(key):
            return recording.replay(handles)
        output, recordings[key] = _record(builtin, args, kwargs)
        return output

    return call
