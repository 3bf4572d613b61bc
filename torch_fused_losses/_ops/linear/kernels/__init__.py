"""The passes of the fused output layer in Triton."""

from .backward_passes import backward
from .forward_gradients import forward_with_gradients
from .forward_passes import forward, shard_stats
from .gather import gathered_logits
from .gradient_sums import multiply_factors
from .saved_logits import grad_saved_logits
from .scaling import rescale

__all__ = [
    "backward",
    "forward",
    "forward_with_gradients",
    "gathered_logits",
    "grad_saved_logits",
    "multiply_factors",
    "rescale",
    "shard_stats",
]
