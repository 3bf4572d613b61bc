"""What the ops have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.saved_tensors import save_tensors, saved_tensors
from .objective import sample_weight_gradient
from .options import Loss
from .spec import GradCoefficients, statistics_dtype

_TENSORS = Loss._fields.index("softcap")  # the tensors of a `Loss` come first
_CLASSES = Loss._fields.index("classes") - len(Loss._fields)


def classes_of(*arguments: Any) -> tuple[int]:
    """As an op's `sizes`. A shard may have no class."""
    return (arguments[_CLASSES],)


def or_empty(like: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    """An op's outputs, with an empty tensor for each that was not asked for."""
    return tuple([like.new_empty(0) if tensor is None else tensor for tensor in tensors])


def argmax_buffer(like: Tensor, tokens: int, wanted: bool) -> Tensor | None:
    return like.new_empty(tokens, dtype=torch.int64) if wanted else None


def unflatten(arguments: Sequence[Any]) -> tuple[GradCoefficients, Loss]:
    """The last arguments of a backward op."""
    fields = len(GradCoefficients._fields)
    return GradCoefficients(*arguments[:fields]), Loss(*arguments[fields:])


def option_gradients(like: Tensor, loss: Loss, of_target: bool, of_scale: bool) -> dict[str, Tensor | None]:
    """Buffers for the gradients of a probability target and of the logit scale."""
    target = None
    if of_target:
        target = loss.target.new_empty(loss.target.shape)
        if loss.classes < target.shape[-1]:
            target[..., loss.classes :].zero_()
    return {"target": target, "logit_scale": like.new_zeros((), dtype=statistics_dtype(like)) if of_scale else None}


def save(ctx: Any, loss: Loss, constants: Sequence[Tensor], *tensors: Tensor | None) -> None:
    """`constants` are the outputs without a gradient, from the divisor and the `Row` table on.

    The other outputs are not saved, so callers may go on to change them in place.
    """
    save_tensors(ctx, *constants[:2], *loss[:_TENSORS], *tensors)
    ctx.options = loss[_TENSORS:]
    ctx.mark_non_differentiable(*constants)
    ctx.set_materialize_grads(False)


class Saved:
    """What `save` kept, read once, as activation checkpointing requires."""

    def __init__(self, ctx: Any) -> None:
        self.divisor, self.rows, *tensors = saved_tensors(ctx)
        self.loss = Loss(*tensors[:_TENSORS], *ctx.options)
        self.tensors = tensors[_TENSORS:]
        needs = ctx.needs_input_grad[-len(Loss._fields) :]
        self.of_target, _, self.of_sample_weight, self.of_scale = needs[:4]

    def loss_gradients(
        self, grad_output: Tensor, target: Tensor | None, scale: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """One entry for each field of `Loss`."""
        return (
            target if self.of_target else None,
            None,
            sample_weight_gradient(self.rows, grad_output, self.divisor, self.loss) if self.of_sample_weight else None,
            scale if self.of_scale else None,
            *[None] * (len(Loss._fields) - 4),
        )
