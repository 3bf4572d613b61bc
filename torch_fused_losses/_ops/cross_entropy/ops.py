"""`_cross_entropy` on logits in memory, and its backward."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from ..common.autograd import SavedLoss, option_buffers
from ..common.spec import Forward, Gradients, OptionGradients, Wanted
from . import pointwise
from .passes import PASSES, Passes
from .spec import Backward, BackwardArgs, CrossEntropyArgs, InPlaceBackwardArgs, LogitGradients


@op("_cross_entropy", PASSES, inline=True)
def cross_entropy(passes: Passes, args: CrossEntropyArgs) -> Forward:
    return passes.forward(args.logits, args.loss, entropy=False, argmax=None)


@cross_entropy.register_fake
def _(args: CrossEntropyArgs) -> Forward:
    return Forward.empty(args.logits, math.prod(args.logits.shape[:-1]), args.loss.reduction)


def _write_gradient(passes: Passes, args: BackwardArgs | InPlaceBackwardArgs, grad_logits: Tensor) -> OptionGradients:
    options = option_buffers(args.logits, args.loss, args.wanted)
    out = Gradients(grad_logits, target=options.target, logit_scale=options.logit_scale)
    passes.backward(args.logits, args.loss, args.coefficients, out)
    return options


@op("_cross_entropy_backward", PASSES, inline=True)
def backward(passes: Passes, args: BackwardArgs) -> LogitGradients:
    """It writes the logits' gradient even if that is not wanted, since the others come from the same pass."""
    grad_logits = torch.empty_like(args.logits)
    return LogitGradients(grad_logits, _write_gradient(passes, args, grad_logits))


@backward.register_fake
def _(args: BackwardArgs) -> LogitGradients:
    return LogitGradients(torch.empty_like(args.logits), option_buffers(args.logits, args.loss, args.wanted))


@op("_cross_entropy_backward_", PASSES, inline=True)
def _backward_in_place(passes: Passes, args: InPlaceBackwardArgs) -> OptionGradients:
    return _write_gradient(passes, args, args.logits)


@_backward_in_place.register_fake
def _(args: InPlaceBackwardArgs) -> OptionGradients:
    return option_buffers(args.logits, args.loss, args.wanted)


def gradients(args: BackwardArgs, how: Backward) -> LogitGradients:
    logits, wanted, coefficients, loss = args
    if not any(wanted):
        return LogitGradients(None, OptionGradients())
    if how == "pointwise" and not (wanted.grad_target or wanted.grad_scale):
        return LogitGradients(pointwise.gradient(logits, loss, coefficients), OptionGradients())
    if how == "overwrite" and wanted.grad_input:
        logits = logits.detach()
        return LogitGradients(logits, _backward_in_place(InPlaceBackwardArgs(logits, wanted, coefficients, loss)))
    return backward(args)


class _Saved(NamedTuple):
    common: SavedLoss
    logits: Tensor
    backward: Backward


def _setup(ctx: Any, args: CrossEntropyArgs, out: Forward) -> None:
    save_for_backward(ctx, _Saved(SavedLoss(out.divisor, out.rows, args.loss), args.logits, args.backward))


def _differentiate(ctx: Any, grads: Forward, needs: Needs) -> GradientsByName:
    common, logits, how = load_saved(ctx)
    wanted = Wanted(needs["logits"], grad_target=needs["target"], grad_scale=needs["logit_scale"])
    found = gradients(BackwardArgs(logits, wanted, common.coefficients(grads.value), common.loss), how)
    return {"logits": found.logits, **common.option_gradients(needs, grads.value, found.options)}


cross_entropy.register_autograd(_setup, _differentiate, differentiable=lambda args, out: [out.value])
