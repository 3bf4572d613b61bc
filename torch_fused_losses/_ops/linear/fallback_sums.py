"""How the fallback sums a head's gradients over chunks of tokens, in at least float32 and within its workspace."""

from collections.abc import Callable, Iterator

from torch import Tensor

from ..common.dtypes import statistics_dtype
from ..common.spec import Gradients
from .spec import REST_BYTES, Head

_FREE_BYTES = REST_BYTES // 2  # a sum this small is not taken from the workspace

# For some classes and a workspace: each chunk's hidden states, and the gradient of its logits at those classes.
Sweep = Callable[[range, int], Iterator[tuple[Tensor, Tensor]]]


class Sums:
    """If a 16-bit weight's float32 sum does not fit, `finish` takes it a block of classes at a time, in a second sweep.

    `chunk_bytes` is what the sums leave of the workspace.
    """

    def __init__(self, head: Head, classes: int, out: Gradients, workspace_bytes: int, may_sweep: bool = True) -> None:
        self.linear_weight, self.classes, self.out = head.linear_weight[:classes], classes, out
        weight, self.workspace_bytes = out.linear_weight, workspace_bytes
        sum_bytes = 2 * weight.nbytes if may_sweep and weight is not None and weight.itemsize == 2 else 0
        self.sweeps_again = sum_bytes > max(_FREE_BYTES, workspace_bytes * 3 // 4)
        self.chunk_bytes = workspace_bytes - (0 if self.sweeps_again or sum_bytes <= _FREE_BYTES else sum_bytes)
        self.weight, self.bias = (
            None if each is None else each.zero_().to(statistics_dtype(each))
            for each in (None if self.sweeps_again else weight, out.linear_bias)
        )
        if out.input is not None:
            self.linear_weight = self.linear_weight.to(out.input.zero_().dtype)

    def add(self, index: Tensor, hidden: Tensor, gradient: Tensor) -> None:
        gradient = gradient[:, : self.classes]
        if self.out.input is not None:
            self.out.input[index] = gradient.to(self.linear_weight.dtype) @ self.linear_weight
        if self.weight is not None:
            self.weight[: self.classes].addmm_(gradient.T, hidden.to(gradient.dtype))
        if self.bias is not None:
            self.bias[: self.classes] += gradient.sum(0)

    def finish(self, sweep: Sweep) -> None:
        for out, total in ((self.out.linear_weight, self.weight), (self.out.linear_bias, self.bias)):
            if out is not None and total is not None:
                out.copy_(total)
        if self.sweeps_again and (out := self.out.linear_weight) is not None:
            half = self.workspace_bytes // 2
            width = max(half, _FREE_BYTES) // (4 * out.shape[1]) or 1
            for first in range(0, self.classes, width):
                rows = out[first : min(first + width, self.classes)]
                total = rows.new_zeros(rows.shape, dtype=statistics_dtype(rows))
                for hidden, gradient in sweep(range(first, first + len(rows)), half):
                    total.addmm_(gradient.T, hidden.to(total.dtype))
                    del gradient  # before the next chunk makes its own
                rows.copy_(total)
                del total
