"""`compat.biggraph`."""

import abc
import math
import pickle
import sys
from types import SimpleNamespace

import formulas
import pytest
import torch
from formulas import learned
from helpers import each_mode, examples_of, traced

from torch_fused_losses.compat import biggraph

CLASSES = {
    "softmax": biggraph.SoftmaxLossFunction,
    "ranking": biggraph.RankingLossFunction,
    "logistic": biggraph.LogisticLossFunction,
}


@each_mode
@pytest.mark.parametrize("name", CLASSES)
def test_each_class_sums_its_rows(where, name, compiled):
    loss = pickle.loads(pickle.dumps(CLASSES[name](margin=0.3, unknown=1)))
    options = {"margin": 0.3} if name == "ranking" else {}
    made = {"pos_scores": learned(5, device=where), "neg_scores": learned(5, 9, device=where)}
    for weight in (None, learned(5, device=where)):
        formulas.assert_matches(
            traced(loss, compiled),
            lambda **made: getattr(formulas, f"{name}_loss")(**made, **options),
            made | {"weight": weight},
        )


@pytest.mark.parametrize(
    "shapes", [[(3, 1), (3, 2), (3,)], [(3,), (4, 2), (3,)], [(3,), (3,), (3,)], [(3,), (3, 2), (2,)]]
)
@pytest.mark.parametrize("name", CLASSES)
def test_a_wrong_shape_is_a_type_error(name, shapes):
    with pytest.raises(TypeError, match="shape"):
        CLASSES[name](margin=0.1)(*map(torch.zeros, shapes))


@pytest.mark.parametrize("name", CLASSES)
def test_no_negatives(name):
    positives = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    loss = CLASSES[name](margin=0.1)(positives, torch.zeros(2, 0, dtype=torch.float64), None)
    loss.backward()
    if name == "logistic":
        assert (loss.item(), positives.grad.tolist()) == (pytest.approx(2 * math.log(2)), [-0.5, -0.5])
    else:
        assert (loss.item(), loss.dtype, loss.is_leaf, positives.grad) == (0, torch.float32, True, None)


def test_register(monkeypatch):
    class Abstract(torch.nn.Module, abc.ABC):
        pass

    registry = {}
    losses = SimpleNamespace(
        AbstractLossFunction=Abstract, LOSS_FUNCTIONS=SimpleNamespace(register=registry.setdefault)
    )
    monkeypatch.setitem(sys.modules, "torchbiggraph.losses", losses)
    exec(*examples_of("docs/migration.md"), {})
    assert registry == {f"fused_{name}": loss for name, loss in CLASSES.items()}
    assert all(isinstance(loss(margin=0.1), Abstract) for loss in registry.values())
