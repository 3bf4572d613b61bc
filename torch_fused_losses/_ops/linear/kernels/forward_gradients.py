"""The forward pass that also computes the gradients. For each chunk of tokens::

E = exp(z - shifts)                                 a matmul, whose epilogue also sums each row
grad_logits = factors[:, None] * E                  never formed: see `folding.py`
grad_input = factors[:, None] * (E @ linear_weight)
grad_weight += E.T @ (factors[:, None] * hidden)    left to backward, given `weight_factors`
"""

from torch import Tensor

from ...common.loss import Loss
from ...common.spec import Forward, GradCoefficients, Gradients
from ..spec import NO_DIAGNOSTICS, Diagnostics, Head, Sampled, WeightFactors
from .backward_passes import backward
from .folding import fold, smooth
from .forward_passes import ChunkedForward, forward
from .gradient_sums import InputGradient, ParameterGradients
from .head import padded_matrix
from .memory_plans import LIKELY_TOKENS, ChunkPlan, chunk_plan
from .plans import SHORT_CHUNK, Epilogue, split_capacity
from .targets_apart import TargetTerms


def _in_chunks(
    run: ChunkedForward,
    plan: ChunkPlan,
    argmax: Tensor | None,
    out: Gradients,
    factors: WeightFactors | None,
    averages: bool,
    terms: TargetTerms | None,
) -> Forward:
    compact, loss, chunk, objective = run.compact, run.compact.loss, plan.tokens, run.objective(argmax)
    firsts, rows = run.allocate(chunk, None if factors is None else factors.hidden), objective.forward.rows
    block = padded_matrix(compact.hidden, chunk, loss.classes) if factors is None else factors.block(loss.classes)
    block_out, shifts, retry_count = compact.output(block, compact.tilings.logits), compact.shifts, compact.retry_count
    inputs = None if out.input is None else InputGradient(compact, chunk, loss.classes, plan.sum_rows, slots=1)
    parameters = ParameterGradients(compact, out, slice(loss.classes), chunk, is_exact=plan.weight_sum == "exact")
    for first in firsts:
        # The target's logit is nearly always a safe shift, and then the other two launches find no live token.
        # An earlier chunk's retry count ends where the next chunk begins, so it never needs a reset.
        run.statistics(first, compact.count, block_out, shifts, retry_count=retry_count)
        run.statistics(first, retry_count, raised_shifts=shifts)
        run.statistics(first, retry_count, block_out, shifts, retry_count=retry_count)
        objective.add(run.partials, compact.target_logits, first, compact.order, shifts)
        run.diagnostics.merge(compact, run.partials, rows, first, is_shifted=True)
        if loss.label_smoothing:
            smooth(compact, block, rows, first)
        fold(compact, block, rows, first, averages, into_hidden=out.linear_weight is not None or factors is not None)
        if inputs is not None and out.input is not None:
            inputs.add(block, first, 0)
            inputs.write(out.input, first, compact.factors)
        parameters.add_to_bias(block, first, compact.factors)
        if terms is not None:
            terms.take_out(block, first)
        parameters.add_to_weight(block, first)
    parameters.finish()
    run.release()
    return objective.finish()


def forward_with_gradients(
    head: Head,
    loss: Loss,
    entropy: bool,
    argmax: Tensor | None,
    workspace_bytes: int,
    out: Gradients,
    sampled: Sampled | None = None,
    weight_factors: WeightFactors | None = None,
    averages: bool = False,
    diagnostics: Diagnostics = NO_DIAGNOSTICS,
) -> Forward:
    """The statistics, and the gradients of the rows' summed loss. With `averages`, of their mean."""
    count = None if weight_factors is None else weight_factors.live
    is_short = workspace_bytes < SHORT_CHUNK * loss.classes * head.input.itemsize and weight_factors is None
    epilogue: Epilogue = "exponentials of a short chunk" if is_short else "exponentials"
    run = ChunkedForward(head, loss, entropy, argmax is not None, sampled, epilogue, count, diagnostics)
    compact = run.compact

    def coefficients(result: Forward) -> GradCoefficients:
        return GradCoefficients(result.rows, compact.one, result.divisor if averages else compact.one)

    def by_plan(plan: ChunkPlan | None) -> Forward:
        if plan is None:
            result = forward(head, loss, entropy, argmax, workspace_bytes, sampled, diagnostics=diagnostics)
            backward(head, loss, coefficients(result), None, workspace_bytes, out, out.input is not None, sampled)
            return result
        # A sampled head's targets are none of its classes.
        terms = TargetTerms(compact, plan.tokens) if plan.weight_sum == "targets apart" and sampled is None else None
        result = _in_chunks(run, plan, argmax, out, weight_factors, averages, terms)
        if terms is not None and out.linear_weight is not None:
            terms.add_to(out.linear_weight, head, coefficients(result), workspace_bytes)
        return result

    if weight_factors is not None:  # its exponentials are the workspace, and hold all the tokens
        chunk = len(weight_factors.hidden)
        rows = split_capacity(chunk, compact.width, compact.tilings.input, compact.chip, whole_waves=True)
        # The weight's gradient does not exist yet, so the input's sums may have its memory.
        rows = max(chunk, min(rows, (head.linear_weight.numel() * 2 + 2**24) // compact.sizes.sum_bytes))
        return by_plan(ChunkPlan(chunk, rows, "exact"))

    def plan_for(tokens: int) -> ChunkPlan | None:
        sizes = compact.sizes._replace(tokens=tokens)
        return chunk_plan(
            sizes, run.partial_bytes, workspace_bytes, out.input is not None, out.linear_weight is not None
        )

    if head.input.is_meta:  # the op is being precompiled, so add what other token counts need
        for plan in {plan.weight_sum: plan for plan in map(plan_for, LIKELY_TOKENS) if plan is not None}.values():
            by_plan(plan)
    return by_plan(plan_for(compact.tokens))
