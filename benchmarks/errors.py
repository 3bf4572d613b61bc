"""The errors of the fused head against float64, beside eager's, for 1 to 200 chunks of tokens.

On a GPU it runs the kernels on synthetic rows. With `--model` it takes a pretrained head and its own hidden states,
and repeats the kernels' arithmetic in PyTorch, so that it needs no GPU.
"""

import argparse
from collections.abc import Iterator
from contextlib import nullcontext
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fused_losses as tfl
from torch_fused_losses._ops.linear.spec import FEW_CHUNKS, FREQUENT_CLASSES, MOST_CHUNKS

from .measure import relative_error

CHUNKS = (1, 2, 3, 4, 8, 16, 32, MOST_CHUNKS, 100, 200)
TOKENS = 200 * 128
Operands = tuple[Tensor, Tensor, Tensor]  # the hidden states, the weight and the targets


def trained_like(tokens: int, width: int, classes: int, device: str, shared_mean: float = 0) -> Operands:
    """Classes whose frequencies fall as a power of their rank, and targets that are drawn from the model itself."""
    hidden, weight = (
        torch.randn(tokens, width, device=device),
        torch.randn(classes, width, device=device) * 2 / width**0.5,
    )
    hidden[:, 0], weight[:, 0] = 8, -1.5 / 8 * torch.arange(1, classes + 1, device=device).log()
    if shared_mean:  # along features that the weight hardly reads, as in a trained model
        hidden[:, 1:9] += shared_mean
        weight[:, 1:9] /= shared_mean
    hidden, weight = hidden.bfloat16(), weight.bfloat16()
    draws = [F.linear(rows.float(), weight.float()).softmax(1).multinomial(1)[:, 0] for rows in hidden.split(1024)]
    return hidden, weight, torch.cat(draws)


def synthetic(width: int, classes: int) -> Iterator[tuple[str, Operands]]:
    with torch.device("cuda"):
        hidden, weight = torch.randn(TOKENS, width), torch.randn(classes, width) * 2 / width**0.5
        yield "random", (hidden.bfloat16(), weight.bfloat16(), torch.randint(classes, (TOKENS,)))
    yield "peaked", trained_like(TOKENS, width, classes, "cuda")
    yield "peaked, with a shared mean", trained_like(TOKENS, width, classes, "cuda", shared_mean=50)


@torch.no_grad()
def pretrained(name: str, tokens: int) -> Operands:
    """On Python's own documentation."""
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()))["input_ids"])
    rows = ids[: tokens // 256 * 257].view(-1, 257)
    hidden = torch.cat([model.base_model(batch[:, :-1]).last_hidden_state.flatten(0, 1) for batch in rows.split(4)])
    return hidden.bfloat16(), model.get_output_embeddings().weight.bfloat16(), rows[:, 1:].flatten()


def rounded(tensor: Tensor) -> Tensor:
    return tensor.bfloat16().to(tensor.dtype)


def formula(operands: Operands, dtype: torch.dtype, rounds: bool) -> list[Tensor]:
    """The mean loss and both gradients. With `rounds`, the logits and their gradient are 16-bit, as eager's are."""
    (hidden, weight, target), narrowed = operands, rounded if rounds else torch.clone
    weight = weight.to(dtype)
    total, grad_input, grad_weight = weight.new_zeros(()), [], torch.zeros_like(weight)
    for rows, ids in zip(hidden.to(dtype).split(512), target.split(512), strict=True):
        log_probs = narrowed(rows @ weight.T).log_softmax(1)
        total += F.nll_loss(log_probs, ids, reduction="sum")
        gradient = narrowed(
            log_probs.exp_().scatter_add_(1, ids[:, None], rows.new_full((len(ids), 1), -1)) / len(target)
        )
        grad_input.append(gradient @ weight)
        grad_weight.addmm_(gradient.T, rows)
    return [total / len(target), narrowed(torch.cat(grad_input)), narrowed(grad_weight)]


def kernels(operands: Operands, chunks: int) -> list[Tensor]:
    """In just so many chunks, which the op would cut shorter. Past the most, it chooses its schedule itself."""
    from torch_fused_losses._ops.linear.kernels import forward_gradients
    from torch_fused_losses._ops.linear.kernels.memory_plans import ChunkPlan

    hidden, weight = (each.detach().requires_grad_() for each in operands[:2])
    tokens = -(-len(hidden) // (128 * chunks)) * 128
    plan = ChunkPlan(tokens, tokens, "exact" if chunks == 1 else "narrow" if chunks <= FEW_CHUNKS else "targets apart")
    with (
        mock.patch.object(forward_gradients, "chunk_plan", return_value=plan)
        if chunks <= MOST_CHUNKS
        else nullcontext()
    ):
        loss = tfl.linear_cross_entropy(hidden, weight, operands[2], workspace_bytes=2 * len(weight) * tokens)
    return [loss.detach(), *torch.autograd.grad(loss, (hidden, weight))]


def emulated(operands: Operands, chunks: int) -> list[Tensor]:
    """Each rounding of the kernels. Past the most chunks they sum in float32."""
    hidden, weight, target = operands[0].float(), operands[1].float(), operands[2]
    is_narrow, is_apart = 1 < chunks <= MOST_CHUNKS, FEW_CHUNKS < chunks <= MOST_CHUNKS
    frequent = target.bincount(minlength=len(weight)).topk(min(FREQUENT_CLASSES, len(weight))).indices
    losses, grad_input, total, terms = [], [], torch.zeros_like(weight), torch.zeros_like(weight)
    recomputed = torch.zeros_like(weight[frequent])
    for chunk in zip(hidden.tensor_split(chunks), target.tensor_split(chunks), strict=True):
        part = torch.zeros_like(weight)
        for rows, ids in zip(*(each.split(512) for each in chunk), strict=True):
            logits, slots = rows @ weight.T, ids[:, None]
            exponentials = (logits - logits.gather(1, slots)).exp_().scatter_(1, slots, 0)
            others = exponentials.sum(1, keepdim=True)
            losses.append(others.log1p())
            rate = 1 / ((1 + others) * len(target))
            recomputed += rounded(exponentials.scatter(1, slots, -others)[:, frequent] * rate).T @ rows
            slot = rounded(-others)
            factor = torch.where(slot < -1e-30, -others * rate / slot, rate)
            block = rounded(exponentials).scatter_(1, slots, slot)
            grad_input.append(factor * (block @ weight))
            if is_apart:
                block.scatter_(1, slots, 0)
                terms.index_add_(0, ids, slot * factor * rows)
            part.addmm_(block.T, rounded(factor * rows))
        total = rounded(total + rounded(part)) if is_narrow else total + part
    total = (total + terms).index_copy(0, frequent, recomputed) if is_apart else total
    return [torch.cat(losses).mean(), rounded(torch.cat(grad_input)), rounded(total)]


def study(title: str, operands: Operands, counts: list[int]) -> None:
    exact, is_unnamed = formula(operands, torch.float64, False), operands[2].bincount(minlength=len(operands[1])) == 0

    def show(name: str, found: list[Tensor]) -> None:
        errors = [*map(relative_error, found, exact), relative_error(found[2][is_unnamed], exact[2][is_unnamed])]
        print(f"  {name:12}" + "".join(f"{error:13.1e}" for error in errors), flush=True)

    print(f"{title}\n  {'':12}{'loss':>13}{'grad_input':>13}{'grad_weight':>13}{'unnamed rows':>13}")
    show("eager", formula(operands, torch.float32, True))
    for chunks in counts:
        show(f"1/{chunks} held", (kernels if operands[0].is_cuda else emulated)(operands, chunks))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.errors", description=__doc__)
    parser.add_argument("--model", help="a causal model's name or folder")
    parser.add_argument("--chunks", type=int, nargs="+", default=list(CHUNKS))
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    if args.model:
        study(args.model, pretrained(args.model, 16384), args.chunks)
    elif not torch.cuda.is_available():
        parser.error("without a CUDA GPU, pass --model")
    else:
        for title, operands in synthetic(1024, 151936):
            study(title, operands, args.chunks)


if __name__ == "__main__":
    main()
