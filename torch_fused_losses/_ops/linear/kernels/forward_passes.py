"""The forward passes of the linear ops. Chunk loops run on the host, over every token that might be live."""

import sys
from typing import Any

import torch
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.objective import Objective
from ...common.kernels.plans import cdiv, round_up
from ...common.kernels.splits import write_shard_stats
from ...common.options import Loss
from ...common.spec import Forward, Gradients, Partial, ShardStats, partial_fields
from ..spec import RUN, Head, Sampled, SavedLogits, WeightFactors, with_positive
from .folding import fold_factors, subtract_smoothing
from .gradient_sums import InputGradient, ParameterGradients
from .head import CompactHead, padded_matrix
from .logit_matmuls import logit_statistics
from .plans import Epilogue, split_capacity, token_chunk
from .saved_logits import centred_logits, save_maxima


class _ChunkedForward:
    """What the forward passes keep: the compacted head, and a chunk's partial statistics."""

    def __init__(
        self,
        operands: Head,
        loss: Loss,
        entropy: bool,
        argmax: bool,
        workspace_bytes: int,
        sampled: Sampled | None = None,
        with_exponentials: bool = False,
    ) -> None:
        epilogue: Epilogue = "exponentials" if with_exponentials else "usual" if loss.probabilities is None else "heavy"
        self.head = head = CompactHead(operands, loss, sampled, epilogue, with_target_logits=True)
        self.whole_loss = loss if sampled is None else with_positive(loss)
        self.extras, self.splits = (entropy, argmax), cdiv(loss.classes, head.tilings.logits.columns)
        fields = partial_fields(loss, entropy or argmax)
        if with_exponentials and fields == Partial.MAX + 1:  # they have their shifts, and need no peaks
            fields -= 1
        row_bytes = with_exponentials * round_up(loss.classes, RUN) * head.hidden.itemsize
        self.chunk = token_chunk(head.tokens, row_bytes + 4 * fields * self.splits, workspace_bytes)
        self.firsts = range(0, head.tokens, self.chunk)
        self.partials = head.target_logits.new_empty((fields, self.splits, self.chunk))

    def objective(self, argmax: Tensor | None) -> Objective:
        head, entropy = self.head, self.extras[0]
        return Objective(
            self.whole_loss, head.hidden, head.tokens, most_splits=self.splits, entropy=entropy, argmax=argmax
        )

    def statistics(
        self,
        first: int,
        count: Tensor,
        exponentials: Any = None,
        shifts: Tensor | None = None,
        *,
        retry_count: Tensor | None = None,
        raised_shifts: Tensor | None = None,
        saved_logits: Any = None,
    ) -> None:
        head, loss = self.head, self.head.loss
        head.launch_matmul(
            logit_statistics,
            head.tilings.logits,
            *head.logit_inputs,
            count,
            self.partials,
            exponentials,
            shifts,
            retry_count,
            raised_shifts,
            saved_logits,
            first,
            self.chunk,
            head.width,
            loss.classes,
            head.probability_stride,
            loss.softcap,
            loss.label_smoothing,
            loss.has_soft_label,
            *self.extras,
            head.hidden.itemsize == 4,
        )


def forward(
    operands: Head,
    loss: Loss,
    entropy: bool,
    argmax: Tensor | None,
    workspace_bytes: int,
    sampled: Sampled | None = None,
) -> Forward:
    """The statistics alone: one GEMM, and no logits in memory."""
    run = _ChunkedForward(operands, loss, entropy, argmax is not None, workspace_bytes, sampled)
    objective = run.objective(argmax)
    for first in run.firsts:
        run.statistics(first, run.head.count)
        objective.add(run.partials, run.head.target_logits, first, run.head.order)
    return objective.finish()


def shard_stats(
    operands: Head,
    loss: Loss,
    entropy: bool,
    argmax: bool,
    workspace_bytes: int,
    out: ShardStats,
    saved_logits: SavedLogits | None,
) -> None:
    """A shard's statistics: one GEMM, which fills any `saved_logits`."""
    run = _ChunkedForward(operands, loss, entropy, argmax, workspace_bytes)
    head, tiling = run.head, run.head.tilings.logits
    saved_out = None if saved_logits is None else head.output(centred_logits(saved_logits, loss.classes), tiling)
    for first in run.firsts:
        run.statistics(first, head.count, saved_logits=saved_out)
        write_shard_stats(
            run.partials, head.target_logits, loss, entropy, argmax, out, first, head.order, most_splits=run.splits
        )
        if saved_logits is not None:
            save_maxima(saved_logits, run.partials[Partial.MAX], head.target_logits, first, tiling.columns)


def forward_with_gradients(
    operands: Head,
    loss: Loss,
    entropy: bool,
    argmax: Tensor | None,
    workspace_bytes: int,
    out: Gradients,
    sampled: Sampled | None = None,
    weight_factors: WeightFactors | None = None,
) -> Forward:
    """The statistics and the gradients of the rows' summed loss: three GEMMs a chunk, or two given `weight_factors`."""
    if weight_factors is not None:
        workspace_bytes = sys.maxsize  # its exponentials are the workspace, and hold all the tokens
    run = _ChunkedForward(operands, loss, entropy, argmax is not None, workspace_bytes, sampled, with_exponentials=True)
    head, chunk, objective = run.head, run.chunk, run.objective(argmax)
    rows = objective.forward.rows
    block = (
        padded_matrix(head.hidden, chunk, loss.classes)
        if weight_factors is None
        else weight_factors.block(loss.classes)
    )
    folded = None if out.linear_weight is None and weight_factors is None else head.hidden
    block_out = head.output(block, head.tilings.logits)
    shifts, factors = head.target_logits.clone(), torch.empty_like(head.target_logits)
    # An earlier chunk's retry count ends where the next chunk begins, so it never needs a reset.
    retry_count = torch.zeros_like(head.count)
    capacity = split_capacity(chunk, head.width, head.tilings.input, head.chip, whole_waves=True)
    inputs = None if out.input is None else InputGradient(head, chunk, loss.classes, capacity, slots=1)
    parameters = ParameterGradients(head, out, slice(loss.classes), chunk)
    for first in run.firsts:
        # The target's logit is nearly always a safe shift, and then the other two launches find no live token.
        run.statistics(first, head.count, block_out, shifts, retry_count=retry_count)
        run.statistics(first, retry_count, raised_shifts=shifts)
        run.statistics(first, retry_count, block_out, shifts, retry_count=retry_count)
        objective.add(run.partials, head.target_logits, first, head.order, shifts)
        if loss.label_smoothing:
            launch(subtract_smoothing)[(chunk, cdiv(loss.classes, 4096))](
                block,
                loss.class_weight,
                rows,
                head.order,
                head.count,
                first,
                chunk,
                head.tokens,
                block.stride(0),
                loss.classes,
                loss.label_smoothing,
                head.precision,
                4096,
            )
        launch(fold_factors)[(chunk // head.copy_rows,)](
            block,
            folded,
            head.targets,
            head.target_logits,
            loss.logit_scale,
            head.inverse_temperatures,
            rows,
            head.order,
            head.count,
            factors,
            first,
            chunk,
            head.tokens,
            block.stride(0),
            head.hidden.stride(0),
            head.width,
            loss.softcap,
            head.precision,
            head.copy_rows,
            head.copy_columns,
        )
        if inputs is not None and out.input is not None:
            inputs.add(block, first, 0)
            inputs.write(out.input, first, factors)
        parameters.add(block, first, factors)
    parameters.finish()
    if weight_factors is not None:
        weight_factors.hidden.copy_(head.hidden)
        weight_factors.live.copy_(head.count)
    return objective.finish()
