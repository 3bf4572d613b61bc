"""Distillation over the whole vocabulary, beside four bare matmuls."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fused_losses as tfl

from .contenders import LossFunction, Step, bare_matmuls
from .measure import judge, preparing, progress, race, summary

LIGER_CHUNKS = (1024, 2048)  # its default, and about our workspace


@dataclass(frozen=True)
class DivergenceCase:
    tokens: int
    hidden: int
    teacher_hidden: int
    classes: int
    beta: float
    target: float | None = None
    masked: float = 0.0
    workspace_mib: int = 1024
    dtype: torch.dtype = torch.bfloat16

    @property
    def title(self) -> str:
        words = [
            f"{self.tokens}x{self.hidden}/{self.teacher_hidden}x{self.classes}, beta {self.beta:g}",
            f"{self.masked:.0%} masked" if self.masked else None,
            f"{self.workspace_mib} MiB" if self.workspace_mib != 1024 else None,
        ]
        return ", ".join(filter(None, words))

    @property
    def bound_mib(self) -> float:
        return (2 * (self.tokens + self.classes) * self.hidden + 256 * self.tokens) / 2**20 + self.workspace_mib + 32


_QWEN, _LLAMA = (8192, 1024, 4096, 151936), (8192, 2048, 2048, 128256)
SUITES = {
    "distillation": [
        DivergenceCase(*_QWEN, 0.0, 1.20),
        DivergenceCase(*_LLAMA, 1.0, 1.22),
        DivergenceCase(*_QWEN, 0.5, 1.30),
        DivergenceCase(*_LLAMA, 0.5, 1.30),
        # Shapes and uses near those.
        DivergenceCase(6000, 1536, 3584, 152064, 0.0, 1.20),
        DivergenceCase(12000, 2560, 2560, 100352, 1.0, 1.22),
        DivergenceCase(*_QWEN, 0.0, masked=0.7),
        DivergenceCase(*_QWEN, 0.0, workspace_mib=256),
    ]
}


class Inputs(NamedTuple):
    input: Tensor
    weight: Tensor
    teacher_input: Tensor
    teacher_weight: Tensor
    mask: Tensor


def make_inputs(case: DivergenceCase, device: str) -> Inputs:
    torch.manual_seed(0)
    operands = []
    with torch.device(device):
        for width in (case.hidden, case.teacher_hidden):
            operands += [torch.randn(case.tokens, width), torch.randn(case.classes, width).mul_(2 / width**0.5)]
        input, weight, teacher_input, teacher_weight = (each.to(case.dtype) for each in operands)
        mask = torch.rand(case.tokens) >= case.masked
    return Inputs(input.requires_grad_(), weight.requires_grad_(), teacher_input, teacher_weight, mask)


def formula(beta: float, input: Tensor, weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor) -> Tensor:
    """Each token's divergence."""
    wide = torch.promote_types(input.dtype, torch.float32)
    student = F.linear(input, weight).to(wide).log_softmax(-1)
    teacher = F.linear(teacher_input, teacher_weight).to(wide).log_softmax(-1)

    def kl(true: Tensor, approximate: Tensor) -> Tensor:
        return F.kl_div(approximate, true, reduction="none", log_target=True).sum(-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def eager(case: DivergenceCase) -> LossFunction:
    return lambda x, w, teacher_x, teacher_w, mask: (
        (formula(case.beta, x, w, teacher_x, teacher_w) * mask).sum() / mask.sum()
    )


def ours(case: DivergenceCase) -> LossFunction:
    options: dict[str, Any] = {"beta": case.beta, "workspace_bytes": case.workspace_mib * 2**20}
    return lambda x, w, teacher_x, teacher_w, mask: tfl.linear_divergence(
        x, w, teacher_x, teacher_w, mask=mask, **options
    )


def trl(case: DivergenceCase) -> LossFunction:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def loss(x: Tensor, w: Tensor, teacher_x: Tensor, teacher_w: Tensor, mask: Tensor) -> Tensor:
        kept = mask if case.masked else slice(None)  # its trainer drops the other tokens first
        operands = x[kept], w, None, teacher_x[kept], teacher_w, None
        return ChunkedDivergenceFunction.apply(*operands, case.beta, 1.0, 1.0, None, 1.0, None)[0].mean()

    return loss


def liger(case: DivergenceCase, chunk: int | None = None) -> LossFunction:
    """Its Triton kernel, or with a `chunk` its compiled loop."""
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
    from liger_kernel.transformers import LigerFusedLinearJSD

    module = (
        LigerFusedLinearJSD(jsd_beta=case.beta)
        if chunk is None
        else LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=case.beta, chunk_size=chunk)
    )
    return lambda x, w, teacher_x, teacher_w, mask: module(x, w, teacher_x, teacher_w, torch.where(mask, 0, -100))


def entrants(case: DivergenceCase) -> Iterator[tuple[str, str, Callable[[], LossFunction]]]:
    """A contender's name, the label of one of its settings, and what makes its loss."""
    yield "ours", "ours", partial(ours, case)
    yield "ours-compiled", "ours-compiled", lambda: torch.compile(ours(case), fullgraph=True)
    yield "eager", "eager", partial(eager, case)
    yield "compile", "compile", lambda: torch.compile(eager(case))
    yield "trl", "trl", partial(trl, case)
    yield "liger", "liger", partial(liger, case)
    for chunk in LIGER_CHUNKS:
        yield "liger", f"liger-{chunk}", partial(liger, case, chunk)


def step_of(loss: LossFunction, inputs: Inputs) -> tuple[Tensor, ...]:
    value = loss(*inputs)
    return value.detach(), *torch.autograd.grad(value, (inputs.input, inputs.weight))


def exact(case: DivergenceCase, inputs: Inputs) -> tuple[Tensor, ...]:
    """In float64, a few rows at a time."""
    input, weight = (each.detach().double().requires_grad_() for each in (inputs.input, inputs.weight))
    teacher_weight, kept = inputs.teacher_weight.double(), inputs.mask.nonzero()[:, 0]
    total = input.new_zeros(())
    for rows in kept.split(max(1, 2**26 // case.classes)):
        part = formula(case.beta, input[rows], weight, inputs.teacher_input[rows].double(), teacher_weight)
        (part.sum() / len(kept)).backward()
        total += part.detach().sum() / len(kept)
    assert input.grad is not None and weight.grad is not None
    return total, input.grad, weight.grad


def floor(inputs: Inputs) -> Step:
    """The teacher's matmul and the student's three, over the tokens that are kept."""
    heads = (inputs.teacher_input, inputs.teacher_weight), (inputs.input, inputs.weight)
    return bare_matmuls([(hidden[inputs.mask], weight) for hidden, weight in heads])


def measure(case: DivergenceCase, names: Sequence[str], rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    torch.cuda.empty_cache()
    inputs = make_inputs(case, "cuda")
    wanted = exact(case, inputs)
    steps: dict[str, Step] = {"floor": floor(inputs)}
    results: dict[str, dict[str, Any]] = {}
    for name, label, make in (each for each in entrants(case) if each[0] in names):
        with preparing(label, results):
            step, bound_mib = partial(step_of, make(), inputs), case.bound_mib if name.startswith("ours") else None
            results[label] = judge(step, wanted) | {"family": name, "bound_mib": bound_mib}
            steps[label] = step
    del wanted
    progress("timing")
    return summary(case, results, race(steps, rounds), 1.0)
