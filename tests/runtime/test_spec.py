"""A spec turns named groups into the flat lists and schemas that PyTorch takes, and back."""

from typing import Literal, NamedTuple

import pytest
import torch
from torch import Tensor

from torch_fused_losses._runtime.spec import Mutated, Results, Strided, spec_of


class Optimizer(NamedTuple):
    state: Mutated
    lr: float


class Layer(NamedTuple):
    tables: list[Strided]
    bias: Tensor | None


class Args(NamedTuple):
    layer: Layer
    optimizer: Optimizer | None
    mode: Literal["sum", "mean"]
    rows: int


class Out(NamedTuple):
    values: list[Tensor]
    count: Tensor | None


def test_the_schema_follows_the_fields():
    schema = "Tensor[] tables, Tensor? bias, Tensor(a!)? state, float? lr, str mode, SymInt rows"
    assert spec_of(Args).schema() == schema
    assert [Results(hint).schema for hint in (Out, Tensor, type(None))] == ["(Tensor[], Tensor)", "Tensor", "()"]


@pytest.mark.parametrize(("optimizer", "its_leaves"), [(Optimizer("state", 0.5), ["state", 0.5]), (None, [None, None])])
def test_groups_are_flattened_in_order_and_made_again(optimizer, its_leaves):
    args, spec = Args(Layer(["a", "b"], None), optimizer, "sum", 3), spec_of(Args)
    assert spec.flatten(args) == [["a", "b"], None, *its_leaves, "sum", 3]
    again = spec.unflatten(spec.flatten(args))
    assert again == args and again.layer.tables == ["a", "b"]


@pytest.mark.parametrize("tables", [[], ["a"], ["a", "b", "c"]], ids=len)
def test_each_item_of_a_list_can_be_a_leaf(tables):
    args = Args(Layer(tables, "bias"), None, "mean", 3)
    spec = spec_of(Args).without_lists(args)
    assert spec.flatten(args) == [*tables, "bias", None, None, "mean", 3]
    assert spec.unflatten(spec.flatten(args)) == args
    assert [leaf.name for leaf in spec.leaves if leaf.is_strided] == [f"tables[{n}]" for n in range(len(tables))]


def test_an_absent_result_travels_as_an_empty_tensor():
    results, values = Results(Out), [torch.ones(2)]
    out = results.unpack(results.pack(Out(values, None), like=values[0]))
    assert out.values is values and out.count.shape == (0,)


def test_two_fields_of_one_name_are_refused():
    class Twice(NamedTuple):
        layer: Layer
        bias: Tensor

    with pytest.raises(AssertionError, match="two fields share a name"):
        spec_of(Twice).schema()
