"""Other systems' losses and softmax, under their own names and signatures, on PyTorch tensors."""

from . import biggraph, deepspeed, megatron, paddle, transformer_engine

__all__ = ["biggraph", "deepspeed", "megatron", "paddle", "transformer_engine"]
