"""The two schedules of the linear ops. Chunk loops run on the host, over every token that might be live."""

from typing import Any

import torch
from torch import Tensor

from .._loss import Forward, Gradients, Head, Loss, Pullback, Row
from . import plans
from .entries import write_entries
from .folding import fold_factors, subtract_smoothing
from .gradient_sums import InputGradient, ParameterGradients
from .head import CompactHead, padded_matrix
from .logit_gemms import logit_gradients, logit_statistics
from .objective import Objective
from .plans import cdiv, round_up


class _ChunkedForward:
    """What both forward passes keep: the compacted head, a chunk's partial statistics, and the objective."""

    def __init__(
        self, operands: Head, loss: Loss, entropy: bool, argmax: Tensor | None, workspace_bytes: int, row_bytes: int
    ) -> None:
        self.head = head = CompactHead(
            operands, loss, with_target_logits=True, heavy_epilogue=loss.probabilities is not None
        )
        self.extras = entropy, argmax is not None
        shape = plans.partial_fields(loss, any(self.extras)), cdiv(loss.classes, head.tilings.logits.columns)
        self.chunk = plans.token_chunk(head.tokens, row_bytes + 4 * shape[0] * shape[1], workspace_bytes)
        self.firsts = range(0, head.tokens, self.chunk)
        self.partials = head.target_logits.new_empty((*shape, self.chunk))
        self.objective = Objective(loss, head.hidden, head.tokens, most_splits=shape[1], entropy=entropy, argmax=argmax)

    def statistics(
        self, first: int, count: Tensor, exponentials: Any = None, shifts: Tensor | None = None, *,
        retry_count: Tensor | None = None, raised_shifts: Tensor | None = None,
    ) -> None:  # fmt: skip
        head, loss = self.head, self.head.loss
        head.launch_gemm(
            logit_statistics, head.tilings.logits, *head.logit_inputs, count, self.partials,
            exponentials, shifts, retry_count, raised_shifts,
            first, self.chunk, head.width, loss.classes, head.probability_stride, loss.softcap,
            loss.label_smoothing, loss.is_spread, *self.extras, head.hidden.itemsize == 4,
        )  # fmt: skip


def forward(operands: Head, loss: Loss, entropy: bool, argmax: Tensor | None, workspace_bytes: int) -> Forward:
    """The statistics alone: one GEMM, and no logits in memory."""
    run = _ChunkedForward(operands, loss, entropy, argmax, workspace_bytes, 0)
    for first in run.firsts:
        run.statistics(first, run.head.count)
        run.objective.add(run.partials, run.head.target_logits, first, run.head.order)
    return run.objective.finish()


def forward_with_gradients(
    operands: Head, loss: Loss, entropy: bool, argmax: Tensor | None, workspace_bytes: int, out: Gradients
) -> Forward:
    """The statistics and the gradients of the rows' summed loss: three GEMMs a chunk."""
    row_bytes = round_up(loss.classes, 64) * operands.input.itemsize
    run = _ChunkedForward(operands, loss, entropy, argmax, workspace_bytes, row_bytes)
    head, chunk, rows = run.head, run.chunk, run.objective.forward.rows
    block = padded_matrix(head.hidden, chunk, loss.classes)
    block_out = head.output(block, head.tilings.logits)
    shifts, factors = head.target_logits.clone(), torch.empty_like(head.target_logits)
    # An earlier chunk's retry count ends where the next chunk begins, so it never needs a reset.
    retry_count = torch.zeros_like(head.count)
    capacity = plans.split_capacity(chunk, head.width, head.tilings.input, head.chip, whole_waves=True)
    inputs = None if out.input is None else InputGradient(head, chunk, loss.classes, capacity, slots=1)
    parameters = ParameterGradients(head, out, slice(loss.classes), chunk)
    for first in run.firsts:
        # The target's logit is nearly always a safe shift, and then the other two launches find no live token.
        run.statistics(first, head.count, block_out, shifts, retry_count=retry_count)
        run.statistics(first, retry_count, raised_shifts=shifts)
        run.statistics(first, retry_count, block_out, shifts, retry_count=retry_count)
        run.objective.add(run.partials, head.target_logits, first, head.order, shifts)
        if loss.label_smoothing:
            subtract_smoothing[(chunk, cdiv(loss.classes, 4096))](
                block, loss.weight, rows, head.order, head.count,
                first, chunk, head.tokens, block.stride(0), loss.classes, loss.label_smoothing, 4096,
            )  # fmt: skip
        fold_factors[(chunk // head.copy_rows,)](
            block, None if out.weight is None else head.hidden, head.targets, head.target_logits, loss.logit_scale,
            rows, head.order, head.count, factors, first, chunk, head.tokens, block.stride(0), head.hidden.stride(0),
            head.width, loss.softcap, head.copy_rows, head.copy_columns,
        )  # fmt: skip
        if inputs is not None and out.input is not None:
            inputs.add(block, first, 0)
            inputs.write(out.input, first, factors)
        parameters.add(block, first, factors)
    parameters.finish()
    return run.objective.finish()


def backward(
    operands: Head, loss: Loss, pullback: Pullback, workspace_bytes: int, out: Gradients, of_input: bool
) -> Tensor | None:
    """Rebuild the logits' gradient a block of classes at a time: three GEMMs a block.

    The input's gradient is returned and not written to `out`, so that it can take the workspace's place.
    """
    heavy_epilogue = loss.is_spread or out.logit_scale is not None
    head = CompactHead(operands, loss, with_target_logits=False, heavy_epilogue=heavy_epilogue)
    tiling, itemsize = head.tilings.logits, head.hidden.itemsize
    rows = pullback.rows[: Row.LOG_SUM + 1].index_select(1, head.order)
    factors = (pullback.upstream / pullback.divisor).expand(head.tokens).index_select(0, head.order)
    slopes = None if pullback.slope is None else pullback.slope.index_select(0, head.order)
    chunk, widest, capacity = plans.recompute_plan(
        head.tokens, head.width, loss.classes, itemsize, workspace_bytes, head.tilings, head.chip
    )
    firsts = range(0, head.tokens, chunk)
    workspace = head.hidden.new_empty((chunk, widest))
    inputs = InputGradient(head, chunk, widest, capacity, slots=len(firsts)) if of_input else None
    scale_partials = None if out.logit_scale is None else rows.new_zeros(head.chip.multiprocessors * tiling.resident)
    for first_class in range(0, loss.classes, widest):
        block = workspace[:, : loss.classes - first_class]
        parameters = ParameterGradients(head, out, slice(first_class, first_class + block.shape[1]), chunk)
        for first in firsts:
            head.launch_gemm(
                logit_gradients, tiling, *head.logit_inputs, head.count, rows, factors, slopes,
                head.output(block, tiling), out.target, scale_partials,
                first, chunk, head.tokens, first_class, block.shape[1], head.width, loss.classes,
                head.probability_stride, loss.softcap, loss.label_smoothing, loss.is_spread, itemsize == 4,
            )  # fmt: skip
            write_entries(pullback, block, block.shape[1], head.order, first, first_class)
            if inputs is not None:
                inputs.add(block, first, first_class)
            parameters.add(block, first, None)
        parameters.finish()
        del parameters  # before the next block allocates its own
    if out.logit_scale is not None and scale_partials is not None:
        out.logit_scale.copy_(scale_partials.sum())
    if inputs is None:
        return None
    del workspace, block
    gradient = operands.input.new_empty(operands.input.shape)
    for first in firsts:
        inputs.write(gradient, first, None)
    return gradient
