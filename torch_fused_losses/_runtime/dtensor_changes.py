"""Refuses a backward whose DTensors have changed in place since forward.

Autograd watches the local tensors that an op saves, but a change through a DTensor counts only on the DTensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from .torch_internals import assert_on_device, versions_of
from .training_internals import compiled_call

_CHANGED = "a DTensor that this call reads has been modified by an inplace operation: change it after backward"


def refusing_changes(watched: Sequence[Tensor]) -> Callable[[Any], None]:
    """A backward hook."""
    versions = versions_of(watched)

    def check(_: Any) -> None:
        if versions_of(watched) != versions:
            raise RuntimeError(_CHANGED)

    return check


def _local_storage(tensor: Any) -> UntypedStorage:
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor.untyped_storage()


@torch.library.custom_op("fused_losses::_watch_dtensors", mutates_args=())
def _watch_dtensors(local_tensors: list[Tensor]) -> Tensor:
    """A graph passes its ops only local tensors, so their DTensors are looked up among the graph's inputs."""
    if (call := compiled_call()) is not None:
        storages = set(map(Tensor.untyped_storage, local_tensors))
        if watched := [each for each in call.inputs if isinstance(each, DTensor) and _local_storage(each) in storages]:
            call.node.register_prehook(refusing_changes(watched))
    return _true(local_tensors)


@_watch_dtensors.register_fake
def _true(local_tensors: list[Tensor]) -> Tensor:
    return local_tensors[0].new_ones((), dtype=torch.bool)


def watch_in_graph(local_tensors: Sequence[Tensor]) -> None:
    """For a call that is being compiled. The assert cannot fail, but the compiler would drop an unused result."""
    assert_on_device(_watch_dtensors([each.detach() for each in local_tensors]), _CHANGED)
