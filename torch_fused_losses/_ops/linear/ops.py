"""`_linear_cross_entropy`. Its loops stay opaque: Inductor would keep every chunk alive."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from ..common.autograd import SavedLoss
from ..common.loss import Loss
from ..common.spec import Forward, Gradients, OptionGradients, Wanted, argmax_buffer, or_empty
from .backward_ops import as_only_reader, backward, gradient_buffers, spare_beside
from .finishing_ops import finished, multiply_factors, refuse_stale_trace
from .passes import PASSES, Passes
from .spec import (
    NO_DIAGNOSTICS,
    BackwardArgs,
    Diagnostics,
    Head,
    HeadGradients,
    LinearArgs,
    LinearResults,
    MultiplyArgs,
    SavedLogits,
    WeightFactors,
    averages,
)


def forward_buffers(args: LinearArgs) -> tuple[Tensor | None, HeadGradients, WeightFactors | None, SavedLogits | None]:
    input, wanted, classes = args.head.input, args.in_forward, args.loss.classes
    return (
        argmax_buffer(input, input.shape[0], args.argmax),
        gradient_buffers(args.head, wanted._replace(grad_weight=False) if args.in_factors else wanted, classes),
        WeightFactors.empty(input, classes) if args.in_factors else None,
        SavedLogits.if_they_fit(input, classes, args.most_saved),
    )


def forward_alone(
    passes: Passes,
    head: Head,
    loss: Loss,
    entropy: bool,
    argmax: Tensor | None,
    workspace_bytes: int,
    room: SavedLogits | None,
    diagnostics: Diagnostics = NO_DIAGNOSTICS,
) -> Forward:
    saved = room and room.unless_stub(head)
    if head.input.is_meta and room is not None:  # the op is being precompiled, so add what other token counts need
        other = SavedLogits.empty(head.input, loss.classes) if saved is None else None
        passes.forward(head, loss, entropy, argmax, workspace_bytes, saved_logits=other, diagnostics=diagnostics)
    spare_bytes = spare_beside(saved, head, workspace_bytes)
    return passes.forward(head, loss, entropy, argmax, spare_bytes, saved_logits=saved, diagnostics=diagnostics)


def flops(args: LinearArgs) -> int:
    """A gradient that forward takes on is counted there, even if it leaves the matmul to `_multiply_factors`."""
    return args.head.flops(args.in_forward, with_logits=True)


@op("_linear_cross_entropy", PASSES, flops=flops)
def linear_cross_entropy(passes: Passes, args: LinearArgs) -> LinearResults:
    argmax, gradients, factors, saved_logits = forward_buffers(args)
    request = args.head, args.loss, args.entropy, argmax, args.workspace_bytes
    if any(args.in_forward):
        out = Gradients(*gradients)
        forward = passes.forward_with_gradients(*request, out, weight_factors=factors, averages=averages(args.loss))
    else:
        forward = forward_alone(passes, *request, saved_logits)
    return LinearResults(forward, or_empty(argmax, args.head.input), gradients, factors, saved_logits)


def fake(args: LinearArgs) -> LinearResults:
    input, (argmax, gradients, factors, saved_logits) = args.head.input, forward_buffers(args)
    forward = Forward.empty(input, input.shape[0], args.loss.reduction)
    return LinearResults(forward, or_empty(argmax, input), gradients, factors, saved_logits)


linear_cross_entropy.register_fake(fake)


class _SavedHead(NamedTuple):
    """For a backward that starts from the logits."""

    common: SavedLoss
    head: Head
    workspace_bytes: int
    saved_logits: SavedLogits | None


class _SavedGradients(NamedTuple):
    """For a backward that finishes the gradients of forward."""

    common: SavedLoss
    gradients: HeadGradients
    factors: WeightFactors | None
    in_forward: Wanted
    has_averaged: bool
    weight_rows: int


def setup(ctx: Any, args: LinearArgs, out: LinearResults) -> None:
    common, weight_rows = SavedLoss(out.forward.divisor, out.forward.rows, args.loss), args.head.linear_weight.shape[0]
    if any(args.in_forward):
        factors = out.factors if args.in_factors else None
        saved = _SavedGradients(common, out.gradients, factors, args.in_forward, averages(args.loss), weight_rows)
        save_for_backward(ctx, saved)
    else:
        saved_logits = None if statically_known_true(args.most_saved == 0) else out.saved_logits
        save_for_backward(ctx, _SavedHead(common, args.head, args.workspace_bytes, saved_logits))


def _finish(saved: _SavedGradients, grad_output: Tensor, wanted: Wanted) -> HeadGradients:
    refuse_stale_trace("linear_cross_entropy", saved.in_forward, wanted)
    divisor, factors = None if saved.has_averaged else saved.common.divisor, saved.factors
    grad_input, grad_weight, grad_bias = saved.gradients
    unscaled = HeadGradients(
        grad_input if wanted.grad_input else None,
        grad_weight if wanted.grad_weight and factors is None else None,
        grad_bias if wanted.grad_bias else None,
    )
    gradients = finished(unscaled, grad_output, divisor)
    if wanted.grad_weight and factors is not None:
        scale = grad_output if divisor is None else grad_output / divisor
        product = MultiplyArgs(factors, scale, saved.weight_rows, saved.common.loss.classes)
        return gradients._replace(linear_weight=multiply_factors(product))
    return gradients


def differentiate(ctx: Any, grads: LinearResults, needs: Needs) -> GradientsByName:
    saved, wanted, grad_output = load_saved(ctx), Wanted.of(needs), grads.forward.value
    head, options = HeadGradients(), OptionGradients()
    if isinstance(saved, _SavedGradients):
        head = _finish(saved, grad_output, wanted)
    elif any(wanted):
        call = BackwardArgs(
            saved.head, saved.workspace_bytes, wanted, saved.common.coefficients(grad_output), saved.common.loss
        )
        head, options = backward(as_only_reader(call, saved.saved_logits))
    return {**head.by_name(), **saved.common.option_gradients(needs, grad_output, options)}


linear_cross_entropy.register_autograd(setup, differentiate, differentiable=lambda args, out: [out.forward.value])
