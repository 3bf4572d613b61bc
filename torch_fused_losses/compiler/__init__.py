"""The `torch.compile` backends, which rewrite a model's own loss into the fused ops."""

from .._chains.findings import Finding
from ._explain import Explanation, explain

__all__ = ["Explanation", "Finding", "explain"]
