"""The options that reshape raw logits, and their formula in PyTorch. `kernels/transform.py` has it in Triton::

raw --(times logit_scale)--> scaled --(softcap * tanh(scaled / softcap), over temperature)--> z
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._runtime.checks import FLOATS, IDS, as_scalar, check_number, check_tensor, warn_if_rounded
from ..._runtime.torch_internals import assert_on_device, is_observed
from .dtypes import statistics_dtype
from .options import Call, option

# The kernels multiply by a cap's reciprocal, which float32 must hold with room to spare.
_WIDEST_CAP = 2.0**100

# A field that is not named here gets the schedules that are right for any function.
_ROW_FACTORS = ("logit_scale", "inverse_temperature")  # backward applies each once for a whole row
_SMOOTH = (*_ROW_FACTORS, "softcap")  # a rounded `z` gives their slope well enough


class LogitTransform(NamedTuple):
    """The checked options, as the ops take them. None leaves a step out."""

    logit_scale: Tensor | None = None  # 0-d
    inverse_temperature: Tensor | None = None  # (N,), and one at ignored tokens
    softcap: float | None = None

    def _uses_more_than(self, names: tuple[str, ...]) -> bool:
        return any([value is not None and name not in names for name, value in zip(self._fields, self, strict=True)])

    @property
    def has_slope(self) -> bool:
        """Whether `times_slope` does anything."""
        return self._uses_more_than(_ROW_FACTORS)

    @property
    def needs_exact_logits(self) -> bool:
        """Whether the slope may jump, so that a rounded `z` could land on the wrong side."""
        return self._uses_more_than(_SMOOTH)

    def apply(self, raw: Tensor) -> Tensor:
        """`z`, for raw logits with a row for each token."""
        z = raw.to(statistics_dtype(raw))
        if self.logit_scale is not None:
            z = z * self.logit_scale
        if self.softcap is not None:
            z = (z / self.softcap).tanh_().mul_(self.softcap)
        if self.inverse_temperature is not None:
            z = z * self.inverse_temperature.view(*z.shape[:-1], 1)
        return z

    def times_slope(self, gradient: Tensor, z: Tensor, inverse: Tensor | float) -> Tensor:
        """Times the part of the derivative that differs from class to class. That of `tanh` is `1 - tanh ** 2`."""
        if self.softcap is not None:
            gradient = (z / (self.softcap * inverse)).square_().neg_().add_(1).mul_(gradient)
        return gradient

    def grad_scaled(self, grad_z: Tensor, z: Tensor) -> Tensor:
        """From the gradient of `z` to that of the scaled logits."""
        if self.inverse_temperature is None:
            return self.times_slope(grad_z, z, 1)
        inverse = self.inverse_temperature.view(*z.shape[:-1], 1)
        return self.times_slope(grad_z, z, inverse) * inverse

    def for_rows(self, index: Tensor) -> "LogitTransform":
        inverse = self.inverse_temperature
        return self if inverse is None else self._replace(inverse_temperature=inverse[index])

    def detach(self) -> "LogitTransform":
        return self if self.logit_scale is None else self._replace(logit_scale=self.logit_scale.detach())


def _inverse_by_token(value: Tensor, call: Call) -> Tensor:
    like, row_shape, _, target, checked = call
    check_tensor("temperature", value, like, FLOATS + IDS)
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature gets no gradient: detach it, or learn its inverse as logit_scale")
    if statically_known_true(value.numel() == 1):
        value = value.reshape(())
    elif value.shape != tuple(row_shape):
        raise ValueError(
            f"temperature must be one number, or have the tokens' shape {tuple(row_shape)}, got {tuple(value.shape)}"
        )
    warn_if_rounded("temperature", value, "a number or a float32 tensor that no mixed-precision policy sees")
    inverse = value.detach().to(statistics_dtype(like)).reciprocal().expand(row_shape)
    if not target.is_floating_point():
        live = target.long() != checked["ignore_index"]
        inverse = inverse.where(live.any(-1) if live.dim() > len(row_shape) else live, 1)
    is_valid, message = ((inverse > 0) & (inverse < torch.inf)).all(), "temperature must be positive and finite"
    if not is_valid.is_cpu or is_observed([is_valid]):
        assert_on_device(is_valid, f"torch_fused_losses: {message} at each token that is not ignored")
    elif not is_valid:
        raise ValueError(f"{message} at each token that is not ignored")
    return inverse.reshape(math.prod(row_shape))


@option("float", 1.0, or_tensor=True, for_statistics=True)
def temperature(value: float | Tensor, call: Call) -> float | Tensor:
    """Divides the logits last. A number, or a tensor of one element or of the tokens' shape."""
    if isinstance(value, Tensor):
        return _inverse_by_token(value, call)
    if (value := check_number("temperature", value)) <= 0:
        raise ValueError(f"temperature must be positive, got {value}")
    return value


def _folded_temperature(call: Call) -> float:
    """A number `t` costs the kernels nothing: `c * tanh(s * raw / c) / t` is the cap `c / t` on the scale `s / t`."""
    return 1.0 if isinstance(value := call.checked["temperature"], Tensor) else value


def checked_scale(scale: float | Tensor, like: Tensor, divisor: float = 1.0) -> Tensor | None:
    """`scale / divisor` as a 0-d tensor, or None for no scale."""
    wide = statistics_dtype(like)
    if isinstance(scale, Tensor):
        check_tensor("logit_scale", scale, like)
        scale = as_scalar("logit_scale", scale)
        return scale if divisor == 1 else scale.to(wide) / divisor
    if (scale := check_number("logit_scale", scale) / divisor) == 1:
        return None
    if abs(scale) > torch.finfo(wide).max:
        raise ValueError(f"logit_scale / temperature must fit in {wide}, got {scale}")
    return like.new_full((), scale, dtype=wide)


@option("float", 1.0, or_tensor=True, for_statistics=True, checks_default=True)
def logit_scale(value: float | Tensor, call: Call) -> Tensor | None:
    """Multiplies the logits. A 0-d tensor may be learned."""
    return checked_scale(value, call.like, _folded_temperature(call))


@option("float?", None, for_statistics=True)
def softcap(value: float | None, call: Call) -> float | None:
    """Turns the scaled logits `z` into `softcap * tanh(z / softcap)`."""
    if value is None:
        return None
    if (value := check_number("softcap", value)) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {value}")
    value /= _folded_temperature(call)
    if call.like.dtype == torch.float64:
        return value
    if value < 1 / _WIDEST_CAP:
        raise ValueError(f"softcap / temperature is too small for float32, got {value}")
    return None if value > _WIDEST_CAP else value  # such a cap changes no bit of a logit below 2**88


def transform_of(checked: dict[str, Any]) -> LogitTransform:
    return LogitTransform(
        logit_scale=checked["logit_scale"],
        inverse_temperature=checked["temperature"] if isinstance(checked["temperature"], Tensor) else None,
        softcap=checked["softcap"],
    )
