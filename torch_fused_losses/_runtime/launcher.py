"""How a replay starts a compiled kernel: through Triton's launcher, or through the C function inside that."""

import inspect
from collections.abc import Callable, Mapping
from copy import copy
from functools import lru_cache, partial
from typing import Any, NamedTuple

_REMEMBERED_ADDRESSES = 4  # for each descriptor. A caching allocator hands out the same few in every step


class Launcher(NamedTuple):
    """A launch is `run(*grid, stream, *header, *arguments)`, with a grid of three numbers."""

    run: Callable[..., None]
    header: tuple[Any, ...]
    expanders: Mapping[int, Callable[[Any], list[Any]]]  # by position: what `run` takes in place of a descriptor


def launcher_of(compiled: Any) -> Launcher:
    """No hooks are passed to it."""
    wrapper, header = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    return _without_wrappers(wrapper, header) or Launcher(wrapper, header, {})


def _without_wrappers(wrapper: Any, header: tuple[Any, ...]) -> Launcher | None:
    """Triton 3.6 looks for scratch memory and for descriptors at each launch, in Python. None for any other version."""
    import triton

    if triton.__version__ != "3.6.0":
        return None
    from triton.backends.nvidia import driver

    if type(wrapper) is not driver.CudaLauncher or wrapper.global_scratch_size or wrapper.profile_scratch_size:
        return None
    # A copy of the wrapper shows what it puts between the stream and the arguments.
    probe = copy(wrapper)
    passed: list[Any] = []
    probe.launch = lambda *values: passed.extend(values)
    probe(1, 1, 1, 0, *header)
    header = tuple(passed[4:])
    if not inspect.isfunction(wrapper.launch):  # the kernel takes no descriptor
        return Launcher(wrapper.launch, header, {})
    found = inspect.getclosurevars(wrapper.launch).nonlocals
    if found.keys() != {"launcher", "tensordesc_indices", "tensordesc_meta"}:  # a build that differs from the release
        return None
    layouts = zip(sorted(found["tensordesc_indices"]), found["tensordesc_meta"], strict=True)
    expanders = {position: partial(driver.make_tensordesc_arg, metadata=layout) for position, layout in layouts}
    return Launcher(found["launcher"], header, expanders)


class Address(int):
    """All that a launch needs of a descriptor's tensor."""

    data_ptr = int.__int__


def descriptor_by_address(like: Any, expand: Callable[[Any], list[Any]] | None) -> Callable[[int], list[Any]]:
    """A function that gives a launcher's arguments for such a tensor descriptor at any address."""
    kind, fields = type(like), vars(like) | {"base": None}

    @lru_cache(_REMEMBERED_ADDRESSES)
    def at(address: int) -> list[Any]:
        descriptor = object.__new__(kind)  # its fields have been checked
        vars(descriptor).update(fields, base=Address(address))
        return [descriptor] if expand is None else expand(descriptor)

    return at
