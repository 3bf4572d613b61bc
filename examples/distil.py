"""Distil gpt2 into distilgpt2 over the whole vocabulary, with PyTorch's formula and with `tfl.linear_divergence`.

It prints both curves, the divergence on held-out text, and each run's time and peak memory. The text is Python's own
documentation, unless you give a file.
"""

import argparse
import multiprocessing
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import torch_fused_losses as tfl

from .fine_tune import peak_mib


class Run(NamedTuple):
    losses: list[float]
    held_out: tuple[float, float]  # before and after
    seconds: float
    peak_mib: float


def batches(args: argparse.Namespace) -> tuple[Tensor, ...]:
    """One for each step, and one more to hold out."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.student)
    text = " ".join(" ".join(topics.values()).split()) if args.text is None else args.text.read_text()
    ids = torch.tensor(tokenizer(text)["input_ids"])
    if len(ids) < (needed := (args.steps + 1) * args.batch * args.length):
        raise ValueError(f"the text has {len(ids)} tokens and this run needs {needed}: take fewer or smaller steps")
    rows = ids[: len(ids) // args.length * args.length].view(-1, args.length)
    return rows[torch.randperm(len(rows))].split(args.batch)[: args.steps + 1]


def train(args: argparse.Namespace, fused: bool) -> Run:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    held_out, *steps = batches(args)
    # Both stay in evaluation mode, so that no dropout separates the two curves.
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    student, teacher = (load(name, dtype=torch.float32).to(device) for name in (args.student, args.teacher))
    teacher.requires_grad_(False)

    @torch.autocast(device, torch.bfloat16, enabled=device == "cuda")
    def divergence(ids: Tensor) -> Tensor:
        hidden, teacher_hidden = (model.base_model(ids.to(device)).last_hidden_state for model in (student, teacher))
        weight, teacher_weight = (model.get_output_embeddings().weight for model in (student, teacher))
        if fused:
            workspace_bytes = args.workspace_mib * 2**20
            return tfl.linear_divergence(
                hidden, weight, teacher_hidden, teacher_weight, workspace_bytes=workspace_bytes
            )
        log_probs = F.linear(hidden, weight).float().log_softmax(-1)
        teacher_probs = F.linear(teacher_hidden, teacher_weight).float().softmax(-1)
        return F.kl_div(log_probs, teacher_probs, reduction="sum") / ids.numel()

    evaluate, optimizer = torch.no_grad()(divergence), torch.optim.AdamW(student.parameters(), args.learning_rate)
    before, losses, start = evaluate(held_out).item(), [], time.perf_counter()
    for ids in steps:
        loss = divergence(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    seconds = time.perf_counter() - start
    return Run(losses, (before, evaluate(held_out).item()), seconds, peak_mib())


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="python -m examples.distil", description=__doc__)
    parser.add_argument("--student", default="distilbert/distilgpt2", help="a causal model's name or folder")
    parser.add_argument("--teacher", default="openai-community/gpt2", help="one with the same vocabulary")
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--steps", type=int, default=20 if on_gpu else 6)
    parser.add_argument("--batch", type=int, default=8 if on_gpu else 4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=512 if on_gpu else 256, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--workspace-mib", type=int, default=1024 if on_gpu else 400)
    args = parser.parse_args()
    # Each run has a process of its own, so that its peak is its own.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        unfused, fused = pool.starmap(train, [(args, False), (args, True)], chunksize=1)
    print(f"{'step':>16} {'unfused':>9} {'fused':>9}")
    labels = [*range(1, args.steps + 1), "held out, before", "held out, after"]
    for row in zip(labels, [*unfused.losses, *unfused.held_out], [*fused.losses, *fused.held_out], strict=True):
        print("{:>16} {:9.4f} {:9.4f}".format(*row))
    print(f"{'seconds':>16} {unfused.seconds:9.1f} {fused.seconds:9.1f}")
    print(f"{'peak MiB':>16} {unfused.peak_mib:9.0f} {fused.peak_mib:9.0f}")


if __name__ == "__main__":
    main()
