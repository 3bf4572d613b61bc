"""The launch plans and the chunks of the 8-bit head: pure functions of shape and chip."""

import functools
from itertools import pairwise

from ...._runtime.chips import Chip
from ...common.kernels.plans import round_up
from ...common.spec import TILE_ROWS
from ...linear.kernels.memory_plans import ChunkPlan, Sizes, even_chunk, plan_cost
from ...linear.kernels.plans import MatmulTiling, Tilings, matmul_tilings, split_capacity

RESCALED_TOKENS = 1024  # what one program of the rescaling pass walks through
RESCALING = dict(num_warps=8, maxnreg=128)  # two programs on a multiprocessor hide each other's loads
FINISHING = MatmulTiling(64, 64, 8, 3, 1, 1, 1)  # the short bfloat16 matmul whose epilogue finishes `grad_input`
# The tensor cores drop the low bits of an 8-bit sum, so the input's is moved to float32 after this many classes.
LONGEST_SUM, _CLASSES_FOR_A_COLUMN = 32768, 128
_CHUNK_COST = 260  # adding to the weight's gradient, and the launches, in tokens of one 8-bit matmul


def _twice_as_deep(tiling: MatmulTiling) -> MatmulTiling:
    return tiling._replace(depth=2 * tiling.depth)


@functools.cache
def fp8_tilings(chip: Chip, hidden: int, fp8_logits: bool) -> Tilings:
    """An 8-bit matmul moves the same bytes in the same time as a 16-bit one of half its depth, so it has that plan."""
    logits = matmul_tilings(chip, 2, hidden // 2 if fp8_logits else hidden, "exponentials").logits
    logits = logits._replace(pieces=logits.columns // 128)  # each row of a piece fills a cache line
    _, input, weight = map(_twice_as_deep, matmul_tilings(chip, 2, hidden, "exponentials of a short chunk"))
    # A long chunk's hidden states exceed the L2 cache, so a wave covers fewer of their columns.
    return Tilings(_twice_as_deep(logits) if fp8_logits else logits, input, weight._replace(group=16))


def class_blocks(classes: int, hidden: int, span: int, plan: ChunkPlan) -> list[range]:
    """Those over which the input's gradient is summed in one launch each. A launch's splits share its classes.

    A sum that has grown large loses its small terms. Tokenizers put the likeliest classes first, so the first
    blocks are short. In a narrow head the likely classes' rows agree more in each column, so its sums grow sooner.
    """
    longest, edges = min(LONGEST_SUM, _CLASSES_FOR_A_COLUMN * hidden) * (plan.sum_rows // plan.tokens), [0]
    while edges[-1] < classes:
        length = min(max(3 * edges[-1], longest // 16), longest)
        edges.append(min(classes, edges[-1] + round_up(length, span)))
    return [range(*each) for each in pairwise(edges)]


@functools.lru_cache(1024)
def chunk_plan(sizes: Sizes, token_bytes: int, room: int, grad_input: bool) -> ChunkPlan:
    """As long as fits, unless a shorter chunk fills the waves of the input's matmul better."""
    longest = even_chunk(sizes.tokens, room // (token_bytes + grad_input * sizes.sum_bytes))

    def of(chunk: int) -> ChunkPlan:
        wanted = split_capacity(chunk, sizes.hidden, sizes.tilings.input, sizes.chip, whole_waves=True)
        fitting = (room - chunk * token_bytes) // sizes.sum_bytes
        return ChunkPlan(chunk, max(chunk, min(wanted, fitting)), "targets apart")

    lengths = range(longest, longest // 2, -TILE_ROWS)[: 8 if grad_input else 1]
    return min(map(of, lengths), key=lambda plan: plan_cost(plan, sizes, _CHUNK_COST))
