"""A loss with all its options checked, as every op takes it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .options import OPTIONS, Call
from .transform import LogitTransform, transform_of

NO_ID = -(2**31)  # as `ignore_index`, it ignores nothing


class Loss(NamedTuple):
    """Each default turns its option off."""

    target: Tensor  # class ids shaped like the rows, or probabilities shaped like the logits
    classes: int  # columns past this are padding
    reduction: str = "none"
    ignore_index: int = NO_ID
    class_weight: Tensor | None = None
    sample_weight: Tensor | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    transform: LogitTransform = LogitTransform()

    @property
    def ids(self) -> Tensor | None:
        return None if self.target.is_floating_point() else self.target

    @property
    def probabilities(self) -> Tensor | None:
        return self.target if self.target.is_floating_point() else None

    @property
    def has_soft_label(self) -> bool:
        """Whether classes other than the target id get a share of the label."""
        return self.label_smoothing > 0 or self.target.is_floating_point()

    def contiguous(self) -> "Loss":
        if self.class_weight is None and self.sample_weight is None and self.target.is_contiguous():
            return self
        return self._replace(
            target=self.target.contiguous(),
            class_weight=None if self.class_weight is None else self.class_weight.contiguous(),
            sample_weight=None if self.sample_weight is None else self.sample_weight.contiguous(),
        )


def checked_loss(like: Tensor, row_shape: Sequence[int], width: int, target: Tensor, given: Mapping[str, Any]) -> Loss:
    """The loss on rows of `width` logits, on all ranks. The caller checks the target, and divides by any normalizer."""
    assert given.keys() <= OPTIONS.keys()
    checked: dict[str, Any] = {}
    call = Call(like, row_shape, width, target, checked)
    for name, option in OPTIONS.items():
        value = given.get(name, default := option.default)
        is_default = type(value) is type(default) and value == default
        checked[name] = value if is_default and not option.checks_default else option.check(value, call)
    return Loss(
        target,
        classes=checked["vocab_size"],
        reduction=checked["reduction"] if checked["normalizer"] is None else "sum",
        ignore_index=checked["ignore_index"],
        class_weight=checked["weight"],
        sample_weight=checked["sample_weight"],
        label_smoothing=checked["label_smoothing"],
        z_loss=checked["z_loss"],
        transform=transform_of(checked),
    )
