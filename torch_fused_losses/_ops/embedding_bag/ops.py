"""`_embedding_bag`, with a dense or a sparse gradient, and the op that applies `max_norm`."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._runtime.op import op
from ..._runtime.saved_tensors import save_tensors, saved_tensors
from ..common.autograd import or_empty
from .spec import BAGS_SCHEMA, NO_ROW, Bags, Lookups, Pooled, RowGradients, key_dtype

UPSTREAM_SCHEMA = "Tensor grad_output, Tensor counts, Tensor winners"


def bag_sizes(*arguments: Any) -> tuple[Any, ...]:
    bags = Bags(*arguments[-len(Bags._fields) :])
    return bags.size, bags.lookups


def pool(passes: ModuleType, table: Tensor, bags: Bags) -> Pooled:
    out = Pooled.empty(table, bags)
    passes.forward(table, bags, out)
    return out


def locate(
    passes: ModuleType, grad_output: Tensor, counts: Tensor, winners: Tensor, table_rows: int, bags: Bags
) -> RowGradients:
    if bags.mode == "max" and statically_known_true(winners.numel() < bags.lookups):
        return passes.locate_winners(grad_output, winners, table_rows, bags)
    lookups = passes.locate(grad_output, table_rows, bags, counts)
    return RowGradients(grad_output, lookups, winners if bags.mode == "max" else None, bags.by_frequency)


@op(
    "_embedding_bag",
    f"(Tensor table, bool sparse, {BAGS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    "embedding_bag",
    strided=["table"],
    inline=True,
    sizes=bag_sizes,
)
def embedding_bag(passes: ModuleType, table: Tensor, sparse: bool, *bags: Any) -> tuple[Tensor, ...]:
    return tuple(pool(passes, table, Bags(*bags)))


@embedding_bag.register_fake
def _(table: Tensor, sparse: bool, *bags: Any) -> tuple[Tensor, ...]:
    return tuple(Pooled.empty(table, Bags(*bags)))


@op(
    "_embedding_bag_backward",
    f"({UPSTREAM_SCHEMA}, SymInt table_rows, str? layout, Tensor? table, {BAGS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    "embedding_bag",
    strided=["grad_output", "table"],
    inline=True,
    sizes=bag_sizes,
)
def _backward(
    passes: ModuleType,
    grad_output: Tensor,
    counts: Tensor,
    winners: Tensor,
    table_rows: int,
    layout: str | None,
    table: Tensor | None,
    *fields: Any,
) -> tuple[Tensor, ...]:
    """The table's gradient in a `layout`, a sparse one's rows, and given `table` the per-sample weights' gradient."""
    bags = Bags(*fields)
    gradients = locate(passes, grad_output, counts, winners, table_rows, bags)
    of_table = keys = of_weights = None
    if table is not None and bags.weights is not None:
        of_weights = passes.weight_gradients(grad_output, table, gradients.lookups, bags.weights.dtype)
    if layout == "dense":
        of_table = passes.table_gradient(gradients, table_rows)
    elif layout == "sparse":
        of_table, keys = passes.entry_gradients(grad_output, gradients.lookups), gradients.lookups.keys
    return or_empty(grad_output, of_table, keys, of_weights)


@_backward.register_fake
def _(
    grad_output: Tensor,
    counts: Tensor,
    winners: Tensor,
    table_rows: int,
    layout: str | None,
    table: Tensor | None,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    *_: Any,
) -> tuple[Tensor, ...]:
    rows = ids.shape[0] if layout == "sparse" else table_rows
    return or_empty(
        grad_output,
        None if layout is None else grad_output.new_empty((rows, grad_output.shape[1])),
        ids.new_empty(ids.shape, dtype=key_dtype(table_rows)) if layout == "sparse" else None,
        None if table is None or weights is None else weights.new_empty(ids.shape),
    )


def weight_gradients(grad_output: Tensor, counts: Tensor, winners: Tensor, table: Tensor, bags: Bags) -> Tensor:
    """Those of the per-sample weights alone."""
    return _backward(grad_output, counts, winners, len(table), None, table, *bags)[2]


def learns_weights(fields: tuple[Any, ...]) -> bool:
    weights = Bags(*fields).weights
    return weights is not None and weights.requires_grad


def save_bags(ctx: Any, fields: tuple[Any, ...], constants: tuple[Tensor, ...], *tensors: Tensor | None) -> None:
    """`constants` are the outputs without a gradient."""
    save_tensors(ctx, *fields[:3], *constants, *tensors)
    ctx.options, ctx.learns_weights = fields[3:], learns_weights(fields)
    ctx.mark_non_differentiable(*constants)
    ctx.set_materialize_grads(False)


def saved_bags(ctx: Any) -> tuple[Any, ...]:
    """The `Bags`, then the other tensors that `save_bags` kept."""
    tensors = saved_tensors(ctx)
    return Bags(*tensors[:3], *ctx.options), *tensors[3:]


def bag_gradients(ctx: Any, of_weights: Tensor) -> tuple[Tensor | None, ...]:
    """One entry for each field of `Bags`."""
    return tuple(of_weights if name == "weights" and ctx.learns_weights else None for name in Bags._fields)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    table, ctx.sparse = inputs[:2]
    ctx.table_rows = table.shape[0]
    save_bags(ctx, inputs[2:], output[1:], table if learns_weights(inputs[2:]) else None)


def _as_sparse(keys: Tensor, values: Tensor, table_rows: int, bags: Bags) -> Tensor:
    if bags.has_end or bags.padding != NO_ROW or bags.size == 0:
        counted = (keys != NO_ROW).nonzero()[:, 0]  # the one place where the host waits
        keys, values = keys[counted], values[counted]
    return torch.sparse_coo_tensor(keys.long()[None], values, (table_rows, values.shape[1]), check_invariants=False)


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    bags, counts, winners, table = saved_bags(ctx)
    layout = ("sparse" if ctx.sparse else "dense") if ctx.needs_input_grad[0] else None
    if layout == "sparse" and bags.by_frequency:
        raise RuntimeError("scale_grad_by_freq does not work with sparse gradients: turn one of them off")
    of_table, keys, of_weights = _backward(grad_output, counts, winners, ctx.table_rows, layout, table, *bags)
    if layout == "sparse":
        of_table = _as_sparse(keys, of_table, ctx.table_rows, bags)
    return of_table if layout else None, None, *bag_gradients(ctx, of_weights)


embedding_bag.register_autograd(_differentiate, _setup)


@op(
    "_embedding_renorm_",
    f"(Tensor(a!) table, float max_norm, float norm_type, {BAGS_SCHEMA}) -> ()",
    "embedding_bag",
    strided=["table"],
    sizes=bag_sizes,
)
def renorm_(passes: ModuleType, table: Tensor, max_norm: float, norm_type: float, *fields: Any) -> None:
    bags = Bags(*fields)._replace(weights=None, mode="sum", padding=NO_ROW)
    lookups: Lookups = passes.locate(table, len(table), bags, None)
    passes.renorm(table, lookups.keys, max_norm, norm_type)
