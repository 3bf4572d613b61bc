"""What the ops on logits in memory take and return. Logits have two or three dimensions, with the classes last."""

from typing import Literal, NamedTuple

from torch import Tensor

from ..._runtime.spec import Strided, StridedMutated
from ..common.loss import Loss
from ..common.spec import GradCoefficients, OptionGradients, Wanted

# Where the logits' gradient goes: into a new tensor, over the logits, or into a pointwise kernel of Inductor's own.
Backward = Literal["allocate", "overwrite", "pointwise"]


class CrossEntropyArgs(NamedTuple):
    logits: Strided
    backward: Backward
    loss: Loss


class BackwardArgs(NamedTuple):
    logits: Strided
    wanted: Wanted
    coefficients: GradCoefficients
    loss: Loss


class InPlaceBackwardArgs(NamedTuple):
    logits: StridedMutated
    wanted: Wanted
    coefficients: GradCoefficients
    loss: Loss


class LogitGradients(NamedTuple):
    logits: Tensor | None
    options: OptionGradients
