"""What the ops of the divergence take and return. With `s` the student's probabilities and `t` the teacher's::

beta     a class's term of the loss                           its pull                 gradient of the student's z
0        t * log(t / s) + (s - t)                                                      s - t
1        s * log(s / t) + (t - s)                             log(s / t)               s * (pull - mean pull)
between  beta * t * log(t / m) + (1 - beta) * s * log(s / m)  (1 - beta) * log(s / m)  s * (pull - mean pull)

The brackets sum to zero. With them no term is negative, so the loss of a close student is no difference of large sums.
"""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from ..._runtime.spec import Strided
from ..common.dtypes import statistics_dtype
from ..common.loss import Loss
from ..common.spec import Wanted
from ..common.transform import LogitTransform
from ..linear.spec import Head, HeadGradients

MASKED = 0  # the mask stands in for a loss's target, with this as its `ignore_index`


class Norm(IntEnum):
    """The fields of the ``(len(Norm), N)`` table that turns logits into log-probs, as ``z - shift - log_sum``."""

    STUDENT_SHIFT = 0
    STUDENT_LOG_SUM = 1
    TEACHER_SHIFT = 2
    TEACHER_LOG_SUM = 3


class Sum(IntEnum):
    """The fields of the ``(len(Sum), N)`` table of sums over a row's classes. A masked row is all zeros."""

    LOSS = 0
    PULL = 1  # of s * pull
    MASS = 2  # of s, which rounded logits leave a little off one. The mean pull is PULL / MASS
    ENTROPY = 3


class Tables(NamedTuple):
    norms: Tensor
    sums: Tensor

    @staticmethod
    def empty(like: Tensor) -> "Tables":
        dtype, tokens = statistics_dtype(like), like.shape[0]
        return Tables(like.new_empty((len(Norm), tokens), dtype=dtype), like.new_empty((len(Sum), tokens), dtype=dtype))


class Teacher(NamedTuple):
    teacher_input: Strided
    teacher_weight: Strided
    teacher_bias: Tensor | None
    teacher_logit_scale: Tensor | None
    teacher_softcap: float | None


class Model(NamedTuple):
    """One side's logits, in the terms of the fused head."""

    head: Head
    loss: Loss


class Pair(NamedTuple):
    """The two models, and which divergence to take of them."""

    head: Head
    teacher_head: Teacher
    beta: float
    loss: Loss  # its target is the mask, and any sample weights are zero at masked tokens

    @property
    def student(self) -> Model:
        return Model(self.head, self.loss)

    @property
    def teacher(self) -> Model:
        input, weight, bias, logit_scale, softcap = self.teacher_head
        by_token = self.loss.transform.inverse_temperature
        transform = LogitTransform(logit_scale=logit_scale, inverse_temperature=by_token, softcap=softcap)
        return Model(Head(input, weight, bias), self.loss._replace(transform=transform))

    @property
    def is_jensen_shannon(self) -> bool:
        return 0 < self.beta < 1

    def flops(self, wanted: Wanted) -> int:
        return self.head.flops(wanted, with_logits=True) + self.teacher.head.flops(Wanted(), with_logits=True)


class DivergenceArgs(NamedTuple):
    pair: Pair
    divisor: Tensor | None
    workspace_bytes: int
    in_forward: Wanted  # the gradients that forward computes
    entropy: bool


class DivergenceResults(NamedTuple):
    value: Tensor
    tables: Tables
    gradients: HeadGradients  # for an upstream gradient of one


class NormArgs(NamedTuple):
    pair: Pair
    workspace_bytes: int


class ShardArgs(NamedTuple):
    pair: Pair
    workspace_bytes: int
    norms: Tensor | None  # of the whole vocabulary. Without them, each model is normalised over the shard


class BackwardArgs(NamedTuple):
    pair: Pair
    workspace_bytes: int
    wanted: Wanted
    tables: Tables
    factors: Tensor  # (N,): the gradient of each token's divergence
