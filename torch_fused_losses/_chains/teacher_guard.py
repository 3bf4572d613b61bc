"""Refusing a backward that would compute the teacher's logits again from a head that has changed.

The unfused program keeps those logits, so it may update its teacher before backward, as a moving average does. Such an
update often writes to `.data`, which autograd does not see. The two halves of the check are ops, so that a compiler
can neither drop one nor take both samples in backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_internals import assert_on_device

_CHANGED = (
    "the teacher's output layer has changed or been freed since its fused divergence, and backward needs it: "
    "update the teacher after backward, or call unfuse"
)


def sample_of(tensor: Tensor) -> Tensor:
    """The bits of a matrix's first column, or of all of a smaller tensor."""
    part = tensor.detach()[:, 0] if tensor.dim() == 2 else tensor.detach().flatten()
    return part.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _sampled(values: Tensor, watched: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return values.clone(), torch.cat([sample_of(each) for each in watched])


_watch = torch.library.custom_op("fused_losses::_watch_teacher", _sampled, mutates_args=())
_watch.register_fake(_sampled)


@torch.library.custom_op("fused_losses::_check_teacher", mutates_args=())
def _check(gradient: Tensor, watched: Sequence[Tensor], sample: Tensor) -> Tensor:
    if any(each.untyped_storage().nbytes() == 0 for each in watched):
        raise RuntimeError(_CHANGED)
    gradient, now = _sampled(gradient, watched)
    is_same = (now == sample).all()
    if not is_same.is_cpu:
        assert_on_device(is_same, f"torch_fused_losses: {_CHANGED}")  # the host must not wait
    elif not is_same:
        raise RuntimeError(_CHANGED)
    return gradient


_check.register_fake(lambda gradient, watched, sample: gradient.clone())


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (_, watched), (_, sample) = inputs, output
    ctx.save_for_backward(sample, *watched)


def _backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor, list[None]]:
    try:
        sample, *watched = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise RuntimeError(_CHANGED) from error
    return _check(gradient, watched, sample), [None] * len(watched)


_watch.register_autograd(_backward, setup_context=_setup)


def guarded(values: Any, watched: Sequence[Any]) -> Any:
    """`values`, whose gradient passes only while the `watched` tensors are what they are now."""
    return torch.ops.fused_losses._watch_teacher(values, [torch.detach(each) for each in watched])[0]
