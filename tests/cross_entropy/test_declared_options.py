"""The public signatures spell out the declared options. These tests name the place that a new option has missed."""

import inspect

import pytest
import torch
from cases import arguments

import torch_fused_losses as tfl
from torch_fused_losses._ops.common.loss import OPTIONS
from torch_fused_losses._ops.common.options import Call

OF_STATISTICS = [name for name, option in OPTIONS.items() if option.for_statistics]
OF_MODULE = [name for name in OPTIONS if name not in ("sample_weight", "normalizer")]  # these belong to a batch

# Each function's options, and what `arguments` needs to draw a call of it.
FUNCTIONS = {
    "cross_entropy": (list(OPTIONS), {}),
    "linear_cross_entropy": (list(OPTIONS), {"hidden": 8}),
    "linear_cross_entropy_with_stats": (list(OPTIONS), {"hidden": 8}),
    "token_stats": (OF_STATISTICS, {"ids": ()}),
    "linear_token_stats": (OF_STATISTICS, {"ids": (), "hidden": 8}),
}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


def defaults_of(function):
    parameters = inspect.signature(function).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name in OPTIONS}


@each_function
def test_functions_and_ops_have_the_declared_defaults(name):
    declared = {option: OPTIONS[option].default for option in FUNCTIONS[name][0]}
    in_schema = getattr(torch.ops.fused_losses, name).default._schema.arguments
    assert defaults_of(getattr(tfl, name)) == declared
    assert {each.name: each.default_value for each in in_schema if each.name in OPTIONS} == declared


def test_the_module_has_the_declared_defaults():
    assert defaults_of(tfl.nn.CrossEntropyLoss) == {option: OPTIONS[option].default for option in OF_MODULE}


@pytest.mark.parametrize("name", [*FUNCTIONS, "CrossEntropyLoss"])
def test_each_option_reaches_its_check(name, monkeypatch):
    """An option that a function takes and does not pass on would be ignored in silence."""
    options, sizes = FUNCTIONS.get(name, (OF_MODULE, {}))
    made = arguments("cpu", **sizes)
    operands = [made[key] for key in ("input", "linear_weight", "target", "index") if key in made]
    given, received = {option: torch.zeros(()) for option in options}, {}

    def noting(option, declared):
        def check(value, call):
            received[option] = value
            return declared.check(declared.default, call)

        return declared._replace(check=check)

    for option, declared in list(OPTIONS.items()):
        monkeypatch.setitem(OPTIONS, option, noting(option, declared))
    if name in FUNCTIONS:
        getattr(tfl, name)(*operands, **given)
    else:
        tfl.nn.CrossEntropyLoss(**given)(*operands)
    assert [option for option in options if received[option] is not given[option]] == []


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "linear_cross_entropy_with_stats"])
def test_docstrings_give_each_meaning(name):
    lines = getattr(tfl, name).__doc__.splitlines()
    for option in FUNCTIONS[name][0]:
        assert OPTIONS[option].meaning and f"    {option}: {OPTIONS[option].meaning}" in lines


def test_a_default_that_skips_its_check_would_pass_it_unchanged():
    """If not, declare the option with `checks_default=True`."""
    skipping = {name: option.default for name, option in OPTIONS.items() if not option.checks_default}
    call = Call(torch.zeros(2, 5), (2,), 5, torch.zeros(2, dtype=torch.int64), skipping | {"temperature": 2.0})
    assert {name: OPTIONS[name].check(default, call) for name, default in skipping.items()} == skipping
