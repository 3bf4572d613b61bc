"""Other systems' losses, softmax and bags, under their own names and signatures, and TRL's trainers on our ops."""

from . import biggraph, deepspeed, megatron, paddle, torchrec, transformer_engine, trl

__all__ = ["biggraph", "deepspeed", "megatron", "paddle", "torchrec", "transformer_engine", "trl"]
