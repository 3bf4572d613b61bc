"""Seeded random programs between an output layer and its loss, through the backend and eagerly."""

import random
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from events import AUTOGRAD_CHANGES, BREAK_THE_GRAPH, EVENTS
from reference import results
from rewriting import KEEP, assert_same_meaning, tensors, used_by

pytestmark = pytest.mark.usefixtures("any_size")


def random_step(generator, z, dim, log_probs):
    """The source text of one operation on `z`, and where it leaves the classes."""
    rank, other = z.dim(), generator.choice([d for d in range(z.dim()) if d != dim])
    order = generator.sample(range(rank), rank)
    part = generator.choice([":-1", "1:", "::2", "-2:"]) if z.shape[other] > 2 else ":"
    steps = [
        (generator.choice(["z.float()", "z.to(torch.float32)", "z.contiguous()", "z.clone()"]), dim),
        (f"z.permute({order})", order.index(dim)),
        (f"z.transpose({dim}, {other - rank})", other),
        (f"z[{':, ' * other}{part}]", dim),
        (f"z.movedim({dim}, -1).reshape(-1, {z.shape[dim]})", 1),
        (f"z.unsqueeze({other})", dim + (other < dim)),
        (
            f"z.unflatten({other}, (-1, {generator.choice([n for n in (1, 2, 3) if z.shape[other] % n == 0])}))",
            dim + (other < dim),
        ),
    ]
    factor = generator.choice([0.5, -1.5, 3])
    on_logits = [f"z * {factor}", f"{factor} * z", f"z / {factor}", "z * b[0].cosh()", f"{factor} * (z / 2).tanh()"]
    on_logits += [f"z[{':, ' * dim}:-2]"]
    return generator.choice(steps if log_probs or generator.random() < 0.6 else [(text, dim) for text in on_logits])


def near_miss(generator, z, dim):
    shape = [*z.shape[:dim], *z.shape[dim:][::-1]]
    return generator.choice([
        "z = z.relu()", f"z = z[{':, ' * dim}1:]", f"z = z.reshape({shape}).reshape({list(z.shape)}).flip(0)",
        "extra = z.sin().mean()", "z = z * 1; z[0].mul_(2)",
    ])  # fmt: skip


def random_program(generator, made):
    """Returns its source, and whether nothing in it should keep the output layer from being fused."""
    lines, names = ["extra = 0"], {"torch": torch, "F": F, **made}

    def add(line):
        lines.append(line)
        exec(line, names)

    add("z = " + generator.choice(["F.linear(x, w)", "F.linear(x, w, b)", "x @ w.T", "x @ w.T + b"]))
    dim, ending, is_miss = 2, generator.choice(["cross_entropy", "nll_loss", "gather"]), generator.random() < 0.25
    for _ in range(generator.randrange(5)):
        text, dim = random_step(generator, names["z"], dim, False)
        add(f"z = {text}")
    if is_miss:
        add(near_miss(generator, names["z"], dim))
    if ending != "cross_entropy":
        add(f"z = z.log_softmax({dim})")
        for _ in range(generator.randrange(3)):
            text, dim = random_step(generator, names["z"], dim, True)
            add(f"z = {text}")
    shape = list(names["z"].shape)
    classes = shape.pop(dim)
    if ending == "gather":
        shape.insert(dim, generator.choice([1, 1, 4]))
        target, call = torch.randint(classes, shape), f"z.gather({dim}, y)"
    else:
        target = torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.2, -100)
        target.view(-1)[0] = 0
        dense = ".contiguous()" if len(shape) > 1 else ""  # eager's own backward refuses some strides
        call = f"F.{ending}(z.movedim({dim}, 1){dense}, y, reduction={generator.choice(['mean', 'sum', 'none'])!r})"
    made["y"] = target.to(made["x"].device)
    source = "\n    ".join(["def program(x, w, b, y):", *lines, f"return {call} + extra + 0 * b.sum()"])
    return source, not is_miss and source.count("tanh") <= 1 and "cosh" not in source.partition("tanh")[2]


def defined(source):
    exec(source, names := {"torch": torch, "F": F, "EVENTS": EVENTS})
    return names["program"]


@pytest.mark.parametrize("seed", range(40))
def test_random_chains(where, graphs, seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    made = tensors(where, generator.choice([torch.float32, torch.bfloat16]), rows=(4, 6))
    source, fusible = random_program(generator, made)
    print(source, file=sys.stderr)
    assert_same_meaning(defined(source), made)
    assert [op.startswith("linear_") for op in graphs.ops()] == [fusible]


def autograd_accepts(source, made):
    """It runs on the CPU, where a target out of range is an ordinary error."""
    on_cpu = {name: tensor.detach().cpu().requires_grad_(tensor.requires_grad) for name, tensor in made.items()}
    try:
        results(defined(source), used_by(defined(source), on_cpu))
    except (RuntimeError, IndexError, ValueError):
        return False
    return True


def compiles_as_it_is(source, made):
    """PyTorch's own tracing gets a few of these programs wrong, such as some with a `transpose_` of a view's base."""
    try:
        assert_same_meaning(defined(source), made, torch.compile(defined(source), backend="aot_eager"))
    except (RuntimeError, AssertionError):
        return False
    return True


def with_an_event(generator, source, made, event):
    """The program, with `event` happening to one of its tensors after the product. None if PyTorch fails on that."""
    first, *lines, last = (line.strip() for line in source.splitlines())
    call, _, rest = last.removeprefix("return ").partition(" + ")
    lines = [f"{line}; z{number} = z" if line.startswith("z = ") else line for number, line in enumerate(lines)]
    lines.append(f"loss = {call}")
    # After a graph break that follows the loss, Inductor's own backward refuses a write as well.
    at = generator.randint(2, len(lines) - (event in BREAK_THE_GRAPH))
    name = generator.choice(["x", "w", "b", *re.findall(r"\b(z\d+|loss) =", " ".join(lines[:at])) * 2])

    def program(line):
        start = "kept = x.sum() + w.sum() + b.sum(); x, w, b = x * 1, w * 1, b * 1"
        return "\n    ".join([first, start, *lines[:at], line, *lines[at:], f"return loss + {rest} + 0 * kept"])

    # A write that hides from autograd has no defined meaning where backward reads the tensor.
    is_defined = event in AUTOGRAD_CHANGES or autograd_accepts(program(f"{name}.mul_(3)"), made)
    found = program(f"EVENTS[{event!r}]({name})")
    return found if is_defined and autograd_accepts(found, made) and compiles_as_it_is(found, made) else None


def random_program_with_an_event(seed, device):
    generator, event = random.Random(seed), list(EVENTS)[seed % len(EVENTS)]
    torch.manual_seed(seed)
    for _ in range(100):
        made = tensors(device, rows=(4, 6))
        if source := with_an_event(generator, random_program(generator, made)[0], made, event):
            return source, made
    raise AssertionError(f"PyTorch fails on {event} everywhere")


@pytest.mark.parametrize("seed", range(len(EVENTS)))
def test_random_chains_with_an_event(where, graphs, seed):
    source, made = random_program_with_an_event(seed, where)
    print(source, file=sys.stderr)
    assert_same_meaning(defined(source), made, torch.compile(defined(source), backend=KEEP))
