"""`log_softmax` + `gather`."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._chains.findings import Obstacle, Outcome
from .._chains.operations import MOST_IDS
from .._ops.common.loss import NO_ID
from .._runtime.torch_internals import known_number
from ._chain import Chain, follow
from ._dynamo_internals import is_plain_tensor
from ._fusion import Context, fuse
from ._gains import Request
from ._nodes import arguments, value
from ._operands import Operands, aten, size_of
from ._steps import LogSoftmax

SIGNATURE = "input dim index sparse_grad"


def against_index(chain: Chain, index: Tensor) -> Obstacle | None:
    shape = value(chain.logits).shape
    covers_tokens = index.dim() == len(shape) and all(
        guard_or_false(index.shape[dim] == size) for dim, size in enumerate(shape) if dim != chain.dim
    )
    if not (is_plain_tensor(index) and covers_tokens):
        return Obstacle("its index leaves out some tokens", "Slice the logits to the index's tokens")
    if not 1 <= (known_number(index.shape[chain.dim]) or 0) <= MOST_IDS:
        reason = f"it does not take a known number of ids a token, from 1 to {MOST_IDS}"
        return Obstacle(reason, "Call `linear_token_stats` yourself, which takes more", False)
    return None


def gather(node: Node, context: Context) -> Outcome | None:
    given = arguments(node, SIGNATURE, sparse_grad=False)
    if (
        given is None
        or given["sparse_grad"]
        or type(given["dim"]) is not int
        or not (rank := value(given["input"]).dim())
    ):
        return None
    dim, index = given["dim"] % rank, value(given["index"])
    chain = follow(node, given["input"], dim, context.hazards, log_probs=True)
    if not chain.has(LogSoftmax):
        return None
    if obstacle := against_index(chain, index):
        return Outcome(obstacle=obstacle)

    def call(operands: Operands) -> Any:
        taken = operands.proxy(given["index"])
        taken = taken if dim == rank - 1 else taken.movedim(dim, -1)
        by_token = operands.by_token(taken, size_of(taken, rank - 1, index.shape[dim]))
        options = operands.options | {"ignore_index": NO_ID}  # `gather` ignores nothing, so -100 must stay an error
        if operands.weight is None:
            stats = torch.ops.fused_losses.token_stats(operands.rows, by_token, **options)
        else:
            stats = torch.ops.fused_losses.linear_token_stats(operands.rows, operands.weight, by_token, **options)
        log_prob = aten.reshape_as(stats[0], taken)
        return log_prob if dim == rank - 1 else aten.contiguous(torch.movedim(log_prob, -1, dim))

    return fuse(
        chain, context, "token_stats", Request(index, "none", several_ids=known_number(index.shape[dim]) > 1), call
    )
