"""One call's compacted tokens, and how matmuls are launched on them."""

from functools import cached_property
from typing import Any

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
        self.device = hidden.device

    @cached_property
    def one(self) -> Tensor:
        return torch.ones((), dtype=torch.float32, device=self.device)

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
    """The order that puts an output layer's live tokens first."""

    def __init__(self, head: Head, loss: Loss, epilogue: Epilogue = "usual") -> None:
        super().__init__(source := head.input, epilogue)
        self.loss, self.linear_weight = loss, head.linear_weight[: loss.classes]
        self.probability_stride = head.linear_weight.shape[0]
        self.copy_columns = covering_power_of_two(self.width, 64, 1024)
        self.copy_rows = 2048 // self.copy_columns
        self.order = source.new_empty(self.tokens, dtype=torch.int32)
        self.count = source.new_empty((), dtype=torch.int32)
        block = 4096
        launch(
            partition_tokens,
            (min(32, cdiv(self.tokens, block)),),
            ids=loss.ids,
            order=self.order,
            count=self.count,
            tokens=self.tokens,
            ignore_index=loss.ignore_index,
            BLOCK=block,
            num_warps=16,
        )


class CompactHead(LiveTokens):
    """The output layer with its live tokens moved to the front."""

    def __init__(
        self, head: Head, loss: Loss, sampled: Sampled | None, epilogue: Epilogue = "usual", *, with_target_logits: bool
    ) -> None:
        super().__init__(head, loss, epilogue)
        source, positions = head.input, round_up(self.tokens, TILE_ROWS)
        self.hidden = padded_matrix(source, positions, self.width)
        self.targets = source.new_empty(positions, dtype=torch.int32)
        self.target_logits = source.new_empty(positions, dtype=torch.float32)
        launch(
            gather_tokens,
            (positions // self.copy_rows,),
            source=source,
            linear_weight=self.linear_weight,
            linear_bias=head.linear_bias,
            ids=loss.ids,
            transform=as_argument(loss.transform),
            inverse_temperature=loss.transform.inverse_temperature,
            order=self.order,
            count=self.count,
            hidden=self.hidden,
            targets=self.targets,
            target_logits=self.target_logits if with_target_logits else None,
            source_row_stride=source.stride(0),
            source_stride=source.stride(1),
            weight_row_stride=self.linear_weight.stride(0),
            weight_stride=self.linear_weight.stride(1),
            hidden_stride=self.hidden.stride(0),
            width=self.width,
            classes=loss.classes,
            ignore_index=loss.ignore_index,
            PRECISION=self.precision,
            ROWS=self.copy_rows,
            COLUMNS=self.copy_columns,
        )
        sampling: tuple[Tensor | None, ...] = None, None, None
        if sampled is not None:  # no row is ignored, so positions are rows
            self.target_logits[: self.tokens] = sampled.positives
            sampling = sampled.scale, *_hit_keys(sampled, positions)

        by_token = loss.transform.inverse_temperature
        self.inverse_temperature = None if by_token is None else by_token.index_select(0, self.order)
        tiling = self.tilings.logits
        # What both kernels that make logits take.
        self.logit_arguments: dict[str, Any] = dict(
            hidden=self.operand(self.hidden, TILE_ROWS, tiling.depth),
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
            EXACT=source.itemsize == 4,
            **self.tiled(tiling),
        )

    @cached_property
    def _transposed(self) -> Tensor:
        return self.hidden.new_empty(self.hidden.shape[::-1])

    @cached_property
    def hidden_operand(self) -> Any:
        """For the weight's gradient. TF32 needs a transposed copy, which `finish_hidden` fills."""
        tiling = self.tilings.weight
        if self.is_tf32:
            return self.operand(self._transposed, tiling.columns, tiling.depth)
        return self.operand(self.hidden, tiling.depth, tiling.columns)

    def finish_hidden(self, positions: slice) -> None:
        if self.is_tf32:
            self._transposed[:, positions] = self.hidden[positions].T
