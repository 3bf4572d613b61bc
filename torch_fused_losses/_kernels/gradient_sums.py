"""Summing the head's gradients over blocks of logit gradients, for both linear schedules."""

import torch
from torch import Tensor

from .._launch import launch
from .._loss import Gradients
from .compaction import scatter_gradient
from .gradient_gemms import bias_gradient, input_gradient, weight_gradient
from .head import CompactHead, LiveTokens, padded_matrix
from .plans import TILE_ROWS, cdiv


class InputGradient:
    """Sums the input's gradient in fp32, in `slots` buffers of one chunk of tokens each."""

    def __init__(self, head: LiveTokens, chunk: int, widest_block: int, capacity: int, slots: int) -> None:
        self.head, self.chunk, self.widest_block, self.capacity, self.slots = head, chunk, widest_block, capacity, slots
        self.tiling = head.tilings.input
        self.sums = padded_matrix(head.weight, slots * capacity, head.width, torch.float32)
        self.split_counts = head.count.new_empty((slots, 4))  # four, so that every slot is aligned alike
        self.operands = (
            head.operand(head.weight, self.tiling.depth, self.tiling.columns),
            head.output(self.sums, self.tiling),
        )

    def add(self, block: Tensor, first: int, first_class: int) -> None:
        head, slot = self.head, first // self.chunk % self.slots
        head.launch_gemm(
            input_gradient, self.tiling, head.operand(block, TILE_ROWS, self.tiling.depth), *self.operands,
            head.count, self.split_counts[slot], first, self.chunk, slot * self.capacity, self.capacity,
            first_class, block.shape[1], self.widest_block, head.width, first_class > 0,
        )  # fmt: skip

    def write(self, out: Tensor, first: int, factors: Tensor | None) -> None:
        head, slot = self.head, first // self.chunk % self.slots
        launch(scatter_gradient)[(self.chunk // head.copy_rows, cdiv(head.width, head.copy_columns))](
            self.sums, self.split_counts[slot], factors, head.order, head.count, out,
            first, self.chunk, head.tokens, slot * self.capacity, self.sums.stride(0), head.width,
            head.copy_rows, head.copy_columns,
        )  # fmt: skip

    def finish(self, out: Tensor | None) -> Tensor:
        """For slots that hold every chunk."""
        gradient = self.head.weight.new_empty((self.head.tokens, self.head.width)) if out is None else out
        for first in range(0, self.head.tokens, self.chunk):
            self.write(gradient, first, None)
        return gradient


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
        done = min(self.top_rows, 2048)
        self.out[:done] = self.top[:done].to(self.out.dtype)
        while done < self.top_rows:
            end = min(2 * done, self.top_rows)
            self.out[done:end] = self.top[done:end]
            done = end
        self.out[self.top_rows :] = self.bottom


class ParameterGradients:
    """Sums the gradients of a block of the weight's and the bias's classes over the chunks of tokens."""

    def __init__(self, head: LiveTokens, out: Gradients, classes: slice, chunk: int) -> None:
        self.head, self.chunk, self.tiling = head, chunk, head.tilings.weight
        self.bias = None if out.bias is None else out.bias[classes]
        self.bias_sums = None if self.bias is None else torch.zeros_like(self.bias, dtype=torch.float32)
        self.wide, self.operands, self.top_rows = None, None, 0
        if out.weight is not None:
            assert isinstance(head, CompactHead)
            top, bottom = None, out.weight[classes]
            if chunk < head.tokens and bottom.itemsize == 2:
                self.wide = _WideSum(bottom)
                self.top_rows, bottom = self.wide.top_rows, self.wide.bottom
                top = head.output(self.wide.top, self.tiling) if self.top_rows else None
            hidden = head.operand(head.hidden, self.tiling.depth, self.tiling.columns)
            self.operands = hidden, top, head.output(bottom, self.tiling)

    def add(self, block: Tensor, first: int, factors: Tensor | None) -> None:
        head, classes = self.head, block.shape[1]
        if self.operands is not None:
            head.launch_gemm(
                weight_gradient, self.tiling, head.operand(block, self.tiling.depth, TILE_ROWS), *self.operands,
                head.count, first, self.chunk, classes, self.top_rows, head.width, first > 0,
            )  # fmt: skip
        if self.bias_sums is not None:
            launch(bias_gradient)[(cdiv(classes, 64),)](
                block, factors, self.bias_sums, head.count, first, self.chunk, block.stride(0), classes, 128, 64,
                num_warps=8,
            )  # fmt: skip

    def finish(self) -> None:
        if self.wide is not None:
            self.wide.finish()
        if self.bias is not None and self.bias_sums is not None:
            self.bias.copy_(self.bias_sums)
