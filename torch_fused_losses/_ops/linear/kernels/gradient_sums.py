"""Summing the head's gradients over blocks of logit gradients, for both linear schedules."""

from typing import Any

import torch
from torch import Tensor

from ...._runtime.launch import can_precompile, launch, precompile
from ...common.kernels.plans import cdiv, round_up
from ...common.spec import TILE_ROWS, Gradients
from ..spec import RUN, WeightFactors
from .compaction import scatter_gradient
from .gradient_matmuls import bias_gradient, input_gradient, weight_gradient
from .head import CompactHead, LiveTokens, Matmuls, padded_matrix
from .plans import weight_splits

_BIAS_COLUMNS = 64


class InputGradient:
    """Sums the input's gradient in fp32, in `slots` buffers of one chunk of tokens each."""

    def __init__(
        self, head: LiveTokens, chunk: int, widest_block: int, capacity: int, slots: int, within: Tensor | None = None
    ) -> None:
        """The sums take the memory of `within`, if that is given."""
        self.head, self.chunk, self.widest_block, self.capacity, self.slots = head, chunk, widest_block, capacity, slots
        self.tiling = head.tilings.input
        if within is None:
            self.sums = padded_matrix(head.linear_weight, slots * capacity, head.width, torch.float32)
        else:
            rows, columns = slots * capacity, round_up(head.width, RUN)
            memory = within.view(-1)[: rows * columns * 4 // within.itemsize]
            self.sums = memory.view(torch.float32).view(rows, columns)[:, : head.width]
        self.split_counts = head.count.new_empty((slots, 4))  # four, so that every slot is aligned alike
        self.weight_operand = head.operand(head.linear_weight, self.tiling.depth, self.tiling.columns)
        self.sums_operand = head.output(self.sums, self.tiling)

    def add(self, block: Tensor, first: int, first_class: int) -> None:
        head, slot = self.head, first // self.chunk % self.slots
        launch(
            input_gradient,
            head.one_wave(self.tiling),
            gradient=head.operand(block, TILE_ROWS, self.tiling.depth),
            linear_weight=self.weight_operand,
            sums=self.sums_operand,
            count=head.count,
            split_count=self.split_counts[slot],
            first=first,
            capacity=self.chunk,
            sum_row=slot * self.capacity,
            sum_capacity=self.capacity,
            first_class=first_class,
            block_classes=block.shape[1],
            widest_block=self.widest_block,
            width=head.width,
            **head.tiled(self.tiling),
        )

    def write(self, out: Tensor, first: int, factors: Tensor | None) -> None:
        head, slot = self.head, first // self.chunk % self.slots
        launch(
            scatter_gradient,
            (self.chunk // head.copy_rows, cdiv(head.width, head.copy_columns)),
            sums=self.sums,
            split_count=self.split_counts[slot],
            factors=factors,
            order=head.order,
            count=head.count,
            out=out,
            first=first,
            capacity=self.chunk,
            tokens=head.tokens,
            sum_row=slot * self.capacity,
            sum_stride=self.sums.stride(0),
            width=head.width,
            ROWS=head.copy_rows,
            COLUMNS=head.copy_columns,
        )


class _WideSum:
    """An fp32 sum that ends up in a 16-bit matrix, for the price of one more such matrix.

    The upper half of the rows is summed in the matrix's own memory, and the lower half in a buffer of its size.
    """

    def __init__(self, out: Tensor) -> None:
        self.out, self.top_rows = out, len(out) // 2 // TILE_ROWS * TILE_ROWS
        self.top = out[: 2 * self.top_rows].view(-1).view(torch.float32).view(self.top_rows, out.shape[1])
        self.bottom = out.new_empty((len(out) - self.top_rows, out.shape[1]), dtype=torch.float32)

    def finish(self) -> None:
        # Rows [n, 2n) land where the sums of rows [n / 2, n) were, which have been read by then.
        done = min(self.top_rows, cdiv(2**20, self.out.shape[1]))
        self.out[:done] = self.top[:done].to(self.out.dtype)
        while done < self.top_rows:
            end = min(2 * done, self.top_rows)
            self.out[done:end] = self.top[done:end]
            done = end
        self.out[self.top_rows :] = self.bottom


class _SplitSums:
    """fp32 sums over parts of the tokens, one below another, for a weight with too few tiles to fill the chip."""

    def __init__(self, out: Tensor, splits: int) -> None:
        self.out, self.splits, self.top = out, splits, None
        self.bottom = padded_matrix(out, splits * round_up(len(out), TILE_ROWS), out.shape[1], torch.float32)

    def finish(self) -> None:
        self.out.copy_(self.bottom.unflatten(0, (self.splits, -1))[:, : len(self.out)].sum(0))


class _WeightGradient:
    """Sums `block.T @ hidden` into `out`, over chunks of tokens and `splits` parts of each."""

    def __init__(self, matmuls: Matmuls, count: Tensor, out: Tensor, chunk: int, splits: int, is_exact: bool) -> None:
        self.matmuls, self.count, self.out, self.chunk = matmuls, count, out, chunk
        self.tiling = matmuls.tilings.weight
        self.sums: _SplitSums | _WideSum | None = None
        self.grid = matmuls.one_wave(self.tiling)
        if splits > 1:
            self.sums = _SplitSums(out, splits)
            self.grid = cdiv(len(out), TILE_ROWS) * cdiv(matmuls.width, self.tiling.columns), splits
        elif is_exact and chunk < matmuls.tokens and out.itemsize == 2:
            self.sums = _WideSum(out)

    def add(self, block: Tensor, hidden: Any, first: int, hidden_row: int, scale: Any) -> None:
        """Only a 16-bit result of one chunk may have a `scale` other than one."""
        matmuls, tiling = self.matmuls, self.tiling
        top, bottom = (None, self.out) if self.sums is None else (self.sums.top, self.sums.bottom)
        top_rows = 0 if top is None else len(top)
        inputs = dict(
            gradient=matmuls.operand(block, tiling.depth, TILE_ROWS),
            hidden=hidden,
            hidden_row=hidden_row,
            count=self.count,
            first=first,
            capacity=self.chunk,
            block_classes=block.shape[1],
            top_classes=top_rows,
            width=matmuls.width,
            **matmuls.tiled(tiling),
        )

        def outputs(bottom: Tensor, scale: Any) -> dict[str, Any]:
            below = matmuls.output(bottom, tiling)
            if bottom.itemsize == 2:
                return dict(top=None, bottom=below, scale=scale)
            # Where there is no top, the bottom stands in for it, so that one kernel serves all fp32 sums.
            above = matmuls.output(top, tiling) if top is not None and top_rows else below
            return dict(top=above, bottom=below, scale=None)

        launch(weight_gradient, self.grid, **inputs, **outputs(bottom, scale))
        if first == 0 and block.itemsize == 2 and can_precompile():
            other = self.out.to("meta", torch.float32 if bottom.itemsize == 2 else block.dtype)
            precompile(weight_gradient, **inputs, **outputs(other, torch.float32))

    def finish(self) -> None:
        if self.sums is not None:
            self.sums.finish()


class ParameterGradients:
    """Sums the gradients of a block of the weight's and the bias's classes over the chunks of tokens."""

    def __init__(self, head: CompactHead, out: Gradients, classes: slice, chunk: int, is_exact: bool = True) -> None:
        """Unless `is_exact`, the weight's is summed in its own dtype."""
        self.head, self.chunk = head, chunk
        self.bias, self.bias_sums, self.weight = None, None, None
        if out.linear_bias is not None:
            self.bias = out.linear_bias[classes]
            splits = min(chunk // TILE_ROWS, cdiv(4 * head.chip.multiprocessors, cdiv(len(self.bias), _BIAS_COLUMNS)))
            self.bias_sums = self.bias.new_zeros((splits, len(self.bias)), dtype=torch.float32)
        if out.linear_weight is not None:
            tiling, weight = head.tilings.weight, out.linear_weight[classes]
            is_whole = len(weight) == head.loss.classes
            splits = weight_splits(chunk, head.width, len(weight), tiling, head.chip) if is_whole and is_exact else 1
            self.weight = _WeightGradient(head, head.count, weight, chunk, splits, is_exact)

    def add_to_weight(self, block: Tensor, first: int) -> None:
        if self.weight is not None:
            hidden, hidden_row = self.head.for_weight_gradient(first, self.chunk)
            self.weight.add(block, hidden, first, hidden_row, self.head.one)

    def add_to_bias(self, block: Tensor, first: int, factors: Tensor | None) -> None:
        head, classes = self.head, block.shape[1]
        if self.bias_sums is not None:
            launch(
                bias_gradient,
                (cdiv(classes, _BIAS_COLUMNS), len(self.bias_sums)),
                gradient=block,
                factors=factors,
                sums=self.bias_sums,
                count=head.count,
                first=first,
                capacity=self.chunk,
                stride=block.stride(0),
                block_classes=classes,
                ROWS=TILE_ROWS,
                COLUMNS=_BIAS_COLUMNS,
                num_warps=8,
            )

    def finish(self) -> None:
        if self.weight is not None:
            self.weight.finish()
        if self.bias is not None and self.bias_sums is not None:
            self.bias.copy_(self.bias_sums.sum(0))


def multiply_factors(factors: WeightFactors, scale: Tensor, out: Tensor) -> None:
    matmuls, block = Matmuls(factors.hidden), factors.block(len(out))
    hidden = matmuls.operand(factors.hidden, matmuls.tilings.weight.depth, matmuls.tilings.weight.columns)
    _WeightGradient(matmuls, factors.live, out, len(block), 1, True).add(block, hidden, 0, 0, scale)
