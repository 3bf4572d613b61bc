"""An optimizer's step in PyTorch, with the random numbers that the kernels draw."""

import torch
from torch import Tensor

from ..._runtime.torch_internals import assert_on_device
from .spec import MIXERS, STALE, Update

_WORD = 2**32 - 1


def count_step(updates: Tensor, seen: Tensor) -> None:
    """The replay of a CUDA graph runs no Python, so only the device can count."""
    assert_on_device(updates == seen, f"torch_fused_losses: {STALE}")
    updates.add_(1)


def _mix(bits: Tensor) -> Tensor:
    bits = bits & _WORD
    bits = (bits ^ bits >> 16) * MIXERS[0] & _WORD
    bits = (bits ^ bits >> 15) * MIXERS[1] & _WORD
    return bits ^ bits >> 15


def _round_at_random(exact: Tensor, dtype: torch.dtype, update: Update, keys: Tensor) -> Tensor:
    """To either neighbour, with the odds that make the mean exact."""
    by_row = _mix(_mix(_mix(update.number) ^ update.rule.seed) ^ keys)[:, None]
    uniform = (_mix(by_row + torch.arange(exact.shape[1], device=exact.device)) >> 8) * 2.0**-24
    nearest = exact.to(dtype)
    bits = nearest.view(torch.int16)
    other = torch.where(exact.abs() > nearest.abs(), bits + 1, bits - 1).view(dtype)
    return other.where(uniform * (other.float() - nearest).abs() < (exact - nearest).abs(), nearest)


def step_rows(table: Tensor, rows: Tensor, sums: Tensor, counted: Tensor, update: Update, first_key: int) -> None:
    """`sums` are the gradients of these `rows`. Only those that are `counted` change."""

    def store(tensor: Tensor, values: Tensor) -> Tensor:
        mask = counted if tensor.dim() == 1 else counted[:, None]
        tensor.index_copy_(0, rows, values.to(tensor.dtype).where(mask, tensor[rows]))
        return values

    lr, number, rule, state, averages = update
    if state is not None and averages is not None:
        squares = store(state, state[rows].to(sums.dtype).lerp(sums.square(), 1 - rule.beta2))
        sums = store(averages, averages[rows].to(sums.dtype).lerp(sums, 1 - rule.beta1))
        first, second = (1 - torch.pow(beta, number.double()) for beta in (rule.beta1, rule.beta2))
        sums = sums / (squares.sqrt() + rule.eps) * (second.sqrt() / first)
    elif state is not None:
        squares = store(state, state[rows] + (sums.square().mean(1) if rule.is_rowwise else sums.square()))
        sums /= squares.sqrt().view(len(rows), -1) + rule.eps
    old = table[rows].to(sums.dtype)
    new = old - (sums.add_(old, alpha=rule.decay) if rule.decay else sums).mul_(lr)
    store(
        table, _round_at_random(new, table.dtype, update, rows + first_key) if update.rounds_at_random(table) else new
    )
