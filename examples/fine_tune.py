"""Fine-tune a pretrained model through Transformers' `Trainer`, with and without `tfl.fuse(model)`.

It prints both loss curves, and each run's time and peak memory. The text is Python's own documentation.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

import torch_fused_losses as tfl


class Run(NamedTuple):
    losses: list[float]
    seconds: float
    peak_mib: float


def peak_mib() -> float:
    """Of the GPU, or else of the whole process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def train(args: argparse.Namespace, fused: bool) -> Run:
    transformers.logging.set_verbosity_error()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer("\n".join(topics.values()))["input_ids"])
    rows = ids[: len(ids) // args.length * args.length].view(-1, args.length)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    if fused:
        tfl.fuse(model, workspace_bytes=args.workspace_mib * 2**20)  # the one line

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch,
            learning_rate=args.learning_rate,
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data: Any = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, settings, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
    return Run([entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds, peak_mib())


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="python -m examples.fine_tune", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a causal model's name or folder")
    parser.add_argument("--steps", type=int, default=30 if on_gpu else 4)
    parser.add_argument("--batch", type=int, default=16 if on_gpu else 4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=1024 if on_gpu else 256, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--workspace-mib", type=int, default=1024 if on_gpu else 160)
    args = parser.parse_args()
    # Each run has a process of its own, so that its peak is its own.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        unfused, fused = pool.starmap(train, [(args, False), (args, True)], chunksize=1)
    print(f"{'step':>8} {'unfused':>9} {'fused':>9}")
    for step, losses in enumerate(zip(unfused.losses, fused.losses, strict=True), 1):
        print("{:8} {:9.4f} {:9.4f}".format(step, *losses))
    print(f"{'seconds':>8} {unfused.seconds:9.1f} {fused.seconds:9.1f}")
    print(f"{'peak MiB':>8} {unfused.peak_mib:9.0f} {fused.peak_mib:9.0f}")


if __name__ == "__main__":
    main()
