"""The matmuls' launch plans: pure functions of shape, dtype and chip."""

import functools
from typing import Literal, NamedTuple

from ...._runtime.chips import Chip
from ...common.kernels.plans import cdiv, round_up
from ...common.spec import TILE_ROWS

# Costs in steps of a matmul's main loop.
EPILOGUE_STEPS = 8
LAUNCH_STEPS = 50  # starting and draining the three kernels of a block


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


# What follows the logits' matmul. A heavy epilogue holds a second tile in registers. Short chunks wait for memory.
Epilogue = Literal["usual", "exponentials", "exponentials of a short chunk", "heavy"]
SHORT_CHUNK = 640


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
    input_stages = 4 if epilogue == "exponentials of a short chunk" else 3
    return Tilings(
        logits, wide._replace(stages=input_stages, group=8, pieces=4), wide._replace(stages=4, group=2, pieces=4)
    )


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
        return cdiv(tiles * splits, programs) * each + (splits > 1) * LAUNCH_STEPS

    return min(range(1, max(1, most) + 1), key=steps)
