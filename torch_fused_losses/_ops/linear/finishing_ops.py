"""The ops with which backward finishes the gradients that forward computed, once the upstream gradient is known."""

from torch import Tensor

from ..._runtime import runner
from ..._runtime.op import op
from ..._runtime.torch_internals import is_observed, is_traced_for_a_compiler, keeps_graph, known_number
from ..common.spec import Wanted
from .fallback import scaled
from .passes import PASSES, Passes
from .spec import HeadGradients, MultiplyArgs, RescaleArgs, ScaleArgs


def refuse_stale_trace(name: str, prepared: Wanted, wanted: Wanted) -> None:
    """A traced graph keeps its schedule, also if more of its inputs are trained later."""
    if any([want and not have for want, have in zip(wanted, prepared, strict=True)]):
        raise RuntimeError(f"{name} was traced with fewer inputs requiring gradients than it has now: trace it again")


def _empty_rescaled(args: RescaleArgs) -> Tensor:
    return args.gradient.new_empty(args.gradient.shape, dtype=args.dtype)


@op("_rescale", PASSES, inline=True)
def rescale(passes: Passes, args: RescaleArgs) -> Tensor:
    """Out of place, so that backward can run again."""
    out = _empty_rescaled(args)
    passes.rescale(args.gradient, args.grad_output, args.divisor, out)
    return out


rescale.register_fake(_empty_rescaled)


@op("_rescale_", PASSES)
def _rescale_in_place(passes: Passes, args: ScaleArgs) -> None:
    for gradient in (args.grad_input, args.grad_weight, args.grad_bias):
        if gradient is not None and gradient.numel():
            passes.rescale(gradient, args.grad_output, args.divisor, gradient)


_rescale_in_place.register_fake(lambda args: None)


def _may_race_in_place(gradient: Tensor) -> bool:
    """Inductor joins an in-place formula with a sum that follows it, such as that for an earlier layer's bias.

    Where its tile has fewer elements than threads, several warps load each element with no barrier. The sum may then
    take elements that are already scaled. An empty gradient must keep the formula, which Inductor folds away: the
    backward of a slice would read the first element of an empty clone.
    """
    sizes = [size for size in map(known_number, gradient.shape) if size is not None]  # Inductor tiles for these
    return runner.on_kernel_device(gradient) and 0 < min(sizes, default=0) < 128


def finished(gradients: HeadGradients, grad_output: Tensor, divisor: Tensor | None) -> HeadGradients:
    """Forward's gradients times `grad_output / divisor`, in their own memory unless backward may run again."""
    given = [each for each in gradients if each is not None]
    if given and not keeps_graph() and not is_observed([grad_output, *given]):
        _rescale_in_place(ScaleArgs(grad_output, divisor, *gradients))
        return gradients

    def copy(gradient: Tensor) -> Tensor:
        if not is_traced_for_a_compiler(gradient):
            return rescale(RescaleArgs(gradient, grad_output, divisor, gradient.dtype))
        # Inductor writes a formula's result, or a clone, over a tensor that it may reuse.
        if _may_race_in_place(gradient):
            clone = gradient.clone()
            _rescale_in_place(ScaleArgs(grad_output, divisor, clone, None, None))
            return clone
        return scaled(gradient, grad_output if divisor is None else grad_output / divisor).to(gradient.dtype)

    return HeadGradients(*[None if each is None else copy(each) for each in gradients])


def _empty_grad_weight(args: MultiplyArgs) -> Tensor:
    return args.factors.hidden.new_empty((args.weight_rows, args.factors.hidden.shape[1]))


@op("_multiply_factors", PASSES)
def multiply_factors(passes: Passes, args: MultiplyArgs) -> Tensor:
    out = _empty_grad_weight(args)
    if args.classes < args.weight_rows:
        out[args.classes :].zero_()
    passes.multiply_factors(args.factors, args.scale, out[: args.classes])
    return out


multiply_factors.register_fake(_empty_grad_weight)
