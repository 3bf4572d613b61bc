"""Time each op's first forward and backward, in a new process with an empty Triton cache."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torch_fused_losses as tfl

TOKENS, HIDDEN, CLASSES = 8192, 1024, 128256


def _two_tables() -> torch.nn.Module:
    tables = tfl.nn.EmbeddingBagCollection({"users": (CLASSES, 64), "items": (CLASSES, 128)}, device="cuda")
    return tables.fuse_optimizer("adam", lr=1e-3)


# Each takes hidden states, a weight, logits and ids.
CALLS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Any]] = {
    "cross_entropy": lambda x, w, z, ids: tfl.cross_entropy(z, ids),
    "linear_cross_entropy": lambda x, w, z, ids: tfl.linear_cross_entropy(x, w, ids),
    "linear_cross_entropy, float16": lambda x, w, z, ids: tfl.linear_cross_entropy(x.half(), w.half(), ids),
    "linear_cross_entropy, float32": lambda x, w, z, ids: tfl.linear_cross_entropy(x.float(), w.float(), ids),
    "linear_cross_entropy, 8 bits": lambda x, w, z, ids: tfl.linear_cross_entropy(x, w, ids, precision="fp8"),
    "linear_divergence": lambda x, w, z, ids: tfl.linear_divergence(x, w, x.detach().flip(0), w.detach()),
    "token_stats": lambda x, w, z, ids: tfl.token_stats(z, ids, entropy=True).entropy,
    "linear_token_stats": lambda x, w, z, ids: tfl.linear_token_stats(x, w, ids, entropy=True).entropy,
    "embedding_bag": lambda x, w, z, ids: tfl.embedding_bag(ids.view(-1, 32), w),
    "EmbeddingBagCollection": lambda x, w, z, ids: _two_tables()(ids, ids.new_full((2, TOKENS // 64), 32)),
    "softmax": lambda x, w, z, ids: tfl.softmax(z),
    "softmax_loss": lambda x, w, z, ids: tfl.softmax_loss(x[:, 0], z),
    "ranking_loss": lambda x, w, z, ids: tfl.ranking_loss(x[:, 0], z, margin=0.1),
    "logistic_loss": lambda x, w, z, ids: tfl.logistic_loss(x[:, 0], z),
    "sampled_softmax_loss": lambda x, w, z, ids: tfl.sampled_softmax_loss(x, x, w),
}


def first_call_seconds(name: str) -> float:
    shapes = (TOKENS, HIDDEN), (CLASSES, HIDDEN), (TOKENS, CLASSES if "linear" not in name else 1)
    x, w, z = (torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True) for shape in shapes)
    ids = torch.randint(CLASSES, (TOKENS,), device="cuda")
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        CALLS[name](x, w, z, ids).sum().backward()
        torch.cuda.synchronize()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cold", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="ops that are timed side by side, each in up to 8 GiB")
    jobs = parser.parse_args().jobs
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU, and PyTorch finds none.")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch_fused_losses"])
    with context.Pool(jobs, maxtasksperchild=1) as pool:
        for name, seconds in zip(CALLS, pool.imap(first_call_seconds, CALLS), strict=True):
            print(f"{name:32}{seconds:5.1f} s", flush=True)


if __name__ == "__main__":
    main()
