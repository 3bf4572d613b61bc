"""The pass of the 8-bit head in Triton."""

from .forward import forward_with_gradients

__all__ = ["forward_with_gradients"]
