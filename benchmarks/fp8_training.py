"""Train a small language model at each precision from the same seeds, and compare the held-out losses.

The text is the source code of Python and of PyTorch, so nothing is downloaded. The 8-bit path is forced, also where it
would gain no time. Without a GPU the model is tiny, and the kernels' arithmetic is emulated.
"""

import argparse
import math
import multiprocessing
import statistics
import time
from array import array
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from examples.train_language_model import LanguageModel, Size, python_sources, tokenize
from torch_fused_losses._ops.fp8.choice import PRECISIONS, forcing

SIZES = {
    "cuda": Size(vocabulary=49152, width=512, layers=4, batch=32, context=512, steps=1200, workspace_bytes=2**30),
    "cpu": Size(vocabulary=4096, width=64, layers=2, batch=16, context=64, steps=400, workspace_bytes=2**26),
}
HELD_OUT_SHARE, HELD_OUT_BATCHES = 20, 16


def pytorch_sources() -> str:
    files = sorted(Path(torch.__file__).parent.rglob("*.py"))
    return "\n".join(path.read_text(encoding="utf-8", errors="replace") for path in files)


def split(ids: array, size: Size, device: str) -> tuple[Tensor, Tensor]:
    """Sequences to train on, and held-out ones. Every twentieth run of sixteen is held out."""
    runs = torch.frombuffer(ids, dtype=torch.int32).to(device).long().unfold(0, size.context + 1, size.context + 1)
    is_held_out = torch.arange(len(runs), device=device) // 16 % HELD_OUT_SHARE == 0
    held_out = runs[is_held_out]
    return runs[~is_held_out], held_out[:: max(1, len(held_out) // (HELD_OUT_BATCHES * size.batch))]


def loss_of(model: LanguageModel, batch: Tensor, precision: str) -> Tensor:
    """Few CPUs are fast in bfloat16, so there only an 8-bit head starts from it, and all else is float32."""
    with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
        hidden = model.blocks(model.embedding(batch[:, :-1]) + model.positions)
    # `forcing` raises unless the 8-bit op runs.
    with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda or precision != "exact"), forcing():
        return model.head(hidden, target=batch[:, 1:], precision=precision, workspace_bytes=model.workspace_bytes)


def train(ids: array, size: Size, device: str, precision: str, seed: int) -> float:
    """The held-out loss, which is always exact. A seed sets the initial weights and the batches."""
    (training, held_out), begin = split(ids, size, device), time.perf_counter()
    torch.manual_seed(seed)
    model = LanguageModel(size, fused=True).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 / size.width, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 20 * (step + 1) / size.steps, 2 - 2 * step / size.steps)
    )
    epochs = math.ceil(size.steps * size.batch / len(training))
    order = torch.cat([torch.randperm(len(training)) for _ in range(epochs)]).to(device)
    for rows in order.split(size.batch)[: size.steps]:
        loss_of(model, training[rows], precision).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        sums = [loss_of(model, batch, "exact").item() * len(batch) for batch in held_out.split(size.batch)]
    loss = sum(sums) / len(held_out)
    print(f"  seed {seed}, {precision}: {loss:.4f} in {time.perf_counter() - begin:.0f} s", flush=True)
    return loss


def report(losses: dict[str, list[float]]) -> str:
    """Runs from one seed are paired. A mean difference counts if it passes three of its standard errors."""
    lines = [f"{'':14}{'held-out loss':>14}{'spread':>9}{'over exact':>12}{'its error':>11}"]
    for precision, values in losses.items():
        line = f"{precision:14}{statistics.mean(values):14.4f}{statistics.stdev(values):9.4f}"
        if precision != "exact":
            gaps = [ours - exact for ours, exact in zip(values, losses["exact"], strict=True)]
            gap, error = statistics.mean(gaps), statistics.stdev(gaps) / len(gaps) ** 0.5
            verdict = "worse" if gap > 3 * error else "better" if gap < -3 * error else "no measurable difference"
            line += f"{gap:+12.4f}{error:11.4f}  {verdict}"
        lines.append(line)
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = SIZES[device]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_training", description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file to train on instead")
    parser.add_argument("--steps", type=int, default=size.steps)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="how many processes train side by side")
    args = parser.parse_args(argv)
    if min(args.steps, args.jobs) < 1 or args.seeds < 2:
        parser.error("--steps and --jobs must be at least 1, and --seeds at least 2")
    try:
        text = python_sources() + pytorch_sources() if args.text is None else args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    ids, vocabulary = tokenize(text, size.vocabulary)
    if len(ids) < (least := 17 * (size.context + 1)):
        parser.error(f"{args.text} has {len(ids)} words, and the study needs {least}")
    size = size._replace(vocabulary=vocabulary, steps=args.steps)
    print(f"{len(ids):,} tokens, on {device}: {size}", flush=True)

    precisions, seeds = zip(*[(each, seed) for seed in range(args.seeds) for each in PRECISIONS], strict=True)
    run = partial(train, array("i", ids), size, device)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        found = list((pool.map if args.jobs > 1 else map)(run, precisions, seeds))
    losses = {precision: found[first :: len(PRECISIONS)] for first, precision in enumerate(PRECISIONS)}
    print(report(losses))
    return losses


if __name__ == "__main__":
    main()
