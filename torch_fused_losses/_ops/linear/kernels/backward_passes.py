"""The backward pass of the linear ops, where forward has not computed the gradients."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ...common.kernels.entries import write_entries
from ...common.kernels.plans import round_up
from ...common.options import Loss
from ...common.spec import TILE_ROWS, Gradients, Pullback, Row
from ..spec import Head, Kept, Sampled
from .gradient_sums import InputGradient, ParameterGradients
from .head import CompactHead, LiveTokens
from .logit_matmuls import logit_gradients
from .plans import recompute_plan, split_capacity
from .saved_logits import write_block


class _Recomputed:
    """Writes blocks of the logits' gradient with a GEMM."""

    def __init__(self, head: CompactHead, pullback: Pullback, out: Gradients) -> None:
        self.head, self.of_target, self.tiling = head, out.target, head.tilings.logits
        self.rows = pullback.rows[: Row.LOG_SUM + 1].index_select(1, head.order)
        self.factors = (pullback.upstream / pullback.divisor).expand(head.tokens).index_select(0, head.order)
        self.slopes = None if pullback.slope is None else pullback.slope.index_select(0, head.order)
        self.scale_partials = None if out.logit_scale is None else self.rows.new_zeros(self.tiling.programs(head.chip))

    def __call__(self, block: Tensor, first: int, first_class: int) -> None:
        head, loss = self.head, self.head.loss
        head.launch_gemm(
            logit_gradients, self.tiling, *head.logit_inputs, head.count, self.rows, self.factors, self.slopes,
            head.output(block, self.tiling), self.of_target, self.scale_partials,
            first, len(block), head.tokens, first_class, block.shape[1], head.width, loss.classes,
            head.probability_stride, loss.softcap, loss.label_smoothing, loss.is_spread, block.itemsize == 4,
        )  # fmt: skip


def _by_blocks(
    head: LiveTokens, write: Callable[[Tensor, int, int], None], pullback: Pullback, workspace_bytes: int,
    out: Gradients, of_input: bool,
) -> Tensor | None:  # fmt: skip
    """Have `write` make the logits' gradient a block of classes at a time, and multiply each block twice."""
    classes = head.loss.classes
    chunk, widest, capacity = recompute_plan(
        head.tokens, head.width, classes, head.weight.itemsize, workspace_bytes, head.tilings, head.chip
    )
    firsts = range(0, head.tokens, chunk)
    workspace = head.weight.new_empty((chunk, widest))
    inputs = InputGradient(head, chunk, widest, capacity, slots=len(firsts)) if of_input else None
    for first_class in range(0, classes, widest):
        block = workspace[:, : classes - first_class]
        parameters = ParameterGradients(head, out, slice(first_class, first_class + block.shape[1]), chunk)
        for first in firsts:
            write(block, first, first_class)
            write_entries(pullback, block, block.shape[1], head.order, first, first_class, head.precision)
            if inputs is not None:
                inputs.add(block, first, first_class)
            parameters.add(block, first, None)
        parameters.finish()
        del parameters  # before the next block allocates its own
    del workspace, block
    return None if inputs is None else inputs.finish(out.input)


def _at_once(head: LiveTokens, block: Tensor, out: Gradients, of_input: bool) -> Tensor | None:
    """Multiply the whole of the logits' gradient."""
    chunk, classes = round_up(head.tokens, TILE_ROWS), block.shape[1]
    parameters = ParameterGradients(head, out, slice(classes), chunk)
    parameters.add(block, 0, None)
    parameters.finish()
    if not of_input:
        return None
    capacity = split_capacity(chunk, head.width, head.tilings.input, head.chip, whole_waves=False)
    inputs = InputGradient(head, chunk, classes, capacity, slots=1)
    inputs.add(block, 0, 0)
    return inputs.finish(out.input)


def backward(
    operands: Head, loss: Loss, pullback: Pullback, kept: Kept | None, workspace_bytes: int, out: Gradients,
    of_input: bool, sampled: Sampled | None = None,
) -> Tensor | None:  # fmt: skip
    """Returns the input's gradient. Unless `out` has a buffer for it, it takes the workspace's place."""
    compact = partial(CompactHead, operands, loss, sampled, with_target_logits=False)
    if kept is not None:
        head = LiveTokens(operands, loss) if out.weight is None else compact()
        if kept.peaks is None:
            return _at_once(head, kept.values[:, : loss.classes], out, of_input)
        return _by_blocks(head, partial(write_block, head, kept, pullback), pullback, workspace_bytes, out, of_input)
    is_heavy = loss.is_spread or out.logit_scale is not None
    recomputed = _Recomputed(compact("heavy" if is_heavy else "usual"), pullback, out)
    gradient = _by_blocks(recomputed.head, recomputed, pullback, workspace_bytes, out, of_input)
    if out.logit_scale is not None and recomputed.scale_partials is not None:
        out.logit_scale.copy_(recomputed.scale_partials.sum())
    return gradient
