"""A loss or per-token statistics over a sharded vocabulary: summarise, exchange, merge.

This is an autograd function and not an op, so that its collectives are nodes of a traced graph. Autograd must not
differentiate them itself: every rank holds the whole loss, and the gradients would be summed once for each.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ..._runtime.op import refuse_transforms
from ..._runtime.torch_internals import is_exporting
from ..common.autograd import Saved, save
from ..common.objective import token_statistics
from ..common.options import Loss
from ..common.spec import GradCoefficients, ShardStats
from ..cross_entropy import ops as cross_entropy
from ..cross_entropy.ops import Backward
from ..linear import ops as linear_cross_entropy
from ..linear.spec import Head, SavedLogits
from ..token_stats.backward_ops import coefficients_of
from ..token_stats.spec import GradStats
from . import gathered_ids as sharded_ids
from .collectives import exchange, sum_over_ranks
from .ops import linear_shard_stats, merge, saved_logit_gradients, shard_stats
from .sequence_parallel import TokenShards
from .shards import IGNORED, Shard, local_loss


class Request(NamedTuple):
    shard: Shard
    statistics: bool = False  # differentiate the per-token statistics and not the loss
    entropy: bool = False
    argmax: bool = False
    strays: bool = False  # a target out of range counts as the row's maximum, held constant
    backward: Backward = Backward.ALLOCATE
    workspace_bytes: int = 0
    token_shards: TokenShards | None = None


class Outputs(NamedTuple):
    values: Sequence[Tensor]  # the loss alone, or what `token_statistics` gives
    rows: Tensor
    argmax: Tensor


def sharded(request: Request, operands: Sequence[Tensor | None], loss: Loss, silent: Tensor | None = None) -> Outputs:
    """`operands` are logits of two or three dimensions, or a `Head`. The `loss` has one row dimension.

    Its target may hold K ids a token. Rows marked `silent` have their statistics, and no gradient whatever they hold.
    """
    refuse_transforms([*operands, *loss])
    input, weight, bias = (*operands, None, None)[:3]
    # Only a GEMM has the raw logits that these two gradients need.
    may_save = _trains(*operands) and not _trains(loss.target, loss.logit_scale)
    *values, _, rows, best = _Sharded.apply(request, may_save, silent, input, weight, bias, *loss)
    return Outputs(values, rows, best)


def _trains(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _saved_bytes(hidden: Tensor, shard: Shard) -> int:
    return hidden.shape[0] * SavedLogits.row_bytes(hidden, shard.classes)


def _spare_bytes(hidden: Tensor, request: Request) -> int:
    """The workspace that kept logits leave. It may always be as large as the hidden states."""
    least = torch.sym_max(1, hidden.numel() * hidden.itemsize)
    return torch.sym_max(request.workspace_bytes - _saved_bytes(hidden, request.shard), least)


def shaped_like(logits: Tensor, loss: Loss) -> Loss:
    return loss._replace(target=loss.target.view(*logits.shape[:-1], *loss.target.shape[1:]))


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        request: Request,
        may_save: bool,
        silent: Tensor | None,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        *options: Any,
    ) -> tuple[Tensor, ...]:
        loss, shard, extras = Loss(*options), request.shard, (request.entropy, request.argmax)
        if request.token_shards is not None:
            input = request.token_shards.gather(input, shard)
        local, choice = local_loss(loss, shard), None
        if loss.ids is not None and loss.ids.dim() == 2:
            local, choice = sharded_ids.pick_local_targets(input, weight, bias, request.workspace_bytes, local)

        saved_logits: Sequence[Tensor | None] = [None, None]
        if weight is None:
            stats = ShardStats(*shard_stats(input, *extras, *shaped_like(input, local)))
        else:
            # An exported program must serve every token count.
            holds = statically_known_true if is_exporting() else guard_or_false
            keep = may_save and holds(_saved_bytes(input, shard) <= request.workspace_bytes)
            workspace_bytes = _spare_bytes(input, request) if keep else request.workspace_bytes
            outputs = linear_shard_stats(input, weight, bias, workspace_bytes, keep, *extras, *local)
            stats, saved_logits = ShardStats(*outputs[:2]), outputs[2:] if keep else saved_logits

        gathered: Sequence[Tensor | None] = [None] * 3
        hidden = input if weight is not None and request.token_shards is None else None  # gathered ones agree
        if choice is None:
            partials, target_logits = exchange(stats, [stats.target_logits], shard, loss, hidden, *extras)
        else:
            partials, target_logits, loss, gathered = sharded_ids.join(
                stats, choice, local, shard, loss, hidden, *extras
            )
            local = local_loss(loss, shard)
        value, divisor, rows, best = merge(partials, target_logits, request.strays, *extras, *loss)

        values = token_statistics(rows, gathered[2], request.entropy) if request.statistics else (value,)
        constants = divisor, rows, best, *(() if request.entropy else values[2:])
        local_target = local.target if silent is None else local.target.masked_fill(silent, IGNORED)
        save(ctx, loss, constants, *gathered, input, weight, bias, *saved_logits, local_target)
        ctx.request = request
        return *values, divisor, rows, best

    @staticmethod
    def backward(ctx: Any, *of_outputs: Any) -> tuple[Tensor | None, ...]:
        request, of_values = ctx.request, of_outputs[:-3]
        if all(gradient is None for gradient in of_values):
            return (None,) * len(ctx.needs_input_grad)
        saved, shard = Saved(ctx), request.shard
        input, weight, bias, values, maxima, local_target = saved.tensors[3:]
        local = local_loss(saved.loss, shard, local_target)
        coefficients, scale_part = GradCoefficients(saved.rows, of_values[0], saved.divisor), None
        if request.statistics:
            grad_output, gaps = GradStats(*of_values), saved.tensors[2]
            if grad_output.log_prob is None and gaps is not None and values is not None:
                # Kept logits lack the id that this rank left out, so its entry must be written all the same.
                grad_output = grad_output._replace(log_prob=torch.zeros_like(gaps))
            coefficients, scale_part = coefficients_of(saved, grad_output)
        if coefficients.ids is not None:
            ids = (coefficients.ids - shard.start).masked_fill((local_target == IGNORED)[:, None], IGNORED)
            coefficients = coefficients._replace(ids=ids)

        wanted = [*ctx.needs_input_grad[3:6], saved.of_target, saved.of_scale]
        of_operands: Sequence[Tensor | None]
        if weight is None:
            of_logits, target, scale = cross_entropy.gradients(
                input, request.backward, [wanted[0], *wanted[3:]], coefficients, shaped_like(input, local)
            )
            of_operands = of_logits, None, None
        else:
            head, saved_logits = Head(input, weight, bias), None if values is None else SavedLogits(values, maxima)
            *of_operands, target, scale = _head_gradients(head, saved_logits, request, wanted, coefficients, local)
        if saved.of_scale and scale is not None:
            scale = sum_over_ranks(scale, shard)()
            scale = scale if scale_part is None else scale + scale_part
        if saved.of_target and target is not None:
            target = target.view(saved.loss.target.shape)
        return None, None, None, *of_operands, *saved.loss_gradients(of_values[0], target, scale)


def _head_gradients(
    head: Head,
    saved_logits: SavedLogits | None,
    request: Request,
    wanted: Sequence[bool],
    coefficients: GradCoefficients,
    loss: Loss,
) -> list[Tensor | None]:
    """One for each field of `Gradients`. With kept logits, the input's is summed while the weight's is computed."""
    workspace_bytes, stages = request.workspace_bytes, [wanted]
    if saved_logits is not None:
        workspace_bytes = _spare_bytes(head.input, request)
        stages = [[wanted[0], *[False] * 4], [False, *wanted[1:]]]
        # With room for all of the logits' gradient, the two stages share one pass that makes it.
        if statically_known_true(saved_logits.values.numel() * saved_logits.values.itemsize <= workspace_bytes):
            saved_logits = SavedLogits(
                saved_logit_gradients(head.input, head.linear_weight, *saved_logits, *coefficients, *loss), None
            )
    gradients: list[Tensor | None] = [None] * 5
    summed = None
    for stage in filter(any, stages):
        found = linear_cross_entropy.backward(
            *head, workspace_bytes, stage, *(saved_logits or [None] * 2), *coefficients, *loss
        )
        gradients = [new if want else old for new, old, want in zip(found, gradients, stage, strict=True)]
        if stage[0]:
            start = sum_over_ranks if request.token_shards is None else request.token_shards.sum_and_scatter
            summed = start(found[0], request.shard)
    return [None if summed is None else summed(), *gradients[1:]]
