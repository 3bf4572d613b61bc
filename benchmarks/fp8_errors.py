"""The errors of each precision on a pretrained head and its own hidden states, beside eager's in bfloat16.

Without a GPU, the kernels' arithmetic is emulated, which takes some minutes.
"""

import argparse

import torch
from torch import Tensor

import torch_fused_losses as tfl
from torch_fused_losses._ops.fp8.choice import PRECISIONS, forcing

from .errors import Operands, formula, pretrained
from .measure import relative_error


def in_8_bits(operands: Operands, precision: str) -> list[Tensor]:
    hidden, weight = (each.detach().requires_grad_() for each in operands[:2])
    with forcing():
        loss = tfl.linear_cross_entropy(hidden, weight, operands[2], precision=precision, workspace_bytes=2**28)
    return [loss.detach(), *torch.autograd.grad(loss, (hidden, weight))]


def errors(found: list[Tensor], exact: list[Tensor], target: Tensor) -> list[float]:
    """The loss's change and the gradients' errors. Then the median and the 99th percentile of the unnamed rows'."""
    is_unnamed = torch.ones(len(exact[2]), dtype=torch.bool, device=target.device)
    is_unnamed[target[target >= 0]] = False
    by_row = ((found[2] - exact[2]).norm(dim=1) / exact[2].norm(dim=1).clamp(min=1e-30))[is_unnamed]
    quantiles = by_row.quantile(by_row.new_tensor([0.5, 0.99])).tolist()
    return [(found[0] - exact[0]).item(), *map(relative_error, found[1:], exact[1:]), *quantiles]


def study(title: str, operands: Operands) -> None:
    exact = formula(operands, torch.float32, False)
    print(f"{title}\n  {'':14}{'loss':>9}{'grad_input':>13}{'grad_weight':>13}{'median row':>13}{'99% of rows':>13}")
    for name in ("eager", *PRECISIONS[1:]):
        found = formula(operands, torch.float32, True) if name == "eager" else in_8_bits(operands, name)
        change, *others = errors(found, exact, operands[2])
        print(f"  {name:14}{change:+9.4f}" + "".join(f"{each:13.1%}" for each in others), flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_errors", description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
    for name in parser.parse_args(argv).models:
        hidden, weight, target = (
            each.detach().to("cuda" if torch.cuda.is_available() else "cpu") for each in pretrained(name, 16384)
        )
        study(name, (hidden, weight, target))


if __name__ == "__main__":
    main()
