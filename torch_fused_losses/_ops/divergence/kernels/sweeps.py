"""The loops of the divergence over tokens and classes. Where forward computes the gradients, each chunk takes::

teacher's matmul, student's matmul --> norms --> sums --> gradient over the student's logits --> its two matmuls
"""

from torch import Tensor

from ...common.kernels.plans import round_up
from ...common.spec import TILE_ROWS, Gradients
from ...linear.kernels.backward_passes import by_blocks
from ...linear.kernels.gradient_sums import InputGradient, ParameterGradients
from ...linear.kernels.memory_plans import LIKELY_TOKENS, ChunkPlan, chunk_plan
from ...linear.spec import RUN
from ..spec import Pair, Tables
from .blocks import Blocks


def _chunks(blocks: Blocks, rows: int, columns: int) -> range:
    """Returns each chunk's first position."""
    blocks.allocate(rows, columns)
    blocks.head.hold_at_a_time(rows)
    return range(0, blocks.head.tokens, rows)


def _normalise_chunk(blocks: Blocks, first: int) -> None:
    for piece in blocks.pieces(blocks.classes):
        blocks.multiply(first, piece)
    blocks.normalise(first)


def normalise(pair: Pair, workspace_bytes: int, norms: Tensor) -> None:
    blocks = Blocks(pair, Tables(norms, norms))  # no launch touches the sums
    for first in _chunks(blocks, *blocks.fitting(workspace_bytes, 2 * blocks.head.sizes.hidden_bytes)):
        _normalise_chunk(blocks, first)


def forward(pair: Pair, workspace_bytes: int, tables: Tables, entropy: bool, has_norms: bool) -> None:
    blocks = Blocks(pair, tables)
    row_bytes = 2 * blocks.head.sizes.hidden_bytes
    shape = blocks.fitting(workspace_bytes, row_bytes) if has_norms else blocks.for_forward(workspace_bytes)
    for first in _chunks(blocks, *shape):
        if not has_norms:
            _normalise_chunk(blocks, first)
        for piece in (pieces := blocks.pieces(blocks.classes)):
            if has_norms or len(pieces) > 1:
                blocks.multiply(first, piece)
            blocks.add_sums(first, piece, entropy)


def _in_chunks(blocks: Blocks, plan: ChunkPlan, entropy: bool, factors: Tensor, out: Gradients) -> None:
    head, classes, chunk = blocks.head, blocks.classes, plan.tokens
    firsts = _chunks(blocks, chunk, len(classes))
    gradient = blocks.student.block.view(head.source.dtype)[:, : len(classes)]
    inputs = None if out.input is None else InputGradient(head, chunk, len(classes), plan.sum_rows, slots=1)
    parameters = ParameterGradients(head, out, slice(len(classes)), chunk, is_exact=plan.weight_sum == "exact")
    for first in firsts:
        _normalise_chunk(blocks, first)
        if blocks.pair.beta == 0:
            blocks.add_sums(first, classes, entropy, factors, gradient)
        else:
            blocks.add_sums(first, classes, entropy)
            blocks.write_gradient(first, classes, factors, gradient)
        if inputs is not None and out.input is not None:
            inputs.add(gradient, first, 0)
            inputs.write(out.input, first, None)
        parameters.add_to_bias(gradient, first, None)
        parameters.add_to_weight(gradient, first)
    parameters.finish()


def forward_with_gradients(
    pair: Pair, workspace_bytes: int, tables: Tables, entropy: bool, factors: Tensor, out: Gradients
) -> None:
    blocks = Blocks(pair, tables)
    head = blocks.head
    beside_gradient = blocks.whole_row_bytes - round_up(len(blocks.classes), RUN) * head.source.itemsize

    def plan_for(tokens: int) -> ChunkPlan | None:
        sizes = head.sizes._replace(tokens=tokens)
        if TILE_ROWS * blocks.whole_row_bytes > workspace_bytes + sizes.spare_bytes // 2:
            return None
        return chunk_plan(sizes, beside_gradient, workspace_bytes, out.input is not None, out.linear_weight is not None)

    def by_plan(plan: ChunkPlan | None) -> None:
        if plan is None:
            forward(pair, workspace_bytes, tables, entropy, False)
            backward(pair, workspace_bytes, tables, factors, out, out.input is not None)
        else:
            _in_chunks(blocks, plan, entropy, factors, out)

    if head.source.is_meta:  # the op is being precompiled, so add what other token counts need
        for plan in {plan and plan.weight_sum: plan for plan in map(plan_for, LIKELY_TOKENS)}.values():
            by_plan(plan)
    by_plan(plan_for(head.tokens))


class _Recomputed:
    """Fills the fused head's blocks of the logits' gradient, from smaller blocks of both models' logits."""

    def __init__(self, blocks: Blocks, factors: Tensor) -> None:
        self.blocks, self.factors = blocks, factors

    def write(self, block: Tensor, first: int, first_class: int, is_repeat: bool) -> None:
        blocks = self.blocks
        for row in range(0, min(len(block), blocks.head.tokens - first), blocks.rows):
            part = block[row : row + blocks.rows]
            for piece in blocks.pieces(range(first_class, first_class + block.shape[1])):
                blocks.multiply(first + row, piece, len(part))
                blocks.write_gradient(first + row, piece, self.factors, part[:, piece.start - first_class :])


def backward(
    pair: Pair, workspace_bytes: int, tables: Tables, factors: Tensor, out: Gradients, needs_grad_input: bool
) -> Tensor | None:
    blocks, share = Blocks(pair, tables), workspace_bytes // 4
    blocks.allocate(*blocks.fitting(share))
    return by_blocks(blocks.head, _Recomputed(blocks, factors), workspace_bytes - share, out, needs_grad_input)
