"""`_sampled_softmax`: the fused head's passes on a `Sampled` head, whose bias may be wider than its matrices."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from ..common.autograd import SavedLoss
from ..common.spec import Forward, Gradients, OptionGradients, Row, Wanted
from ..linear.backward_ops import gradient_buffers
from ..linear.finishing_ops import refuse_stale_trace, rescale
from ..linear.passes import PASSES, Passes
from ..linear.spec import HeadGradients, RescaleArgs
from .spec import SampledArgs, SampledBackwardArgs, SampledResults


def _buffers(args: SampledArgs) -> HeadGradients:
    """For gradients that lack their scale, which float16 may not hold.

    The scale's gradient is the input's times the input, and its terms cancel: so that one is not rounded either.
    """
    input, weight, _ = args.head
    is_half = input.dtype == torch.float16
    dtype = args.sampled.positives.dtype if args.learns_scale or is_half else input.dtype
    grad_input = input.new_empty(input.shape, dtype=dtype) if args.wanted.grad_input else None
    others = gradient_buffers(args.head, args.wanted._replace(grad_input=False), weight.shape[0], wide_weight=is_half)
    return others._replace(input=grad_input)


@op(
    "_sampled_softmax",
    PASSES,
    sizes=lambda args: [args.loss.classes],
    flops=lambda args: args.head.flops(args.wanted, with_logits=True),
)
def sampled_softmax(passes: Passes, args: SampledArgs) -> SampledResults:
    request, gradients = (args.head, args.loss, False, None, args.workspace_bytes), _buffers(args)
    if any(args.wanted):
        return SampledResults(passes.forward_with_gradients(*request, Gradients(*gradients), args.sampled), gradients)
    return SampledResults(passes.forward(*request, args.sampled), gradients)


@sampled_softmax.register_fake
def _(args: SampledArgs) -> SampledResults:
    input = args.head.input
    return SampledResults(Forward.empty(input, input.shape[0], args.loss.reduction), _buffers(args))


@op(
    "_sampled_softmax_backward",
    PASSES,
    sizes=lambda args: [args.call.loss.classes],
    flops=lambda args: args.call.head.flops(args.call.wanted, with_logits=False),
)
def backward(passes: Passes, args: SampledBackwardArgs) -> HeadGradients:
    call, out = args.call, _buffers(args.call)
    passes.backward(
        call.head,
        call.loss,
        args.coefficients,
        saved_logits=None,
        workspace_bytes=call.workspace_bytes,
        out=Gradients(*out),
        needs_grad_input=call.wanted.grad_input,
        sampled=call.sampled,
    )
    return out


backward.register_fake(lambda args: _buffers(args.call))


class _Saved(NamedTuple):
    common: SavedLoss
    call: SampledArgs | None  # if backward recomputes the scores
    gradients: HeadGradients  # else those of forward
    in_forward: Wanted
    scale: Tensor | None
    input: Tensor | None  # if the scale is learned
    dtype: torch.dtype
    bias_dtype: torch.dtype


def _setup(ctx: Any, args: SampledArgs, out: SampledResults) -> None:
    saved = _Saved(
        SavedLoss(out.forward.divisor, out.forward.rows, args.loss),
        call=None if any(args.wanted) else args,
        gradients=out.gradients if any(args.wanted) else HeadGradients(),
        in_forward=args.wanted,
        scale=args.sampled.scale,
        input=args.head.input if args.learns_scale else None,
        dtype=args.head.input.dtype,
        bias_dtype=args.sampled.positives.dtype,
    )
    save_for_backward(ctx, saved)


def _boost(grad_positives: Tensor) -> Tensor:
    """The factor that lifts the scores' gradient to the top of float16's range. No entry exceeds its positive's."""
    sizes = grad_positives.abs().nan_to_num(0, 0)
    return 2.0**14 / F.pad(sizes, (0, 1), value=2.0**-60).amax()


def _differentiate(ctx: Any, grads: SampledResults, needs: Needs) -> GradientsByName:
    saved: _Saved = load_saved(ctx)
    common, grad_output, unscaled = saved.common, grads.forward.value, saved.gradients
    wanted = Wanted(needs["input"] or needs["scale"], needs["linear_weight"], needs["linear_bias"])
    prepared = (saved.in_forward if saved.call is None else wanted)._replace(grad_scale=saved.input is not None)
    refuse_stale_trace("sampled_softmax_loss", prepared, wanted._replace(grad_scale=needs["scale"]))
    grad_positives = common.rows[Row.TARGET_GRADIENT] * (grad_output / common.divisor)

    # Besides the scale, each of the `unscaled` gradients still lacks `factor / divisor`.
    factor, divisor = grad_output, common.divisor
    if saved.call is not None and any(wanted):
        factor = divisor.new_ones(())
        divisor = _boost(grad_positives) if saved.dtype == torch.float16 else factor
        coefficients = common.coefficients(grad_output * divisor)
        unscaled = backward(SampledBackwardArgs(saved.call._replace(wanted=wanted), coefficients))

    gradients = {"positives": grad_positives, **common.option_gradients(needs, grad_output, OptionGradients())}
    scaled = factor if saved.scale is None else factor * saved.scale
    for name, gradient in unscaled.by_name().items():
        if needs[name]:
            by, dtype = (factor, saved.bias_dtype) if name == "linear_bias" else (scaled, saved.dtype)
            gradients[name] = rescale(RescaleArgs(gradient, by, divisor, dtype))
    if needs["scale"]:
        assert unscaled.input is not None and saved.input is not None
        gradients["scale"] = ((unscaled.input * saved.input).sum(1) * factor).sum() / divisor
    return gradients


sampled_softmax.register_autograd(_setup, _differentiate, differentiable=lambda args, out: [out.forward.value])
