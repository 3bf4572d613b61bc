"""What the ops have in common."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._loss import Loss, statistics_dtype
from .._objective import sample_weight_gradient


def on_kernel_device(tensor: Tensor) -> bool:
    return tensor.is_cuda


def runs_kernels(tensor: Tensor) -> bool:
    return on_kernel_device(tensor) and tensor.dtype != torch.float64 and tensor.numel() > 0


def implementation(module: str, tensor: Tensor) -> ModuleType:
    """The module of this name in `_kernels` or in `_plain`. Triton is imported only once a tensor needs it."""
    return _import("_kernels" if runs_kernels(tensor) else "_plain", module)


@functools.cache
def _import(package: str, module: str) -> ModuleType:
    return importlib.import_module(f"torch_fused_losses.{package}.{module}")


def or_empty(like: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    """An op's outputs, with an empty tensor for each that was not asked for."""
    return tuple([like.new_empty(0) if tensor is None else tensor for tensor in tensors])


def option_gradients(like: Tensor, loss: Loss, of_target: bool, of_scale: bool) -> dict[str, Tensor | None]:
    """Buffers for the gradients of a probability target and of the logit scale."""
    target = None
    if of_target:
        target = loss.target.new_empty(loss.target.shape)
        if loss.classes < target.shape[-1]:
            target[..., loss.classes :].zero_()
    return {"target": target, "logit_scale": like.new_zeros((), dtype=statistics_dtype(like)) if of_scale else None}


def save(ctx: Any, loss: Loss, output: tuple[Tensor, ...], *tensors: Tensor | None) -> None:
    # The loss itself is not saved, so callers may go on to change it in place.
    _, divisor, rows = output[:3]
    ctx.save_for_backward(divisor, rows, *loss[:4], *tensors)
    ctx.options = loss[4:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


class Saved:
    """What `save` kept, read once, as activation checkpointing requires."""

    def __init__(self, ctx: Any) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "torch_fused_losses has no second derivatives: call backward without create_graph=True, "
                "or use torch.nn.functional.cross_entropy for this loss"
            )
        self.divisor, self.rows, *tensors = ctx.saved_tensors
        self.loss = Loss(*tensors[:4], *ctx.options)
        self.tensors = tensors[4:]
        needs = ctx.needs_input_grad[-len(Loss._fields) :]
        self.of_target, _, self.of_sample_weight, self.of_scale = needs[:4]

    def loss_gradients(
        self, upstream: Tensor, target: Tensor | None, scale: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """One entry for each field of `Loss`."""
        return (
            target if self.of_target else None,
            None,
            sample_weight_gradient(self.rows, upstream, self.divisor, self.loss) if self.of_sample_weight else None,
            scale if self.of_scale else None,
            *[None] * (len(Loss._fields) - 4),
        )
