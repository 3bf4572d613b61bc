"""What the ops over a support take and return::

support, index --> `Members` --(columns of the logits, or dot products)--> raw logits --> `Normalised`

Each table between these steps has a row for each token and a slot for each id, so none is as wide as the vocabulary.
"""

from typing import NamedTuple

from torch import Tensor

from ..._runtime.spec import Strided
from ..common.spec import Wanted
from ..common.transform import LogitTransform
from ..linear.spec import Head

# What `Members` holds in place of an id or a slot. A refused one gives NaN in builds that drop asserts.
EMPTY, REFUSED = -1, -2


class MemberArgs(NamedTuple):
    support: Tensor  # (N, K)
    target: Tensor  # the index, as (N, M)
    classes: int
    ignore_index: int
    allows_outsiders: bool  # an id of the index may lie outside the support

    @property
    def slots(self) -> int:
        return self.support.shape[1] + (self.target.shape[1] if self.allows_outsiders else 0)


class Members(NamedTuple):
    """The classes whose logits each token needs, in int32.

    The first K slots hold its support in ascending order, so the order in which that was given changes no bit of a
    result. Padding, repeats and all slots of an ignored token are `EMPTY`. If outsiders are allowed, M more slots
    follow, one for each id of the index, which is `EMPTY` unless that id is outside the support.
    """

    ids: Tensor  # (N, slots)
    places: Tensor  # (N, M): the slot of each id of the index, or `EMPTY` if that is `ignore_index`


class ColumnArgs(NamedTuple):
    logits: Strided
    ids: Tensor  # a negative one names no column


class SpreadArgs(NamedTuple):
    grad_raw: Tensor  # in the logits' dtype
    ids: Tensor
    width: int


class DotArgs(NamedTuple):
    head: Head
    ids: Tensor  # a negative one names no row
    classes: int  # the weight's rows past these are padding
    workspace_bytes: int

    @property
    def flops(self) -> int:
        """Of one product. Empty slots are counted, since only the device knows their number."""
        return 2 * self.ids.numel() * self.head.input.shape[1]


class DotBackwardArgs(NamedTuple):
    dots: DotArgs
    grad_raw: Tensor
    wanted: Wanted


class NormaliseArgs(NamedTuple):
    raw_logits: Tensor  # those of empty slots may hold anything
    members: Members
    support_size: int  # K
    transform: LogitTransform


class Normaliser(NamedTuple):
    """A row's sum is `exp(z) * (1 + others)`, with the `z` of its likeliest member, whose `1 - p` is thus a sum.

    Both are zero for an ignored token.
    """

    top_slot: Tensor  # int32
    others: Tensor


class Normalised(NamedTuple):
    log_prob: Tensor  # (N, M)
    lse: Tensor
    normaliser: Normaliser


class NormaliseBackwardArgs(NamedTuple):
    forward: NormaliseArgs
    normaliser: Normaliser
    grad_log_prob: Tensor | None
    grad_lse: Tensor | None
    needs_grad_scale: bool


class NormaliseGradients(NamedTuple):
    raw_logits: Tensor  # zero in empty slots
    scale_by_token: Tensor | None
