"""`cross_entropy`, and `log_softmax` + `nll_loss`."""

from typing import Any

import torch
from torch.fx import Node

from .._chains.findings import Obstacle, Outcome
from .._chains.signatures import LOSS_DEFAULTS, LOSS_PARAMETERS
from .._runtime.torch_internals import known_number
from ._chain import Chain, follow
from ._dynamo_internals import is_plain_tensor
from ._fusion import Context, fuse, precision_of
from ._gains import Request
from ._nodes import arguments, value
from ._operands import Operands, aten
from ._steps import LogSoftmax

SIGNATURE = f"input {LOSS_PARAMETERS}"


def cross_entropy(node: Node, context: Context) -> Outcome | None:
    given = arguments(node, SIGNATURE, **LOSS_DEFAULTS)
    return None if given is None else _rewrite(_chain(node, given["input"], context, log_probs=False), given, context)


def nll_loss(node: Node, context: Context) -> Outcome | None:
    given = arguments(node, SIGNATURE, **LOSS_DEFAULTS)
    if given is None or not (chain := _chain(node, given["input"], context, log_probs=True)).has(LogSoftmax):
        return None
    return _rewrite(chain, given, context)


def _chain(node: Node, input: Node, context: Context, log_probs: bool) -> Chain:
    return follow(node, input, min(value(input).dim() - 1, 1), context.hazards, log_probs=log_probs)


def unsupported(given: dict[str, Any]) -> Obstacle | None:
    if given["size_average"] is not None or given["reduce"] is not None or given["reduction"] == "elementwise_mean":
        return Obstacle("it names its reduction in a deprecated way", "Pass `reduction` as 'mean', 'sum' or 'none'")
    if given["weight"] is not None and value(given["weight"]).requires_grad:
        return Obstacle("its class weights are learned", "Detach them, or learn a `sample_weight` of `cross_entropy`")
    if not all(given[name] is None or is_plain_tensor(value(given[name])) for name in ("target", "weight")):
        return Obstacle("its target or weight is a tensor subclass, or under `torch.func`", "Pass plain tensors")
    smoothing, ignore_index = (known_number(value(given[name])) for name in ("label_smoothing", "ignore_index"))
    if smoothing is None or ignore_index is None or not 0 <= smoothing <= 1:
        return Obstacle(
            "`label_smoothing` or `ignore_index` is not a valid constant", "Pass a Python number, and not a tensor"
        )
    return None


def _rewrite(chain: Chain, given: dict[str, Any], context: Context) -> Outcome | None:
    if obstacle := unsupported(given):
        return Outcome(obstacle=obstacle)
    has_probabilities, smoothing = value(given["target"]).is_floating_point(), float(value(given["label_smoothing"]))

    def call(operands: Operands) -> Any:
        options = dict(reduction=given["reduction"], ignore_index=int(value(given["ignore_index"])), **operands.options)
        options |= {"label_smoothing": smoothing} if smoothing else {}
        options |= {} if given["weight"] is None else {"weight": operands.proxy(given["weight"])}
        target = operands.proxy(given["target"])
        if has_probabilities:
            labels = operands.by_token(target.movedim(chain.dim, -1), target.size(chain.dim))
            if "vocab_size" in options:
                labels = aten.pad(labels, (0, int(value(chain.source).shape[chain.source_dim] - chain.classes)))
        else:
            labels = operands.by_token(target)
        if operands.weight is not None:
            if (precision := precision_of(chain, context)) != "exact":
                options["precision"] = precision
            loss = torch.ops.fused_losses.linear_cross_entropy(operands.rows, operands.weight, labels, **options)
        elif chain.source.op == "placeholder":  # Inductor could not write the gradient over an input either
            loss = torch.ops.fused_losses.cross_entropy(operands.rows, labels, dim=-1, **options)
        else:
            loss = torch.ops.fused_losses._cross_entropy_for_inductor(operands.rows, labels, **options)
        if given["reduction"] != "none":
            return loss
        if value(chain.logits).dim() == 1:
            return torch.reshape(loss, ())
        return aten.reshape_as(loss, target.select(chain.dim, 0) if has_probabilities else target)

    request = Request(value(given["target"]), given["reduction"], smoothing)
    return fuse(chain, context, "cross_entropy", request, call)
