"""The `torch.compile` backends, which rewrite a model's own loss into the fused ops."""

from ._explain import Explanation, explain
from ._findings import Finding

__all__ = ["Explanation", "Finding", "explain"]
