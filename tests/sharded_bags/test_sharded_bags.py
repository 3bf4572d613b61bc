"""A collection on a mesh, against PyTorch's bags on whole tables in float64."""

import pytest
import torch
from helpers import each_mode, traced
from ranks import on_ranks
from reference import assert_as_accurate
from sharded_tables import (
    MIXED_MODES,
    SHARDINGS,
    TABLES,
    batch_of,
    collection,
    in_one_batch,
    pytorchs_bags,
    whole,
    whole_tables,
)

each_sharding = pytest.mark.parametrize("sharding", SHARDINGS)


def assert_matches_pytorch(group, module, call, mode="sum", is_weighted=False, size=5):
    """The result, the gradient of each rank's weights, and the tables' gradients as means over the ranks."""
    holders, ranks, rank = module.embedding_bags, group.size(), group.rank()
    first = next(module.parameters())
    shapes, dtype, device = {name: TABLES[name] for name in holders}, first.dtype, first.device
    batches = [batch_of(each, size=size, tables=shapes) for each in range(ranks)]
    weights = [torch.randn(len(values)).to(dtype) if is_weighted else None for values, _ in batches]
    width = sum(shapes[table][1] for table in module.features.values())
    upstream = torch.randn(ranks, size, width).bfloat16()

    def leaf(tensor, *place):
        return None if tensor is None else tensor.to(*place, copy=True).requires_grad_()

    def unsharded(precision):
        tables = {name: leaf(table, precision) for name, table in whole_tables(dtype, shapes).items()}
        factors = [leaf(each, precision) for each in weights]
        pooled = [pytorchs_bags(tables, *batch, each, mode) for batch, each in zip(batches, factors, strict=True)]
        torch.stack(pooled).backward(upstream.to(precision))
        found = {name: table.grad / ranks for name, table in tables.items() if holders[name].weight.requires_grad}
        return found | {"output": pooled[rank].detach()} | ({"weights": factors[rank].grad} if is_weighted else {})

    own_weights = leaf(weights[rank], device)
    output = call(*(each.to(device) for each in batches[rank]), own_weights)
    output.backward(upstream[rank].to(output))
    ours = {name: found for name in holders if (found := whole(holders[name].weight.grad, group)) is not None}
    ours |= {"output": output.detach().cpu()} | ({"weights": own_weights.grad.cpu()} if is_weighted else {})
    eager, exact = unsharded(dtype), unsharded(torch.float64)
    assert ours.keys() == exact.keys() and output.dtype == dtype
    for name in exact:
        assert_as_accurate(name, ours[name], eager[name], exact[name], dtype)


@each_sharding
@on_ranks(2, 4)
def test_results_and_gradients(group, sharding):
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        for mode, is_weighted in (("sum", False), ("sum", True), ("mean", False), (MIXED_MODES, False)):
            module = collection(group, sharding, dtype=dtype, mode=mode)
            assert_matches_pytorch(group, module, module, mode, is_weighted)


@each_mode
@on_ranks(4)
def test_ranks_that_hold_nothing_or_only_frozen_tables(group, compiled):
    module = collection(group, "table", tables={name: TABLES[name] for name in ("a", "b")})
    module.embedding_bags["a"].requires_grad_(False)
    assert_matches_pytorch(group, module, traced(module, compiled))
    module.zero_grad()
    assert_matches_pytorch(group, module, module, is_weighted=True)


@on_ranks(2)
def test_one_graph_with_learned_weights(group):
    module = collection(group)
    assert_matches_pytorch(group, module, traced(module, True), is_weighted=True)


def assert_steps_as_one_rank(group, kind, sharding, compiled=False, device="cpu", tables=TABLES):
    ranks, options = group.size(), {"lr": 0.1, "weight_decay": 0.05}
    module = collection(group, sharding, device, tables=tables).fuse_optimizer(kind, **options)
    alone = collection(None, dtype=torch.float64, tables=tables).fuse_optimizer(kind, **options)
    call = traced(module, compiled)
    for step in range(3):
        batches = [batch_of(rank, step, tables=tables) for rank in range(ranks)]
        call(*(each.to(device) for each in batches[group.rank()])).sin().mean().backward()
        alone(*in_one_batch(batches)).sin().mean().backward()
    ours, expected = module.state_dict(), alone.state_dict()
    assert list(ours) == list(expected)
    for key, value in ours.items():
        found = value.cpu() if key == "step" else whole(value, group)
        torch.testing.assert_close(found, expected[key], check_dtype=False, rtol=1e-4, atol=1e-6, msg=key)


@each_sharding
@on_ranks(2, 4)
def test_each_fused_optimizer_steps_as_on_one_rank(group, sharding):
    for kind in ("sgd", "rowwise_adagrad", "adagrad", "adam"):
        assert_steps_as_one_rank(group, kind, sharding)


@on_ranks(2, devices=["kernels"])
def test_the_kernels(group, device):
    for mode, is_weighted in (("sum", True), (MIXED_MODES, False)):
        module = collection(group, device=device, dtype=torch.bfloat16, mode=mode)
        assert_matches_pytorch(group, module, module, mode, is_weighted)
    assert_steps_as_one_rank(group, "adam", "mixed", device=device)


@each_mode
@on_ranks(2)
def test_a_rank_that_holds_nothing_counts_the_steps(group, compiled):
    assert_steps_as_one_rank(group, "adam", "table", compiled, tables={"a": TABLES["a"]})


@on_ranks(2)
def test_a_cast_and_to_empty_keep_the_optimizers_state(group):
    module = collection(group).fuse_optimizer("adam", 0.1)
    (1e-4 * module(*batch_of(group.rank()))).sum().backward()
    before = {name: whole(holder.exp_avg_sq, group) for name, holder in module.embedding_bags.items()}
    module.half().to_empty(device="cpu").reset_parameters()
    after = {name: whole(holder.exp_avg_sq, group) for name, holder in module.embedding_bags.items()}
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    module(*batch_of(group.rank())).sum().backward()
    assert module.step == 2 and module.lr == torch.tensor(0.1)
