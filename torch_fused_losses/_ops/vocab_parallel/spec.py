"""What the ops on either side of a sharded loss's collective take and return."""

from typing import NamedTuple

from torch import Tensor

from ..._runtime.spec import Strided
from ..common.loss import Loss
from ..common.spec import Forward, GradCoefficients, ShardStats
from ..linear.spec import Head, SavedLogits


class ShardStatsArgs(NamedTuple):
    logits: Strided
    entropy: bool
    argmax: bool
    loss: Loss  # a target out of range belongs to another shard


class LinearShardStatsArgs(NamedTuple):
    head: Head
    workspace_bytes: int
    saves_logits: bool
    entropy: bool
    argmax: bool
    loss: Loss


class LinearShardStats(NamedTuple):
    stats: ShardStats
    saved_logits: SavedLogits | None


class MergeArgs(NamedTuple):
    partials: Tensor  # a `Partial` table with a split for each shard
    target_logits: Tensor
    strays: bool  # as in `Request`
    entropy: bool
    argmax: bool
    loss: Loss


class Merged(NamedTuple):
    forward: Forward
    argmax: Tensor


class GradSavedLogitsArgs(NamedTuple):
    head: Head
    saved_logits: SavedLogits
    coefficients: GradCoefficients
    loss: Loss
