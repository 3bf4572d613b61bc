"""Three matmuls instead of four for TRL's `SFTTrainer`, whose loss is the sum of per-token log-probs.

Forward computes the gradients of that sum. Backward checks that the log-probs were indeed only summed, and starts
again from the hidden states if they were not, so the result never rests on what the trainer does with them.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops.linear.schedule import trains
from .._ops.linear.spec import Head
from .._runtime.runner import runs_kernels
from ..functional import TokenStats, linear_cross_entropy_with_stats, linear_token_stats

_is_announced = ContextVar("is_announced", default=False)


def announcing_sums(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the trainer's method. Its other loss, "dft", weights each token."""

    @functools.wraps(compute_loss)
    def announcing(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        token = _is_announced.set(getattr(trainer.args, "loss_type", None) == "nll")
        try:
            return compute_loss(trainer, *args, **kwargs)
        finally:
            _is_announced.reset(token)

    return announcing


def expects_sum(head: Head) -> bool:
    """Whether `summed_stats` is likely to save a matmul.

    A frozen head takes none more for each token than for their sum. Off a GPU, TRL passes the ignored tokens too and
    masks their results, so that its sum is a weighted one.
    """
    if torch.compiler.is_compiling():  # backward's check cannot be traced
        return False
    return _is_announced.get() and (trains(head.linear_weight) or trains(head.linear_bias)) and runs_kernels(head.input)


def summed_stats(head: Head, targets: Tensor, *, entropy: bool, argmax: bool, **options: Any) -> TokenStats:
    """`linear_token_stats`, for a head that needs no more casts. Its `lse` has no gradient."""
    input, weight, bias = head
    loss, stats = linear_cross_entropy_with_stats(
        input, weight, targets, linear_bias=bias, reduction="sum", entropy=entropy, argmax=argmax, **options
    )
    log_prob, token_entropy = _ThroughSum.apply(loss, input, weight, bias, targets, stats, options)
    return stats._replace(log_prob=log_prob, entropy=token_entropy)


class _ThroughSum(torch.autograd.Function):
    """Gives the detached `stats` gradients: through the summed `loss` if all tokens get the same, else directly."""

    @staticmethod
    def forward(
        ctx: Any,
        loss: Tensor,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        stats: TokenStats,
        options: dict[str, Any],
    ) -> tuple[Tensor, Tensor | None]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight, bias, targets)
        ctx.options = options
        return stats.log_prob.clone(), None if stats.entropy is None else stats.entropy.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_prob: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_log_prob is None and grad_entropy is None:
            return (None,) * 7
        # The host waits here, as the trainer has just done to log its metrics.
        if grad_log_prob is not None and grad_entropy is None and (grad_log_prob == grad_log_prob[:1]).all():
            return -grad_log_prob[:1].sum(), *(None,) * 6
        *operands, targets = ctx.saved_tensors
        needs = ctx.needs_input_grad[1:4]
        input, weight, bias = leaves = [
            each.detach().requires_grad_() if need else each for each, need in zip(operands, needs, strict=True)
        ]
        with torch.enable_grad(), torch.autocast(input.device.type, enabled=False):
            stats = linear_token_stats(
                input, weight, targets, linear_bias=bias, entropy=grad_entropy is not None, **ctx.options
            )
        pairs = [
            pair for pair in ((stats.log_prob, grad_log_prob), (stats.entropy, grad_entropy)) if pair[1] is not None
        ]
        outputs, grad_outputs = zip(*pairs, strict=True)
        wanted = [leaf for leaf, need in zip(leaves, needs, strict=True) if need]
        gradients = iter(torch.autograd.grad(outputs, wanted, grad_outputs))
        return None, *[next(gradients) if need else None for need in needs], None, None, None
