"""`_linear_token_stats`: `_token_stats` fused with the output layer. `_linear_token_diagnostics` returns two more."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from ..common.autograd import SavedLoss
from ..common.dtypes import statistics_dtype
from ..common.spec import Forward, Gradients, Wanted, argmax_buffer
from ..token_stats.backward_ops import begin_backward
from ..token_stats.gather_ops import empty_gathered_logits
from ..token_stats.ops import stats_results
from ..token_stats.spec import Gathered, GradStats
from .backward_ops import as_only_reader, backward
from .finishing_ops import finished
from .ops import forward_alone
from .passes import PASSES, Passes
from .spec import (
    NO_DIAGNOSTICS,
    BackwardArgs,
    Diagnostics,
    DiagnosticsArgs,
    DiagnosticsResults,
    GatherArgs,
    Head,
    HeadGradients,
    LinearStatsArgs,
    LinearStatsResults,
    SavedLogits,
)


@op("_gathered_logits", PASSES, inline=True, sizes=lambda args: [args.loss.classes])
def gathered_logits(passes: Passes, args: GatherArgs) -> Tensor:
    """The raw logits of the loss's (N, K) int64 target. Those of masked ids and bad ones mean nothing."""
    out = empty_gathered_logits(args.head.input, args.loss)
    passes.gathered_logits(args.head, args.loss, args.workspace_bytes, out)
    return out


gathered_logits.register_fake(lambda args: empty_gathered_logits(args.head.input, args.loss))
gathered_logits.register_constant()


def _buffers(args: LinearStatsArgs) -> tuple[Tensor | None, Tensor | None, SavedLogits | None]:
    input = args.head.input
    return (
        argmax_buffer(input, input.shape[0], args.request.argmax),
        input.new_empty(input.shape) if args.grad_input_in_forward else None,
        SavedLogits.if_they_fit(input, args.request.loss.classes, args.most_saved),
    )


def _flops(args: LinearStatsArgs) -> int:
    return args.head.flops(Wanted(args.grad_input_in_forward), with_logits=True)


def _forward(passes: Passes, args: LinearStatsArgs, diagnostics: Diagnostics) -> LinearStatsResults:
    argmax, grad_input, saved_logits = _buffers(args)
    request = args.head, args.request.loss, args.request.entropy, argmax, args.workspace_bytes
    if grad_input is None:
        forward = forward_alone(passes, *request, saved_logits, diagnostics)
    else:
        forward = passes.forward_with_gradients(*request, Gradients(grad_input), diagnostics=diagnostics)
    return LinearStatsResults(stats_results(forward, argmax, args.request), grad_input, saved_logits)


def _fake(args: LinearStatsArgs) -> LinearStatsResults:
    input, (argmax, grad_input, saved_logits) = args.head.input, _buffers(args)
    forward = Forward.empty(input, input.shape[0], "none")
    return LinearStatsResults(stats_results(forward, argmax, args.request), grad_input, saved_logits)


class _Saved(NamedTuple):
    common: SavedLoss
    gathered: Gathered | None
    head: Head
    workspace_bytes: int
    grad_input: Tensor | None
    saved_logits: SavedLogits | None


def _setup(ctx: Any, args: LinearStatsArgs, out: LinearStatsResults) -> None:
    common = SavedLoss(out.results.divisor, out.results.rows, args.request.loss)
    grad_input = out.grad_input if args.grad_input_in_forward else None
    saved_logits = None if statically_known_true(args.most_saved == 0) else out.saved_logits
    saved = _Saved(common, args.request.gathered, args.head, args.workspace_bytes, grad_input, saved_logits)
    save_for_backward(ctx, saved)


def _differentiate(ctx: Any, grads: LinearStatsResults, needs: Needs) -> GradientsByName:
    saved: _Saved = load_saved(ctx)
    wanted, grad_output = Wanted.of(needs), GradStats(*grads.results.stats)
    begun = begin_backward(saved.common, saved.gathered, grad_output, wanted.grad_scale)
    coefficients = begun.coefficients
    # What forward computed serves only if the log-probs alone get a gradient, and the input alone needs one.
    is_enough = grad_output.lse is None and grad_output.entropy is None and not any(wanted._replace(grad_input=False))
    if saved.grad_input is not None and is_enough:
        return {"input": finished(HeadGradients(saved.grad_input), coefficients.grad_output, None).input}
    call = BackwardArgs(saved.head, saved.workspace_bytes, wanted, coefficients, saved.common.loss)
    head, options = backward(as_only_reader(call, saved.saved_logits))
    return {**head.by_name(), "logit_scale": begun.whole_grad_scale(options.logit_scale)}


def _differentiable(args: LinearStatsArgs, out: LinearStatsResults) -> tuple[Tensor, ...]:
    return out.results.stats.present(args.request.entropy)


@op("_linear_token_stats", PASSES, flops=_flops)
def linear_token_stats(passes: Passes, args: LinearStatsArgs) -> LinearStatsResults:
    return _forward(passes, args, NO_DIAGNOSTICS)


linear_token_stats.register_fake(_fake)
linear_token_stats.register_autograd(_setup, _differentiate, _differentiable)


def _empty_diagnostics(args: DiagnosticsArgs) -> Diagnostics:
    input, wanted = args.stats.head.input, (args.mean_logit, args.log_sum_squares)
    return Diagnostics(*[input.new_empty(input.shape[0], dtype=statistics_dtype(input)) if w else None for w in wanted])


@op("_linear_token_diagnostics", PASSES, flops=lambda args: _flops(args.stats))
def linear_token_diagnostics(passes: Passes, args: DiagnosticsArgs) -> DiagnosticsResults:
    diagnostics = _empty_diagnostics(args)
    return DiagnosticsResults(_forward(passes, args.stats, diagnostics), diagnostics)


linear_token_diagnostics.register_fake(lambda args: DiagnosticsResults(_fake(args.stats), _empty_diagnostics(args)))
linear_token_diagnostics.register_autograd(
    lambda ctx, args, out: _setup(ctx, args.stats, out.stats),
    lambda ctx, grads, needs: _differentiate(ctx, grads.stats, needs),
    lambda args, out: _differentiable(args.stats, out.stats),
)
