"""The passes over logits in Triton."""

from .passes import backward, forward, shard_stats

__all__ = ["backward", "forward", "shard_stats"]
