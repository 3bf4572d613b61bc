"""Other systems' losses, under their own names and signatures, on PyTorch tensors."""

from . import megatron, paddle, transformer_engine

__all__ = ["megatron", "paddle", "transformer_engine"]
