"""An output layer's matmul that has not run, and the guards that keep its operands what they were."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._chains.findings import Obstacle
from .._ops.divergence.teacher_guard import sample_of
from .._runtime.checks import FLOATS
from .._runtime.torch_internals import assert_on_device
from .conditions import Conditions, autocast_dtype
from .internals import fsdp_unit_of, is_quantized_alone, manager_of, writes_to
from .settings import Settings

DEVICES = "cpu", "cuda"  # on which logits are deferred
_CHANGED = (
    "these logits are first read after the output layer's weight has changed, and a fused model keeps no copy of it: "
    "read them before the optimizer's step, or call unfuse"
)
_LOST = (
    "these logits are first read after the output layer's weight has been freed: read them inside the module that "
    "holds the weight, or call unfuse"
)
_FEWEST_LOGITS = 2**25  # on a GPU. Eager's passes over fewer end before the host has launched ours


def is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _result_dtype(input: Tensor, *others: Tensor) -> torch.dtype | None:
    """None where `F.linear` would raise."""
    narrow, operands = autocast_dtype(input.device), (input, *others)
    dtypes = {narrow if narrow and each.dtype != torch.float64 else each.dtype for each in operands}
    are_valid = all(each.dtype in FLOATS and each.device == input.device for each in operands)
    return dtypes.pop() if are_valid and len(dtypes) == 1 else None


def is_too_small(device: torch.device, logits: int, settings: Settings) -> bool:
    return device.type == "cuda" and not settings.always and logits < _FEWEST_LOGITS


def against_deferring(input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Obstacle | None:
    is_quantized = is_quantized_alone(weight) and not weight.requires_grad
    if not (is_plain(input) and (is_plain(weight) or is_quantized) and (bias is None or is_plain(bias))):
        return Obstacle(
            "an operand of the output layer is a tensor subclass, such as a DTensor",
            "For a sharded vocabulary, use `LinearHead` with `VocabParallel`",
        )
    if manager := manager_of(weight):
        return Obstacle(f"{manager} takes the weight away after the layer's call", "Use `LinearHead`, or `fully_shard`")
    operands = (input, weight) if bias is None else (input, weight, bias)
    fits = (
        weight.dim() == 2 and input.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    )
    if not (fits and input.numel() and len(weight) > 1 and input.device.type in DEVICES and _result_dtype(*operands)):
        return Obstacle("its operands are empty, or not those of an output layer", "Nothing needs to change", False)
    tokens = input.numel() // input.shape[-1]
    if is_too_small(input.device, tokens * len(weight), settings):
        reason = f"PyTorch's own loss is as fast on {tokens} x {len(weight)} logits"
        return Obstacle(reason, "Pass `always=True` to fuse it anyway", costly=False)
    return None


def _alias(parameter: Tensor) -> Tensor:
    """It shares the memory, and keeps today's shape and `requires_grad` whatever is assigned to the parameter."""
    if not is_plain(parameter):
        return parameter
    return parameter.view_as(parameter) if parameter.requires_grad and torch.is_grad_enabled() else parameter.detach()


class Matmul:
    """`F.linear(input, weight, bias)` as a call of `layer` asked for it. It copies all but the weight."""

    def __init__(
        self, layer: Module | None, settings: Settings, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> None:
        self.layer, self.settings, self.conditions = layer, settings, Conditions.now(input.device)
        self.dtype: Any = _result_dtype(input, weight)
        self.hidden = input.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        self.weight = _alias(weight)
        self.bias = None if bias is None else bias.to(self.dtype, copy=True)
        self.fsdp_hooks: list[Callable[..., Any]] = []
        self._version, self._sample = writes_to(self.weight), self._sampled()
        self._backwards = settings.backwards

    @property
    def operands(self) -> list[Tensor]:
        return [each for each in (self.hidden, self.weight, self.bias) if each is not None]

    def _sampled(self) -> Tensor | None:
        """The bits of one number of each class. Fused optimizers and writes to `.data` leave the version alone."""
        return sample_of(self.weight) if is_plain(self.weight) else None

    def _refuse_changed_weight(self) -> None:
        if writes_to(self.weight) != self._version:
            raise RuntimeError(_CHANGED)
        if self._sample is not None and (sample := self._sampled()) is not None:
            is_same = (self._sample == sample).all()
            is_late = self.settings.backwards != self._backwards
            if is_same.is_cuda and (not is_late or torch.cuda.is_current_stream_capturing()):
                assert_on_device(is_same, f"torch_fused_losses: {_CHANGED}")  # within a step, the host must not wait
            elif not is_same:
                raise RuntimeError(_CHANGED)

    def has_lost_weight(self) -> bool:
        return is_plain(self.weight) and self.weight.untyped_storage().nbytes() == 0

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """FSDP gathers the weight again if it has to, and once more in backward."""
        unit = None
        if self.has_lost_weight():
            if self.layer is not None and (unit := fsdp_unit_of(self.layer)) is not None:
                unit.unshard()
        try:
            yield
        finally:
            if unit is not None:
                unit.reshard()

    def check_weight(self) -> None:
        """Raise unless it is what it was."""
        if self.has_lost_weight():
            raise RuntimeError(_LOST)
        self._refuse_changed_weight()

    def watch(self, result: Tensor) -> None:
        """`result` was computed from the operands, so its gradient is the sign that backward has come."""
        if result.requires_grad:
            for hook in (*self.fsdp_hooks, self.settings.count_backward):
                result.register_hook(hook)

    def compute(self) -> Tensor:
        with self.gathered():
            self.check_weight()
            logits = F.linear(self.hidden, self.weight, self.bias)
        self.watch(logits)
        return logits
