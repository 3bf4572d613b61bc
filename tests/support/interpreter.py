"""Runs the real kernels on CPU tensors, and makes Triton's interpreter compute what a GPU would."""

import ctypes
import dataclasses
from types import SimpleNamespace

import numpy as np
import replay
import torch
import triton.language as tl
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter

from torch_fused_losses._ops.common.kernels import transform
from torch_fused_losses._ops.divergence.kernels import terms
from torch_fused_losses._ops.embedding_bag.kernels import runs
from torch_fused_losses._ops.fp8.kernels import tiles
from torch_fused_losses._runtime import chips, launch_cache, runner

# Few multiprocessors, so that small inputs already make programs loop over tiles.
CHIP = chips.Chip(multiprocessors=3, shared_bytes=227 * 1024, has_tma=True)

_patched = set()
_numpy_dtypes = {}


def _numpy_dtype(kind, original=interpreter._get_np_dtype):
    if kind.name not in _numpy_dtypes:
        _numpy_dtypes[kind.name] = original(kind)
    return _numpy_dtypes[kind.name]


# Each 8-bit type, and the largest value, at which a GPU's conversion stops.
_FLOAT8 = {"fp8e4nv": (torch.float8_e4m3fn, 448), "fp8e5": (torch.float8_e5m2, 57344)}


def _widened(handle):
    if handle.dtype.scalar.name in _FLOAT8:
        return torch.from_numpy(handle.data.copy()).view(_FLOAT8[handle.dtype.scalar.name][0]).float().numpy()
    if handle.dtype.scalar != tl.bfloat16:
        return handle.data.astype(np.float32)
    return (handle.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _cast(original):
    def cast(self, source, to, *rest):
        if source.dtype.scalar == tl.bfloat16 and to.scalar == tl.float32:
            return interpreter.TensorHandle(_widened(source), tl.float32)
        if source.dtype.scalar == tl.float32 and to.scalar == tl.bfloat16:
            rounded = torch.from_numpy(source.data.copy()).bfloat16()
            return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        return original(self, source, to, *rest)

    return cast


def _float8_cast(original):
    def cast(self, source, to, rounding):
        if source.dtype.scalar.name in _FLOAT8 and to.scalar == tl.float32:
            return interpreter.TensorHandle(_widened(source), tl.float32)
        if to.scalar.name in _FLOAT8:
            dtype, largest = _FLOAT8[to.scalar.name]
            rounded = torch.from_numpy(_widened(source)).clamp(-largest, largest).to(dtype)
            return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), to.scalar)
        return original(self, source, to, rounding)

    return cast


def _binary_op(original):
    def binary_op(self, left, right, op):
        result = original(self, left, right, op)
        # Comparisons otherwise keep their operands' type, and a broadcast turns them back into it.
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    return binary_op


def _dot(self, a, b, total, precision, *_):
    left, right = _widened(a), _widened(b)
    if precision == interpreter._ir.INPUT_PRECISION.TF32:  # tensor cores truncate
        left, right = ((each.view(np.int32) & -0x2000).view(np.float32) for each in (left, right))
    return interpreter.TensorHandle(left @ right + total.data, tl.float32)


def _descriptor_add(self, kind, descriptor, value, indices):
    pointers, mask = (each.data for each in descriptor.materialize_pointers(indices))
    old = interpreter._interpreter.load(pointers, mask, np.zeros_like(value.data), value.data.dtype)
    total = interpreter.TensorHandle(_widened(interpreter.TensorHandle(old, value.dtype)) + _widened(value), tl.float32)
    interpreter._interpreter.store(pointers, self.cast_impl(total, value.dtype).data, mask)


def _tanh(x, exact):
    return tl.tensor(interpreter.TensorHandle(np.tanh(x.handle.data), tl.float32), x.type)


def _as_words(quarters, is_e5m2):
    dtype, largest = _FLOAT8["fp8e5" if is_e5m2 else "fp8e4nv"]
    values = torch.from_numpy(np.stack([each.handle.data for each in quarters], -1))
    words = values.clamp(-largest, largest).to(dtype).view(torch.int32)[..., 0].numpy()
    return tl.tensor(interpreter.TensorHandle(words, tl.int32), tl.block_type(tl.int32, list(words.shape)))


def _patch_tensor(original):
    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patch


def _patch_builtin(original):
    def patch(owner, name, *rest):
        original(owner, name, *rest)
        if name in replay.BUILTINS and owner is not tl.core.tensor_descriptor_base:
            setattr(owner, name, replay.replayed(getattr(owner, name)))

    return patch


def _patch_once(original):
    """The interpreter patches the whole language again at each launch and each call of a device function."""

    def patch(function):
        package = function.__module__.partition(".")[0]  # Triton's own functions see the language by another name
        if package not in _patched:
            _patched.add(package)
            original(function)
        return interpreter._LangPatchScope()  # nothing to undo: this process compiles no kernel

    return patch


def _from_addresses(value):
    """A function that makes an argument like this one from what a replay passes in its place."""
    if isinstance(value, torch.Tensor):
        dtype, memory = value.dtype, ctypes.c_char * value.itemsize
        return lambda at: torch.frombuffer(memory.from_address(at), dtype=dtype) if at else torch.empty(0, dtype=dtype)
    if isinstance(value, tuple):
        parts = [*map(_from_addresses, value)]
        return lambda given: tuple(make(each) for make, each in zip(parts, given, strict=True))
    if dataclasses.is_dataclass(value):
        base = _from_addresses(value.base)
        return lambda given: dataclasses.replace(given, base=base(given.base.data_ptr()))
    return lambda given: given


def _run_as_if_compiled(original):
    """A launch returns its compiled kernel, which an op's replay starts again with bare addresses."""

    def run(self, *arguments, grid, warmup, **options):
        restore = _from_addresses(arguments)
        with _disable_current_modes():
            original(self, *arguments, grid=grid, warmup=warmup, **options)

        def again(*values):
            original(self, *restore(values[9:]), grid=values[:3], warmup=False, **options)

        return SimpleNamespace(run=again, function=None, packed_metadata=None)

    return run


def use(monkeypatch):
    monkeypatch.setattr(
        interpreter.InterpretedFunction, "run", _run_as_if_compiled(interpreter.InterpretedFunction.run)
    )
    monkeypatch.setattr(launch_cache, "stream_getter_of", lambda tensor: int)
    monkeypatch.setattr(interpreter, "_patch_lang", _patch_once(interpreter._patch_lang))
    monkeypatch.setattr(interpreter, "_patch_attr", _patch_builtin(interpreter._patch_attr))
    monkeypatch.setattr(interpreter, "_get_np_dtype", _numpy_dtype)
    builder = interpreter.InterpreterBuilder
    monkeypatch.setattr(builder, "cast_impl", _cast(builder.cast_impl))
    monkeypatch.setattr(builder, "create_fp_to_fp", _float8_cast(builder.create_fp_to_fp))
    monkeypatch.setattr(builder, "binary_op", _binary_op(builder.binary_op))
    monkeypatch.setattr(builder, "create_dot", _dot)
    monkeypatch.setattr(builder, "create_descriptor_reduce", _descriptor_add, raising=False)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", _patch_tensor(interpreter._patch_lang_tensor))
    precisions = (*interpreter.interpreter_builder.options.allowed_dot_input_precisions, "bf16x6")
    # The interpreter would compute each overflow check, and then drop its assert.
    options = dataclasses.replace(
        interpreter.interpreter_builder.options, allowed_dot_input_precisions=precisions, sanitize_overflow=False
    )
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    monkeypatch.setattr(transform, "tanh", _tanh)
    monkeypatch.setattr(tiles, "as_words", _as_words)
    monkeypatch.setattr(runs, "prefetch", lambda _: None)
    monkeypatch.setattr(terms, "quick_log", lambda x: tl.log(x))
    # An interpreted kernel cannot be traced, so compiled graphs call the ops.
    monkeypatch.setattr(runner, "on_kernel_device", lambda tensor: not isinstance(tensor, FunctionalTensor))
    monkeypatch.setattr(chips, "chip_of", lambda device: CHIP)
