"""The head at each precision, beside torchao's float8 linear under torch.compile."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fused_losses as tfl
from torch_fused_losses._ops.fp8.choice import noticed
from torch_fused_losses.functional._head import WORKSPACE_BYTES

from .cases import LINEAR, Case, sized
from .contenders import LossFunction, as_step, exact, floor, formula, make_inputs
from .measure import judge, preparing, race, summary

LONG_CHUNKS_BYTES = 2**32


def _case(case: Case, targets: tuple[float, float] | None = None) -> Case:
    goal = targets and f"{targets[0]}x with fp8_gradients and {targets[1]}x with fp8, in 4 GiB"
    return replace(case, use="fp8", target=None, goal=goal, baseline="ours")


SUITES = {
    "fp8": [
        _case(LINEAR[0], (0.78, 0.64)),
        _case(LINEAR[1], (0.98, 0.84)),
        *map(_case, (sized(16384, 2048, 128256), sized(12000, 1536, 151936), *LINEAR[2:])),
        _case(replace(LINEAR[1], rows="peaked")),
        # Near the least sizes that get 8 bits.
        *map(_case, (sized(1024, 4096, 128256), sized(3072, 1024, 151936))),
        *map(_case, (sized(16384, 4096, 20000), sized(16384, 1024, 32768))),
    ]
}


def ours(case: Case, precision: str, workspace_bytes: int) -> LossFunction:
    return partial(tfl.linear_cross_entropy, softcap=case.softcap, precision=precision, workspace_bytes=workspace_bytes)


def torchao(case: Case, recipe: str) -> LossFunction:
    """It needs a vocabulary that is a multiple of 16."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config: Any = Float8LinearConfig.from_recipe_name(recipe)
    if not torch.cuda.is_available():
        config = replace(config, emulate=True)
    head = convert_to_float8_training(torch.nn.Linear(case.hidden or 0, case.classes, False, "meta"), config=config)

    def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        logits = torch.func.functional_call(head, {"weight": weight}, (hidden,))
        if case.softcap is not None:
            logits = case.softcap * torch.tanh(logits / case.softcap)
        return F.cross_entropy(logits.float(), target)

    return torch.compile(loss, disable=not torch.cuda.is_available())


def settings(name: str, case: Case) -> dict[str, Callable[[], LossFunction]]:
    """By label. Our precisions race in a workspace of 4 GiB, and in the default one."""
    if name == "torchao":
        return {name: partial(torchao, case, "tensorwise"), f"{name}-rowwise": partial(torchao, case, "rowwise")}
    if name == "compile":
        return {name: lambda: torch.compile(formula(case))}
    if name == "ours":
        return {name: partial(ours, case, "exact", WORKSPACE_BYTES)}
    make = partial(ours, case, name.removeprefix("ours-"))
    return {name: partial(make, LONG_CHUNKS_BYTES), f"{name}-1GiB": partial(make, WORKSPACE_BYTES)}


CONTENDERS = dict.fromkeys(["ours", "ours-fp8_gradients", "ours-fp8", "compile", "torchao"])


def measure(case: Case, names: Sequence[str], rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    torch.cuda.empty_cache()
    inputs = make_inputs(case)
    wanted, steps, results = exact(case, inputs), {"floor": floor(case, inputs)[0]}, dict[str, dict[str, Any]]()
    for name in (name for name in names if name in CONTENDERS):
        for label, make in settings(name, case).items():
            with preparing(label, results), warnings.catch_warnings(record=True) as notices:
                noticed.clear()
                warnings.simplefilter("always")
                results[label] = judge(step := as_step(make(), case, inputs), wanted) | {"family": name}
                if reasons := [str(each.message) for each in notices if "stays exact" in str(each.message)]:
                    results[label] = {"skipped": f"stays exact: {reasons[0].partition(': ')[2]}"}
                else:
                    steps[label] = step
    del wanted
    return summary(case, results, race(steps, rounds, close=()), 1.0)
