"""The operations of a chain, by the name that they have as a method, as a function and in a traced graph."""

import torch

# These read no value of their tensor.
METADATA = {
    "size",
    "shape",
    "dim",
    "ndim",
    "numel",
    "stride",
    "storage_offset",
    "dtype",
    "device",
    "is_contiguous",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_tensor",
}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous", "clone"}
RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
PERMUTATIONS = {"transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "t", "T", "mT"}
SLICES = {"getitem", "narrow", "select"}
PRODUCTS = {"mul", "multiply", "mul_", "imul"}
QUOTIENTS = {"div", "divide", "true_divide", "truediv", "div_", "itruediv"}
SUMS = {"add", "add_", "iadd"}
DIFFERENCES = {"sub", "subtract"}
IN_PLACE = {"mul_", "div_", "tanh_", "add_", "imul", "itruediv", "iadd"}

MOST_IDS = 128  # a token, in a `gather`. Backward compares each pair of them


def is_moderate(factor: float) -> bool:
    """Whether a factor is far from where float32 overflows or underflows."""
    return 2**-60 < abs(factor) < 2**60


def widens_to_float64(before: torch.dtype, after: torch.dtype) -> bool:
    """Our statistics of narrower logits are float32, which is less than a program that casts to float64 asks for."""
    return after == torch.float64 and before != torch.float64
