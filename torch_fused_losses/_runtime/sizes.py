"""`min` and `max` for sizes, which a traced graph need not compare for.

This package annotates a size as `int` even where it may be symbolic, and PyTorch's own annotations would reject that.
"""

from collections.abc import Callable
from typing import Any

import torch

sym_min: Callable[[Any, Any], Any] = torch.sym_min
sym_max: Callable[[Any, Any], Any] = torch.sym_max
