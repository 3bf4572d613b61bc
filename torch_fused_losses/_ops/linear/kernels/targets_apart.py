"""Keeping a weight's gradient accurate while many chunks are summed in its own 16 bits.

Each addition rounds, by a share of the sum so far. Two steps keep that from showing:

1. The targets' terms, which are by far the largest, stay out of the sum. Each row gets its own once, in float32.
2. For a frequent class, those terms nearly cancel the sum, which would lay its rounding bare. So these rows are
   computed again, whole, from the known log-sum-exp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.plans import cdiv
from ...common.loss import Loss
from ...common.spec import TILE_ROWS, GradCoefficients, Gradients
from ..spec import FEW_CHUNKS, FREQUENT_CLASSES, Head
from .backward_passes import backward
from .head import CompactHead
from .matmul import live_rows

NO_KEY = tl.constexpr(2**31 - 1)  # it sorts last
OTHER, IGNORED = tl.constexpr(-1), tl.constexpr(-2)  # in place of a rank among the frequent classes


@triton.jit(do_not_specialize=["first", "tokens", "fewest"])
def take_out_targets(
    exponentials, targets, factors, count, keys, terms, first, capacity, tokens, fewest, stride, ROWS: tl.constexpr
):
    """Move each target's entry of the logits' gradient to `terms`, unless so few tokens are live that none need be."""
    local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    position, live = first + local, (local < live_rows(count, first, capacity)) & (tl.load(count) > fewest)
    target = tl.load(targets + position, live, other=-1)
    slot, has_target = exponentials + local * stride + target, target >= 0
    term = tl.load(slot, has_target, other=0.0).to(tl.float32) * tl.load(factors + position, has_target, other=0.0)
    tl.debug_barrier()  # several threads may read one entry
    tl.store(slot, 0.0, has_target)
    tl.store(terms + position, term, position < tokens)
    tl.store(keys + position, tl.where(has_target, target, NO_KEY), position < tokens)


@triton.jit(do_not_specialize=["tokens", "halvings"])
def measure_runs(keys, positions, order, lengths, ranks, tokens, halvings, BLOCK: tl.constexpr):
    """The length of each run of equal sorted `keys`, at its first place, and zero elsewhere. `ranks` is by token."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present = place < tokens
    key = tl.load(keys + place, present, other=NO_KEY)
    starts_run = (key != NO_KEY) & (key != tl.load(keys + place - 1, present & (place > 0), other=-1))
    inside, outside = place, tl.zeros_like(place) + tokens
    for _ in range(halvings):
        middle = (inside + outside) // 2
        is_equal = tl.load(keys + middle, starts_run, other=-1) == key
        inside, outside = tl.where(is_equal, middle, inside), tl.where(is_equal, outside, middle)
    tl.store(lengths + place, tl.where(starts_run, outside - place, 0), present)
    token = tl.load(order + tl.load(positions + place, present, other=0), present, other=0)
    tl.store(ranks + token, tl.where(key == NO_KEY, IGNORED, OTHER), present)


@triton.jit
def pick_frequent(
    starts,
    lengths,
    keys,
    positions,
    order,
    linear_weight,
    linear_bias,
    class_weight,
    ranks,
    picked_weight,
    picked_bias,
    picked_class_weight,
    weight_row_stride,
    weight_stride,
    width,
    BLOCK: tl.constexpr,
):
    """Make an output layer of the classes whose runs begin at `starts`, and give their tokens their ranks."""
    rank, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    start = tl.load(starts + rank)
    length = tl.load(lengths + start)
    row = tl.where(length > 0, tl.load(keys + start), 0).to(tl.int64)  # a rank without a class is never read
    for first in range(0, width, BLOCK):
        columns = (first + lanes).to(tl.int64)
        values = tl.load(linear_weight + row * weight_row_stride + columns * weight_stride, columns < width)
        tl.store(picked_weight + rank.to(tl.int64) * width + columns, values, columns < width)
    if linear_bias is not None:
        tl.store(picked_bias + rank, tl.load(linear_bias + row))
    if class_weight is not None:
        tl.store(picked_class_weight + rank, tl.load(class_weight + row))
    for first in range(0, length, BLOCK):
        in_run = first + lanes < length
        token = tl.load(order + tl.load(positions + start + first + lanes, in_run, other=0), in_run, other=0)
        tl.store(ranks + token, rank, in_run)


@triton.jit
def add_targets(
    out,
    recomputed,
    source,
    terms,
    keys,
    positions,
    lengths,
    order,
    ranks,
    source_row_stride,
    source_stride,
    width,
    COLUMNS: tl.constexpr,
):
    """Finish the row of the class whose run begins here. Grid: (places, column blocks).

    A class that is not frequent has a short run, which is summed in its sorted order.
    """
    start = tl.program_id(0)
    length = tl.load(lengths + start)
    if length > 0:
        columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
        row, inside = out + tl.load(keys + start).to(tl.int64) * width + columns, columns < width
        rank = tl.load(ranks + tl.load(order + tl.load(positions + start))).to(tl.int64)
        total = tl.load(row, inside & (rank < 0), other=0.0).to(tl.float32)
        total += tl.load(recomputed + rank * width + columns, inside & (rank >= 0), other=0.0).to(tl.float32)
        for step in range(tl.where(rank < 0, length, 0)):
            position = tl.load(positions + start + step)
            token = tl.load(order + position).to(tl.int64)
            hidden = tl.load(source + token * source_row_stride + columns * source_stride, inside, other=0.0)
            total += tl.load(terms + position) * hidden.to(tl.float32)
        tl.store(row, total, inside)


def loss_of_picked(loss: Loss, ranks: Tensor, classes: int, class_weight: Tensor | None) -> Loss:
    """For a head of a few picked `classes`, among which the targets have these `ranks`."""
    smoothing = loss.label_smoothing * classes / loss.classes  # each class keeps its share
    return loss._replace(
        target=ranks, classes=classes, ignore_index=IGNORED.value, class_weight=class_weight, label_smoothing=smoothing
    )


def runs_of_targets(head: CompactHead, keys: Tensor) -> dict[str, Tensor]:
    """The kernels' arguments that describe the sorted `keys`. A stable sort fixes the order of each sum."""
    keys, positions = keys.sort(stable=True)
    lengths, ranks, tokens = torch.empty_like(keys), torch.empty_like(keys), head.tokens
    runs = dict(keys=keys, positions=positions, order=head.order, lengths=lengths, ranks=ranks)
    launch(measure_runs, (cdiv(tokens, 256),), **runs, tokens=tokens, halvings=tokens.bit_length(), BLOCK=256)
    return runs


def add_target_terms(
    head: CompactHead, runs: dict[str, Tensor], terms: Tensor, source: Tensor, recomputed: Tensor, out: Tensor
) -> None:
    """Add each term times its token's row of `source` to its target's row, unless a rank names a `recomputed` one."""
    launch(
        add_targets,
        (head.tokens, cdiv(source.shape[1], head.copy_columns)),
        out=out,
        recomputed=recomputed,
        source=source,
        terms=terms,
        **runs,
        source_row_stride=source.stride(0),
        source_stride=source.stride(1),
        width=source.shape[1],
        COLUMNS=head.copy_columns,
    )


class TargetTerms:
    """Each position's target, and its entry of the logits' gradient."""

    def __init__(self, head: CompactHead, chunk: int) -> None:
        self.head, self.chunk = head, chunk
        self.keys, self.terms = head.order.new_empty(head.tokens), head.one.new_empty(head.tokens)

    def take_out(self, block: Tensor, first: int) -> None:
        head = self.head
        launch(
            take_out_targets,
            (self.chunk // TILE_ROWS,),
            exponentials=block,
            targets=head.targets,
            factors=head.factors,
            count=head.count,
            keys=self.keys,
            terms=self.terms,
            first=first,
            capacity=self.chunk,
            tokens=head.tokens,
            fewest=FEW_CHUNKS * self.chunk,
            stride=block.stride(0),
            ROWS=TILE_ROWS,
        )

    def add_to(self, out: Tensor, head: Head, coefficients: GradCoefficients, workspace_bytes: int) -> None:
        """A stable sort fixes the choice among equally frequent classes."""
        compact, loss, tokens = self.head, self.head.loss, self.head.tokens
        runs = runs_of_targets(compact, self.keys)

        classes = min(FREQUENT_CLASSES, loss.classes, tokens)
        weight = head.linear_weight.new_empty((classes, compact.width))
        bias, class_weight = (
            None if each is None else each.new_empty(classes) for each in (head.linear_bias, loss.class_weight)
        )
        launch(
            pick_frequent,
            (classes,),
            starts=runs["lengths"].sort(descending=True, stable=True).indices,
            **runs,
            linear_weight=head.linear_weight,
            linear_bias=head.linear_bias,
            class_weight=loss.class_weight,
            picked_weight=weight,
            picked_bias=bias,
            picked_class_weight=class_weight,
            weight_row_stride=head.linear_weight.stride(0),
            weight_stride=head.linear_weight.stride(1),
            width=compact.width,
            BLOCK=1024,
        )
        picked = loss_of_picked(loss, runs["ranks"], classes, class_weight)
        recomputed = torch.empty_like(weight)
        spare_bytes = max(workspace_bytes - 2 * weight.nbytes, workspace_bytes // 8)
        backward(
            Head(head.input, weight, bias), picked, coefficients, None, spare_bytes, Gradients(None, recomputed), False
        )
        add_target_terms(compact, runs, self.terms, head.input, recomputed, out)
