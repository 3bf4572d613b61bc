"""The raw logits of a support: `_support_columns` picks them from logits, and `_support_dots` computes them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from ..common.dtypes import statistics_dtype
from ..common.fallback import WORKSPACE_BYTES
from ..common.loss import Loss
from ..common.spec import Wanted
from ..embedding_bag.spec import MOST_LOOKUPS
from ..linear import passes as on_head
from ..linear.spec import HeadGradients
from .passes import PASSES, Passes
from .spec import EMPTY, ColumnArgs, DotArgs, DotBackwardArgs, SpreadArgs


def _empty_raw(like: Tensor, ids: Tensor) -> Tensor:
    return like.new_empty(ids.shape, dtype=statistics_dtype(like))


def _columns_of(ids: Tensor, width: int) -> Tensor:
    """Each empty slot gets some column. They differ, so that atomic additions of their zeros do not queue up."""
    return ids.where((ids >= 0) & (ids < width), torch.arange(ids.shape[1], device=ids.device) % width)


@op("_support_columns", PASSES)
def columns(passes: Passes, args: ColumnArgs) -> Tensor:
    """Unlike `gather`, it does not keep the logits for backward."""
    (logits, ids), out = args, _empty_raw(*args)
    if logits.numel():
        picks = _columns_of(ids, logits.shape[-1]).view(*logits.shape[:-1], ids.shape[1])
        out.copy_(logits.gather(-1, picks).view(ids.shape))
    return out


columns.register_fake(lambda args: _empty_raw(*args))


@op("_support_columns_backward", PASSES)
def _spread(passes: Passes, args: SpreadArgs) -> Tensor:
    """A column gets at most one term that is not zero, so the order of the additions does not matter."""
    grad_raw, ids, width = args
    out = grad_raw.new_zeros((ids.shape[0], width))
    return out.scatter_add_(1, _columns_of(ids, width), grad_raw.where(ids >= 0, 0)) if width else out


_spread.register_fake(lambda args: args.grad_raw.new_empty((args.ids.shape[0], args.width)))


class _SavedColumns(NamedTuple):
    ids: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype


def _differentiate_columns(ctx: Any, grad_raw: Tensor, needs: Needs) -> GradientsByName:
    ids, shape, dtype = load_saved(ctx)
    return {"logits": _spread(SpreadArgs(grad_raw.to(dtype), ids, shape[-1])).view(shape)}


columns.register_autograd(
    lambda ctx, args, out: save_for_backward(ctx, _SavedColumns(args.ids, args.logits.shape, args.logits.dtype)),
    _differentiate_columns,
    differentiable=lambda args, out: [out],
)


def _check_count(args: DotArgs) -> None:
    """Here, where the count is a number, it puts no guard on a graph."""
    if args.ids.numel() > MOST_LOOKUPS:
        raise ValueError(f"support may hold at most {MOST_LOOKUPS} ids, got {args.ids.numel()}: split the batch")


@op(
    "_support_dots",
    on_head.PASSES,
    sizes=lambda args: [args.classes],
    before=_check_count,
    flops=lambda args: args.flops,
)
def dots(passes: on_head.Passes, args: DotArgs) -> Tensor:
    out, loss = _empty_raw(args.head.input, args.ids), Loss(args.ids, args.classes, ignore_index=EMPTY)
    # Only the fallback needs a workspace, and a larger one would make it no faster.
    passes.gathered_logits(args.head, loss, min(args.workspace_bytes, WORKSPACE_BYTES), out)
    return out


dots.register_fake(lambda args: _empty_raw(args.head.input, args.ids))


def _empty_gradients(args: DotBackwardArgs) -> HeadGradients:
    pairs = zip(args.dots.head, args.wanted, strict=False)
    return HeadGradients(
        *[like.new_empty(like.shape) if like is not None and wanted else None for like, wanted in pairs]
    )


@op(
    "_support_dots_backward",
    PASSES,
    sizes=lambda args: [args.dots.classes],
    flops=lambda args: (args.wanted.grad_input + args.wanted.grad_weight) * args.dots.flops,
)
def _dots_backward(passes: Passes, args: DotBackwardArgs) -> HeadGradients:
    out = _empty_gradients(args)
    if out.input is not None:
        passes.sum_by_token(args.dots, args.grad_raw, out.input)
    if out.linear_weight is not None or out.linear_bias is not None:
        passes.sum_by_class(args.dots, args.grad_raw, out.linear_weight, out.linear_bias)
    return out


_dots_backward.register_fake(_empty_gradients)


def _differentiate_dots(ctx: Any, grad_raw: Tensor, needs: Needs) -> GradientsByName:
    return _dots_backward(DotBackwardArgs(load_saved(ctx), grad_raw, Wanted.of_head(needs))).by_name()


dots.register_autograd(
    lambda ctx, args, out: save_for_backward(ctx, args), _differentiate_dots, differentiable=lambda args, out: [out]
)
