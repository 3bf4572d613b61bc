"""Seeded random programs on deferred logits give the unfused results, or raise one of our errors."""

import copy
import random
import re

import pytest
import torch
import torch.nn.functional as F
from fusing import Model, batch, findings, outcome
from kl_patterns import KL, Models, long_batch

import torch_fused_losses as tfl


class Tripling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, copies):
        return tensor.clone() if copies else tensor

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient, None


def ids(tensor, *shape):
    """Any that fit."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, device=tensor.device) * 7 % tensor.shape[-1]).view(shape)


def loss(t, **options):
    rows = t.reshape(-1, t.shape[-1])
    return F.cross_entropy(rows, ids(t, len(rows)), **options)


# Each is a line of a program. `a` and `b` are earlier tensors with the classes last.
STEPS = [
    "a.float()", "a.clone()", "a.contiguous()", "a.detach()", "a * 0.5", "-a", "a / 3", "a.tanh()", "a * m.scale",
    "a + m.offset[: a.shape[-1]]", "a + b", "a * b", "a[..., :-1]", "a[1:]", "a[None]", "a[0]", "a[..., ::2, :]",
    "a.flatten(0, -2)", "a.transpose(0, -2)", "a.mT.contiguous().mT", "a[torch.arange(len(a)) % 2 == 0]",
    "a.log_softmax(-1)", "a.softmax(-1)", "a.log_softmax(-1).exp()", "m(x)", "m(x)",
]  # fmt: skip
USES = [
    "loss(a)", "loss(a, reduction='none', label_smoothing=0.2)", "a.logsumexp(-1)", "a.sum(-1)",
    "a.gather(-1, ids(a, *a.shape[:-1], 2))", "(a.softmax(-1) * a).sum(-1)", "a.log_softmax(-1).mean(-1)",
    "F.nll_loss(a.flatten(0, -2), ids(a, a.shape[:-1].numel()))",
]  # fmt: skip
# PyTorch crashes on a hook of a changed view, unless `grad_fn` is read first.
EVENTS = [
    "a.mul_(2)", "a.tanh_()", "a.add_(1)", "a *= m.scale", "a += b",
    "a[..., 0] = 1", "a.data.mul_(2)",
    "a.grad_fn and a.register_hook(lambda g: g * 2)",
    "a.retain_grad()", "a.detach_()", "a.requires_grad_()", "out.append(a.sin())", "a = Tripling.apply(a, True)",
    "a = Tripling.apply(a, False)", "a = b", "m.head.weight.data.mul_(1.5)", "torch.no_grad()(m.head.bias.add_)(1)",
    "out.append(torch.autograd.grad(loss(a), a, retain_graph=True)[0])",
]  # fmt: skip
MODES = [*[""] * 8, "with torch.no_grad(): ", "with torch.autocast(x.device.type, torch.float16): "]


def draw(rng):
    lines, count = ["t0 = m(x)"], 1
    for number in range(rng.randint(2, 9), 0, -1):
        kind = USES if number == 1 else rng.choices([STEPS, USES, EVENTS], [7, 2, 2])[0]
        a, b = f"t{max(rng.randrange(count), rng.randrange(count))}", f"t{rng.randrange(count)}"
        line = re.sub(r"\bb\b", b, re.sub(r"\ba\b", a, rng.choice(kind)))
        if kind is STEPS:
            line, count = f"t{count} = {line}", count + 1
        elif kind is USES:
            line = f"out.append({line})"
        lines.append(rng.choice(MODES) + line)
    return "\n".join(lines)


TOKEN_STEPS = ["a.float()", "a[1:]", "a[..., ::2, :]", "a.flatten(0, -2)", "a.transpose(0, -2)", "a[..., :-1]", "a / 3"]
TOKEN_STEPS += ["a.detach()", "a.log_softmax(-1)", "a.tanh()", "a + m.offset[: a.shape[-1]]", "a * m.scale"]
SHARED_USES = [*USES, "a.argmax(-1)", "loss(a, ignore_index=7)", "(a.log_softmax(-1) * a.softmax(-1)).sum(-1)"]
SHARED_USES += ["a.gather(-1, ids(a, *a.shape[:-1], 1))", "loss(a, ignore_index=0, reduction='none')"]


def draw_several_uses(rng):
    lines = ["t0 = m(x)"]
    lines += [f"t{n} = " + re.sub(r"\ba\b", f"t{rng.randrange(n)}", rng.choice(TOKEN_STEPS)) for n in (1, 2)]
    for use in rng.sample(SHARED_USES, rng.randint(2, 4)):  # torch.compile itself confuses two equal results
        use = re.sub(r"\ba\b", f"t{rng.randrange(3)}", use)
        lines.append(f"{rng.choice(['', '', 'with torch.no_grad(): '])}out.append({use})")
    return "\n".join(lines)


def as_program(source):
    names = dict(globals())
    exec("\n    ".join(["def program(m, x, y):", "out = []", *source.splitlines(), "return tuple(out)"]), names)
    return names["program"]


@pytest.mark.parametrize("compiled", [False, True], ids=["fused", "compiled"])
@pytest.mark.parametrize("seed", range(4))
def test_random_uses_that_share_passes(request, graphs, any_size, seed, compiled):
    """The fused model goes from one program to the next, so it also expects uses that do not come."""
    rng, model, (x, y) = random.Random(seed), Model(), batch("cpu")
    fused, shared = tfl.fuse(copy.deepcopy(model)), 0
    for _ in range(rounds := (12 if compiled else 40) * (15 if request.config.getoption("stress") else 1)):
        program = as_program(source := draw_several_uses(rng))
        try:
            expected = outcome(program, model, x, y)
        except (RuntimeError, IndexError):
            continue
        torch.compiler.reset()
        graphs.modules.clear()
        with findings() as found:
            runs = [(torch.compile(program, backend="fused_losses"), model)] if compiled else [(program, fused)] * 2
            for run in runs:
                torch.testing.assert_close(outcome(*run, x, y), expected, rtol=1e-4, atol=1e-3, msg=source)
        shared += any(op.startswith("linear") for op in graphs.ops()) if compiled else None not in found
    assert shared >= rounds / 6


def compare_random_programs(sources, model, fuse, inputs):
    """What became of the logits in each program that runs, fused or not."""
    for source in sources:
        program = as_program(source)
        if inputs[0].is_cuda and "weight.data" in source:
            continue  # its error is a device assert, which would end this process
        try:
            expected = outcome(program, copy.deepcopy(model), *inputs)
        except (RuntimeError, IndexError, ValueError):
            continue
        try:
            with findings() as found:
                ours = outcome(program, fuse(copy.deepcopy(model)), *inputs)
        except RuntimeError as error:
            # PyTorch marks a view that is taken without gradients as requiring one, though it sends none back.
            is_marked_view = "no_grad()" in source and re.search("requires?.grad", str(error))
            assert "call unfuse" in str(error) or is_marked_view, source
            continue
        assert ours.keys() == expected.keys(), source
        tolerance = 2e-2 if "autocast" in source else 1e-4
        for name, value in expected.items():
            if ".data" in source and (not name.startswith("result") or "autograd.grad" in source):
                continue  # such a write spoils what the unfused program saved for backward
            assert (ours[name].shape, ours[name].dtype) == (value.shape, value.dtype), f"{name} of\n{source}"
            error, size = (
                (ours[name].nan_to_num(7).float() - value.nan_to_num(7)).norm(),
                value.nan_to_num().float().norm(),
            )
            assert error <= tolerance * (size + 1), f"{name} of\n{source}"
        yield found


@pytest.mark.parametrize("seed", range(10))
def test_random_programs(request, where, seed):
    rng, model, rounds = random.Random(seed), Model().to(where), 600 if request.config.getoption("stress") else 60
    sources = (draw(rng) for _ in range(rounds))
    found = list(compare_random_programs(sources, model, lambda each: tfl.fuse(each, always=True), batch(where)))
    assert len(found) > rounds / 2 and sum(map(any, found)) > rounds / 5


# What may happen to both models' logits, to one model's, and to the terms of their divergence.
ON_BOTH = ["a / 2", "a[1:]", "a[..., ::2, :]", "a.flatten(0, -2)", "a.transpose(0, -2)", "a[..., :-1]", "a[None]"]
ON_BOTH += ["a[kept[: len(a)]]"]
ON_ONE = ["a.float()", "a.clone()", "a * 0.5", "-a", "a.tanh()", "a + n.offset[: a.shape[-1]]", "a * n.scale.detach()"]
ON_TERMS = [*ON_BOTH, "-a", "a.contiguous()", "a.detach()", "a.abs()"]
DIVERGENCES = [
    "F.kl_div(a.log_softmax(-1), b.softmax(-1), reduction=how)",
    "F.kl_div(F.log_softmax(a, -1), F.log_softmax(b, -1), reduction=how, log_target=True)",
    "F.kl_div(a.log_softmax(-1), b.log_softmax(-1).exp(), reduction=how)",
    "b.softmax(-1) * (b.log_softmax(-1) - a.log_softmax(-1))",
    "(b.log_softmax(-1) - a.log_softmax(-1)) * a.softmax(-1)",
]
TOTALS = ["a.sum(-1)", "a.sum()", "a.mean()", "a.mean(-1, keepdim=True)", "a.sum((0, -1))", "a.sum(-1).mean()"]
TOTALS += ["(a.sum(-1) * ids(a, *a.shape[:-1])).sum()", "a.sum(0)"]
TEACHERS = ["with torch.no_grad(): t = m.teacher(x)"] * 3 + ["t = m.teacher(x).detach()", "t = m.teacher(x)"]
TEACHERS += ["t = s.detach()", "t = m.padded(x.detach())[..., :-7]"]


def draw_distillation(rng, events):
    def on(line, **names):
        return re.sub(r"\b[abn]\b", lambda found: names[found[0]], line)

    lines = ["kept = torch.arange(99, device=x.device) % 3 != 1", "s = m.student(x)", rng.choice(TEACHERS)]
    for _ in range(rng.randrange(4)):
        sides = [("s", "m.student"), ("t", "m.padded")]
        step, sides = (rng.choice(ON_BOTH), sides) if rng.random() < 0.5 else (rng.choice(ON_ONE), [rng.choice(sides)])
        lines += [f"{name} = " + on(step, a=name, n=model) for name, model in sides]
    (a, b), divergence = rng.sample("st", 2), rng.choice(DIVERGENCES)
    how = rng.choice(["none", "none", "sum", "batchmean", "mean"]) if "how" in divergence else "none"
    lines.append("k = " + on(divergence, a=a, b=b).replace("how", repr(how)))
    if how == "none":
        lines += ["k = " + on(step, a="k") for step in rng.choices(ON_TERMS, k=rng.choice([0, 0, 1, 2]))]
    lines.append("out.append(" + (on(rng.choice(TOTALS), a="k") if how == "none" else "k") + ")")
    others = [f"out.append({use})" for use in rng.sample(SHARED_USES, rng.choice([0, 0, 1]))]
    for line in others + (rng.choices(events, k=rng.choice([0, 1, 1, 2])) if events else []):
        at = rng.randint(3, len(lines))
        names = "stk" if any(each.startswith("k =") for each in lines[:at]) and line not in others else "st"
        line = re.sub(r"\bm\.", f"m.{rng.choice(['student', 'teacher'])}.", line)
        lines.insert(at, on(line, a=rng.choice(names), b=rng.choice(names)))
    return "\n".join(lines)


@pytest.mark.filterwarnings("ignore:reduction. 'mean'")
@pytest.mark.parametrize("seed", range(3))
def test_random_distillations(request, where, seed):
    rng, rounds = random.Random(seed), 800 if request.config.getoption("stress") else 80
    sources = (draw_distillation(rng, EVENTS) for _ in range(rounds))
    found = list(compare_random_programs(sources, Models().to(where), Models.fused, long_batch(where)))
    assert len(found) > rounds / 2 and sum(KL in each for each in found) > rounds / 5


@pytest.mark.filterwarnings("ignore:reduction. 'mean'")
@pytest.mark.parametrize("seed", range(2))
def test_random_distillations_in_a_graph(request, graphs, any_size, seed):
    rng, models, inputs, fused = random.Random(seed), Models(), batch("cpu"), 0
    events = ["a.mul_(2)", "a.tanh_()", "a[..., 0] = 1", "a = b", "out.append(a.sin())", *["pass"] * 10]
    for _ in range(rounds := 200 if request.config.getoption("stress") else 12):
        program = as_program(source := draw_distillation(rng, events))
        try:
            expected = outcome(program, models, *inputs)
        except (RuntimeError, IndexError, ValueError):
            continue
        torch.compiler.reset()
        graphs.modules.clear()
        ours = outcome(torch.compile(program, backend="fused_losses", fullgraph=True), models, *inputs)
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3, equal_nan=True, msg=source)
        fused += KL in graphs.ops()
    assert fused >= rounds / 6
