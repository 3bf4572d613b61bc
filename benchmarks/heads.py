"""A lone output layer and its loss, plain and fused, at the sizes where `fuse` begins to gain."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import Linear

import torch_fused_losses as tfl

from .cases import Case
from .contenders import Inputs, as_step, exact, floor, make_inputs
from .measure import judge, race, summary

CONTENDERS: dict[str, Callable[[Linear], Linear]] = {
    "ours": lambda head: tfl.fuse(head, head=head, always=True),
    "eager": lambda head: head,
}


def _loss_of(head: Linear) -> Callable[..., torch.Tensor]:
    return lambda hidden, weight, target: F.cross_entropy(head(hidden).float(), target)


def measure(case: Case, names: Sequence[str], rounds: int) -> dict[str, Any]:
    """No earlier layer hides the host's time here, so this is the worst case for `fuse`."""
    made = make_inputs(case)
    hidden, weight = made.operands
    head = Linear(weight.shape[1], case.classes, bias=False, device="meta")
    head.weight = torch.nn.Parameter(weight)
    inputs = Inputs((hidden, head.weight), made.target, made.upstream)
    wanted = exact(case, inputs)
    steps, results = {"floor": floor(case, inputs)[0]}, {}
    for name in (name for name in names if name in CONTENDERS):
        twin = copy.deepcopy(head, {id(head.weight): head.weight})
        steps[name] = step = as_step(_loss_of(CONTENDERS[name](twin)), case, inputs)
        results[name] = judge(step, wanted)
    return summary(case, results, race(steps, rounds, burst_ms=20, close=()), 1.0)
