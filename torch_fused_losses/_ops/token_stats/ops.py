"""`_token_stats`: the passes of an unreduced loss on logits, with three differentiable outputs.

It takes the fields of a `Gathered`, which are `None` for one id a token. It returns the log-probs, the log-sum-exp, the
entropy, a 0-d one, the `Row` table and the argmax.
"""

import math
from types import ModuleType
from typing import Any

from torch import Tensor

from ..._runtime.op import op
from ..common.autograd import Saved, argmax_buffer, or_empty, save
from ..common.objective import token_statistics
from ..common.options import LOSS_SCHEMA, Loss
from ..common.spec import Forward
from ..cross_entropy import ops as cross_entropy
from .backward_ops import GATHERED_SCHEMA, coefficients_of
from .spec import GradStats

REQUEST_SCHEMA = f"{GATHERED_SCHEMA}, bool entropy, bool argmax, {LOSS_SCHEMA}"
OUTPUTS = "Tensor, Tensor, Tensor, Tensor, Tensor, Tensor"


def constant_outputs(output: tuple[Tensor, ...], entropy: bool) -> tuple[Tensor, ...]:
    """For `save`. The empty tensor that stands for no entropy has no gradient either."""
    return output[3:] if entropy else (*output[3:], output[2])


def request_gradients(saved: Saved, scale: Tensor | None, scale_part: Tensor | None) -> tuple[Tensor | None, ...]:
    if scale is not None and scale_part is not None:
        scale = scale + scale_part
    return *[None] * 5, *saved.loss_gradients(saved.divisor, None, scale)


@op(
    "_token_stats",
    f"(Tensor logits, {REQUEST_SCHEMA}) -> ({OUTPUTS})",
    "cross_entropy",
    strided=["logits"],
    inline=True,
)
def token_stats(
    passes: ModuleType,
    logits: Tensor,
    ids: Tensor | None,
    raw: Tensor | None,
    gaps: Tensor | None,
    entropy: bool,
    argmax: bool,
    *options: Any,
) -> tuple[Tensor, ...]:
    loss, best = Loss(*options), argmax_buffer(logits, math.prod(logits.shape[:-1]), argmax)
    _, one, rows = passes.forward(logits, loss, entropy, best)
    return *token_statistics(rows, gaps, entropy), one, rows, *or_empty(logits, best)


@token_stats.register_fake
def _(
    logits: Tensor, ids: Tensor | None, raw: Tensor | None, gaps: Tensor | None, entropy: bool, argmax: bool, *_: Any
) -> tuple[Tensor, ...]:
    tokens = math.prod(logits.shape[:-1])
    (_losses, one, rows), best = Forward.empty(logits, tokens, "none"), argmax_buffer(logits, tokens, argmax)
    return *token_statistics(rows, gaps, entropy), one, rows, *or_empty(logits, best)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    save(ctx, Loss(*inputs[6:]), constant_outputs(output, inputs[4]), *inputs[1:4], inputs[0])


def _differentiate(ctx: Any, *of_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_output = GradStats(*of_outputs[:3])
    if all(gradient is None for gradient in grad_output):
        return (None,) * len(ctx.needs_input_grad)
    saved = Saved(ctx)
    coefficients, scale_part = coefficients_of(saved, grad_output)
    gradient, _, scale = cross_entropy.backward(saved.tensors[3], False, saved.of_scale, *coefficients, *saved.loss)
    return gradient if ctx.needs_input_grad[0] else None, *request_gradients(saved, scale, scale_part)


token_stats.register_autograd(_differentiate, _setup)
