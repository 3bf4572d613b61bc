"""The passes of the fused output layer in PyTorch, a chunk of tokens at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common import fallback as chunks
from ..common.dtypes import statistics_dtype
from ..common.loss import Loss
from ..common.objective import live_rows, reduce_rows
from ..common.spec import Forward, GradCoefficients, Gradients, Row, ShardStats
from .fallback_sums import Sums, Sweep
from .spec import NO_DIAGNOSTICS, Diagnostics, Head, Sampled, SavedLogits, WeightFactors, with_positive


def gathered_logits(head: Head, loss: Loss, workspace_bytes: int, out: Tensor) -> None:
    if loss.classes == 0:  # an empty shard
        out.zero_()
        return
    size = max(1, workspace_bytes // max(1, out.shape[1] * head.input.shape[1] * head.input.itemsize))
    with torch.autocast(head.input.device.type, enabled=False):
        for first in range(0, len(out), size):
            tokens = slice(first, first + size)
            ids = loss.target[tokens].clamp(0, loss.classes - 1)
            rows, hidden = head.linear_weight[ids], head.input[tokens, :, None]
            if head.linear_bias is None or head.linear_bias.dtype == rows.dtype:
                raw = (
                    rows.bmm(hidden) if head.linear_bias is None else head.linear_bias[ids, None].baddbmm(rows, hidden)
                )
            else:
                raw = rows.bmm(hidden) + head.linear_bias[ids, None]
            out[tokens] = raw[..., 0]
            del rows


def _sampled_logits(head: Head, sampled: Sampled, index: Tensor, hidden: Tensor) -> Tensor:
    """With the positives as the last column."""
    z = F.linear(hidden, head.linear_weight).to(sampled.positives.dtype)
    if sampled.scale is not None:
        z *= sampled.scale
    if head.linear_bias is not None:
        z += head.linear_bias
    if sampled.positive_ids is not None and sampled.negative_ids is not None:
        z.masked_fill_(sampled.positive_ids[index, None] == sampled.negative_ids, -torch.inf)
    return torch.cat([z, sampled.positives[index, None]], 1)


def logit_chunks(
    head: Head,
    loss: Loss,
    workspace_bytes: int,
    saved_logits: SavedLogits | None = None,
    sampled: Sampled | None = None,
    classes: range | None = None,
    width: int | None = None,
) -> Iterator[tuple[Tensor, Loss, Tensor, Tensor]]:
    """Row numbers, the loss on those rows, their hidden states, and their logits or their `saved_logits`.

    The logits may be those of some `classes`. Two heads get the same chunks if they are given one `width`.
    """
    columns = slice(loss.classes) if classes is None else slice(classes.start, classes.stop)
    weight, bias = head.linear_weight[columns], None if head.linear_bias is None else head.linear_bias[columns]
    whole, width = loss if sampled is None else with_positive(loss), width or row_width(len(weight), head)
    if classes is not None and loss.probabilities is not None:  # a chunk copies whole rows of them
        width += loss.classes // 3
    for index, part in chunks.chunks(whole, head.input, workspace_bytes, width):
        hidden = head.input[index].where(live_rows(part)[:, None], 0)
        if sampled is not None:
            yield index, part, hidden, _sampled_logits(head, sampled, index, hidden)
        elif saved_logits is None and bias is not None and bias.dtype != hidden.dtype:
            yield index, part, hidden, F.linear(hidden, weight) + bias
        elif saved_logits is None:
            yield index, part, hidden, F.linear(hidden, weight, bias)
        else:
            yield index, part, hidden, saved_logits.values[index, columns]


def row_width(classes: int, *heads: Head) -> int:
    """A token's copies of its hidden states take about half as much as a class's temporaries, for each feature."""
    return classes + max(head.input.shape[1] for head in heads) // 2


def _gradient_chunks(
    head: Head,
    loss: Loss,
    coefficients: GradCoefficients,
    saved_logits: SavedLogits | None,
    workspace_bytes: int,
    out: Gradients,
    sampled: Sampled | None = None,
    classes: range | None = None,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Row numbers, their hidden states, and their logits' gradient."""
    for index, part, hidden, values in logit_chunks(head, loss, workspace_bytes, saved_logits, sampled, classes):
        if saved_logits is None or saved_logits.maxima is not None:
            rows = chunks.select_rows(coefficients, index)
            values = chunks.gradient(values, part, rows, index, out, 0 if classes is None else classes.start)
        yield index, hidden, values.to(statistics_dtype(values))


def _sweep(head: Head, loss: Loss, coefficients: GradCoefficients, saved_logits: SavedLogits | None = None) -> Sweep:
    def over(classes: range, workspace_bytes: int) -> Iterator[tuple[Tensor, Tensor]]:
        found = _gradient_chunks(head, loss, coefficients, saved_logits, workspace_bytes, Gradients(), classes=classes)
        return ((hidden, gradient) for _, hidden, gradient in found)

    return over


def _diagnose(raw: Tensor, loss: Loss, rows: Tensor, index: Tensor, out: Diagnostics) -> None:
    if out.mean_logit is not None:
        out.mean_logit[index] = loss.transform.apply(raw).mean(1).where(live_rows(loss), 0)
    if out.log_sum_squares is not None:
        squares = (loss.transform.apply(raw) - rows[Row.SHIFT, :, None]).exp_().square_().sum(1)
        out.log_sum_squares[index] = (squares.log() - 2 * rows[Row.LOG_SUM]).where(live_rows(loss), 0)


def forward(
    head: Head,
    loss: Loss,
    entropy: bool,
    argmax: Tensor | None,
    workspace_bytes: int,
    sampled: Sampled | None = None,
    saved_logits: SavedLogits | None = None,
    diagnostics: Diagnostics = NO_DIAGNOSTICS,
) -> Forward:
    request = head, loss, entropy, argmax, workspace_bytes
    return forward_with_gradients(*request, Gradients(), sampled, diagnostics=diagnostics, saved_logits=saved_logits)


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
    saved_logits: SavedLogits | None = None,
) -> Forward:
    if saved_logits is not None and saved_logits.maxima is not None:
        # Backward may refill them, which autograd must not take for a change.
        saved_logits = SavedLogits(saved_logits.values.data, saved_logits.maxima.data.zero_())
    if weight_factors is not None:
        weight_factors.exponentials.zero_()
        weight_factors.hidden.zero_()
        weight_factors.live.fill_(len(head.input))
    if sampled is None:
        chunks.check_ids(loss)
    rows = head.input.new_zeros((len(Row), len(head.input)), dtype=statistics_dtype(head.input))
    if argmax is not None:
        argmax.zero_()
    for values in diagnostics:
        if values is not None:
            values.zero_()
    sums, one = Sums(head, loss.classes, out, workspace_bytes, may_sweep=sampled is None), rows.new_ones(())
    divisor = live_rows(loss).sum().clamp(min=1).to(one.dtype) if averages else one
    with torch.autocast(head.input.device.type, enabled=False):
        for index, part, hidden, raw in logit_chunks(head, loss, sums.chunk_bytes, sampled=sampled):
            rows[:, index] = described = chunks.describe(raw, part, entropy)
            if saved_logits is not None:
                saved_logits.values[index, : loss.classes] = raw.to(saved_logits.values.dtype)
            if argmax is not None:
                argmax[index] = chunks.argmax(raw, part)
            _diagnose(raw, part, described, index, diagnostics)
            if weight_factors is not None or any(buffer is not None for buffer in out):
                gradient = chunks.gradient(raw, part, GradCoefficients(described, one, divisor), index, out)
                sums.add(index, hidden, gradient)
                if weight_factors is not None:
                    weight_factors.block(loss.classes)[index] = gradient.to(hidden.dtype)
                    weight_factors.hidden[index] = hidden
                del gradient  # before the next chunk makes its own
        sums.finish(_sweep(head, loss, GradCoefficients(rows, one, divisor)))
    return reduce_rows(rows, loss.reduction)


def shard_stats(
    head: Head,
    loss: Loss,
    entropy: bool,
    argmax: bool,
    workspace_bytes: int,
    out: ShardStats,
    saved_logits: SavedLogits | None,
) -> None:
    chunks.clear(out)
    if saved_logits is not None and saved_logits.maxima is not None:
        saved_logits.maxima.zero_()
    with torch.autocast(head.input.device.type, enabled=False):
        for index, part, _, raw in logit_chunks(head, loss, workspace_bytes):
            chunks.shard_stats(raw, part, entropy, argmax, index, out)
            if saved_logits is not None:
                saved_logits.values[index, : loss.classes] = raw.to(saved_logits.values.dtype)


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
    if needs_grad_input and out.input is None:
        out = out._replace(input=head.input.new_empty(head.input.shape))
    sums = Sums(head, loss.classes, out, workspace_bytes, may_sweep=sampled is None)
    with torch.autocast(head.input.device.type, enabled=False):
        for chunk in _gradient_chunks(head, loss, coefficients, saved_logits, sums.chunk_bytes, out, sampled):
            sums.add(*chunk)
        sums.finish(_sweep(head, loss, coefficients, saved_logits))
    return out.input


def grad_saved_logits(
    head: Head, loss: Loss, coefficients: GradCoefficients, saved_logits: SavedLogits, out: Tensor
) -> None:
    for index, part in chunks.chunks(loss, out, chunks.WORKSPACE_BYTES):
        raw, rows = saved_logits.values[index, : loss.classes], chunks.select_rows(coefficients, index)
        out.data[index, : loss.classes] = chunks.gradient(raw, part, rows, index, Gradients()).to(out.dtype)


def rescale(gradient: Tensor, grad_output: Tensor, divisor: Tensor | None, out: Tensor) -> None:
    factor = grad_output if divisor is None else grad_output / divisor
    rows = max(1, chunks.WORKSPACE_BYTES // 16 // max(1, gradient[:1].numel()))
    for first in range(0, len(gradient), rows):
        part = slice(first, first + rows)
        out[part] = scaled(gradient[part], factor[part] if factor.dim() else factor)


def scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """With every token ignored the factor is infinite, and the gradient still zero."""
    return torch.where(gradient == 0, 0, gradient.to(factor.dtype) * (factor[:, None] if factor.dim() else factor))


def multiply_factors(factors: WeightFactors, scale: Tensor, out: Tensor) -> None:
    is_live = torch.arange(len(factors.hidden), device=out.device)[:, None] < factors.live
    block, hidden = (matrix.where(is_live, 0).float() for matrix in (factors.block(len(out)), factors.hidden))
    with torch.autocast(out.device.type, enabled=False):
        rescale(block.T @ hidden, scale, None, out)
