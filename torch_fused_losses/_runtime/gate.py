"""The one gate that every tensor passes before an op reads or writes it.

A kernel takes an address, and trusts it. But a tensor may stand for values that are not in its memory (a lazy
negation, autograd's zeros, a sparse gradient), may have lost its memory (FSDP frees it), or may come back from a
saved-tensor hook with other strides. The gate makes a dense copy where one can be made, and raises where none can.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .spec import Leaf
from .torch_internals import has_storage, is_zero_tensor


class _Parameter(NamedTuple):
    position: int
    name: str
    is_strided: bool
    is_written: bool


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may share an address. It is certain that none do if each stride clears all smaller ones."""
    reach = 0
    steps = [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    for stride, size in sorted(steps):
        if stride <= reach and tensor.numel() > 0:
            return True
        reach += stride * (size - 1)
    return False


def _has_its_memory(tensor: Tensor) -> bool:
    """Whether the storage reaches to the last element."""
    if tensor.numel() == 0:
        return True
    span = 1 + sum([stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True)])
    return bool((tensor.storage_offset() + span) * tensor.itemsize <= tensor.untyped_storage().nbytes())


def _are_plain(args: Sequence[Any], positions: Sequence[int]) -> bool:
    """Whether these tensors are contiguous, and have none of the faults that the gate looks for. Nearly all are."""
    device = args[0].device
    for position in positions:
        if (tensor := args[position]) is not None and (
            not has_storage(tensor)
            or is_zero_tensor(tensor)
            or tensor.is_neg()
            or not tensor.is_contiguous()
            or tensor.data_ptr() % (itemsize := tensor.itemsize)
            or tensor.storage_offset() * itemsize + tensor.nbytes > tensor.untyped_storage().nbytes()
            or (position and tensor.device != device)
        ):
            return False
    return True


class Gate:
    """For the op of this name, whose flat arguments are these `leaves`."""

    def __init__(self, op: str, leaves: Sequence[Leaf]) -> None:
        self._op = op
        self._parameters = [
            _Parameter(position, leaf.name, leaf.is_strided, leaf.is_mutated)
            for position, leaf in enumerate(leaves)
            if leaf.kind is Tensor
        ]
        self._positions = [parameter.position for parameter in self._parameters]
        self.written = [parameter for parameter in self._parameters if parameter.is_written]

    def admit(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments as dense memory on one device. After the op, `write_back` must see them."""
        are_plain = _are_plain(args, self._positions)
        if are_plain and not self.written:
            return args
        admitted = list(args)
        for parameter in () if are_plain else self._parameters:
            if not _are_plain(args, [parameter.position]):
                admitted[parameter.position] = self._dense(parameter, args[parameter.position], args[0].device)
        if self.written:
            self._separate(admitted)
        return admitted

    def write_back(self, args: Sequence[Any], admitted: Sequence[Any]) -> None:
        """Where the op wrote to a copy, bring the original up to date."""
        for position, *_ in self.written:
            if admitted[position] is not args[position]:
                args[position].detach().copy_(admitted[position])

    def admit_traced(self, args: Sequence[Any]) -> list[Any]:
        """A traced tensor has only its strides. The dispatcher has resolved its lazy flags."""
        admitted = list(args)
        for position, _, is_strided, _ in self._parameters:
            if not is_strided and args[position] is not None:
                admitted[position] = args[position].contiguous()
        return admitted

    def _refuse(self, parameter: _Parameter, fault: str) -> RuntimeError:
        return RuntimeError(f"fused_losses::{self._op}: {parameter.name} {fault}")

    def _dense(self, parameter: _Parameter, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.device != device:
            raise self._refuse(
                parameter, f"is on {tensor.device} and the first argument on {device}; move them to one device"
            )
        if not has_storage(tensor):
            if tensor.layout == torch.strided or parameter.is_written:
                raise self._refuse(parameter, "has no dense memory of its own; pass a plain tensor")
            tensor = tensor.to_dense()
        elif is_zero_tensor(tensor):
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
        elif not _has_its_memory(tensor):
            raise self._refuse(
                parameter,
                "has lost its memory, which was freed or shrunk. FSDP does that to a weight outside its module's "
                "call: compute the loss inside that module's forward, as LinearHead does",
            )
        elif tensor.is_neg() or tensor.data_ptr() % tensor.itemsize:
            tensor = tensor.clone()
        return tensor if parameter.is_strided else tensor.contiguous()

    def _separate(self, admitted: list[Any]) -> None:
        """Programs run in any order, so what one writes, no other may write or read."""
        storages = set()
        for parameter in self.written:
            if (tensor := admitted[parameter.position]) is not None:
                if not tensor.is_contiguous() and overlaps_itself(tensor):
                    raise self._refuse(parameter, "is changed in place, but its elements share memory; clone it first")
                storages.add(tensor.untyped_storage().data_ptr())
        for position, _, _, is_written in self._parameters:
            tensor = admitted[position]
            if not is_written and tensor is not None and tensor.untyped_storage().data_ptr() in storages:
                admitted[position] = tensor.clone()
