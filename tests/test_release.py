"""Programs written for a release keep working, and what it stored opens. `released/` has a folder for each."""

import json
import pkgutil
from importlib.metadata import entry_points

import pytest
import torch
from helpers import ROOT
from released.write import modules, outcome, parameters_of
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map_only

import torch_fused_losses as tfl

FOLDER = ROOT / "tests/released/394e36b"
SIGNATURES = json.loads((FOLDER / "signatures.json").read_text())
SCHEMAS = (FOLDER / "schemas.txt").read_text().splitlines()
STORED_MODULES = list(torch.load(FOLDER / "state_dicts.pt"))


def assert_extends(now, released):
    """Parameters may be added if they have defaults, and move no argument that was passed by position."""
    assert [each for each in now if each in released] == released
    by_position = [each for each in released if each[1].startswith("POSITIONAL")]
    assert now[: len(by_position)] == by_position
    assert [name for name, _, default in now if "_empty" in default] == [
        name for name, _, default in released if "_empty" in default
    ]


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    now = parameters_of(pkgutil.resolve_name(name))
    if name.endswith(".fuse_optimizer"):  # None means 1e-10 for the released kinds, as `test_optimizers.py` checks
        now = [[each, kind, "1e-10" if (each, default) == ("eps", "None") else default] for each, kind, default in now]
    assert_extends(now, SIGNATURES[name])


@pytest.mark.parametrize("text", SCHEMAS, ids=lambda text: text.partition("(")[0])
def test_schemas(text):
    def described(arguments):
        return [(each.name, str(each.real_type), each.kwarg_only, each.default_value) for each in arguments]

    released = torch._C.parse_schema(text)
    now = getattr(torch.ops.fused_losses, released.name.partition("::")[2]).default._schema
    kept = len(released.arguments)
    assert described(now.arguments[:kept]) == described(released.arguments)
    assert all(each.has_default_value() for each in now.arguments[kept:])
    assert described(now.returns) == described(released.returns)


def test_backend_names():
    for name in ("fused_losses", "fused_losses_drop_logits"):
        (found,) = entry_points(group="torch_dynamo_backends", name=name)
        assert callable(found.load())


def assert_gives_what_it_gave(name, module, device):
    inputs, expected = torch.load(FOLDER / "expected.pt")[name]
    inputs = tree_map_only(torch.Tensor, lambda t: t.detach().to(device).requires_grad_(t.requires_grad), inputs)
    torch.testing.assert_close(outcome(module, inputs), expected, check_device=False)


@pytest.mark.parametrize("name", STORED_MODULES)
def test_pickled_modules(device, name):
    module = torch.load(FOLDER / "modules.pt", weights_only=False, map_location=device)[name]
    assert_gives_what_it_gave(name, module, device)


def test_a_pickled_head_gives_the_loss(device):
    head = torch.load(FOLDER / "modules.pt", weights_only=False, map_location=device)["head"]
    hidden, labels = torch.randn(4, 5, device=device), torch.tensor([3, 0, -100, 6], device=device)
    assert type(head) is tfl.nn.LinearHead
    torch.testing.assert_close(head(hidden, target=labels), torch.nn.functional.cross_entropy(head(hidden), labels))


@pytest.mark.parametrize("name", STORED_MODULES)
def test_state_dicts(device, name):
    torch.manual_seed(1)  # other values than the stored ones
    module = modules()[name][0].to(device)
    module.load_state_dict(torch.load(FOLDER / "state_dicts.pt")[name])
    assert_gives_what_it_gave(name, module, device)


@pytest.mark.parametrize("name", ["language", "scores", "adapters"])
def test_exported_programs(device, name):
    program = move_to_device_pass(torch.export.load(FOLDER / f"{name}.pt2"), device)
    assert_gives_what_it_gave(name, program.module(), device)
