"""The options of a loss."""

from typing import NamedTuple

from torch import Tensor


class Loss(NamedTuple):
    """A checked request. Every op takes these fields as its last arguments, in this order."""

    target: Tensor  # class ids shaped like the rows, or probabilities shaped like the logits
    class_weight: Tensor | None
    sample_weight: Tensor | None
    logit_scale: Tensor | None
    inverse_temperature: Tensor | None  # (N,): multiplies the capped logits. It is one at ignored tokens
    softcap: float | None
    ignore_index: int
    classes: int  # columns past this are padding
    label_smoothing: float
    z_loss: float
    reduction: str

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


LOSS_SCHEMA = (
    "Tensor target, Tensor? class_weight, Tensor? sample_weight, Tensor? logit_scale, Tensor? inverse_temperature, "
    "float? softcap, SymInt ignore_index, SymInt classes, float label_smoothing, float z_loss, str reduction"
)
