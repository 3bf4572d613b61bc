"""Whether a call that asks for 8 bits gets them. If not, the exact op runs, and one notice says why."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ..._runtime.placement import why_no_kernels
from ..._runtime.torch_internals import is_exporting
from ..linear.schedule import Schedule, trains
from ..linear.spec import MOST_CHUNKS, LinearArgs

PRECISIONS = "exact", "fp8_gradients", "fp8"

# Below these, the pass over the exponentials or the rounding of the weight would take what the matmuls save.
_LEAST_HIDDEN, _SHORTEST_CHUNK = 768, 1024
# That pass takes the saving of so many columns, and the rest of the preparation that of so many classes.
_COLUMNS_LOST, _CLASSES_LOST = 512, 16384
_FEWEST_MULTIPLICATIONS = 3 * 2**37  # a smaller call would wait for the host, which has many more kernels to launch

_forced: list[None] = []
noticed: set[tuple[str, str]] = set()


def checked_precision(precision: Any) -> str:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"precision must be 'exact', 'fp8_gradients' or 'fp8', got {precision!r}")
    return precision


@contextmanager
def forcing() -> Iterator[None]:
    """For tests and studies: 8 bits at any size, emulated where no kernel runs. A call that cannot have them raises."""
    _forced.append(None)
    try:
        yield
    finally:
        _forced.pop()


@torch.compiler.assume_constant_result  # Dynamo then runs it while it traces, where a warning would break the graph
def stay_exact(precision: str, reason: str) -> None:
    """For whatever trains in the place of the 8-bit op. It warns once for each reason, whatever sizes that names."""
    if precision == "exact":
        return
    if _forced:
        raise RuntimeError(f"precision={precision!r} is forced, but {reason}")
    if (key := (precision, re.sub(r"\d+ x [\d x]+", "", reason))) not in noticed:
        noticed.add(key)
        warnings.warn(f"torch_fused_losses stays exact, in spite of precision={precision!r}: {reason}", stacklevel=2)


@cache
def has_fp8_cores(device: torch.device) -> bool:
    return why_no_kernels(device) is None and torch.cuda.get_device_capability(device) >= (8, 9)


def why_no_gain(device: torch.device, tokens: int, hidden: int, classes: int, workspace_bytes: int) -> str | None:
    """It puts no guard on the token count, so a graph for any count has 8 bits."""
    if _forced:
        return None
    if not has_fp8_cores(device):
        return "the 8-bit kernels need Triton and an NVIDIA GPU with 8-bit tensor cores, from Ada or Hopper on"
    holds = statically_known_true if is_exporting() else guard_or_false  # a guard would narrow an export
    if holds(hidden < _LEAST_HIDDEN):
        return f"it gains nothing below a hidden size of {_LEAST_HIDDEN}"
    if holds(classes * (hidden - _COLUMNS_LOST) < _CLASSES_LOST * hidden):
        return "it gains nothing on so few classes"
    if statically_known_true((tokens < _SHORTEST_CHUNK) | (tokens * hidden * classes < _FEWEST_MULTIPLICATIONS)):
        return "it gains nothing on so few tokens"
    chunk = workspace_bytes // (2 * classes)
    if statically_known_true((chunk < _SHORTEST_CHUNK) | (tokens > MOST_CHUNKS * chunk)):
        return "workspace_bytes holds too small a share of the tokens: raise it"
    return None


def _why_impossible(args: LinearArgs, schedule: Schedule) -> str | None:
    input = args.head.input
    if input.dtype != torch.bfloat16:
        return f"the 8-bit matmuls start from bfloat16 operands, and these are {input.dtype}"
    if not any(args.in_forward):
        return f"the 8-bit matmuls run only where forward computes the gradients, and here {schedule.reason}"
    return "the head is empty" if statically_known_true(input.numel() * args.loss.classes == 0) else None


def takes_fp8(precision: str, args: LinearArgs, schedule: Schedule) -> bool:
    if not any(map(trains, args.head)):  # an evaluation is always exact, and needs no notice
        return False
    input, (tokens, hidden) = args.head.input, args.head.input.shape
    reason = why_no_gain(input.device, tokens, hidden, args.loss.classes, args.workspace_bytes)
    if reason := reason or _why_impossible(args, schedule):
        stay_exact(precision, reason)
    return reason is None
