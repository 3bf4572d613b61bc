"""The passes of the fused output layer in Triton."""

from .backward_passes import backward
from .forward_passes import forward, forward_with_gradients, summarise
from .gather import chosen_logits
from .gradient_sums import multiply_factors
from .saved_logits import kept_logits_gradient
from .scaling import rescale

__all__ = [
    "backward",
    "chosen_logits",
    "forward",
    "forward_with_gradients",
    "kept_logits_gradient",
    "multiply_factors",
    "rescale",
    "summarise",
]
