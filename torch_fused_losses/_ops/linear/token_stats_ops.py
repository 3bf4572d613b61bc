"""`_linear_token_stats`: `_token_stats` fused with the output layer, for an (N, D) input."""

from types import ModuleType
from typing import Any

from torch import Tensor

from ..._runtime.op import op
from ..common.autograd import Saved, classes_of, save
from ..common.objective import token_statistics
from ..common.options import LOSS_SCHEMA, Loss
from ..token_stats.backward_ops import coefficients_of
from ..token_stats.gather_ops import _empty_logits
from ..token_stats.ops import OUTPUTS, REQUEST_SCHEMA, constant_outputs, request_gradients
from ..token_stats.spec import GradStats
from . import ops as linear_cross_entropy
from .ops import HEAD_SCHEMA, HEAD_STRIDED
from .schedule import WeightForm, rescale
from .spec import Head


@op(
    "_gathered_logits",
    f"({HEAD_SCHEMA}, {LOSS_SCHEMA}) -> Tensor",
    "linear",
    strided=HEAD_STRIDED,
    inline=True,
    sizes=classes_of,
)
def gathered_logits(
    passes: ModuleType, input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, *options: Any
) -> Tensor:
    """The raw logits of the loss's (N, K) int64 target. Those of masked ids and bad ones mean nothing."""
    head, loss = Head(input, weight, bias), Loss(*options)
    out = _empty_logits(input, loss)
    passes.gathered_logits(head, loss, workspace_bytes, out)
    return out


def _outputs(
    passes: ModuleType | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    workspace_bytes: int,
    early: bool,
    ids: Tensor | None,
    raw: Tensor | None,
    gaps: Tensor | None,
    entropy: bool,
    argmax: bool,
    *options: Any,
) -> tuple[Tensor, ...]:
    head, loss = Head(input, weight, bias), Loss(*options)
    _, one, rows, best, of_input, *_ = linear_cross_entropy.forward_pass(
        passes, head, loss, workspace_bytes, [early, False, False], WeightForm.NARROW, entropy, argmax
    )
    return *token_statistics(rows, gaps, entropy), one, rows, best, of_input


@op(
    "_linear_token_stats",
    f"({HEAD_SCHEMA}, bool early, {REQUEST_SCHEMA}) -> ({OUTPUTS}, Tensor)",
    "linear",
    strided=HEAD_STRIDED,
)
def linear_token_stats(passes: ModuleType, *arguments: Any) -> tuple[Tensor, ...]:
    """With `early`, the last output is the input's gradient of each token's negated log-prob."""
    return _outputs(passes, *arguments)


@linear_token_stats.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return _outputs(None, *arguments)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.workspace_bytes, early = inputs[3:5]
    constants = constant_outputs(output, inputs[8])
    save(ctx, Loss(*inputs[10:]), constants, *inputs[5:8], *inputs[:3], output[-1] if early else None)


def _differentiate(ctx: Any, *of_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_output = GradStats(*of_outputs[:3])
    if all(gradient is None for gradient in grad_output):
        return (None,) * len(ctx.needs_input_grad)
    saved = Saved(ctx)
    (*head, early), wanted = saved.tensors[3:], [*ctx.needs_input_grad[:3], False, saved.of_scale]
    coefficients, scale_part = coefficients_of(saved, grad_output)
    if early is not None and grad_output.lse is None and grad_output.entropy is None and not any(wanted[1:]):
        gradients = [rescale(early, coefficients.grad_output, coefficients.divisor, early.dtype), *[None] * 4]
    else:
        gradients = linear_cross_entropy.backward(
            *head, ctx.workspace_bytes, wanted, None, None, *coefficients, *saved.loss
        )
    *of_head, _, scale = (gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))
    return *of_head, None, None, *request_gradients(saved, scale, scale_part)


linear_token_stats.register_autograd(_differentiate, _setup)


@gathered_logits.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int, *options: Any) -> Tensor:
    return _empty_logits(input, Loss(*options))


gathered_logits.register_constant()
