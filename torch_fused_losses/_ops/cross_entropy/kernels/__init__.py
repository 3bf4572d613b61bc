"""The passes over logits in Triton."""

from .passes import backward, forward, summarise

__all__ = ["backward", "forward", "summarise"]
