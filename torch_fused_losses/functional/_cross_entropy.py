"""Cross entropy on logits."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ops.common.loss import checked_loss
from .._ops.cross_entropy.ops import cross_entropy as cross_entropy_op
from .._ops.cross_entropy.spec import Backward, CrossEntropyArgs
from .._ops.vocab_parallel.function import Request, sharded
from .._runtime.checks import check_tensor
from .._runtime.gate import overlaps_itself
from ._dtensor import local_logits
from ._public_ops import op_options, options_schema, public_op, with_option_docs
from ._rows import check_target, class_dimension, finish, kernel_row_shape, reshape_rows
from ._shards import Group, flat_loss, local_probabilities, take_shard


@with_option_docs
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    dim: int = 1,
    overwrite_input: bool = False,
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
) -> Tensor:
    """`torch.nn.functional.cross_entropy` in two passes over the logits, with a float32 result.

    Args:
        input: Logits, with the classes along `dim` (dimension 0 of a vector).
        target: Class ids, shaped like `input` without `dim`, or probabilities shaped like `input`.
        dim: The class dimension. Pass -1 for `(batch, time, vocabulary)`.
        overwrite_input: Let backward write the gradient over `input`, which nothing may read afterwards.
        group: The process group or 1-D mesh over which the classes are sharded. A `DTensor` needs none.
        vocab_start: The id of this rank's first class, if the shards are not equal. Needs `vocab_size`.
    """
    options: dict[str, Any] = dict(
        weight=weight,
        dim=dim,
        overwrite_input=overwrite_input,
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
    input, target = local_logits(("input", "target"), input, target, options)
    if torch.compiler.is_compiling():
        return torch.ops.fused_losses.cross_entropy(input, target, **op_options(options))
    return _cross_entropy(input, target, **options)


def _check_target_shape(input: Tensor, target: Tensor, dim: int, row_shape: tuple[int, ...]) -> None:
    if target.shape == (input.shape if target.is_floating_point() else row_shape):
        return
    got = f"got {tuple(target.shape)}"
    if target.is_floating_point():
        raise ValueError(
            f"a floating-point target holds probabilities and must have input's shape {tuple(input.shape)}, {got}; "
            "for class ids pass target.long()"
        )
    hint = "; pass dim=-1 if the classes come last" if target.shape == input.shape[:-1] else ""
    raise ValueError(
        f"target must have shape {row_shape} for input {tuple(input.shape)} with classes in dim {dim}, {got}{hint}"
    )


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    dim: int = 1,
    overwrite_input: bool = False,
    backward: Backward = "allocate",
    **options: Any,
) -> Tensor:
    check_tensor("input", input)
    check_target(target, input)
    dim = class_dimension("input", input, dim)
    row_shape = (*input.shape[:dim], *input.shape[dim + 1 :])
    shard, columns = take_shard(options, input.shape[dim])
    target = local_probabilities(target, dim, input.shape[dim], shard, (columns, options.get("vocab_size")))
    _check_target_shape(input, target, dim, row_shape)
    if overwrite_input:
        if overlaps_itself(input):
            raise ValueError("overwrite_input needs an input whose elements do not share memory; this one is expanded")
        backward = "overwrite"
    if dim != input.dim() - 1:
        input = input.movedim(dim, -1)
        target = target.movedim(dim, -1) if target.is_floating_point() else target
    loss = checked_loss(input, row_shape, columns, target, options | {"weight": weight})
    if input.dim() != 2:
        shape = kernel_row_shape(input)
        input, loss = input.reshape(*shape, input.shape[-1]), reshape_rows(loss, shape)
    if shard is None:
        value = cross_entropy_op(CrossEntropyArgs(input, backward, loss)).value
    else:
        value = sharded(Request(shard, backward=backward), input, flat_loss(loss, math.prod(row_shape), shard)).value
    return finish(value, loss, row_shape, options.get("normalizer"))


public_op(
    "cross_entropy",
    "(Tensor input, Tensor target, Tensor? weight=None, *, int dim=1, bool overwrite_input=False, "
    f"{options_schema()}) -> Tensor",
    _cross_entropy,
)
# What the compiler backends call.
public_op(
    "_cross_entropy_for_inductor",
    f"(Tensor input, Tensor target, Tensor? weight=None, *, {options_schema()}) -> Tensor",
    partial(_cross_entropy, dim=-1, backward="pointwise"),
)
