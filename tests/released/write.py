"""Stores what a release offers and writes, for `test_release.py` to hold every later commit to.

Usage, with that release installed: python tests/released/write.py FOLDER. Use the oldest supported torch, whose
exported programs every newer one opens. A folder is written once, and never changed.
"""

import copy
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import torch_fused_losses as tfl
from torch_fused_losses import compat


def parameters_of(function):
    """Each parameter's name, kind and default."""
    return [[each.name, each.kind.name, repr(each.default)] for each in inspect.signature(function).parameters.values()]


def signatures():
    """Of each public function, class and method, by dotted name."""
    names = [found.name for found in pkgutil.walk_packages(tfl.__path__, f"{tfl.__name__}.") if "._" not in found.name]
    found = {}
    for module in [tfl, *map(importlib.import_module, names)]:
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                found[f"{module.__name__}:{name}"] = parameters_of(value)
                methods = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
                for method, function in methods:
                    if function.__module__.startswith(tfl.__name__) and not method.startswith("_"):
                        found[f"{module.__name__}:{name}.{method}"] = parameters_of(function)
    return found


def outcome(module, inputs):
    """A module's outputs, its inputs' and parameters' gradients, and its state after backward."""
    inputs = copy.deepcopy(inputs)
    outputs = module(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    learned = [output for output in outputs if output.requires_grad]
    if learned:
        sum(
            (each.flatten() * torch.arange(each.numel(), device=each.device).cos()).sum() for each in learned
        ).backward()
    named = [(str(place), value) for place, value in enumerate(inputs)] + list(module.named_parameters())
    return {
        "outputs": [output.detach() for output in outputs],
        "gradients": {name: value.grad for name, value in named if getattr(value, "grad", None) is not None},
        "state": dict(module.state_dict()),
    }


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def modules():
    """Each module by name, with its inputs."""
    labels, bags = torch.tensor([3, 0, -100, 6]), (torch.tensor([1, 4, 4, 0, 2]), torch.tensor([0, 3]))
    scores = learned(3), learned(3, 5), torch.rand(3)
    attention = torch.randn(1, 2, 3, 3), None, None, True, False, False, 1, False, 0.5, 0
    loss_options = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01, "logit_scale": torch.tensor(0.7)}
    return {
        "head": (tfl.nn.LinearHead(5, 7), (learned(4, 5),)),
        "loss": (tfl.nn.CrossEntropyLoss(torch.rand(7), **loss_options), (learned(4, 7), labels)),
        "bag": (tfl.nn.EmbeddingBag(6, 3, padding_idx=2), bags),
        "bag with sgd": (tfl.nn.EmbeddingBag(6, 3, mode="max").fuse_optimizer("sgd", 0.1), bags),
        "bag with adagrad": (tfl.nn.EmbeddingBag(6, 3, mode="sum").fuse_optimizer("rowwise_adagrad", 0.1), bags),
        "paddle": (compat.paddle.ParallelCrossEntropy(), (learned(4, 7), labels)),
        "deepspeed": (compat.deepspeed.SoftmaxOp(SimpleNamespace(dtype=torch.float32, mp_size=1)), attention),
        "biggraph softmax": (compat.biggraph.SoftmaxLossFunction(), scores),
        "biggraph ranking": (compat.biggraph.RankingLossFunction(margin=0.1), scores),
        "biggraph logistic": (compat.biggraph.LogisticLossFunction(), scores),
    }


class LanguageLosses(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = tfl.nn.LinearHead(5, 7)

    def forward(self, hidden, labels):
        weight, logits, pairs = self.head.weight, self.head(hidden), torch.stack([labels, labels.flip(0)], 1)
        loss, logged = tfl.linear_cross_entropy_with_stats(hidden, weight, labels, argmax=True, softcap=4.0)
        return (
            self.head(hidden, target=labels, z_loss=0.01, normalizer=labels.clamp(min=0).sum()),
            tfl.cross_entropy(logits, labels, label_smoothing=0.1, logit_scale=weight[0, 0], reduction="none"),
            loss,
            logged.argmax,
            *tfl.token_stats(logits, labels, entropy=True, logit_scale=0.5)[:3],
            *tfl.linear_token_stats(hidden, weight, pairs, vocab_size=7, workspace_bytes=2**20)[:2],
        )


class ScoreLosses(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = tfl.nn.EmbeddingBag(7, 5, mode="sum")

    def forward(self, hidden, labels):
        pooled = self.table(labels.clamp(min=0).view(4, 1), per_sample_weights=hidden[:, :1])
        return (
            tfl.softmax(hidden, scale=0.5, causal=True, window=2),
            tfl.log_softmax(hidden, 0),
            tfl.softmax_loss(pooled[:, 0], hidden),
            tfl.ranking_loss(pooled[:, 0], hidden, margin=0.1),
            tfl.logistic_loss(pooled[:, 0], hidden, reduction="none"),
            tfl.sampled_softmax_loss(hidden, pooled, self.table.weight, logit_scale=0.5),
        )


class Adapters(torch.nn.Module):
    """Their program names an internal op."""

    def forward(self, logits, labels):
        labels = labels.clamp(max=4)
        return (
            *compat.transformer_engine.parallel_cross_entropy(logits[None], labels, 0.1, return_argmax=True),
            compat.megatron.vocab_parallel_cross_entropy(logits, labels, 0.1),
            *compat.paddle._c_softmax_with_cross_entropy(logits, labels, return_softmax=True),
            compat.deepspeed.softmax_fp32(logits[None, None] * 1, None, None, True, False, False, 1, False, 0.5, 0, 1),
        )


def write(folder):
    torch.manual_seed(0)
    folder.mkdir()
    made, expected, ops = modules(), {}, {f"fused_losses.{name}.default" for name in tfl.functional.__all__[1:]}
    for module, inputs in made.values():
        outcome(module, inputs)  # so that an optimizer has a state
        module.zero_grad()
    torch.save({name: module for name, (module, _) in made.items()}, folder / "modules.pt")
    torch.save({name: module.state_dict() for name, (module, _) in made.items()}, folder / "state_dicts.pt")
    for name, model in {"language": LanguageLosses(), "scores": ScoreLosses(), "adapters": Adapters()}.items():
        made[name] = model, (learned(4, 5), torch.tensor([3, 0, -100, 6]))
        program = torch.export.export(*made[name])
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the writer's paths
        ops |= {str(node.target) for node in program.graph.nodes if "fused_losses" in str(node.target)}
        torch.export.save(program, folder / f"{name}.pt2")
    for name, (module, inputs) in made.items():
        expected[name] = inputs, outcome(module, inputs)
    torch.save(expected, folder / "expected.pt")

    schemas = {op: str(getattr(torch.ops.fused_losses, op.split(".")[1]).default._schema) for op in sorted(ops)}
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in signatures().items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "schemas.txt").write_text("\n".join(schemas.values()) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
