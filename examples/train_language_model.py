"""Train a small language model twice, with PyTorch's loss and with the fused one, and compare the runs."""

import argparse
import gc
import multiprocessing
import re
import resource
import statistics
import sys
import sysconfig
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_fused_losses as tfl


class Size(NamedTuple):
    vocabulary: int
    width: int
    layers: int
    batch: int
    context: int
    steps: int
    workspace_bytes: int


SIZES = {
    "cuda": Size(vocabulary=49152, width=512, layers=4, batch=64, context=512, steps=300, workspace_bytes=2**30),
    "cpu": Size(vocabulary=8192, width=96, layers=2, batch=32, context=64, steps=120, workspace_bytes=2**26),
}


class Run(NamedTuple):
    losses: list[float]
    step_ms: float
    peak_mib: float


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attention_in(x).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, size: Size, fused: bool) -> None:
        super().__init__()
        self.fused, self.workspace_bytes = fused, size.workspace_bytes
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Parameter(0.1 * torch.randn(size.context, size.width))
        self.blocks = nn.Sequential(*[Block(size.width) for _ in range(size.layers)], nn.LayerNorm(size.width))
        self.head = tfl.nn.LinearHead(size.width, size.vocabulary, bias=False)

    def forward(self, tokens: Tensor, target: Tensor) -> Tensor:
        hidden = self.blocks(self.embedding(tokens) + self.positions)
        if self.fused:
            return self.head(hidden, target=target, workspace_bytes=self.workspace_bytes)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), target.flatten())


def python_sources() -> str:
    library = Path(sysconfig.get_path("stdlib"))
    files = (path for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]) if path.parent.name != "test")
    return "\n".join(path.read_text(encoding="utf-8", errors="replace") for path in files)


def tokenize(text: str, most_words: int) -> tuple[list[int], int]:
    """Words and punctuation as ids, and the vocabulary's size. Id 0 stands for all the rarer words."""
    words = re.findall(r"\w+|\S|\n", text)
    ids = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(most_words - 1), 1)}
    return [ids.get(word, 0) for word in words], len(ids) + 1


def peak_mib(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def train(ids: list[int], size: Size, device: str, fused: bool) -> Run:
    on_gpu = device == "cuda"
    torch.manual_seed(0)
    model = LanguageModel(size, fused).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 / size.width, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    forward = torch.compile(model, mode="reduce-overhead", fullgraph=True, disable=not on_gpu)
    windows = torch.tensor(ids, device=device).unfold(0, size.context + 1, 1)
    losses, seconds = [], []
    for step, starts in enumerate(torch.randint(len(windows), (size.steps, size.batch)).to(device), 1):
        begin, batch = time.perf_counter(), windows[starts]
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = forward(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
        loss.backward()
        optimizer.step()
        warm_up.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - begin)
        if step % max(1, size.steps // 4) == 0:
            print(f"  step {step}/{size.steps}: loss {losses[-1]:.3f}", flush=True)
    return Run(losses, 1000 * statistics.median(seconds), peak_mib(device))


def train_apart(ids: list[int], size: Size, device: str, fused: bool) -> Run:
    """Train so that the peak memory is this run's alone."""
    if device == "cpu":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(train, ids, size, device, fused).result()
    print("  compiling, which takes about a minute the first time", flush=True)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return train(ids, size, device, fused)


def report(stock: Run, fused: Run, device: str) -> None:
    print(f"\n{'':24}{'PyTorch':>10}{'fused':>10}")
    last = len(stock.losses) - 1
    for step in sorted({last * tenth // 10 for tenth in range(11)}):
        print(f"{f'loss at step {step + 1}':24}{stock.losses[step]:10.4f}{fused.losses[step]:10.4f}")
    print(f"{'ms per step':24}{stock.step_ms:10.1f}{fused.step_ms:10.1f}")
    memory = "peak MiB on the GPU" if device == "cuda" else "peak MiB of the process"
    print(f"{memory:24}{stock.peak_mib:10.0f}{fused.peak_mib:10.0f}")
    gaps = [abs(a - b) for a, b in zip(stock.losses, fused.losses, strict=True)]
    print(f"The curves differ by {statistics.mean(gaps):.1e} on average and {max(gaps):.1e} at most.")


def main(argv: list[str] | None = None) -> tuple[Run, Run]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = SIZES[device]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file; by default, Python's own sources")
    parser.add_argument("--steps", type=int, default=size.steps)
    parser.add_argument("--vocabulary", type=int, default=size.vocabulary, help="the most words to tell apart")
    args = parser.parse_args(argv)
    if args.steps < 1 or args.vocabulary < 2:
        parser.error("--steps must be at least 1 and --vocabulary at least 2")
    try:
        text = python_sources() if args.text is None else args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    ids, vocabulary = tokenize(text, args.vocabulary)
    if len(ids) <= size.context:
        parser.error(f"{args.text} has {len(ids)} words, and training needs more than {size.context}")
    size = size._replace(vocabulary=vocabulary, steps=args.steps)
    print(
        f"{len(ids):,} tokens, a vocabulary of {vocabulary:,}, {size.batch * size.context:,} tokens a step, on {device}"
    )

    runs = []
    for name, fused in (("PyTorch's loss", False), ("The fused loss", True)):
        print(name, flush=True)
        runs.append(train_apart(ids, size, device, fused))
    report(runs[0], runs[1], device)
    return runs[0], runs[1]


if __name__ == "__main__":
    main()
