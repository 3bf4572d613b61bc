"""The embedding bag as a module, which can also be its own optimizer."""

from typing import Any

import torch
from torch import Tensor

from .._loss import statistics_dtype
from .._ops.bag_update import embedding_bag_to_update
from ..functional._embedding_bag import checked_bags, embedding_bag, is_trained, unnest
from ..functional._options import check_integer, check_number, check_scalar, check_tensor


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` on `embedding_bag`, with the same arguments and state dict."""

    lr: Tensor
    adagrad_sum: Tensor | None
    _updates: Tensor
    _anchor: torch.nn.Parameter
    _eps: float | None = None  # set by `fuse_optimizer`

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Dynamo would trace NumPy's numbers as tensors.
        self.padding_idx = None if self.padding_idx is None else check_integer("padding_idx", self.padding_idx)
        self.max_norm, self.norm_type = None if self.max_norm is None else float(self.max_norm), float(self.norm_type)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if self._eps is not None and is_trained(self._anchor):
            return self._look_up_to_update(input, offsets, per_sample_weights)
        sparse = self.sparse and self._eps is None
        return embedding_bag(
            input, self.weight, offsets, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, sparse,
            per_sample_weights, self.include_last_offset, self.padding_idx,
        )  # fmt: skip

    def _look_up_to_update(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        if self.weight.requires_grad:
            raise RuntimeError("after fuse_optimizer the table has no gradient: call weight.requires_grad_(False)")
        for name, buffer in (("lr", self.lr), ("adagrad_sum", self.adagrad_sum)):
            if buffer is not None and (buffer.itemsize < 4 or buffer.device != self.weight.device):
                raise RuntimeError(
                    f"{name} is {buffer.dtype} on {buffer.device}, and must have 32 bits or more on the table's "
                    "device: call fuse_optimizer again after casting or assigning"
                )
        self._refuse_max_norm()
        input, offsets, weights, has_end = unnest(input, offsets, weights, self.include_last_offset)
        bags = checked_bags(
            input, self.weight, offsets, self.scale_grad_by_freq, self.mode, weights, has_end, self.padding_idx
        )
        arguments = self.weight, self._updates, self.adagrad_sum, self.lr, self._eps, self._anchor, *bags
        return embedding_bag_to_update(*arguments)[0]

    def _refuse_max_norm(self) -> None:
        # Were forward to change the table too, torch.compile would copy all of it in each step.
        if self.max_norm is not None:
            raise ValueError("fuse_optimizer does not work with max_norm: use sparse=True and an optimizer")

    def fuse_optimizer(self, kind: str, lr: float | Tensor, eps: float = 1e-10) -> "EmbeddingBag":
        """From now on backward updates the rows that were looked up, in place, and the table gets no gradient.

        Call it once the module has its device and dtype. It excludes `DistributedDataParallel`, `GradScaler` and
        gradient accumulation, and each backward may follow only one lookup of the table.

        Args:
            kind: "sgd", or "rowwise_adagrad", which keeps one sum of squares for each row in the buffer `adagrad_sum`.
            lr: Becomes the buffer `lr`, to be changed in place. A 0-d tensor on the table's device is shared.
            eps: Added to the root of Adagrad's sum.
        """
        if kind not in ("sgd", "rowwise_adagrad"):
            raise ValueError(f"kind must be 'sgd' or 'rowwise_adagrad', got {kind!r}")
        self._refuse_max_norm()
        if self.weight.is_meta:
            raise ValueError("the meta device cannot hold a learning rate: call fuse_optimizer once the table has data")
        table, wide = self.weight.detach(), statistics_dtype(self.weight)
        if isinstance(lr, Tensor):
            check_tensor("lr", lr, table, (torch.float32, torch.float64))
            check_scalar("lr", lr)
        elif check_number("lr", lr) < 0:
            raise ValueError(f"lr must not be negative, got {lr}")
        if check_number("eps", eps) < torch.finfo(torch.float32).tiny:
            raise ValueError(f"eps must be positive in float32, got {eps}")

        sums = None
        if kind == "rowwise_adagrad":
            sums = getattr(self, "adagrad_sum", None)
            sums = table.new_zeros(len(table), dtype=wide) if sums is None else sums.to(table.device, wide)
        lr = lr.detach() if isinstance(lr, Tensor) else table.new_full((), lr, dtype=wide)
        self.register_buffer("adagrad_sum", sums)
        self.register_buffer("lr", lr, persistent=False)
        self.register_buffer("_updates", table.new_zeros((), dtype=torch.int64), persistent=False)
        # It needs a gradient in the table's place. As a parameter, it follows the module's moves and is frozen with it.
        self._anchor, self._eps = torch.nn.Parameter(table.new_empty(0)), float(eps)
        self.weight.requires_grad_(False).grad = None
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}_anchor", None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        anchor = {} if self._eps is None else {f"{prefix}_anchor": self._anchor}
        super()._load_from_state_dict(state_dict | anchor, prefix, *rest)
