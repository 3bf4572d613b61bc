"""The facts about a GPU from which launches are planned."""

import functools
from typing import NamedTuple

import torch


class Chip(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # what one program may use
    has_tma: bool  # the Tensor Memory Accelerator, which Triton's tensor descriptors use from Hopper on
    has_tensor_memory: bool = False  # where data-centre Blackwell holds a matmul's accumulator


def describe_chip(major: int, multiprocessors: int, shared_bytes: int) -> Chip:
    """`major` is that of the compute capability."""
    return Chip(multiprocessors, shared_bytes, has_tma=major >= 9, has_tensor_memory=major in (10, 11))


def chip_of(device: torch.device) -> Chip:
    """While an op is precompiled, meta tensors stand for those of the current device."""
    return _chip(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _chip(index: int) -> Chip:
    card = torch.cuda.get_device_properties(index)
    return describe_chip(card.major, card.multi_processor_count, card.shared_memory_per_block_optin)  # type: ignore[attr-defined, unused-ignore]
