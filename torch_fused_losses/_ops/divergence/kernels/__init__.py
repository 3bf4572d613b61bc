"""The passes of the divergence in Triton."""

from .sweeps import backward, forward, forward_with_gradients, normalise

__all__ = ["backward", "forward", "forward_with_gradients", "normalise"]
