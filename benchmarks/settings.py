"""The settings at which a contender races: our workspaces, and each peer's options that are best at something."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from .cases import Case
from .contenders import CONTENDERS, LossFunction, cce, liger

LIGER_CHUNKS = (512, 1024, 2048, 4096)  # in tokens. The longest takes about our default workspace


class Setting(NamedTuple):
    label: str
    make: Callable[[], LossFunction]
    on_curve: bool = True  # it differs from the default only in trading memory for time
    bound_mib: float | None = None


def _ours(name: str, case: Case) -> Iterator[Setting]:
    yield Setting(name, partial(CONTENDERS[name], case), bound_mib=case.bound_mib)
    for mib in case.curve:
        other = replace(case, workspace_mib=mib)
        if mib != case.workspace_mib:
            yield Setting(f"{name}-{mib}MiB", partial(CONTENDERS[name], other), bound_mib=other.bound_mib)


def _liger(case: Case, hidden: int) -> Iterator[Setting]:
    """Its default chunks are the leanest, but are slow where the vocabulary is many times the hidden size."""

    def multiplier(tokens: int) -> int:
        return max(1, tokens * -(-case.classes // hidden) // case.tokens)

    chunks = sorted({min(tokens, case.tokens) for tokens in (LIGER_CHUNKS if case.curve else LIGER_CHUNKS[-1:])})
    for tokens in chunks:
        if multiplier(tokens) > 1:
            yield Setting(f"liger-{tokens}", partial(liger, case, chunk_mem_const=multiplier(tokens)))
    if case.curve:
        exact = partial(liger, case, chunk_mem_const=multiplier(chunks[-1]), accum_dtype=torch.float32)
        yield Setting("liger-fp32", exact, on_curve=False)


def _cce(case: Case) -> Iterator[Setting]:
    if case.curve:  # its default drops the gradient of small probabilities
        yield Setting("cce-exact", partial(cce, case, filter_eps=None), on_curve=False)
    if case.ignored:  # it drops the ignored tokens first, and is otherwise the contender "compile"
        yield Setting("cce-compile", partial(cce, case, impl="torch_compile"), on_curve=False)


def settings(name: str, case: Case) -> list[Setting]:
    if name.startswith("ours"):
        return list(_ours(name, case))
    default = Setting(name, partial(CONTENDERS[name], case))
    if name == "liger" and case.hidden is not None:
        return [default, *_liger(case, case.hidden)]
    return [default, *(_cce(case) if name == "cce" else ())]
