"""`_linear_divergence` and its backward. Their loops stay opaque, as the fused head's do."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from ..common.loss import Loss
from ..common.spec import Gradients, Wanted
from ..linear.backward_ops import gradient_buffers
from ..linear.finishing_ops import finished, refuse_stale_trace
from ..linear.schedule import trains
from ..linear.spec import HeadGradients
from .passes import PASSES, Passes
from .spec import BackwardArgs, DivergenceArgs, DivergenceResults, Pair, Sum, Tables


def sizes_of(args: Any) -> list[int]:
    return [args.pair.loss.classes, args.pair.teacher_head.teacher_input.shape[1]]


def zeroed_tables(pair: Pair) -> Tables:
    return Tables(*[table.zero_() for table in Tables.empty(pair.head.input)])


def repeats_matmuls(dtype: torch.dtype, by_token: bool, trains_head: bool) -> bool:
    """Whether backward must compute both models' logits again, which makes six matmuls of four.

    float16 gradients would underflow before backward scales them, and the weight's or the bias's is a sum over tokens
    that needs each one's upstream gradient.
    """
    return dtype == torch.float16 or (by_token and trains_head)


def gradients_in_forward(pair: Pair) -> Wanted:
    """Those that forward can compute up to a factor."""
    wanted = Wanted(*map(trains, pair.head))
    by_token, trains_head = pair.loss.reduction == "none", wanted.grad_weight or wanted.grad_bias
    return Wanted() if repeats_matmuls(pair.head.input.dtype, by_token, trains_head) else wanted


class Reduction(NamedTuple):
    """From the tokens' divergences to the result, and back."""

    sums: Tensor
    is_by_token: bool
    sample_weight: Tensor | None
    divisor: Tensor | None

    @staticmethod
    def of(sums: Tensor, loss: Loss, divisor: Tensor | None) -> "Reduction":
        return Reduction(sums, loss.reduction == "none", loss.sample_weight, divisor)

    @property
    def divergences(self) -> Tensor:
        return self.sums[Sum.LOSS].clamp(min=0)  # rounding may leave a term of nearly nothing negative

    def value(self) -> Tensor:
        weighted = self.divergences if self.sample_weight is None else self.divergences * self.sample_weight
        if self.is_by_token:
            return weighted
        return weighted.sum() if self.divisor is None else weighted.sum() / self.divisor

    def factors(self, grad_output: Tensor | None = None) -> Tensor:
        """The gradient of each token's divergence. A token without weight has none, even if the divisor is zero."""
        factor = self.sums.new_ones(()) if grad_output is None else grad_output
        factor, weight = factor if self.divisor is None else factor / self.divisor, self.sample_weight
        return factor.expand(self.sums.shape[1]) if weight is None else (weight * factor).where(weight != 0, 0)

    def option_gradients(self, needs: Needs, grad_output: Tensor) -> GradientsByName:
        factor, gradients = grad_output if self.divisor is None else grad_output / self.divisor, {}
        if needs["sample_weight"]:
            gradients["sample_weight"] = factor * self.divergences
        if needs["divisor"]:
            gradients["divisor"] = -factor * self.value()
        return gradients


@op("_linear_divergence", PASSES, sizes=sizes_of, flops=lambda args: args.pair.flops(args.in_forward))
def linear_divergence(passes: Passes, args: DivergenceArgs) -> DivergenceResults:
    pair, tables = args.pair, zeroed_tables(args.pair)
    gradients = gradient_buffers(pair.head, args.in_forward, pair.loss.classes)
    reduction = Reduction.of(tables.sums, pair.loss, args.divisor)
    if any(args.in_forward):
        factors, out = reduction.factors().contiguous(), Gradients(*gradients)
        passes.forward_with_gradients(pair, args.workspace_bytes, tables, args.entropy, factors, out)
    else:
        passes.forward(pair, args.workspace_bytes, tables, args.entropy, False)
    return DivergenceResults(reduction.value(), tables, gradients)


@linear_divergence.register_fake
def _(args: DivergenceArgs) -> DivergenceResults:
    head, loss, tables = args.pair.head, args.pair.loss, Tables.empty(args.pair.head.input)
    value = tables.sums.new_empty(head.input.shape[:1] if loss.reduction == "none" else ())
    return DivergenceResults(value, tables, gradient_buffers(head, args.in_forward, loss.classes))


@op(
    "_linear_divergence_backward",
    PASSES,
    sizes=sizes_of,
    flops=lambda args: args.pair.head.flops(args.wanted, with_logits=False),
)
def backward(passes: Passes, args: BackwardArgs) -> HeadGradients:
    # The pass allocates the input's gradient last, in the place of its workspace.
    out = gradient_buffers(args.pair.head, args.wanted._replace(grad_input=False), args.pair.loss.classes)
    request = args.pair, args.workspace_bytes, args.tables, args.factors
    return out._replace(input=passes.backward(*request, Gradients(*out), args.wanted.grad_input))


backward.register_fake(lambda args: gradient_buffers(args.pair.head, args.wanted, args.pair.loss.classes))


class SavedPair(NamedTuple):
    """For a backward that starts from the logits."""

    pair: Pair
    workspace_bytes: int
    tables: Tables
    divisor: Tensor | None

    def gradients(self, needs: Needs, grad_output: Tensor) -> GradientsByName:
        reduction, head = Reduction.of(self.tables.sums, self.pair.loss, self.divisor), HeadGradients()
        if any(wanted := Wanted.of_head(needs)):
            factors = reduction.factors(grad_output)
            head = backward(BackwardArgs(self.pair, self.workspace_bytes, wanted, self.tables, factors))
        return {**head.by_name(), **reduction.option_gradients(needs, grad_output)}


class _SavedGradients(NamedTuple):
    """For a backward that finishes the gradients of forward. It holds nothing of the teacher's."""

    head: HeadGradients
    in_forward: Wanted
    reduction: Reduction

    def gradients(self, needs: Needs, grad_output: Tensor) -> GradientsByName:
        refuse_stale_trace("linear_divergence", self.in_forward, Wanted.of_head(needs))
        unscaled = HeadGradients(**{name: each for name, each in self.head.by_name().items() if needs[name]})
        head = finished(unscaled, grad_output, None)
        return {**head.by_name(), **self.reduction.option_gradients(needs, grad_output)}


def _setup(ctx: Any, args: DivergenceArgs, out: DivergenceResults) -> None:
    if any(args.in_forward):
        reduction = Reduction.of(out.tables.sums, args.pair.loss, args.divisor)
        save_for_backward(ctx, _SavedGradients(out.gradients, args.in_forward, reduction))
    else:
        save_for_backward(ctx, SavedPair(args.pair, args.workspace_bytes, out.tables, args.divisor))


linear_divergence.register_autograd(
    _setup,
    lambda ctx, grads, needs: load_saved(ctx).gradients(needs, grads.value),
    differentiable=lambda args, out: [out.value],
)
