"""The passes of the embedding bag. None loops over the data on the host, so torch.compile can trace the launches."""

from .lookups import entry_gradients, locate, locate_winners, weight_gradients
from .max_norm import renorm
from .pooling import forward
from .runs import table_gradient, update_table

__all__ = [
    "entry_gradients",
    "forward",
    "locate",
    "locate_winners",
    "renorm",
    "table_gradient",
    "update_table",
    "weight_gradients",
]
