"""Small tensors that are copied to a device once, and stay there."""

from collections.abc import Callable, Hashable
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)


def _copy(host: Tensor, device: torch.device) -> Tensor:
    """On a stream of its own, so that it waits for no other work, and any stream may then read it."""
    if device.type != "cuda":
        return host.to(device)
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        copy = host.to(device, non_blocking=True)
        stream.record_event().synchronize()
    return copy


def _in_another_thread(make: Callable[[], Tensor]) -> Tensor:
    outcome: SimpleQueue[Tensor | Exception] = SimpleQueue()

    def run() -> None:
        try:
            outcome.put(make())
        except Exception as error:
            outcome.put(error)

    Thread(target=run).start()
    if isinstance(made := outcome.get(), Exception):
        raise made
    return made


def kept_on_device(on_host: Callable[[Key], Tensor]) -> Callable[[Key, torch.device], Tensor]:
    """Gives `on_host` a device as its second argument. A copy is never freed, since a CUDA graph may hold its address.

    Nor may it lie in a graph's memory pool, where torch.compile puts all that this thread allocates while it warms a
    graph up. So another thread makes it, which also escapes this one's inference mode.
    """
    copies: dict[tuple[Key, torch.device], Tensor] = {}

    def on_device(key: Key, device: torch.device) -> Tensor:
        if (known := copies.get((key, device))) is not None:
            return known
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("run a step with this collection of tables before capturing one in a CUDA graph")
        return copies.setdefault((key, device), _in_another_thread(lambda: _copy(on_host(key), device)))

    return on_device
