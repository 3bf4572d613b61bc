"""The ops as modules."""

from ._embedding_bag import EmbeddingBag
from ._losses import CrossEntropyLoss, LinearHead, VocabParallel

__all__ = ["CrossEntropyLoss", "EmbeddingBag", "LinearHead", "VocabParallel"]
