"""How the passes cut their work so that all their buffers stay within the workspace and `REST_BYTES`.

Like the launch plans, these are pure functions of shape, dtype and chip.
"""

import functools
from typing import Literal, NamedTuple

from ...._runtime.chips import Chip
from ...common.kernels.plans import cdiv, round_up
from ...common.spec import TILE_ROWS
from ..spec import FEW_CHUNKS, FREQUENT_CLASSES, MOST_CHUNKS, REST_BYTES, RUN
from .plans import EPILOGUE_STEPS, LAUNCH_STEPS, MatmulTiling, Tilings, split_capacity, weight_splits

_MIB = 2**20
_MOST_SPARE_BYTES = REST_BYTES - 6 * _MIB  # the allocator rounds each buffer up
# A chunk that has this many tokens, and about this many bytes, is as fast as a longer one.
ENOUGH_TOKENS, _ENOUGH_BYTES = 2048, 600 * _MIB
_SMALL_WEIGHT = 16 * _MIB  # its float32 sum stays in the cache
_LARGE_LOGITS = 96 * _MIB  # from here on, a second chunk costs no time worth having
_CHUNK_COST = 130  # adding to the weight's gradient, and the launches, in tokens of one matmul
_AS_GOOD = 1.04  # a card at its power limit gains little from the last few idle multiprocessors
_SHORTEST_FLOAT32_CHUNK = 1536  # adding to a float32 sum more often would wait for memory
CLASS_UNIT = 256  # a whole number of tiles in each of the three matmuls
LIKELY_TOKENS = [2**power for power in range(7, 18)]  # the counts whose plans a first call precompiles


class Sizes(NamedTuple):
    tokens: int
    hidden: int
    classes: int
    itemsize: int
    tilings: Tilings
    chip: Chip

    @property
    def hidden_bytes(self) -> int:
        """Of one token's copy."""
        return round_up(self.hidden, RUN) * self.itemsize

    @property
    def sum_bytes(self) -> int:
        """Of one row of a float32 sum."""
        return round_up(self.hidden, RUN) * 4

    @property
    def spare_bytes(self) -> int:
        """What the buffers may take beyond the workspace. Few tokens need less of it."""
        return min(_MOST_SPARE_BYTES, round_up(self.tokens, TILE_ROWS) * self.hidden_bytes * 5 // 2)

    def weight_is_split(self, chunk: int) -> bool:
        return weight_splits(chunk, self.hidden, self.classes, self.tilings.weight, self.chip) > 1


def even_chunk(tokens: int, longest: int) -> int:
    """In whole tiles, for the fewest chunks. They are even: a short one waits for memory."""
    tiles = cdiv(tokens, TILE_ROWS)
    return cdiv(tiles, cdiv(tiles, max(1, longest // TILE_ROWS))) * TILE_ROWS


def statistics_chunk(sizes: Sizes, partial_bytes: int, workspace_bytes: int) -> int:
    """For a pass that holds only each token's hidden state and partial statistics. A tiny workspace has a tiny rest."""
    fitting = (workspace_bytes + _MOST_SPARE_BYTES) // (partial_bytes + sizes.hidden_bytes)
    return even_chunk(sizes.tokens, min(fitting, 32 * workspace_bytes // partial_bytes))


# How the weight's gradient is summed over the chunks:
# - "exact": in float32, or there is nothing to sum;
# - "narrow": in its own 16 bits, over so few chunks that the roundings do not add up;
# - "targets apart": in its own 16 bits, but for the targets' terms and the frequent classes.
WeightSum = Literal["exact", "narrow", "targets apart"]


class ChunkPlan(NamedTuple):
    tokens: int
    sum_rows: int  # as from `split_capacity`
    weight_sum: WeightSum


def plan_cost(plan: ChunkPlan, sizes: Sizes, chunk_cost: int = _CHUNK_COST) -> float:
    """Of the input's matmul and of the chunks themselves, in tokens of a matmul whose waves are full."""
    programs, column_tiles = sizes.tilings.input.programs(sizes.chip), cdiv(sizes.hidden, sizes.tilings.input.columns)

    def of_chunk(rows: int) -> float:
        splits = range(1, min(32, plan.sum_rows // rows) + 1)
        waves = min(cdiv(rows // TILE_ROWS * column_tiles * each, programs) / each for each in splits)
        return waves * programs / column_tiles * TILE_ROWS + chunk_cost

    whole, rest = divmod(round_up(sizes.tokens, TILE_ROWS), plan.tokens)
    return whole * of_chunk(plan.tokens) + (rest and of_chunk(rest))


@functools.lru_cache(1024)
def chunk_plan(
    sizes: Sizes, partial_bytes: int, workspace_bytes: int, grad_input: bool, grad_weight: bool
) -> ChunkPlan | None:
    """For gradients in forward. None where every way to sum the weight's would be too coarse or too slow."""
    tokens, hidden, classes, itemsize, tilings, chip = sizes
    logit_bytes = round_up(classes, RUN) * itemsize
    # TF32 needs the hidden states twice, and a split weight has sums of about their size.
    copies = 1 + (itemsize == 4) + 1.5 * (grad_weight and sizes.weight_is_split(round_up(tokens, TILE_ROWS)))
    token_bytes = logit_bytes + partial_bytes + int(copies * sizes.hidden_bytes)
    sum_bytes = grad_input * sizes.sum_bytes
    one_wave = tilings.input.programs(chip) // cdiv(hidden, tilings.input.columns) * TILE_ROWS
    long_enough = _ENOUGH_BYTES // token_bytes if 3072 * token_bytes <= _ENOUGH_BYTES else ENOUGH_TOKENS

    def plan(weight_sum: WeightSum, budget: int, most_chunks: int) -> ChunkPlan:
        room = budget + sizes.spare_bytes
        fitting = min(room // (token_bytes + sum_bytes), (room - one_wave * sum_bytes) // token_bytes)
        enough = max(long_enough, round_up(cdiv(tokens, most_chunks), TILE_ROWS))
        # One chunk would hold all the logits, as the unfused formula does.
        is_halved = tokens >= hidden and classes >= 2 * hidden and tokens * logit_bytes >= _LARGE_LOGITS
        most = round_up(cdiv(tokens, 2), TILE_ROWS) if is_halved else round_up(tokens, TILE_ROWS)
        longest = even_chunk(tokens, min(fitting, enough, most, budget * 9 // 8 // logit_bytes))

        def of(chunk: int) -> ChunkPlan:
            rows = split_capacity(chunk, hidden, tilings.input, chip, whole_waves=True)
            spare = min(room - chunk * token_bytes, max(one_wave * sizes.sum_bytes, chunk * logit_bytes // 4))
            return ChunkPlan(chunk, max(chunk, min(rows, spare // sizes.sum_bytes)), weight_sum)

        # Without room for splits, a shorter chunk may fill the waves of the input's matmul better.
        limit = next(limit for limit in (1, FEW_CHUNKS, MOST_CHUNKS, tokens) if cdiv(tokens, longest) <= limit)
        lengths = range(longest, longest // 2 if grad_input else longest - 1, -TILE_ROWS)
        costs = {each: plan_cost(each, sizes) for each in map(of, lengths[:8]) if cdiv(tokens, each.tokens) <= limit}
        return next(each for each, cost in costs.items() if cost <= _AS_GOOD * min(costs.values()))

    narrow = plan("narrow", workspace_bytes, MOST_CHUNKS * 2 // 3)
    chunks, weight_bytes = cdiv(tokens, narrow.tokens), classes * hidden * itemsize
    if chunks == 1 or itemsize == 4 or not grad_weight:
        return narrow._replace(weight_sum="exact")
    # Half of a float32 sum lives in the gradient's own memory.
    exact = plan("exact", workspace_bytes - weight_bytes, tokens)
    # Adding in float32 costs each chunk about 400 tokens of a matmul. The frequent rows cost each token two short ones.
    beats_recomputing = chunks > FEW_CHUNKS and 400 * classes < 2 * FREQUENT_CLASSES * exact.tokens
    is_cheap = weight_bytes <= _SMALL_WEIGHT or (beats_recomputing and 4 * weight_bytes <= tokens * logit_bytes)
    if is_cheap and 4 * weight_bytes <= workspace_bytes:
        return exact
    if chunks <= MOST_CHUNKS:
        return narrow if chunks <= FEW_CHUNKS else narrow._replace(weight_sum="targets apart")
    return exact if exact.tokens >= _SHORTEST_FLOAT32_CHUNK else None


class RecomputePlan(NamedTuple):
    tokens: int  # with `classes`, the block of logit gradients that backward rebuilds at a time
    classes: int
    sum_rows: int  # as from `split_capacity`, for each chunk of tokens
    held_tokens: int  # whose hidden states are copied at a time: all, or one chunk
    summed_chunks: int  # whose input gradients are summed beside the weight's. The others take a second sweep
    borrowed_classes: int = 0  # the sums live in these last rows of the weight's gradient, which get a second sweep

    @property
    def goes_by_token(self) -> bool:
        """Each block has all the classes, so its chunk's input gradient is finished at once."""
        return self.summed_chunks == 0


def recompute_plan(
    sizes: Sizes, workspace_bytes: int, grad_input: bool, grad_weight: bool, lent_bytes: int
) -> RecomputePlan:
    """`lent_bytes` are those of a gradient that is allocated only once the blocks are done with."""
    padded, room = round_up(sizes.tokens, TILE_ROWS), workspace_bytes + sizes.spare_bytes
    hidden_bytes = int(sizes.hidden_bytes * (1 + (sizes.itemsize == 4) + 1.5 * sizes.weight_is_split(padded)))
    sum_bytes = grad_input * sizes.sum_bytes
    left = room - padded * (hidden_bytes + sum_bytes)
    least_block = min(workspace_bytes // 3, padded * round_up(sizes.classes, CLASS_UNIT) * sizes.itemsize)
    if left >= 0 and left + lent_bytes >= least_block:
        spare = min(left, left + lent_bytes - least_block, workspace_bytes // 8 + padded * sizes.sum_bytes * 2 // 5)
        wanted = split_capacity(padded, sizes.hidden, sizes.tilings.input, sizes.chip, whole_waves=False)
        sum_rows = min(wanted, padded + spare // sizes.sum_bytes)
        block_bytes = min(workspace_bytes, left + lent_bytes - (sum_rows - padded) * sum_bytes)
        rows, width = _recompute_block(sizes, padded, block_bytes)
        chunks = cdiv(padded, rows)
        if chunks == 1:
            return RecomputePlan(rows, width, sum_rows, padded, 1)
        return RecomputePlan(rows, width, rows, padded, chunks)
    columns, wide_sum = round_up(sizes.classes, CLASS_UNIT), sizes.classes * sizes.hidden * (sizes.itemsize == 2) * 2
    rows = (room - wide_sum) // (columns * sizes.itemsize + hidden_bytes + sum_bytes)
    if rows >= _SHORTEST_FLOAT32_CHUNK:
        rows = even_chunk(sizes.tokens, rows)
        return RecomputePlan(rows, columns, rows, rows, 0)
    block_bytes = min(workspace_bytes, room + lent_bytes - padded * hidden_bytes)
    if grad_input and grad_weight and block_bytes >= least_block:
        rows, width = _recompute_block(sizes, padded, block_bytes)
        needed = cdiv(round_up(padded, rows) * sizes.sum_bytes, sizes.hidden * sizes.itemsize)
        if needed <= sizes.classes * 2 // 3:
            borrowed = sizes.classes - (sizes.classes - needed) // CLASS_UNIT * CLASS_UNIT
            return RecomputePlan(rows, width, rows, padded, cdiv(padded, rows), borrowed)
    block_bytes = workspace_bytes // 2
    rows, width = _recompute_block(sizes, (room - block_bytes) // (hidden_bytes + sum_bytes), block_bytes)
    for_sums = room - max(0, block_bytes - lent_bytes) - rows * hidden_bytes
    return RecomputePlan(rows, width, rows, rows, max(1, min(cdiv(padded, rows), for_sums // (rows * sizes.sum_bytes))))


@functools.lru_cache(1024)
def _recompute_block(sizes: Sizes, most_rows: int, block_bytes: int) -> tuple[int, int]:
    """The block for which the two gradients' matmuls take the fewest steps.

    Tall, narrow blocks give the weight gradient too few tiles for the chip, and add to the input gradient often.
    """
    unit = CLASS_UNIT
    tokens, classes = round_up(sizes.tokens, TILE_ROWS), round_up(sizes.classes, unit)
    hidden, itemsize, chip = sizes.hidden, sizes.itemsize, sizes.chip
    tiling: MatmulTiling = sizes.tilings.weight
    if tokens <= most_rows and tokens * classes * itemsize <= block_bytes:
        return tokens, classes

    def matmul_steps(rows: int, depth: int) -> int:
        waves = cdiv(rows // TILE_ROWS * cdiv(hidden, tiling.columns), tiling.programs(chip))
        return waves * (depth // tiling.depth + EPILOGUE_STEPS)

    def block_steps(rows: int, width: int) -> int:
        return width and matmul_steps(width, rows) + matmul_steps(rows, width) + LAUNCH_STEPS

    def steps(block: tuple[int, int]) -> int:
        rows, width = block
        return cdiv(tokens, rows) * (classes // width * block_steps(rows, width) + block_steps(rows, classes % width))

    blocks = []
    narrowest = min(classes, 2048, max(unit, block_bytes // (1024 * itemsize) // unit * unit))
    fewest = cdiv(tokens, even_chunk(tokens, min(most_rows, block_bytes // (narrowest * itemsize))))
    for chunks in (fewest * k for k in (1, 2, 3, 4, 6, 8) if k == 1 or tokens // (fewest * k) >= 8192):
        rows = round_up(cdiv(tokens, chunks), TILE_ROWS)
        sums = 0 if chunks == 1 or itemsize == 4 else hidden  # chunks add to a wider copy of the block's gradient
        widest = min(classes, max(unit, block_bytes // ((rows + sums) * itemsize) // unit * unit))
        blocks += [(rows, width) for width in range(widest, widest // 2, -unit)]
    return min(blocks, key=steps)
