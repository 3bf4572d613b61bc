"""One call's compacted tokens, and how matmuls are launched on them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._runtime import chips
from ...._runtime.launch import launch
from ...common.kernels.plans import cdiv, covering_power_of_two, round_up
from ...common.kernels.transform import as_argument
from ...common.loss import Loss
from ...common.spec import TILE_ROWS
from ..spec import RUN, Head, Sampled
from .compaction import gather_tokens, partition_tokens
from .matmul import operand, precision
from .memory_plans import Sizes
from .plans import Epilogue, MatmulTiling, matmul_tilings


def padded_matrix(like: Tensor, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    """Uninitialised, with rows that start on a cache line whatever their length."""
    return like.new_empty((rows, round_up(columns, RUN)), dtype=dtype)[:, :columns]


def _hit_keys(sampled: Sampled, positions: int) -> tuple[Tensor | None, Tensor | None]:
    """32-bit numbers that are equal where the ids are. An epilogue has no registers for wider ones."""
    if sampled.positive_ids is None or sampled.negative_ids is None:
        return None, None
    ids = torch.cat([sampled.positive_ids, sampled.negative_ids])
    keys = ids if ids.itemsize <= 4 else torch.searchsorted(ids.sort().values, ids, out_int32=True)
    positive_keys, negative_keys = keys.int().split([len(sampled.positive_ids), len(sampled.negative_ids)])
    return F.pad(positive_keys, (0, positions - len(positive_keys))), negative_keys.clone()


class Matmuls:
    """The matmul plans for hidden states like these."""

    def __init__(self, hidden: Tensor, epilogue: Epilogue = "usual") -> None:
        self.tokens, self.width = hidden.shape
        self.chip, self.precision = chips.chip_of(hidden.device), precision(hidden.dtype)
        self.is_tf32 = self.precision == "tf32"
        self.tilings = matmul_tilings(self.chip, hidden.itemsize, self.width, epilogue, self.is_tf32)

    def operand(self, matrix: Tensor, block_rows: int, block_columns: int) -> Any:
        return operand(matrix, block_rows, block_columns, self.chip)

    def output(self, matrix: Tensor, tiling: MatmulTiling) -> Any:
        return self.operand(matrix, TILE_ROWS, tiling.columns // tiling.pieces)

    def tiled(self, tiling: MatmulTiling) -> dict[str, Any]:
        """The arguments that every matmul kernel takes."""
        return dict(
            COLUMNS=tiling.columns,
            DEPTH=tiling.depth,
            GROUP=tiling.group,
            PIECES=tiling.pieces,
            PRECISION=self.precision,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def one_wave(self, tiling: MatmulTiling) -> tuple[int, ...]:
        """The grid of a persistent kernel, whose programs take turns at the tiles."""
        return (tiling.programs(self.chip),)


class LiveTokens(Matmuls):
    """The order that puts an output layer's live tokens first. Their number is written to any given `count`."""

    def __init__(self, head: Head, loss: Loss, epilogue: Epilogue = "usual", count: Tensor | None = None) -> None:
        super().__init__(source := head.input, epilogue)
        self.source, self.loss, self.linear_weight = source, loss, head.linear_weight[: loss.classes]
        self.sizes = Sizes(self.tokens, self.width, loss.classes, source.itemsize, self.tilings, self.chip)
        self.probability_stride = head.linear_weight.shape[0]
        self.copy_columns = covering_power_of_two(self.width, 64, 1024)
        self.copy_rows = 2048 // self.copy_columns
        # One allocation for all that is small, since each costs the host microseconds. Its rows are aligned alike.
        table = source.new_empty((8, round_up(self.tokens, TILE_ROWS)), dtype=torch.int32)
        order, self.targets, counts, retry_counts = table[:4]
        ones, self.target_logits, self.shifts, self.factors = table[4:].view(torch.float32)
        self.order, self.one, self.retry_count = order[: self.tokens], ones[0], retry_counts[0]
        self.count = counts[0] if count is None else count
        block = 4096
        launch(
            partition_tokens,
            (min(32, cdiv(self.tokens, block)),),
            ids=loss.ids,
            order=self.order,
            count=self.count,
            zero=self.retry_count,
            one=self.one,
            tokens=self.tokens,
            ignore_index=loss.ignore_index,
            BLOCK=block,
            num_warps=16,
        )


class _Held(NamedTuple):
    """A buffer for some of the live tokens' hidden states, as the matmuls take it."""

    hidden: Tensor
    transposed: Tensor | None  # TF32 needs such a copy for the weight's gradient
    for_logits: Any
    for_weight: Any


class CompactHead(LiveTokens):
    """The output layer with its live tokens moved to the front. Their hidden states are copied as they are needed."""

    def __init__(
        self,
        head: Head,
        loss: Loss,
        sampled: Sampled | None,
        epilogue: Epilogue = "usual",
        *,
        with_target_logits: bool,
        count: Tensor | None = None,
    ) -> None:
        super().__init__(head, loss, epilogue, count)
        self._bias, self._with_target_logits = head.linear_bias, with_target_logits
        self._positives = None if sampled is None else sampled.positives  # no row is ignored, so positions are rows
        sampling = (None, None, None) if sampled is None else (sampled.scale, *_hit_keys(sampled, len(self.targets)))
        by_token, tiling = loss.transform.inverse_temperature, self.tilings.logits
        self.inverse_temperature = None if by_token is None else by_token.index_select(0, self.order)
        self._logit_arguments: dict[str, Any] = dict(
            linear_weight=self.operand(self.linear_weight, tiling.columns, tiling.depth),
            linear_bias=head.linear_bias,
            sampled=sampling,
            targets=self.targets,
            probabilities=loss.probabilities,
            class_weight=loss.class_weight,
            transform=as_argument(loss.transform),
            inverse_temperature=self.inverse_temperature,
            width=self.width,
            classes=loss.classes,
            probability_stride=self.probability_stride,
            smoothing=loss.label_smoothing,
            SOFT_LABEL=loss.has_soft_label,
            EXACT=self.source.itemsize == 4,
            **self.tiled(tiling),
        )

    def hold_at_a_time(self, rows: int, hidden: Tensor | None = None) -> None:
        """In the buffer `hidden`, or else in one that is allocated when it is first needed."""
        self._rows, self._given = rows, hidden
        self._held: _Held | None = None
        self._held_from: int | None = None
        self._transposed_from: set[int] = set()

    def _buffers(self) -> _Held:
        if self._held is None:
            hidden = padded_matrix(self.source, self._rows, self.width) if self._given is None else self._given
            transposed, tiling = hidden.new_empty(hidden.shape[::-1]) if self.is_tf32 else None, self.tilings.weight
            self._held = _Held(
                hidden,
                transposed,
                self.operand(hidden, TILE_ROWS, self.tilings.logits.depth),
                self.operand(hidden, tiling.depth, tiling.columns)
                if transposed is None
                else self.operand(transposed, tiling.columns, tiling.depth),
            )
        return self._held

    @property
    def hidden(self) -> Tensor:
        return self._buffers().hidden

    @property
    def logit_arguments(self) -> dict[str, Any]:
        """What both kernels that make logits take."""
        return self._logit_arguments | {"hidden": self._buffers().for_logits}

    def hidden_row(self, first: int) -> int:
        """Where the chunk from this position on lies in `hidden`. It is copied there if need be."""
        self.hold_from(first - first % self._rows)
        return first % self._rows

    def hold_from(self, start: int) -> None:
        if start != self._held_from:
            self._gather(start)
            self._held_from, self._transposed_from = start, set()

    def for_weight_gradient(self, first: int, chunk: int) -> tuple[Any, int]:
        """The operand with this chunk's hidden states as they are now, and their place in it."""
        row, held = self.hidden_row(first), self._buffers()
        if held.transposed is not None and first not in self._transposed_from:
            held.transposed[:, row : row + chunk] = held.hidden[row : row + chunk].T
            self._transposed_from.add(first)
        return held.for_weight, row

    def _gather(self, first: int) -> None:
        source, loss, hidden = self.source, self.loss, self.hidden
        launch(
            gather_tokens,
            (self._rows // self.copy_rows,),
            source=source,
            linear_weight=self.linear_weight,
            linear_bias=self._bias,
            ids=loss.ids,
            positives=self._positives,
            transform=as_argument(loss.transform),
            inverse_temperature=loss.transform.inverse_temperature,
            order=self.order,
            count=self.count,
            hidden=hidden,
            targets=self.targets,
            target_logits=self.target_logits if self._with_target_logits else None,
            shifts=self.shifts,
            first=first,
            source_row_stride=source.stride(0),
            source_stride=source.stride(1),
            weight_row_stride=self.linear_weight.stride(0),
            weight_stride=self.linear_weight.stride(1),
            hidden_stride=hidden.stride(0),
            width=self.width,
            classes=loss.classes,
            ignore_index=loss.ignore_index,
            PRECISION=self.precision,
            ROWS=self.copy_rows,
            COLUMNS=self.copy_columns,
        )
