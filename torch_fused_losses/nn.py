"""The losses as modules."""

from typing import Any

import torch
from torch import Tensor

from .functional import cross_entropy, linear_cross_entropy

__all__ = ["CrossEntropyLoss", "LinearHead"]


class CrossEntropyLoss(torch.nn.Module):
    """`cross_entropy` with fixed options. Its state dict is that of `torch.nn.CrossEntropyLoss`."""

    weight: Tensor | None
    logit_scale: float | Tensor

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        dim: int = 1,
        overwrite_input: bool = False,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        ignore_index: int = -100,
        logit_scale: float | Tensor = 1.0,
        softcap: float | None = None,
        vocab_size: int | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        if isinstance(logit_scale, Tensor) and not isinstance(logit_scale, torch.nn.Parameter):
            self.register_buffer("logit_scale", logit_scale)
        else:
            self.logit_scale = logit_scale
        self.dim, self.overwrite_input, self.reduction = dim, overwrite_input, reduction
        self.label_smoothing, self.z_loss, self.ignore_index = label_smoothing, z_loss, ignore_index
        self.softcap, self.vocab_size = softcap, vocab_size

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        sample_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Tensor:
        return cross_entropy(
            input, target, self.weight, dim=self.dim, overwrite_input=self.overwrite_input, reduction=self.reduction,
            label_smoothing=self.label_smoothing, sample_weight=sample_weight, z_loss=self.z_loss,
            normalizer=normalizer, ignore_index=self.ignore_index, logit_scale=self.logit_scale, softcap=self.softcap,
            vocab_size=self.vocab_size,
        )  # fmt: skip


class LinearHead(torch.nn.Linear):
    """A `torch.nn.Linear` that also computes the loss: `head(x)` gives logits, `head(x, target=y)` the fused loss.

    Both go through `forward`, so hooks such as FSDP's run. Further keywords are `linear_cross_entropy`'s.
    """

    _adapted = False

    def forward(self, input: Tensor, *, target: Tensor | None = None, **loss_options: Any) -> Tensor:
        if target is not None:
            if self._adapted:
                raise RuntimeError(
                    "an adapter wraps this LinearHead and would add its logits to the loss: take the logits with "
                    "head(x) and pass them to cross_entropy, or adapt the weight with torch.nn.utils.parametrize"
                )
            return linear_cross_entropy(input, self.weight, target, linear_bias=self.bias, **loss_options)
        if loss_options:
            raise TypeError(
                f"{', '.join(loss_options)} would only apply to the loss: pass target too, or leave them out"
            )
        return super().forward(input)


def _note_adapter(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    # A module cannot see who calls it. PEFT's adapters keep the layer that they wrap under this name.
    if isinstance(child, LinearHead):
        child._adapted = name == "base_layer"


torch.nn.modules.module.register_module_module_registration_hook(_note_adapter)
