"""Cross entropy fused with the output layer."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.common.loss import checked_loss
from .._ops.common.objective import token_statistics
from .._ops.fp8.choice import checked_precision, stay_exact, takes_fp8
from .._ops.fp8.ops import linear_cross_entropy as fp8_op
from .._ops.fp8.spec import Fp8Args
from .._ops.linear.ops import linear_cross_entropy as linear_cross_entropy_op
from .._ops.linear.schedule import choose_schedule, trains
from .._ops.linear.spec import LinearArgs
from .._ops.vocab_parallel.function import Request, sharded
from ._dtensor import local_head
from ._head import WORKSPACE_BYTES, checked_head, checked_workspace, dequantized, take_tokens
from ._public_ops import op_options, options_schema, public_op, with_option_docs
from ._rows import check_target, finish, reshape_rows
from ._shards import Group, flat_loss, local_probabilities, take_shard
from ._token_stats import TokenStats, named, shaped_by_token


@with_option_docs
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    workspace_bytes: int = WORKSPACE_BYTES,
    precision: str = "exact",
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    sample_weight: Tensor | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    group: Group | None = None,
    vocab_start: int | None = None,
    options: None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target, dim=-1)` without holding the logits.

    Ignored tokens cost no matmul. `group` and `vocab_start` are as in `cross_entropy`.

    Args:
        input: Hidden states, `(..., D)`.
        linear_weight: `(V, D)`, as in `torch.nn.Linear`.
        target: Class ids `(...)`, or probabilities `(..., V)`.
        linear_bias: `(V,)`.
        workspace_bytes: How much memory a call may take besides its gradients. Less is slower.
        precision: "fp8_gradients" multiplies the gradients in 8 bits, and "fp8" the logits too. Both add a few percent
            of error to the gradients. Where they cannot gain, the call is exact, and one warning says why.
        options: Only None, so that a call of PyTorch's function with its defaults carries over.
    """
    if options is not None:
        raise TypeError(
            "options sets how PyTorch's own function chunks the logits: leave it out, and set workspace_bytes"
        )
    given: dict[str, Any] = dict(
        linear_bias=linear_bias,
        weight=weight,
        workspace_bytes=workspace_bytes,
        precision=precision,
        reduction=reduction,
        label_smoothing=label_smoothing,
        sample_weight=sample_weight,
        z_loss=z_loss,
        normalizer=normalizer,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        vocab_size=vocab_size,
        group=group,
        vocab_start=vocab_start,
    )
    input, linear_weight, target = local_head("target", input, dequantized(linear_weight), target, given)
    if torch.compiler.is_compiling():
        checked_precision(precision)  # the schema's own error would not list the choices
        return torch.ops.fused_losses.linear_cross_entropy(input, linear_weight, target, **op_options(given))
    return _loss_alone(input, linear_weight, target, **given)


def linear_cross_entropy_with_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    entropy: bool = False,
    argmax: bool = False,
    workspace_bytes: int = WORKSPACE_BYTES,
    precision: str = "exact",
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    sample_weight: Tensor | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    group: Group | None = None,
    vocab_start: int | None = None,
) -> tuple[Tensor, TokenStats]:
    """`linear_cross_entropy`, and detached statistics of each token for logging.

    Args:
        entropy: Also return the entropy of each token's prediction.
        argmax: Also return each token's most likely class; the lowest id wins a tie.
    """
    options: dict[str, Any] = dict(
        linear_bias=linear_bias,
        weight=weight,
        entropy=entropy,
        argmax=argmax,
        workspace_bytes=workspace_bytes,
        precision=precision,
        reduction=reduction,
        label_smoothing=label_smoothing,
        sample_weight=sample_weight,
        z_loss=z_loss,
        normalizer=normalizer,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        vocab_size=vocab_size,
        group=group,
        vocab_start=vocab_start,
    )
    input, linear_weight, target = local_head("target", input, dequantized(linear_weight), target, options)
    if torch.compiler.is_compiling():
        checked_precision(precision)  # the schema's own error would not list the choices
        op = torch.ops.fused_losses.linear_cross_entropy_with_stats
        outputs = op(input, linear_weight, target, **op_options(options))
    else:
        outputs = _loss_with_stats(input, linear_weight, target, **options)
    value, log_prob, *others = outputs
    return value, named([None if target.is_floating_point() else log_prob, *others], entropy, argmax)


class _Result(NamedTuple):
    loss: Tensor
    rows: Tensor
    argmax: Tensor  # flat
    row_shape: tuple[int, ...]


def _run(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    entropy: bool = False,
    argmax: bool = False,
    workspace_bytes: int = WORKSPACE_BYTES,
    precision: str = "exact",
    **options: Any,
) -> _Result:
    head = checked_head(input, linear_weight, linear_bias)
    check_target(target, input)
    width = linear_weight.shape[0]
    shard, columns = take_shard(options, width)
    row_shape, token_shards = take_tokens(options, input, shard)
    target = local_probabilities(target, -1, width, shard, (columns, options.get("vocab_size")))
    if target.shape != ((*row_shape, width) if target.is_floating_point() else row_shape):
        raise ValueError(
            f"target must be integer class ids of shape {row_shape} or floating-point probabilities of shape "
            f"{(*row_shape, width)}, got {target.dtype} of shape {tuple(target.shape)}"
        )
    workspace_bytes = checked_workspace(workspace_bytes)
    loss = checked_loss(head.input, row_shape, columns, target, options)
    if shard is None:
        if input.dim() != 2:
            loss = reshape_rows(loss, head.input.shape[:1])
        schedule = choose_schedule(head, loss, workspace_bytes)
        args = LinearArgs(
            head, workspace_bytes, schedule.in_forward, schedule.in_factors, schedule.most_saved, entropy, argmax, loss
        )
        if precision != "exact" and takes_fp8(checked_precision(precision), args, schedule):
            out = fp8_op(Fp8Args(args._replace(in_factors=False), fp8_logits=precision == "fp8"))
        else:
            out = linear_cross_entropy_op(args)
        value, rows, best = out.forward.value, out.forward.rows, out.argmax
    else:
        if checked_precision(precision) != "exact" and any(map(trains, head)):
            stay_exact(precision, "a sharded head has no 8-bit form")
        request = Request(
            shard, entropy=entropy, argmax=argmax, workspace_bytes=workspace_bytes, token_shards=token_shards
        )
        merged = sharded(request, head, flat_loss(loss, math.prod(row_shape), shard))
        value, rows, best = merged.value, merged.rows, merged.argmax
    return _Result(finish(value, loss, row_shape, options.get("normalizer")), rows, best, row_shape)


def _loss_alone(input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    return _run(input, linear_weight, target, **options).loss


def _loss_with_stats(input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> tuple[Tensor, ...]:
    value, rows, best, shape = _run(input, linear_weight, target, **options)
    wants_entropy = options.get("entropy", False)
    log_prob, lse, entropy = token_statistics(rows, None, wants_entropy)
    return (
        value,
        rows.new_empty(0) if target.is_floating_point() else log_prob.view(shape),
        *shaped_by_token(lse, entropy, best, shape, wants_entropy, options.get("argmax", False)),
    )


_HEAD_SCHEMA = "Tensor input, Tensor linear_weight, Tensor target, *, Tensor? linear_bias=None, Tensor? weight=None"
_LAST_SCHEMA = f"int workspace_bytes={WORKSPACE_BYTES}, {options_schema(for_head=True, with_precision=True)}"
public_op("linear_cross_entropy", f"({_HEAD_SCHEMA}, {_LAST_SCHEMA}) -> Tensor", _loss_alone)
public_op(
    "linear_cross_entropy_with_stats",
    f"({_HEAD_SCHEMA}, bool entropy=False, bool argmax=False, {_LAST_SCHEMA})"
    " -> (Tensor loss, Tensor log_prob, Tensor lse, Tensor entropy, Tensor argmax)",
    _loss_with_stats,
)
