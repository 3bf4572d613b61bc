"""Calls of the 8-bit head at any size, and their comparison with the emulation and with float64."""

import statistics
from unittest import mock

import reference
import torch
from cases import OPTIONS, arguments, loss
from reference import relative_error, results

from torch_fused_losses._ops.fp8.choice import forcing
from torch_fused_losses._runtime import runner

PRECISIONS = "fp8_gradients", "fp8"
_ALWAYS_EXACT = {"none", "learned scale", "probabilities", "weighted probabilities", "everything"}
WITH_FP8 = [name for name in OPTIONS if name not in _ALWAYS_EXACT]
# Of each gradient against float64, on so few tokens and classes that little of the rounding averages out.
ALLOWED = {"fp8_gradients": 0.04, "fp8": 0.05}


def from_emulation(precision, like):
    """The tensor cores' coarse sum moves some 8-bit logits far enough to round their exponentials the other way."""
    return 0.02 if like.is_cuda and precision == "fp8" else 0.008 if like.is_cuda else 0.004


def forced(precision, function=loss):
    def call(*operands, **made):
        with forcing():
            return function(*operands, **made, precision=precision)

    return call


def emulated(precision, function=loss):
    def call(*operands, **made):
        with mock.patch.object(runner, "runs_kernels", lambda _: False):
            return forced(precision, function)(*operands, **made)

    return call


def small(device, rows=(150,), width=301, hidden=72, **options):
    return arguments(device, torch.bfloat16, rows, width, hidden, **options)


def changed(made, **changes):
    """Each change is a function that alters that argument in place."""
    with torch.no_grad():
        for name, change in changes.items():
            change(made[name])
    return made


def unseen_row_errors(ours, exact, target):
    """Of each row of the weight's gradient that no target names."""
    is_unseen = ~torch.isin(torch.arange(len(exact), device=target.device), target)
    return ((ours.double() - exact).norm(dim=1) / exact.norm(dim=1))[is_unseen]


def _distances_nearby(precision, made, name):
    for step in range(1, 6):
        nearby = made | {"input": made["input"] * (1 + step / 64)}
        ours, emulation = (results(each(precision), nearby)[name] for each in (forced, emulated))
        yield relative_error(ours, emulation.double())


def assert_follows_the_recipe(precision, made, allowed=None, function=None, any_size=False):
    """The kernels are far closer to the emulation than either is to float64. Returns our results and float64's.

    With `any_size`, a result may rest on a few tokens, where one value that rounds the other way decides the distance.
    A miss is then judged again on slightly different inputs, on which a fault would miss too.
    """
    with torch.no_grad():
        upstream = torch.randn_like(reference.loss(**made))
    exact = results(reference.loss, made, upstream, torch.float64)
    ours, emulation = (results(each, made, upstream) for each in (function or forced(precision), emulated(precision)))
    for name, value in ours.items():
        assert value.dtype == (torch.float32 if name == "output" else made[name].dtype), name
        is_exact = precision == "fp8_gradients" and not name.startswith(("input", "linear"))
        is_capped = "softcap" in made and value.is_cuda  # the hardware's tanh
        limit = (1e-3 if is_capped else 1e-5) if is_exact else allowed or ALLOWED[precision]
        assert relative_error(value, exact[name]) <= limit, name
        distance, limit = relative_error(value, emulation[name].double()), from_emulation(precision, value)
        if any_size and not distance <= limit:
            distance = statistics.median(_distances_nearby(precision, made, name))
        assert distance <= limit, f"{name} is {distance:.3g} from the emulation"
    return ours, exact
