"""The errors of the divergence against float64, beside eager's, on two pretrained heads and their own hidden states.

It repeats the kernels' roundings in PyTorch, so that it needs no GPU.
"""

import argparse

import torch
from torch import Tensor

from torch_fused_losses._ops.linear.spec import MOST_CHUNKS

from .errors import pretrained, rounded
from .measure import relative_error

ROWS, TILE = 256, 256  # the tokens taken at a time, and the classes that share a max


def stored(logits: Tensor) -> Tensor:
    """As the kernels keep them: in float16, less the max of their tile."""
    tiles = torch.nn.functional.pad(logits, (0, -logits.shape[1] % TILE), value=-torch.inf).unflatten(1, (-1, TILE))
    maxima = tiles.amax(2, keepdim=True)
    return ((tiles - maxima).half() + maxima).flatten(1)[:, : logits.shape[1]]


def terms(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """The summed loss and the gradient of the student's logits, from log-probs."""
    s, t = student.exp(), teacher.exp()
    if beta == 0:
        return (t * (teacher - student) + (s - t)).sum(), s - t
    if beta == 1:
        pulled = s * (student - teacher)
        loss = (pulled + (t - s)).sum()
    else:
        mixture = (beta * t + (1 - beta) * s).log()
        pulled = (1 - beta) * s * (student - mixture)
        loss = (pulled + beta * t * (teacher - mixture)).sum()
    return loss, pulled - s * (pulled.sum(1, keepdim=True) / s.sum(1, keepdim=True))


class Totals:
    """The loss and both gradients. With `chunks`, the weight's is summed in bfloat16 over so many."""

    def __init__(self, weight: Tensor, tokens: int, chunks: int | None = None) -> None:
        self.weight, self.steps_in_chunk = weight, None if chunks is None else -(-tokens // (chunks * ROWS))
        self.loss, self.grad_inputs = weight.new_zeros(()), list[Tensor]()
        self.chunk, self.grad_weight = torch.zeros_like(weight), torch.zeros_like(weight)

    def add(self, loss: Tensor, grad_input: Tensor, grad_weight: Tensor) -> None:
        self.loss += loss
        self.grad_inputs.append(grad_input)
        self.chunk += grad_weight
        if self.steps_in_chunk is not None and len(self.grad_inputs) % self.steps_in_chunk == 0:
            self.grad_weight = rounded(self.grad_weight + rounded(self.chunk))
            self.chunk.zero_()

    def results(self) -> list[Tensor]:
        found = [torch.cat(self.grad_inputs), self.grad_weight + self.chunk]
        return [self.loss, *(found if self.weight.dtype == torch.float64 else map(rounded, found))]


def study(student: tuple[Tensor, Tensor], teacher: tuple[Tensor, Tensor], beta: float, counts: list[int]) -> None:
    (hidden, weight), (teacher_hidden, teacher_weight) = (
        [each.float() for each in side] for side in (student, teacher)
    )
    exact, eager = Totals(weight.double(), len(hidden)), Totals(weight, len(hidden))
    ours, teachers_wide = {chunks: Totals(weight, len(hidden), chunks) for chunks in counts}, teacher_weight.double()
    for rows, teacher_rows in zip(hidden.split(ROWS), teacher_hidden.split(ROWS), strict=True):
        wide = rows.double() @ exact.weight.T, teacher_rows.double() @ teachers_wide.T
        loss, gradient = terms(wide[0].log_softmax(1), wide[1].log_softmax(1), beta)
        exact.add(loss, gradient @ exact.weight, gradient.T @ rows.double())
        logits = [each.float() for each in wide]
        eagers = [rounded(z).log_softmax(1) for z in logits]
        kernels = [stored(z) - z.logsumexp(1, keepdim=True) for z in logits]
        for (students, teachers), totals in ((eagers, [eager]), (kernels, [*ours.values()])):
            loss, gradient = terms(students, teachers, beta)
            products = rounded(gradient) @ weight, rounded(gradient).T @ rows
            for each in totals:
                each.add(loss, *products)

    wanted = exact.results()
    rare = wanted[2].norm(dim=1).argsort()[: len(weight) // 2]
    print(f"beta {beta:g}\n  {'':12}{'loss':>13}{'grad_input':>13}{'grad_weight':>13}{'rare rows':>13}")
    for name, totals_of in {"eager": eager, **{f"{chunks} chunks": each for chunks, each in ours.items()}}.items():
        found = totals_of.results()
        errors = [*map(relative_error, found, wanted), relative_error(found[2][rare], wanted[2][rare])]
        print(f"  {name:12}" + "".join(f"{error:13.1e}" for error in errors), flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.divergence_errors", description=__doc__)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M", help="a causal model's name or folder")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with the same tokenizer")
    parser.add_argument("--betas", type=float, nargs="+", default=[0.0, 1.0, 0.5])
    parser.add_argument("--chunks", type=int, nargs="+", default=[1, 6, MOST_CHUNKS])
    parser.add_argument("--tokens", type=int, default=MOST_CHUNKS * ROWS)
    args = parser.parse_args(argv)
    student, teacher = (pretrained(name, args.tokens)[:2] for name in (args.student, args.teacher))
    for beta in args.betas:
        study(student, teacher, beta, args.chunks)


if __name__ == "__main__":
    main()
