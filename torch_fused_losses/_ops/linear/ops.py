"""`_linear_cross_entropy` and its backward. Their loops stay opaque: Inductor would keep every chunk alive."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from ..common.autograd import SavedLoss, option_buffers
from ..common.spec import Forward, Gradients, OptionGradients, Wanted, argmax_buffer, or_empty
from .finishing_ops import multiply_factors, refuse_stale_trace, rescale
from .passes import PASSES, Passes
from .spec import (
    BackwardArgs,
    BackwardResults,
    Head,
    HeadGradients,
    LinearArgs,
    LinearResults,
    MultiplyArgs,
    RescaleArgs,
    WeightFactors,
)


def gradient_buffers(head: Head, wanted: Wanted, classes: int, wide_weight: bool = False) -> HeadGradients:
    """The rows of padding, which no pass writes, are zero."""

    def by_class(like: Tensor, dtype: torch.dtype) -> Tensor:
        buffer = like.new_empty(like.shape, dtype=dtype)
        if classes < like.shape[0]:
            buffer[classes:].zero_()
        return buffer

    input, weight, bias = head
    return HeadGradients(
        input.new_empty(input.shape) if wanted.grad_input else None,
        by_class(weight, torch.float32 if wide_weight else weight.dtype) if wanted.grad_weight else None,
        by_class(bias, bias.dtype) if wanted.grad_bias and bias is not None else None,
    )


def _forward_buffers(args: LinearArgs) -> tuple[Tensor | None, HeadGradients, WeightFactors | None]:
    input, wanted, factors = args.head.input, args.in_forward, None
    if args.weight_form == "factors":
        wanted, factors = wanted._replace(grad_weight=False), WeightFactors.empty(input, args.loss.classes)
    argmax = argmax_buffer(input, input.shape[0], args.argmax)
    return argmax, gradient_buffers(args.head, wanted, args.loss.classes, args.weight_form == "wide"), factors


# A gradient that forward takes on is counted there, even if it leaves the matmul to `_multiply_factors`.
@op("_linear_cross_entropy", PASSES, flops=lambda args: args.head.flops(args.in_forward, with_logits=True))
def linear_cross_entropy(passes: Passes, args: LinearArgs) -> LinearResults:
    argmax, gradients, factors = _forward_buffers(args)
    request = args.head, args.loss, args.entropy, argmax, args.workspace_bytes
    if any(args.in_forward):
        forward = passes.forward_with_gradients(*request, Gradients(*gradients), weight_factors=factors)
    else:
        forward = passes.forward(*request)
    return LinearResults(forward, or_empty(argmax, args.head.input), gradients, factors)


@linear_cross_entropy.register_fake
def _(args: LinearArgs) -> LinearResults:
    input, (argmax, gradients, factors) = args.head.input, _forward_buffers(args)
    forward = Forward.empty(input, input.shape[0], args.loss.reduction)
    return LinearResults(forward, or_empty(argmax, input), gradients, factors)


def _backward_buffers(args: BackwardArgs, wanted: Wanted) -> BackwardResults:
    head, loss = args.head, args.loss
    return BackwardResults(gradient_buffers(head, wanted, loss.classes), option_buffers(head.input, loss, wanted))


@op(
    "_linear_cross_entropy_backward",
    PASSES,
    sizes=lambda args: [args.loss.classes],
    flops=lambda args: args.head.flops(args.wanted, with_logits=False),
)
def backward(passes: Passes, args: BackwardArgs) -> BackwardResults:
    # The pass allocates the input's gradient last, in the place of its workspace.
    head, options = _backward_buffers(args, args.wanted._replace(grad_input=False))
    grad_input = passes.backward(
        args.head,
        args.loss,
        args.coefficients,
        args.saved_logits,
        args.workspace_bytes,
        Gradients(*head, *options),
        args.wanted.grad_input,
    )
    return BackwardResults(head._replace(input=grad_input), options)


backward.register_fake(lambda args: _backward_buffers(args, args.wanted))


class _SavedHead(NamedTuple):
    """For a backward that recomputes the logits."""

    common: SavedLoss
    head: Head
    workspace_bytes: int


class _SavedGradients(NamedTuple):
    """For a backward that finishes the gradients of forward."""

    common: SavedLoss
    gradients: HeadGradients
    factors: WeightFactors | None
    in_forward: Wanted
    dtype: torch.dtype
    weight_rows: int


def _setup(ctx: Any, args: LinearArgs, out: LinearResults) -> None:
    common, (input, weight, _) = SavedLoss(out.forward.divisor, out.forward.rows, args.loss), args.head
    if any(args.in_forward):
        factors = out.factors if args.weight_form == "factors" else None
        save_for_backward(
            ctx, _SavedGradients(common, out.gradients, factors, args.in_forward, input.dtype, weight.shape[0])
        )
    else:
        save_for_backward(ctx, _SavedHead(common, args.head, args.workspace_bytes))


def _finish(saved: _SavedGradients, grad_output: Tensor, wanted: Wanted) -> HeadGradients:
    refuse_stale_trace("linear_cross_entropy", saved.in_forward, wanted)
    divisor, classes = saved.common.divisor, saved.common.loss.classes

    def rescaled(gradient: Tensor | None, is_wanted: bool) -> Tensor | None:
        if gradient is None or not is_wanted:
            return None
        return rescale(
            RescaleArgs(gradient, grad_output, divisor, saved.dtype if gradient.dim() == 2 else gradient.dtype)
        )

    grad_input = rescaled(saved.gradients.input, wanted.grad_input)
    if wanted.grad_weight and saved.factors is not None:
        grad_weight = multiply_factors(MultiplyArgs(saved.factors, grad_output, divisor, saved.weight_rows, classes))
        return HeadGradients(grad_input, grad_weight, rescaled(saved.gradients.linear_bias, wanted.grad_bias))
    return HeadGradients(
        grad_input,
        rescaled(saved.gradients.linear_weight, wanted.grad_weight),
        rescaled(saved.gradients.linear_bias, wanted.grad_bias),
    )


def _differentiate(ctx: Any, grads: LinearResults, needs: Needs) -> GradientsByName:
    saved, wanted, grad_output = load_saved(ctx), Wanted.of(needs), grads.forward.value
    head, options = HeadGradients(), OptionGradients()
    if isinstance(saved, _SavedGradients):
        head = _finish(saved, grad_output, wanted)
    elif any(wanted):
        coefficients = saved.common.coefficients(grad_output)
        head, options = backward(
            BackwardArgs(saved.head, saved.workspace_bytes, wanted, coefficients, saved.common.loss)
        )
    return {**head.by_name(), **saved.common.option_gradients(needs, grad_output, options)}


linear_cross_entropy.register_autograd(_setup, _differentiate, differentiable=lambda args, out: [out.forward.value])
