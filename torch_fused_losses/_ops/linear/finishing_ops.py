"""The ops with which backward finishes the gradients that forward computed, once the upstream gradient is known."""

from torch import Tensor

from ..._runtime.op import op
from ..common.spec import Wanted
from .passes import PASSES, Passes
from .spec import MultiplyArgs, RescaleArgs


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


def _empty_grad_weight(args: MultiplyArgs) -> Tensor:
    return args.factors.hidden.new_empty((args.weight_rows, args.factors.hidden.shape[1]))


@op("_multiply_factors", PASSES)
def multiply_factors(passes: Passes, args: MultiplyArgs) -> Tensor:
    out = _empty_grad_weight(args)
    if args.classes < args.weight_rows:
        out[args.classes :].zero_()
    passes.multiply_factors(args.factors, args.grad_output, args.divisor, out[: args.classes])
    return out


multiply_factors.register_fake(_empty_grad_weight)
