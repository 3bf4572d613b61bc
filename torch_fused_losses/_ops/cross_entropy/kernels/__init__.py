"""The passes over logits in Triton."""

from .launches import backward, forward, shard_stats

__all__ = ["backward", "forward", "shard_stats"]
