"""Runs tests on real gloo processes, which outlive each test because starting them takes longer than any."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from helpers import trim_overheads
from torch.testing._internal.distributed.fake_pg import FakeStore

PROCESSES = 4
PATIENCE_S = 300
# Made once for all ranks.
SLOW_IMPORTS = ["torch._inductor.compile_fx", "torch._dynamo.backends.common", "triton.experimental.gluon"]


@contextlib.contextmanager
def world(backend, store, rank, size):
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def fake_world(rank, size):
    """In this process, with collectives that send nothing."""
    return world("fake", FakeStore(), rank, size)


def _run(module, name, group, arguments):
    torch.manual_seed(0)
    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as monkeypatch:
        # A pass that reads what none has written then gives NaN.
        torch.use_deterministic_algorithms(not torch.cuda.is_available())
        if "device" in arguments:
            on_kernels = arguments["device"] == "kernels"
            arguments["device"] = "cuda" if on_kernels and torch.cuda.is_available() else "cpu"
            if on_kernels and not torch.cuda.is_available():
                importlib.import_module("interpreter").use(monkeypatch)
        getattr(importlib.import_module(module), name).on_one_rank(group, **arguments)


def _serve(rank, store, connection):
    torch.set_num_threads(1)
    trim_overheads()
    warnings.simplefilter("ignore", RuntimeWarning)  # the interpreter's masked lanes
    dist.init_process_group("gloo", store=dist.FileStore(store, PROCESSES), rank=rank, world_size=PROCESSES)
    # The pair is not ranks 0 and 1, so that a rank in the group is not that in the world.
    groups = {2: dist.new_group([1, 3]), PROCESSES: dist.group.WORLD}
    while True:
        module, name, ranks, arguments = connection.recv()
        try:
            if groups[ranks] != dist.GroupMember.NON_GROUP_MEMBER:
                _run(module, name, groups[ranks], arguments)
            connection.send(None)
        except BaseException:
            connection.send(f"on process {rank}:\n{traceback.format_exc()}")


class Pool:
    def __init__(self):
        self.processes, self.connections = [], []

    def start(self):
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(PROCESSES):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(rank, f"{self.folder.name}/store", theirs)))
            self.processes[-1].start()
            self.connections.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []

    def run(self, *task):
        if not self.processes:
            self.start()
        waiting = list(self.connections)
        try:
            for connection in waiting:
                connection.send(task)
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE_S)
                if failure := ready[0].recv() if ready else "a rank hangs":
                    pytest.fail(failure, pytrace=False)
                waiting.remove(ready[0])
        except BaseException:
            self.stop()  # the others may be waiting in a collective
            raise


def on_ranks(*sizes, devices=("fallback", "kernels")):
    """Run a test on each rank of groups of these sizes. Its first argument is the group, and it takes no fixture.

    An argument `device` is like the fixture. With a GPU, the ranks share it.
    """

    def decorate(test):
        @functools.wraps(test)
        def on_all(pool, ranks, implementation=None, **arguments):
            device = {} if implementation is None else {"device": implementation}
            pool.run(test.__module__, test.__name__, ranks, arguments | device)

        own = ["implementation" if name == "device" else name for name in list(inspect.signature(test).parameters)[1:]]
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in ("pool", "ranks", *own)]
        on_all.__signature__, on_all.on_one_rank = inspect.Signature(parameters), test
        if "implementation" in own:
            on_all = pytest.mark.parametrize("implementation", devices)(on_all)
        return pytest.mark.parametrize("ranks", sizes, ids="{} ranks".format)(on_all)

    return decorate
