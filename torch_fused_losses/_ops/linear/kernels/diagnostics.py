"""The `Diagnostics` of a chunk, from the sums that the logits' matmul leaves for each tile."""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.constants import LOG_SUM, MAX, SHIFT
from ...common.kernels.plans import cdiv, objective_tiling
from ...common.kernels.tiles import exp
from ..spec import Diagnostics
from .head import LiveTokens


@triton.jit(do_not_specialize=["first", "tokens", "splits", "split_stride"])
def merge_diagnostics(
    mean_partials,
    square_partials,
    partials,
    target_logits,
    rows,
    order,
    count,
    mean_logit,
    log_sum_squares,
    first,
    tokens,
    splits,
    split_stride,
    SHIFTED: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Finish the rows from position `first` on, whose entries in the `Row` table are written.

    The squares leave out the target. They are relative to each split's max, or with `SHIFTED` to the row's shift.
    """
    local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    position = first + local
    present, live = position < tokens, position < tl.load(count)
    token = tl.load(order + position, present, other=0).to(tl.int64)
    shift = tl.load(rows + SHIFT * tl.cast(tokens, tl.int64) + token, live, other=0.0)
    log_sum = tl.load(rows + LOG_SUM * tl.cast(tokens, tl.int64) + token, live, other=0.0)

    stride = tl.cast(split_stride, tl.int64)
    means = tl.zeros((SPLITS, ROWS), tl.float32)
    squares = means
    for first_split in range(0, splits, SPLITS):
        split = first_split + tl.arange(0, SPLITS)[:, None]
        at, mask = local[None, :] + split * stride, (split < splits) & live[None, :]
        if mean_partials is not None:
            means += tl.load(mean_partials + at, mask, other=0.0)
        if square_partials is not None:
            gap = 0.0
            if not SHIFTED:
                gap = tl.load(partials + MAX * stride * splits + at, mask, other=-float("inf")) - shift[None, :]
            # The factor that makes probabilities is applied twice, since its square may underflow.
            factor = exp(gap - log_sum[None, :])
            squares += tl.load(square_partials + at, mask, other=0.0) * factor * factor

    if mean_partials is not None:
        tl.store(mean_logit + token, tl.sum(means, 0), present)
    if square_partials is not None:
        own = exp(tl.load(target_logits + position, live, other=0.0) - shift - log_sum)
        tl.store(log_sum_squares + token, tl.where(live, tl.log(tl.sum(squares, 0) + own * own), 0.0), present)


class DiagnosticPartials:
    """A `(splits, chunk)` table for each statistic that `out` wants. If it wants none, nothing is done."""

    def __init__(self, out: Diagnostics) -> None:
        self.out, self.fields = out, sum(values is not None for values in out)
        self.means: Tensor | None = None
        self.squares: Tensor | None = None

    def allocate(self, splits: int, chunk: int) -> None:
        self.means, self.squares = (None if each is None else each.new_empty((splits, chunk)) for each in self.out)

    def release(self) -> None:
        self.means = self.squares = None

    def merge(self, head: LiveTokens, partials: Tensor, rows: Tensor, first: int, *, is_shifted: bool) -> None:
        if not self.fields:
            return
        _, splits, chunk = partials.shape
        block_rows, block_splits, warps = objective_tiling(splits)
        launch(
            merge_diagnostics,
            (cdiv(chunk, block_rows),),
            mean_partials=self.means,
            square_partials=self.squares,
            partials=partials,
            target_logits=head.target_logits,
            rows=rows,
            order=head.order,
            count=head.count,
            mean_logit=self.out.mean_logit,
            log_sum_squares=self.out.log_sum_squares,
            first=first,
            tokens=head.tokens,
            splits=splits,
            split_stride=chunk,
            SHIFTED=is_shifted,
            ROWS=block_rows,
            SPLITS=block_splits,
            num_warps=warps,
        )
