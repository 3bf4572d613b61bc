"""`_linear_cross_entropy_fp8`. Forward computes the gradients, so backward is the exact op's, which scales them."""

from ..._runtime.op import op
from ..common.spec import Gradients, or_empty
from ..linear import ops as exact
from ..linear.spec import LinearResults
from .passes import PASSES, Passes
from .spec import Fp8Args


@op("_linear_cross_entropy_fp8", PASSES, flops=lambda args: exact.flops(args.linear))
def linear_cross_entropy(passes: Passes, args: Fp8Args) -> LinearResults:
    argmax, gradients, _, _ = exact.forward_buffers(args.linear)
    forward = passes.forward_with_gradients(args, argmax, Gradients(*gradients))
    return LinearResults(forward, or_empty(argmax, args.linear.head.input), gradients, None, None)


linear_cross_entropy.register_fake(lambda args: exact.fake(args.linear))
linear_cross_entropy.register_autograd(
    lambda ctx, args, out: exact.setup(ctx, args.linear, out),
    exact.differentiate,
    differentiable=lambda args, out: [out.forward.value],
)
