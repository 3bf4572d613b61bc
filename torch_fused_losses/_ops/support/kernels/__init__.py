"""The passes over a support."""

from .members import find_members
from .normalise import normalise, normalise_backward
from .sums import sum_by_class, sum_by_token

__all__ = ["find_members", "normalise", "normalise_backward", "sum_by_class", "sum_by_token"]
