"""The backward pass of the linear ops, where forward has not computed the gradients."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.entries import write_entries
from ...common.kernels.plans import round_up
from ...common.loss import Loss
from ...common.spec import TILE_ROWS, GradCoefficients, Gradients, Row
from ..spec import REST_BYTES, Head, Sampled, SavedLogits
from .gradient_sums import InputGradient, ParameterGradients
from .head import CompactHead
from .logit_matmuls import logit_gradients
from .memory_plans import RecomputePlan, recompute_plan
from .plans import split_capacity
from .saved_logits import write_block


class _Source(Protocol):
    def write(self, block: Tensor, first: int, first_class: int, is_repeat: bool) -> None:
        """A block of the logits' gradient."""


class Recomputed:
    def __init__(self, head: CompactHead, coefficients: GradCoefficients, out: Gradients) -> None:
        self.head, self.grad_target, self.tiling = head, out.target, head.tilings.logits
        self.coefficients = coefficients
        self.rows = coefficients.rows[: Row.LOG_SUM + 1].index_select(1, head.order)
        self.factors = (coefficients.grad_output / coefficients.divisor).expand(head.tokens).index_select(0, head.order)
        self.entropy_rates = (
            None if coefficients.entropy_rate is None else coefficients.entropy_rate.index_select(0, head.order)
        )
        # The second row takes what a repeated block would add again.
        partials = 2, round_up(self.tiling.programs(head.chip), 4)
        self.scale_partials = None if out.logit_scale is None else self.rows.new_zeros(partials)

    def write(self, block: Tensor, first: int, first_class: int, is_repeat: bool) -> None:
        head = self.head
        launch(
            logit_gradients,
            head.one_wave(self.tiling),
            hidden_row=head.hidden_row(first),
            **head.logit_arguments,
            count=head.count,
            rows=self.rows,
            factors=self.factors,
            entropy_rates=self.entropy_rates,
            out=head.output(block, self.tiling),
            probability_gradient=self.grad_target,
            scale_partials=None if self.scale_partials is None else self.scale_partials[int(is_repeat)],
            first=first,
            capacity=len(block),
            tokens=head.tokens,
            first_class=first_class,
            block_classes=block.shape[1],
        )
        write_entries(self.coefficients, block, block.shape[1], head.order, first, first_class, head.precision)


class _Saved:
    def __init__(self, head: CompactHead, coefficients: GradCoefficients, saved_logits: SavedLogits) -> None:
        self.head, self.coefficients, self.saved_logits = head, coefficients, saved_logits

    def write(self, block: Tensor, first: int, first_class: int, is_repeat: bool) -> None:
        head = self.head
        write_block(head, self.saved_logits, self.coefficients, block, first, first_class)
        write_entries(self.coefficients, block, block.shape[1], head.order, first, first_class, head.precision)


class _Blocks:
    """Makes the logits' gradient a block at a time, and multiplies each block twice."""

    def __init__(self, head: CompactHead, source: _Source, plan: RecomputePlan) -> None:
        self.head, self.source, self.plan = head, source, plan
        self.firsts, self.classes = range(0, head.tokens, plan.tokens), range(head.loss.classes)
        head.hold_at_a_time(plan.held_tokens)

    def sums(self, slots: int, within: Tensor | None = None) -> InputGradient:
        return InputGradient(self.head, self.plan.tokens, self.plan.classes, self.plan.sum_rows, slots, within)

    def sweep(self, firsts: Sequence[int], classes: range, out: Gradients | None, inputs: InputGradient | None) -> None:
        """Without `out`, these blocks are made only for the `inputs`, and another sweep does all else."""
        head, plan, is_repeat, out = self.head, self.plan, out is None, out or Gradients()
        workspace = head.linear_weight.new_empty((plan.tokens, plan.classes))
        for first_class in classes[:: plan.classes]:
            block = workspace[:, : classes.stop - first_class]
            parameters = ParameterGradients(head, out, slice(first_class, first_class + block.shape[1]), plan.tokens)
            for number, first in enumerate(firsts):
                self.source.write(block, first, first_class, is_repeat)
                if inputs is not None and (plan.goes_by_token or number < inputs.slots):
                    inputs.add(block, first, first_class)
                if inputs is not None and plan.goes_by_token and out.input is not None:
                    inputs.write(out.input, first, None)
                parameters.add_to_weight(block, first)
                parameters.add_to_bias(block, first, None)
            parameters.finish()
            del parameters  # before the next block allocates its own

    def finished(self, inputs: InputGradient, firsts: Sequence[int], given: Tensor | None) -> Tensor:
        """The input's gradient, in the place of the blocks and of the copy of the hidden states."""
        self.head.hold_at_a_time(self.plan.held_tokens)
        gradient = self.head.source.new_empty(self.head.source.shape) if given is None else given
        for first in firsts:
            inputs.write(gradient, first, None)
        return gradient


def by_blocks(
    head: CompactHead, source: _Source, workspace_bytes: int, out: Gradients, needs_grad_input: bool
) -> Tensor | None:
    """The ways differ in where the input's float32 sums find room, which last as long as a sweep over the classes."""
    lent_bytes = head.source.nbytes if needs_grad_input and out.input is None else 0
    plan = recompute_plan(head.sizes, workspace_bytes, needs_grad_input, out.linear_weight is not None, lent_bytes)
    blocks = _Blocks(head, source, plan)
    firsts, classes, summed = blocks.firsts, blocks.classes, blocks.firsts[: plan.summed_chunks]
    if not needs_grad_input:
        blocks.sweep(firsts, classes, out, None)
        return None
    if plan.goes_by_token:
        gradient = head.source.new_empty(head.source.shape) if out.input is None else out.input
        blocks.sweep(firsts, classes, out._replace(input=gradient), blocks.sums(1))
        return gradient
    if plan.borrowed_classes and out.linear_weight is not None:
        others, borrowed = classes[: -plan.borrowed_classes], classes[-plan.borrowed_classes :]
        inputs = blocks.sums(len(firsts), within=out.linear_weight[borrowed.start :])
        blocks.sweep(firsts, others, out, inputs)
        blocks.sweep(firsts, borrowed, None, inputs)
        gradient = blocks.finished(inputs, firsts, out.input)
        last_plan = recompute_plan(head.sizes._replace(classes=len(borrowed)), workspace_bytes, False, True, 0)
        blocks = _Blocks(head, source, last_plan)
        blocks.sweep(blocks.firsts, borrowed, out, None)
        return gradient
    inputs, wants_more = blocks.sums(len(summed)), any(each is not None for each in out._replace(input=None))
    blocks.sweep(firsts if wants_more else summed, classes, out, inputs)
    gradient = blocks.finished(inputs, summed, out.input)
    for first in firsts[len(summed) :]:
        del inputs
        blocks.sweep([first], classes, None, inputs := blocks.sums(1))
        inputs.write(gradient, first, None)
    return gradient


def _at_once(
    head: CompactHead, block: Tensor, workspace_bytes: int, out: Gradients, needs_grad_input: bool
) -> Tensor | None:
    """Multiply the whole of the logits' gradient."""
    chunk, classes = round_up(head.tokens, TILE_ROWS), block.shape[1]
    head.hold_at_a_time(chunk)
    parameters = ParameterGradients(head, out, slice(classes), chunk)
    parameters.add_to_weight(block, 0)
    parameters.add_to_bias(block, 0, None)
    parameters.finish()
    if not needs_grad_input:
        return None
    capacity = split_capacity(chunk, head.width, head.tilings.input, head.chip, whole_waves=False)
    capacity = max(chunk, min(capacity, (workspace_bytes + REST_BYTES // 2) // head.sizes.sum_bytes))
    inputs = InputGradient(head, chunk, classes, capacity, slots=1)
    inputs.add(block, 0, 0)
    gradient = block.new_empty(head.source.shape) if out.input is None else out.input
    inputs.write(gradient, 0, None)
    return gradient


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
    is_heavy = saved_logits is None and (loss.has_soft_label or out.logit_scale is not None)
    compact = CompactHead(head, loss, sampled, "heavy" if is_heavy else "usual", with_target_logits=False)
    if saved_logits is not None and saved_logits.maxima is None:
        return _at_once(compact, saved_logits.values[:, : loss.classes], workspace_bytes, out, needs_grad_input)
    if saved_logits is not None:
        saved = _Saved(compact, coefficients, saved_logits)
        return by_blocks(compact, saved, workspace_bytes, out, needs_grad_input)
    recomputed = Recomputed(compact, coefficients, out)
    gradient = by_blocks(compact, recomputed, workspace_bytes, out, needs_grad_input)
    if out.logit_scale is not None and recomputed.scale_partials is not None:
        out.logit_scale.copy_(recomputed.scale_partials[0].sum())
    return gradient
