"""The dtypes in which sums over a row are kept."""

import torch
from torch import Tensor


def statistics_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def as_integers(statistics: Tensor) -> Tensor:
    """The same bits."""
    return statistics.view(torch.int64 if statistics.dtype == torch.float64 else torch.int32)
