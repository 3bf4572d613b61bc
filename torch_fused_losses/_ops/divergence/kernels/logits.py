"""One model's logits for a block of tokens and classes, and the norms that turn them into log-probs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.plans import cdiv, round_up
from ...common.kernels.splits import merge_maxima, merge_sums
from ...common.kernels.tiles import exp, shift_for
from ...common.kernels.transform import apply_transform
from ...common.spec import Partial
from ...linear.kernels.head import CompactHead
from ...linear.kernels.logit_matmuls import raw_logits
from ...linear.kernels.matmul import TILE, live_rows, tile_position, write_tile
from ...linear.spec import RUN
from ..spec import Model, Norm

_MATMUL_ARGUMENTS = (
    *("hidden", "linear_weight", "linear_bias", "sampled", "transform", "inverse_temperature", "width", "classes"),
    *("COLUMNS", "DEPTH", "GROUP", "PIECES", "PRECISION", "num_warps", "num_stages"),
)


@triton.jit
def pack(centred):
    """As float16. No entry is positive, so one below float16's range takes the bits of its magnitude in bfloat16."""
    magnitude = (((-centred).to(tl.int32, bitcast=True) + 0x8000) >> 16).to(tl.int16)
    bits = tl.where(centred < -65504.0, magnitude, centred.to(tl.float16).to(tl.int16, bitcast=True))
    return bits.to(tl.float16, bitcast=True)


@triton.jit
def unpack(stored, PACKED: tl.constexpr):
    centred = stored.to(tl.float32)
    if PACKED:
        bits = stored.to(tl.int16, bitcast=True).to(tl.int32)
        centred = tl.where(bits > 0, -(bits << 16).to(tl.float32, bitcast=True), centred)
    return centred


@triton.jit(do_not_specialize=["first", "hidden_row", "block_classes"])
def centred_logits(
    hidden,
    linear_weight,
    linear_bias,
    sampled,
    transform,
    inverse_temperature,
    count,
    out,
    maxima,
    sum_exps,
    first,
    hidden_row,
    capacity,
    first_class,
    block_classes,
    width,
    classes,
    PACKED: tl.constexpr,
    EXACT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Write `z` less its tile's max, which is -inf past the last class, and each tile's max and sum of exponentials."""
    rows = live_rows(count, first, capacity)
    row_tiles, column_tiles = tl.cdiv(rows, TILE), tl.cdiv(block_classes, COLUMNS)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = tile_position(tile, row_tiles, column_tiles, GROUP)
        row, column = row_tile * TILE, first_class + column_tile * COLUMNS
        raw = raw_logits(
            hidden,
            linear_weight,
            linear_bias,
            sampled,
            hidden_row + row,
            first + row,
            column,
            width,
            classes,
            COLUMNS,
            DEPTH,
            PRECISION,
        )
        local = row + tl.arange(0, TILE)
        inverse = (
            None
            if inverse_temperature is None
            else tl.load(inverse_temperature + first + local, local < rows, other=1.0)[:, None]
        )
        z = apply_transform(raw, transform, inverse, EXACT)
        # A branch on the matmul's result would stop the main loop from overlapping its steps.
        z = tl.where(tl.arange(0, COLUMNS)[None, :] < classes - column, z, -float("inf"))
        row_max = tl.max(z, 1)
        centred = z - shift_for(row_max)[:, None]
        write_tile(out, row, column_tile * COLUMNS, pack(centred) if PACKED else centred, PIECES, False)
        at = tl.cast(capacity, tl.int64) * (column // COLUMNS) + local
        tl.store(sum_exps + at, tl.sum(exp(centred), 1))
        tl.store(maxima + at, row_max)


@triton.jit(do_not_specialize=["first", "tokens", "field"])
def merge_tiles(
    partials,
    order,
    count,
    norms,
    first,
    capacity,
    tokens,
    tiles,
    field,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
):
    """Write each token's shift to this `field` of the `Norm` table, and its log-sum to the next."""
    local = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = local < live_rows(count, first, capacity)
    stride = tl.cast(capacity, tl.int64)
    shift = shift_for(merge_maxima(partials + local, stride * tiles, stride, tiles, live, TILES))
    total, _, _, _ = merge_sums(
        partials + local, stride * tiles, stride, tiles, live, shift, False, False, False, TILES
    )
    out = norms + tl.cast(tokens, tl.int64) * field + tl.load(order + first + local, live, other=0)
    tl.store(out, shift, live)
    tl.store(out + tokens, tl.log(total), live)


class Logits:
    """A block holds them in at least three more bits than their operands have: float16 for bfloat16, else float32."""

    def __init__(self, model: Model, norm_field: Norm, is_denominator: bool) -> None:
        """The log-probs of a KL divergence's denominator count even where its probabilities are zero."""
        dtype = model.head.input.dtype
        self.dtype = torch.float16 if dtype == torch.bfloat16 else torch.float32
        # A bias may hold a mask, such as -1e9.
        self.is_packed = is_denominator and self.dtype == torch.float16 and model.head.linear_bias is not None
        # A wide tile of float32 results would leave no room for float16 operands.
        self.head = CompactHead(*model, None, "heavy" if dtype == torch.float16 else "usual", with_target_logits=False)
        self.tiling, self.norm_field = self.head.tilings.logits, norm_field
        self.tiles = cdiv(model.loss.classes, self.tiling.columns)

    @property
    def table_bytes(self) -> int:
        """Of one token."""
        return 8 * self.tiles

    def allocate(self, rows: int, columns: int) -> None:
        self.block = self.head.source.new_empty((rows, round_up(columns, RUN)), dtype=self.dtype)
        self.partials = self.block.new_empty((Partial.MAX + 1, self.tiles, rows), dtype=torch.float32)
        self.maxima, self.sum_exps = self.partials[Partial.MAX], self.partials[Partial.SUM_EXP]
        self._out = self.head.output(self.block, self.tiling)

    def multiply(self, first: int, hidden_row: int, classes: range, rows: int) -> None:
        head, arguments = self.head, self.head.logit_arguments
        launch(
            centred_logits,
            head.one_wave(self.tiling),
            **{name: arguments[name] for name in _MATMUL_ARGUMENTS},
            count=head.count,
            out=self._out,
            maxima=self.maxima,
            sum_exps=self.sum_exps,
            first=first,
            hidden_row=hidden_row,
            capacity=rows,
            first_class=classes.start,
            block_classes=len(classes),
            PACKED=self.is_packed,
            EXACT=self.dtype == torch.float32,
        )

    def normalise(self, norms: Tensor, first: int) -> None:
        """Once all the classes of these tokens have been multiplied."""
        launch(
            merge_tiles,
            (len(self.block) // 8,),
            partials=self.partials,
            order=self.head.order,
            count=self.head.count,
            norms=norms,
            first=first,
            capacity=len(self.block),
            tokens=self.head.tokens,
            tiles=self.tiles,
            field=self.norm_field.value,
            ROWS=8,
            TILES=256,
            num_warps=8,
        )
