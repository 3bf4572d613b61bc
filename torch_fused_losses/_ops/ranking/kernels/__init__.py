"""The ranking losses' passes in Triton."""

from .passes import backward, forward

__all__ = ["backward", "forward"]
