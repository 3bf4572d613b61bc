"""The options that reshape logits: `softcap * tanh(logit_scale * z / softcap) / temperature`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._ops.common.spec import statistics_dtype
from .._runtime.checks import FLOATS, IDS, as_scalar, check_number, check_tensor, warn_if_rounded
from .._runtime.torch_internals import assert_on_device, is_observed

# The kernels multiply by a cap's reciprocal, which float32 must hold with room to spare.
_WIDEST_CAP = 2.0**100


def checked_scale(scale: float | Tensor, like: Tensor, temperature: float = 1.0) -> Tensor | None:
    """`scale / temperature` as a 0-d tensor, or None for no scale."""
    wide = statistics_dtype(like)
    if isinstance(scale, Tensor):
        check_tensor("logit_scale", scale, like)
        scale = as_scalar("logit_scale", scale)
        return scale if temperature == 1 else scale.to(wide) / temperature
    scale = check_number("logit_scale", scale) / temperature
    if abs(scale) > torch.finfo(wide).max:
        raise ValueError(f"logit_scale / temperature must fit in {wide}, got {scale}")
    return None if scale == 1 else like.new_full((), scale, dtype=wide)


def _checked_cap(softcap: float | None, like: Tensor, temperature: float) -> float | None:
    if softcap is None:
        return None
    if (softcap := check_number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    softcap /= temperature
    if like.dtype == torch.float64:
        return softcap
    if softcap < 1 / _WIDEST_CAP:
        raise ValueError(f"softcap / temperature is too small for float32, got {softcap}")
    return None if softcap > _WIDEST_CAP else softcap  # such a cap changes no bit of a logit below 2**88


def _inverse_by_token(temperature: Tensor, like: Tensor, row_shape: Sequence[int], live: Tensor | None) -> Tensor:
    check_tensor("temperature", temperature, like, FLOATS + IDS)
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature gets no gradient: detach it, or learn its inverse as logit_scale")
    if statically_known_true(temperature.numel() == 1):
        temperature = temperature.reshape(())
    elif temperature.shape != tuple(row_shape):
        raise ValueError(
            f"temperature must be one number, or have the tokens' shape {tuple(row_shape)}, "
            f"got {tuple(temperature.shape)}"
        )
    warn_if_rounded("temperature", temperature, "a number or a float32 tensor that no mixed-precision policy sees")
    inverse = temperature.detach().to(statistics_dtype(like)).reciprocal().expand(row_shape)
    inverse = inverse if live is None else inverse.where(live, 1)
    is_valid, message = ((inverse > 0) & (inverse < torch.inf)).all(), "temperature must be positive and finite"
    if not is_valid.is_cpu or is_observed([is_valid]):
        assert_on_device(is_valid, f"torch_fused_losses: {message} at each token that is not ignored")
    elif not is_valid:
        raise ValueError(f"{message} at each token that is not ignored")
    return inverse.reshape(math.prod(row_shape))


def checked_logit_options(
    like: Tensor,
    row_shape: Sequence[int],
    target: Tensor,
    ignore_index: int,
    logit_scale: float | Tensor,
    softcap: float | None,
    temperature: float | Tensor,
) -> tuple[Tensor | None, Tensor | None, float | None]:
    """The fields `logit_scale`, `inverse_temperature` and `softcap` of a `Loss`.

    A number costs the kernels nothing, since `c * tanh(s * z / c) / t` is the cap `c / t` on the scale `s / t`.
    """
    inverse = None
    if isinstance(temperature, Tensor):
        live = None if target.is_floating_point() else target.long() != ignore_index
        live = live.any(-1) if live is not None and live.dim() > len(row_shape) else live
        inverse, temperature = _inverse_by_token(temperature, like, row_shape, live), 1.0
    elif (temperature := check_number("temperature", temperature)) <= 0:
        raise ValueError(f"temperature must be positive, got {temperature}")
    return checked_scale(logit_scale, like, temperature), inverse, _checked_cap(softcap, like, temperature)
