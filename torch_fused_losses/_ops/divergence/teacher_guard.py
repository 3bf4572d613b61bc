"""Refusing a backward that would compute the teacher's logits again from a head that has changed.

The unfused program keeps those logits, so it may update its teacher before backward, as a moving average does. Such an
update often writes to `.data`, which autograd does not see. The two halves of the check are ops, so that a compiler
can neither drop one nor take both samples in backward.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.autograd import load_saved, save_for_backward
from ..._runtime.torch_internals import assert_on_device
from .spec import Teacher

_CHANGED = (
    "the teacher's output layer has changed or been freed since its divergence was taken, or its input has, and "
    "backward needs both: update the teacher after backward, or call unfuse on a fused one"
)


def sample_of(tensor: Tensor) -> Tensor:
    """The bits of a matrix's first column, or of all of a smaller tensor."""
    part = (tensor.detach()[:, :1] if tensor.dim() == 2 else tensor.detach()).flatten()
    return part.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _sampled(
    values: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    return values.clone(), torch.cat([sample_of(each) for each in (input, weight, bias, scale) if each is not None])


_watch = torch.library.custom_op("fused_losses::_watch_teacher", _sampled, mutates_args=())
_watch.register_fake(_sampled)


@torch.library.custom_op("fused_losses::_check_teacher", mutates_args=())
def _check(
    gradient: Tensor, sample: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None
) -> Tensor:
    watched = input, weight, bias, scale
    if any(each is not None and each.numel() and not each.untyped_storage().nbytes() for each in watched):
        raise RuntimeError(_CHANGED)
    gradient, now = _sampled(gradient, *watched)
    is_same = (now == sample).all()
    if not is_same.is_cpu:
        assert_on_device(is_same, f"torch_fused_losses: {_CHANGED}")  # the host must not wait
    elif not is_same:
        raise RuntimeError(_CHANGED)
    return gradient


_check.register_fake(lambda gradient, *_: gradient.clone())


class _Saved(NamedTuple):
    sample: Tensor
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (_, *watched), (_, sample) = inputs, output
    save_for_backward(ctx, _Saved(sample, *watched))


def _backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    try:
        saved: _Saved = load_saved(ctx)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise RuntimeError(_CHANGED) from error
    return _check(gradient, *saved), None, None, None, None


_watch.register_autograd(_backward, setup_context=_setup)


def guarded(values: Tensor, teacher: Teacher) -> Tensor:
    """`values`, whose gradient passes only while the teacher's tensors are what they are now."""
    input, weight, bias, scale, _ = teacher
    values, _ = _watch(values, input, weight, bias, scale)
    return values
