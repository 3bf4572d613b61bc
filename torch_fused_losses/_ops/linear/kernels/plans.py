"""The matmuls' launch plans: pure functions of shape, dtype and chip."""

import functools
from typing import Literal, NamedTuple

from ...._runtime.chips import Chip
from ...common.kernels.plans import cdiv, round_up
from ...common.spec import TILE_ROWS

# Costs in steps of a matmul's main loop.
EPILOGUE_STEPS = 8
_LAUNCH_STEPS = 50  # starting and draining the three kernels of a block


class MatmulTiling(NamedTuple):
    columns: int
    depth: int
    warps: int
    stages: int
    resident: int  # programs on each multiprocessor
    group: int  # row tiles that neighbouring programs share, for the L2 cache
    pieces: int  # the epilogue stores a tile in this many parts, to save shared memory

    def programs(self, chip: Chip) -> int:
        return chip.multiprocessors * self.resident


class Tilings(NamedTuple):
    logits: MatmulTiling
    input: MatmulTiling
    weight: MatmulTiling


# What follows the logits' matmul. A heavy epilogue holds a second tile in registers.
Epilogue = Literal["usual", "exponentials", "heavy"]


def _tensor_memory_tilings(itemsize: int, hidden: int, epilogue: Epilogue, tf32: bool) -> Tilings:
    """Chosen to fit, and not tuned.

    Before 3.9, Triton stages all pieces of a tile at once here, so a wide float32 result leaves no room for operands,
    and a narrow one none for a second program. One program already overlaps its epilogue with the next matmul, by
    keeping two tiles in tensor memory.
    """
    if itemsize == 4:
        # Each of float32's six products has a tile of its own, and tensor memory has 512 columns.
        return Tilings(*[MatmulTiling(128 if tf32 else 64, 32, 8, 3, 1, 8, 4)] * 3)
    narrow = MatmulTiling(128, 64, 8, 3, 1, 16, 4)
    logits = narrow if epilogue == "heavy" or hidden < 512 else MatmulTiling(256, 64, 8, 3, 1, 32, 2)
    return Tilings(logits, narrow._replace(stages=4, group=8), narrow._replace(stages=4, group=2))


def matmul_tilings(chip: Chip, itemsize: int, hidden: int, epilogue: Epilogue, tf32: bool = False) -> Tilings:
    if chip.has_tensor_memory:
        return _tensor_memory_tilings(itemsize, hidden, epilogue, tf32)
    roomy = chip.shared_bytes >= 200 * 1024
    if tf32 and roomy:
        # One operand passes through registers, and a second program or a wider tile hides that.
        paired = MatmulTiling(128, 32, 4, 3, 2, 8, 4)
        return Tilings(
            paired._replace(warps=8, resident=1) if epilogue == "heavy" else paired,
            paired,
            MatmulTiling(256, 32, 8, 3, 1, 2, 4),
        )
    if itemsize == 4:
        return Tilings(*[MatmulTiling(128 if roomy else 64, 32, 8, 3 if roomy else 2, 1, 8, 4)] * 3)
    if not roomy:
        return Tilings(*[MatmulTiling(128, 64 if chip.shared_bytes > 128 * 1024 else 32, 8, 3, 1, 8, 4)] * 3)
    wide = MatmulTiling(256, 64, 8, 3, 1, 32, 2)
    # A short matmul leaves the epilogue a large share, which a second program on the multiprocessor hides.
    paired = MatmulTiling(128, 64, 4, 3, 2, 32, 2)
    light = MatmulTiling(128, 64, 8, 3, 1, 16, 4)
    is_short = hidden <= 1536 if epilogue == "exponentials" else hidden < 512
    logits = light if epilogue == "heavy" else paired if is_short else wide
    if hidden <= 128:
        return Tilings(logits, light, light)
    # A fourth stage keeps the weight gradient's loads ahead while its many short tiles are added to memory.
    return Tilings(logits, wide._replace(group=8, pieces=4), wide._replace(stages=4, group=2, pieces=4))


def split_capacity(tokens: int, hidden: int, tiling: MatmulTiling, chip: Chip, whole_waves: bool) -> int:
    """Rows of the fp32 buffer in which the input gradient is summed, each split of the classes in rows of its own.

    Few tokens get room for four waves of tiles. `whole_waves` adds what it takes, up to eight splits, for these
    tokens' last wave to be nearly full.
    """
    programs, column_tiles = tiling.programs(chip), cdiv(hidden, tiling.columns)
    tiles, splits = tokens // TILE_ROWS * column_tiles, 1
    while whole_waves and splits < 8 and splits * tiles < 0.96 * round_up(splits * tiles, programs):
        splits += 1
    return max(splits * tokens, min(4 * programs // column_tiles * TILE_ROWS, 32 * tokens))


@functools.lru_cache(1024)
def weight_splits(tokens: int, hidden: int, classes: int, tiling: MatmulTiling, chip: Chip) -> int:
    """Into how many parts to cut a chunk's tokens, where a small weight's gradient has too few tiles for the chip.

    The parts' fp32 sums take no more memory than the chunk's 16-bit hidden states.
    """
    row_tiles, programs = cdiv(classes, TILE_ROWS), tiling.programs(chip)
    tiles, most = row_tiles * cdiv(hidden, tiling.columns), min(programs, tokens // (2 * row_tiles * TILE_ROWS))

    def steps(splits: int) -> int:
        each = cdiv(tokens // tiling.depth, splits) + 2 * EPILOGUE_STEPS
        return cdiv(tiles * splits, programs) * each + (splits > 1) * _LAUNCH_STEPS

    return min(range(1, max(1, most) + 1), key=steps)


def token_chunk(tokens: int, bytes_per_token: int, workspace_bytes: int) -> int:
    """In whole tiles, for the fewest chunks that fit the workspace. They are even: a short one waits for memory."""
    tiles, fitting = cdiv(tokens, TILE_ROWS), max(1, workspace_bytes // bytes_per_token // TILE_ROWS)
    return cdiv(tiles, cdiv(tiles, fitting)) * TILE_ROWS


class RecomputePlan(NamedTuple):
    tokens: int  # with `classes`, the block of logit gradients that backward rebuilds at a time
    classes: int
    sum_rows: int  # as from `split_capacity`, for each chunk of tokens


def recompute_plan(
    tokens: int, hidden: int, classes: int, itemsize: int, workspace_bytes: int, tilings: Tilings, chip: Chip
) -> RecomputePlan:
    padded = round_up(tokens, TILE_ROWS)
    sum_rows = split_capacity(padded, hidden, tilings.input, chip, whole_waves=False)
    # The input gradient is allocated last, so until then the sums may have most of its memory. More is workspace.
    free_rows = padded + padded * 2 // 5
    if sum_rows > free_rows:
        sum_rows = min(sum_rows, free_rows + workspace_bytes // 8 // (4 * hidden))
        workspace_bytes -= (sum_rows - free_rows) * 4 * hidden
    rows, width = _recompute_block(padded, hidden, classes, itemsize, workspace_bytes, tilings.weight, chip)
    return RecomputePlan(rows, width, sum_rows if rows >= tokens else rows)


@functools.lru_cache(1024)
def _recompute_block(
    tokens: int, hidden: int, classes: int, itemsize: int, workspace_bytes: int, tiling: MatmulTiling, chip: Chip
) -> tuple[int, int]:
    """The block within the workspace for which the two gradients' matmuls take the fewest steps.

    Tall, narrow blocks give the weight gradient too few tiles for the chip, and add to the input gradient often.
    """
    unit = 256  # a whole number of tiles in each of the three matmuls
    classes = round_up(classes, unit)
    if tokens * classes * itemsize <= workspace_bytes:
        return tokens, classes

    def matmul_steps(rows: int, depth: int) -> int:
        waves = cdiv(rows // TILE_ROWS * cdiv(hidden, tiling.columns), tiling.programs(chip))
        return waves * (depth // tiling.depth + EPILOGUE_STEPS)

    def block_steps(rows: int, width: int) -> int:
        return width and matmul_steps(width, rows) + matmul_steps(rows, width) + _LAUNCH_STEPS

    def steps(block: tuple[int, int]) -> int:
        rows, width = block
        return cdiv(tokens, rows) * (classes // width * block_steps(rows, width) + block_steps(rows, classes % width))

    blocks = []
    narrowest = min(classes, 2048, max(unit, workspace_bytes // (1024 * itemsize) // unit * unit))
    fewest = cdiv(tokens, token_chunk(tokens, narrowest * itemsize, workspace_bytes))
    for chunks in (fewest * k for k in (1, 2, 3, 4, 6, 8) if k == 1 or tokens // (fewest * k) >= 8192):
        rows = round_up(cdiv(tokens, chunks), TILE_ROWS)
        sums = 0 if chunks == 1 or itemsize == 4 else hidden  # chunks add to a wider copy of the block's gradient
        widest = min(classes, max(unit, workspace_bytes // ((rows + sums) * itemsize) // unit * unit))
        blocks += [(rows, width) for width in range(widest, widest // 2, -unit)]
    return min(blocks, key=steps)
