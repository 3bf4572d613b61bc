"""`_embedding_bag_collection`, with dense gradients. Its ops stay opaque to Inductor, since they read addresses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ...._runtime.op import Op, op
from ...._runtime.runner import runs_kernels
from ...._runtime.torch_internals import any_requires_grad
from .layout import directory_on, layout_of, layout_text, tables_of
from .passes import PASSES, Passes
from .spec import (
    CollectionArgs,
    Counter,
    Found,
    Jagged,
    PooledFeatures,
    TableGradientArgs,
    Upstream,
    WeightGradientArgs,
)
from .table_lists import check_tables, find_tables, sizes


def pool(
    passes: Passes, tables: list[Tensor], found: Found | None, jagged: Jagged, counter: Counter | None = None
) -> PooledFeatures:
    assert found is not None
    out = PooledFeatures.empty(tables[0], layout_of(found.layout).out_width, jagged)
    passes.forward(tables, found, jagged, out, counter)
    return out


def fake_pool(tables: Sequence[Tensor], features: str, jagged: Jagged) -> PooledFeatures:
    check_tables(tables, features, jagged.modes)
    return PooledFeatures.empty(tables[0], sum(tables[table].shape[1] for table in tables_of(features)), jagged)


def _pool_features(passes: Passes, args: CollectionArgs) -> PooledFeatures:
    return pool(passes, args.tables, args.found, args.jagged)


pool_features = Op("_embedding_bag_collection", PASSES, _pool_features, sizes=sizes, settle=find_tables)
pool_features.register_fake(lambda args: fake_pool(args.tables, args.features, args.jagged))


def _with_directory(args: TableGradientArgs) -> TableGradientArgs:
    grad_output = args.upstream.grad_output
    return args._replace(directory=directory_on(args.layout, grad_output.device)) if runs_kernels(grad_output) else args


@op("_embedding_bag_collection_backward", PASSES, sizes=sizes, settle=_with_directory)
def _table_gradients(passes: Passes, args: TableGradientArgs) -> Tensor:
    found = Found(args.layout, args.directory, align=layout_of(args.layout).align)
    return passes.table_gradients(found, args.jagged, args.upstream)


_table_gradients.register_fake(lambda args: args.upstream.grad_output.new_empty(sum(layout_of(args.layout).sizes)))


def check_width(found: Found | None, upstream: Upstream) -> Found:
    assert found is not None
    if layout_of(found.layout).out_width != upstream.grad_output.shape[1]:
        raise RuntimeError("a table's width has changed since this lookup: resize it after backward")
    return found


def _weight_gradients(passes: Passes, args: WeightGradientArgs) -> Tensor:
    return passes.weight_gradients(args.tables, check_width(args.found, args.upstream), args.jagged, args.upstream)


def like_weights(jagged: Jagged) -> Tensor:
    assert jagged.weights is not None
    return jagged.weights.new_empty(jagged.weights.shape)


weight_gradients = Op(
    "_embedding_bag_collection_weights_backward", PASSES, _weight_gradients, sizes=sizes, settle=find_tables
)
weight_gradients.register_fake(lambda args: like_weights(args.jagged))


class _Saved(NamedTuple):
    features: str
    jagged: Jagged
    counts: Tensor
    offsets: Tensor
    tables: list[Tensor]  # only the per-sample weights' gradient reads them
    layout: str


def _setup(ctx: Any, args: CollectionArgs, out: PooledFeatures) -> None:
    tables, features, jagged, _ = args
    layout = ""
    if any_requires_grad(tables):
        shapes = [(table.shape[0] if table.requires_grad else 0, table.shape[1]) for table in tables]
        layout = layout_text(shapes, features, jagged.modes)
    read = tables if jagged.weights is not None and jagged.weights.requires_grad else []
    save_for_backward(ctx, _Saved(features, jagged, out.counts, out.offsets, read, layout))


def _differentiate(ctx: Any, grads: PooledFeatures, needs: Needs) -> GradientsByName:
    saved: _Saved = load_saved(ctx)
    upstream, gradients = Upstream(grads.values, saved.counts, saved.offsets), GradientsByName()
    if needs["weights"]:
        gradients["weights"] = weight_gradients(
            WeightGradientArgs(saved.tables, saved.features, saved.jagged, upstream)
        )
    if saved.layout:
        layout, flat = (
            layout_of(saved.layout),
            _table_gradients(TableGradientArgs(upstream, saved.jagged, saved.layout)),
        )
        gradients["tables"] = [*map(Tensor.view, flat.split_with_sizes(layout.sizes), layout.shapes)]
    return gradients


pool_features.register_autograd(_setup, _differentiate, differentiable=lambda args, out: [out.values])
