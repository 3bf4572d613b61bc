"""The ranking losses' passes in Triton."""

from .launches import backward, forward

__all__ = ["backward", "forward"]
