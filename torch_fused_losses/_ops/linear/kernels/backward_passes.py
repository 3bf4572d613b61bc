"""The backward pass of the linear ops, where forward has not computed the gradients."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.entries import write_entries
from ...common.kernels.plans import round_up
from ...common.loss import Loss
from ...common.spec import TILE_ROWS, GradCoefficients, Gradients, Row
from ..spec import Head, Sampled, SavedLogits
from .gradient_sums import InputGradient, ParameterGradients
from .head import CompactHead, LiveTokens
from .logit_matmuls import logit_gradients
from .plans import recompute_plan, split_capacity
from .saved_logits import write_block


class _Recomputed:
    """Writes blocks of the logits' gradient with a matmul."""

    def __init__(self, head: CompactHead, coefficients: GradCoefficients, out: Gradients) -> None:
        self.head, self.grad_target, self.tiling = head, out.target, head.tilings.logits
        self.rows = coefficients.rows[: Row.LOG_SUM + 1].index_select(1, head.order)
        self.factors = (coefficients.grad_output / coefficients.divisor).expand(head.tokens).index_select(0, head.order)
        self.entropy_rates = (
            None if coefficients.entropy_rate is None else coefficients.entropy_rate.index_select(0, head.order)
        )
        self.scale_partials = None if out.logit_scale is None else self.rows.new_zeros(self.tiling.programs(head.chip))

    def __call__(self, block: Tensor, first: int, first_class: int) -> None:
        head = self.head
        launch(
            logit_gradients,
            head.one_wave(self.tiling),
            **head.logit_arguments,
            count=head.count,
            rows=self.rows,
            factors=self.factors,
            entropy_rates=self.entropy_rates,
            out=head.output(block, self.tiling),
            probability_gradient=self.grad_target,
            scale_partials=self.scale_partials,
            first=first,
            capacity=len(block),
            tokens=head.tokens,
            first_class=first_class,
            block_classes=block.shape[1],
        )


def _by_blocks(
    head: LiveTokens,
    write: Callable[[Tensor, int, int], None],
    coefficients: GradCoefficients,
    workspace_bytes: int,
    out: Gradients,
    needs_grad_input: bool,
) -> Tensor | None:
    """Have `write` make the logits' gradient a block of classes at a time, and multiply each block twice."""
    classes = head.loss.classes
    chunk, widest, capacity = recompute_plan(
        head.tokens, head.width, classes, head.linear_weight.itemsize, workspace_bytes, head.tilings, head.chip
    )
    firsts = range(0, head.tokens, chunk)
    workspace = head.linear_weight.new_empty((chunk, widest))
    inputs = InputGradient(head, chunk, widest, capacity, slots=len(firsts)) if needs_grad_input else None
    for first_class in range(0, classes, widest):
        block = workspace[:, : classes - first_class]
        parameters = ParameterGradients(head, out, slice(first_class, first_class + block.shape[1]), chunk)
        for first in firsts:
            write(block, first, first_class)
            write_entries(coefficients, block, block.shape[1], head.order, first, first_class, head.precision)
            if inputs is not None:
                inputs.add(block, first, first_class)
            parameters.add(block, first, None)
        parameters.finish()
        del parameters  # before the next block allocates its own
    del workspace, block
    return None if inputs is None else inputs.finish(out.input)


def _at_once(head: LiveTokens, block: Tensor, out: Gradients, needs_grad_input: bool) -> Tensor | None:
    """Multiply the whole of the logits' gradient."""
    chunk, classes = round_up(head.tokens, TILE_ROWS), block.shape[1]
    parameters = ParameterGradients(head, out, slice(classes), chunk)
    parameters.add(block, 0, None)
    parameters.finish()
    if not needs_grad_input:
        return None
    capacity = split_capacity(chunk, head.width, head.tilings.input, head.chip, whole_waves=False)
    inputs = InputGradient(head, chunk, classes, capacity, slots=1)
    inputs.add(block, 0, 0)
    return inputs.finish(out.input)


def backward(
    head: Head,
    loss: Loss,
    coefficients: GradCoefficients,
    saved_logits: SavedLogits | None,
    workspace_bytes: int,
    out: Gradients,
    needs_grad_input: bool,
    sampled: Sampled | None = None,
) -> Tensor | None:
    """Returns the input's gradient. Unless `out` has a buffer for it, it takes the workspace's place."""
    compact = partial(CompactHead, head, loss, sampled, with_target_logits=False)
    if saved_logits is not None:
        live = LiveTokens(head, loss) if out.linear_weight is None else compact()
        if saved_logits.maxima is None:
            return _at_once(live, saved_logits.values[:, : loss.classes], out, needs_grad_input)
        write = partial(write_block, live, saved_logits, coefficients)
        return _by_blocks(live, write, coefficients, workspace_bytes, out, needs_grad_input)
    is_heavy = loss.has_soft_label or out.logit_scale is not None
    recomputed = _Recomputed(compact("heavy" if is_heavy else "usual"), coefficients, out)
    gradient = _by_blocks(recomputed.head, recomputed, coefficients, workspace_bytes, out, needs_grad_input)
    if out.logit_scale is not None and recomputed.scale_partials is not None:
        out.logit_scale.copy_(recomputed.scale_partials.sum())
    return gradient
