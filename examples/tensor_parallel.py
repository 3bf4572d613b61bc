"""Train a small tensor-parallel model with a sharded vocabulary, beside the same model in one piece.

Run it with: torchrun --standalone --nproc-per-node 2 -m examples.tensor_parallel
"""

import argparse
import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_fused_losses as tfl

VOCABULARY, WIDTH, BATCH, CONTEXT = 1009, 96, 8, 64  # a prime number of classes, so the shards are uneven
TOLERANCE = 1e-3


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.head = tfl.nn.LinearHead(WIDTH, VOCABULARY)

    def hidden(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        return self.norm(x + self.down(F.gelu(self.up(x))))

    def forward(self, tokens: Tensor, target: Tensor) -> Tensor:
        return self.head(self.hidden(tokens), target=target)

    def unfused(self, tokens: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.hidden(tokens)).flatten(0, 1), target.flatten())


def train(mesh: DeviceMesh, steps: int, compile: bool) -> float:
    """Returns the largest gap between the two loss curves."""
    torch.manual_seed(0)  # the ranks of a tensor-parallel group share each batch
    single = Model().to(mesh.device_type)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel(), "head": tfl.nn.VocabParallel()}
    parallel = parallelize_module(copy.deepcopy(single), mesh, plan)
    functions = torch.compile(parallel, fullgraph=True, disable=not compile), single.unfused
    optimizers = [torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False) for model in (parallel, single)]

    successor, gap = torch.randperm(VOCABULARY), 0.0
    for step in range(1, steps + 1):
        tokens = torch.randint(VOCABULARY, (BATCH, CONTEXT))
        target = successor[tokens].masked_fill(torch.rand(tokens.shape) < 0.1, -100)
        losses = []
        for function, optimizer in zip(functions, optimizers, strict=True):
            loss = function(tokens.to(mesh.device_type), target.to(mesh.device_type))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        gap = max(abs(losses[0] - losses[1]), gap)
        if mesh.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step:4}   on {mesh.size()} ranks {losses[0]:.5f}   in one piece {losses[1]:.5f}", flush=True)
    return gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--compile", action="store_true", help="compile the parallel model as one graph")
    args = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start it with: torchrun --standalone --nproc-per-node 2 -m examples.tensor_parallel")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    gap = train(init_device_mesh(device, (dist.get_world_size(),)), args.steps, args.compile)
    if dist.get_rank() == 0:
        print(f"Largest gap between the curves, on {device}: {gap:.1e}")
    dist.destroy_process_group()
    if not gap <= TOLERANCE:
        sys.exit(f"The curves are further apart than {TOLERANCE}.")


if __name__ == "__main__":
    main()
