"""The forward passes of the linear ops. Chunk loops run on the host, over every token that might be live."""

import sys
from typing import Any

import torch
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.objective import Objective
from ...common.kernels.plans import cdiv, round_up
from ...common.kernels.splits import write_shard_stats
from ...common.kernels.transform import as_argument
from ...common.loss import Loss
from ...common.spec import Forward, Gradients, Partial, ShardStats, partial_fields
from ..spec import RUN, Head, Sampled, SavedLogits, WeightFactors, with_positive
from .folding import fold_factors, subtract_smoothing
from .gradient_sums import InputGradient, ParameterGradients
from .head import CompactHead, padded_matrix
from .logit_matmuls import logit_statistics
from .plans import Epilogue, split_capacity, token_chunk
from .saved_logits import centred_logits, save_maxima


class _ChunkedForward:
    """What the forward passes share: the compacted head, and a chunk's partial statistics."""

    def __init__(
        self,
        head: Head,
        loss: Loss,
        entropy: bool,
        argmax: bool,
        workspace_bytes: int,
        sampled: Sampled | None = None,
        with_exponentials: bool = False,
    ) -> None:
        epilogue: Epilogue = "exponentials" if with_exponentials else "usual" if loss.probabilities is None else "heavy"
        self.compact = compact = CompactHead(head, loss, sampled, epilogue, with_target_logits=True)
        self.whole_loss = loss if sampled is None else with_positive(loss)
        self.with_entropy, self.with_argmax = entropy, argmax
        self.splits = cdiv(loss.classes, compact.tilings.logits.columns)
        fields = partial_fields(loss, entropy or argmax)
        if with_exponentials and fields == Partial.MAX + 1:  # they are relative to `shifts`, and need no max
            fields -= 1
        row_bytes = with_exponentials * round_up(loss.classes, RUN) * compact.hidden.itemsize
        self.chunk = token_chunk(compact.tokens, row_bytes + 4 * fields * self.splits, workspace_bytes)
        self.firsts = range(0, compact.tokens, self.chunk)
        self.partials = compact.target_logits.new_empty((fields, self.splits, self.chunk))

    def objective(self, argmax: Tensor | None) -> Objective:
        compact, entropy = self.compact, self.with_entropy
        return Objective(
            self.whole_loss, compact.hidden, compact.tokens, most_splits=self.splits, entropy=entropy, argmax=argmax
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
        launch(
            logit_statistics,
            self.compact.one_wave(self.compact.tilings.logits),
            **self.compact.logit_arguments,
            count=count,
            partials=self.partials,
            exponentials=exponentials,
            shifts=shifts,
            retry_count=retry_count,
            raised_shifts=raised_shifts,
            saved_logits=saved_logits,
            first=first,
            capacity=self.chunk,
            WITH_ENTROPY=self.with_entropy,
            WITH_ARGMAX=self.with_argmax,
        )


def forward(
    head: Head,
    loss: Loss,
    entropy: bool,
    argmax: Tensor | None,
    workspace_bytes: int,
    sampled: Sampled | None = None,
) -> Forward:
    """The statistics alone: one matmul, and no logits in memory."""
    run = _ChunkedForward(head, loss, entropy, argmax is not None, workspace_bytes, sampled)
    objective = run.objective(argmax)
    for first in run.firsts:
        run.statistics(first, run.compact.count)
        objective.add(run.partials, run.compact.target_logits, first, run.compact.order)
    return objective.finish()


def shard_stats(
    head: Head,
    loss: Loss,
    entropy: bool,
    argmax: bool,
    workspace_bytes: int,
    out: ShardStats,
    saved_logits: SavedLogits | None,
) -> None:
    """A shard's statistics: one matmul, which fills any `saved_logits`."""
    run = _ChunkedForward(head, loss, entropy, argmax, workspace_bytes)
    compact, tiling = run.compact, run.compact.tilings.logits
    saved_out = None if saved_logits is None else compact.output(centred_logits(saved_logits, loss.classes), tiling)
    for first in run.firsts:
        run.statistics(first, compact.count, saved_logits=saved_out)
        write_shard_stats(
            run.partials,
            compact.target_logits,
            loss,
            entropy,
            argmax,
            out,
            first,
            compact.order,
            most_splits=run.splits,
        )
        if saved_logits is not None:
            save_maxima(saved_logits, run.partials[Partial.MAX], compact.target_logits, first, tiling.columns)


def forward_with_gradients(
    head: Head,
    loss: Loss,
    entropy: bool,
    argmax: Tensor | None,
    workspace_bytes: int,
    out: Gradients,
    sampled: Sampled | None = None,
    weight_factors: WeightFactors | None = None,
) -> Forward:
    """The statistics, and the gradients of the rows' summed loss. For each chunk of tokens::

    E = exp(z - shifts)                                 a matmul, whose epilogue also sums each row
    grad_logits = factors[:, None] * E                  never formed: see `folding.py`
    grad_input = factors[:, None] * (E @ linear_weight)
    grad_weight += E.T @ (factors[:, None] * hidden)    left to backward, given `weight_factors`
    """
    if weight_factors is not None:
        workspace_bytes = sys.maxsize  # its exponentials are the workspace, and hold all the tokens
    run = _ChunkedForward(head, loss, entropy, argmax is not None, workspace_bytes, sampled, with_exponentials=True)
    compact, chunk, objective = run.compact, run.chunk, run.objective(argmax)
    rows = objective.forward.rows
    block = (
        padded_matrix(compact.hidden, chunk, loss.classes)
        if weight_factors is None
        else weight_factors.block(loss.classes)
    )
    folded = None if out.linear_weight is None and weight_factors is None else compact.hidden
    block_out = compact.output(block, compact.tilings.logits)
    shifts, factors = compact.target_logits.clone(), torch.empty_like(compact.target_logits)
    # An earlier chunk's retry count ends where the next chunk begins, so it never needs a reset.
    retry_count = torch.zeros_like(compact.count)
    capacity = split_capacity(chunk, compact.width, compact.tilings.input, compact.chip, whole_waves=True)
    inputs = None if out.input is None else InputGradient(compact, chunk, loss.classes, capacity, slots=1)
    parameters = ParameterGradients(compact, out, slice(loss.classes), chunk)
    for first in run.firsts:
        # The target's logit is nearly always a safe shift, and then the other two launches find no live token.
        run.statistics(first, compact.count, block_out, shifts, retry_count=retry_count)
        run.statistics(first, retry_count, raised_shifts=shifts)
        run.statistics(first, retry_count, block_out, shifts, retry_count=retry_count)
        objective.add(run.partials, compact.target_logits, first, compact.order, shifts)
        if loss.label_smoothing:
            launch(
                subtract_smoothing,
                (chunk, cdiv(loss.classes, 4096)),
                exponentials=block,
                class_weight=loss.class_weight,
                rows=rows,
                order=compact.order,
                count=compact.count,
                first=first,
                capacity=chunk,
                tokens=compact.tokens,
                stride=block.stride(0),
                classes=loss.classes,
                smoothing=loss.label_smoothing,
                PRECISION=compact.precision,
                COLUMNS=4096,
            )
        launch(
            fold_factors,
            (chunk // compact.copy_rows,),
            exponentials=block,
            hidden=folded,
            targets=compact.targets,
            target_logits=compact.target_logits,
            transform=as_argument(loss.transform),
            inverse_temperature=compact.inverse_temperature,
            rows=rows,
            order=compact.order,
            count=compact.count,
            factors=factors,
            first=first,
            capacity=chunk,
            tokens=compact.tokens,
            stride=block.stride(0),
            hidden_stride=compact.hidden.stride(0),
            width=compact.width,
            PRECISION=compact.precision,
            ROWS=compact.copy_rows,
            COLUMNS=compact.copy_columns,
        )
        if inputs is not None and out.input is not None:
            inputs.add(block, first, 0)
            inputs.write(out.input, first, factors)
        parameters.add(block, first, factors)
    parameters.finish()
    if weight_factors is not None:
        weight_factors.hidden.copy_(compact.hidden)
        weight_factors.live.copy_(compact.count)
    return objective.finish()
