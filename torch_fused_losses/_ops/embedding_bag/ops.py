"""`_embedding_bag`, with a dense or a sparse gradient, and the op that applies `max_norm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from .passes import PASSES, Passes
from .spec import (
    NO_ROW,
    BackwardArgs,
    BagArgs,
    BagGradients,
    Bags,
    GradLayout,
    GradPooled,
    Pooled,
    RenormArgs,
    RowGradients,
    key_dtype,
)


def bag_sizes(args: Any) -> tuple[int, int]:
    return args.bags.size, args.bags.ids.shape[0]


def pool(passes: Passes, table: Tensor, bags: Bags) -> Pooled:
    out = Pooled.empty(table, bags)
    passes.forward(table, bags, out)
    return out


def locate(passes: Passes, upstream: GradPooled, table_rows: int, bags: Bags, all_rows: bool = False) -> RowGradients:
    """Without `all_rows`, it may leave out the rows that won no maximum."""
    grad_output, counts, winners = upstream
    if bags.pooling == "max" and not all_rows and statically_known_true(winners.numel() < bags.lookups):
        return passes.locate_winners(grad_output, winners, table_rows, bags)
    lookups = passes.locate(grad_output, table_rows, bags, counts)
    return RowGradients(grad_output, lookups, winners if bags.pooling == "max" else None, bags.by_frequency)


@op("_embedding_bag", PASSES, inline=True, sizes=bag_sizes)
def embedding_bag(passes: Passes, args: BagArgs) -> Pooled:
    return pool(passes, args.table, args.bags)


embedding_bag.register_fake(lambda args: Pooled.empty(args.table, args.bags))


@op("_embedding_bag_backward", PASSES, inline=True, sizes=bag_sizes)
def backward(passes: Passes, args: BackwardArgs) -> BagGradients:
    gradients, weights = locate(passes, args.upstream, args.table_rows, args.bags), args.bags.weights
    grad_output, grad_weights = args.upstream.grad_output, None
    if args.table is not None and weights is not None:
        grad_weights = passes.weight_gradients(grad_output, args.table, gradients.lookups, weights.dtype)
    if args.layout == "sparse":
        entries = passes.entry_gradients(grad_output, gradients.lookups)
        return BagGradients(entries, gradients.lookups.keys, grad_weights)
    grad_table = passes.table_gradient(gradients, args.table_rows) if args.layout == "dense" else None
    return BagGradients(grad_table, None, grad_weights)


@backward.register_fake
def _(args: BackwardArgs) -> BagGradients:
    grad_output, ids, weights = args.upstream.grad_output, args.bags.ids, args.bags.weights
    rows = ids.shape[0] if args.layout == "sparse" else args.table_rows
    return BagGradients(
        None if args.layout is None else grad_output.new_empty((rows, grad_output.shape[1])),
        ids.new_empty(ids.shape, dtype=key_dtype(args.table_rows)) if args.layout == "sparse" else None,
        None if args.table is None or weights is None else weights.new_empty(ids.shape),
    )


class _Saved(NamedTuple):
    bags: Bags
    counts: Tensor
    winners: Tensor
    table: Tensor | None  # only the per-sample weights' gradient reads it
    table_rows: int
    sparse: bool


def _setup(ctx: Any, args: BagArgs, out: Pooled) -> None:
    table = args.table if args.bags.learns_weights else None
    save_for_backward(ctx, _Saved(args.bags, out.counts, out.winners, table, args.table.shape[0], args.sparse))


def _as_sparse(found: BagGradients, table_rows: int, bags: Bags) -> Tensor:
    keys, values = found.keys, found.table
    assert keys is not None and values is not None
    if bags.has_end or bags.padding != NO_ROW or bags.size == 0:
        counted = (keys != NO_ROW).nonzero()[:, 0]  # the one place where the host waits
        keys, values = keys[counted], values[counted]
    return torch.sparse_coo_tensor(keys.long()[None], values, (table_rows, values.shape[1]), check_invariants=False)


def _differentiate(ctx: Any, grads: Pooled, needs: Needs) -> GradientsByName:
    saved: _Saved = load_saved(ctx)
    layout: GradLayout | None = ("sparse" if saved.sparse else "dense") if needs["table"] else None
    if layout == "sparse" and saved.bags.by_frequency:
        raise RuntimeError("scale_grad_by_freq does not work with sparse gradients: turn one of them off")
    upstream = GradPooled(grads.values, saved.counts, saved.winners)
    found = backward(BackwardArgs(upstream, saved.table_rows, layout, saved.table, saved.bags))
    grad_table = _as_sparse(found, saved.table_rows, saved.bags) if layout == "sparse" else found.table
    return {"table": grad_table, "weights": found.weights}


embedding_bag.register_autograd(_setup, _differentiate, differentiable=lambda args, out: [out.values])


@op("_embedding_renorm_", PASSES, sizes=bag_sizes)
def renorm_(passes: Passes, args: RenormArgs) -> None:
    bags = args.bags._replace(weights=None, pooling="sum", padding=NO_ROW)
    lookups = passes.locate(args.table, len(args.table), bags, None)
    passes.renorm(args.table, lookups.keys, args.max_norm, args.norm_type)
