"""The ops as modules."""

from ._collection import EmbeddingBagCollection
from ._embedding_bag import EmbeddingBag
from ._losses import CrossEntropyLoss, LinearHead, VocabParallel

__all__ = ["CrossEntropyLoss", "EmbeddingBag", "EmbeddingBagCollection", "LinearHead", "VocabParallel"]
