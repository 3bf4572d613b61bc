"""The embedding bag as a module, which can also be its own optimizer."""

import gc
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._ops.common.dtypes import statistics_dtype
from .._ops.embedding_bag.spec import FusedTable, LookupArgs
from .._ops.embedding_bag.update_ops import check_optimizer, embedding_bag_to_update
from .._runtime.checks import check_integer, check_number, check_scalar, check_tensor
from .._runtime.gate import overlaps_itself
from .._runtime.training_internals import is_replica
from ..functional._embedding_bag import checked_bags, embedding_bag, is_trained, unnest

_SHARDED = (
    "fuse_optimizer cannot update a table that is a DTensor, or that FSDP gathers into a copy: "
    "pass this module's parameters to fully_shard as ignored_params, or train it with an optimizer"
)


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` on `embedding_bag`, with the same arguments and state dict."""

    lr: Tensor
    adagrad_sum: Tensor | None
    _updates: Tensor
    _anchor: torch.nn.Parameter
    _eps: float | None = None  # set by `fuse_optimizer`
    _was_sharded = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Dynamo would trace NumPy's numbers as tensors.
        self.padding_idx = None if self.padding_idx is None else check_integer("padding_idx", self.padding_idx)
        self.max_norm, self.norm_type = None if self.max_norm is None else float(self.max_norm), float(self.norm_type)

    def __setattr__(self, name: str, value: Any) -> None:
        # During a call, FSDP's table is a plain parameter like any other. It assigns the shard between calls.
        if name == "weight" and isinstance(value, DTensor):
            self._was_sharded = True
        super().__setattr__(name, value)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if self._eps is not None and is_trained(self._anchor):
            return self._look_up_to_update(input, offsets, per_sample_weights)
        sparse = self.sparse and self._eps is None
        return embedding_bag(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )

    def _look_up_to_update(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        self._check_table()
        if self._was_sharded:
            raise RuntimeError(_SHARDED)
        if self.weight.requires_grad:
            raise RuntimeError("after fuse_optimizer the table has no gradient: call weight.requires_grad_(False)")
        check_optimizer(self.weight, self.adagrad_sum, self.lr)
        input, offsets, weights, has_end = unnest(input, offsets, weights, self.include_last_offset)
        bags = checked_bags(
            input, self.weight, offsets, self.scale_grad_by_freq, self.mode, weights, has_end, self.padding_idx
        )
        assert self._eps is not None
        fused = FusedTable(self.weight, self._updates, self.adagrad_sum, self.lr, self._eps)
        return embedding_bag_to_update(LookupArgs(fused, self._anchor, bags)).pooled.values

    def _check_table(self) -> None:
        """A step must reach the memory that the next lookup reads."""
        if is_replica(self):
            raise RuntimeError(
                "DataParallel copies this table for each call, so fuse_optimizer's steps would be lost: "
                "keep the module outside DataParallel, or train it with an optimizer"
            )
        if "weight" not in self._parameters:
            raise RuntimeError(
                "this table is computed for each call, as by pruning, weight_norm or a parametrization, so "
                "fuse_optimizer's steps would be lost: make it a parameter again with prune.remove or "
                "remove_parametrizations, or train it with an optimizer"
            )
        if isinstance(self.weight, DTensor):
            raise RuntimeError(_SHARDED)
        if not self.weight.is_contiguous() and overlaps_itself(self.weight):
            raise RuntimeError(
                "this table's elements share memory, as after expand, so fuse_optimizer cannot update one row alone: "
                "clone the table"
            )
        # Were forward to change the table too, torch.compile would copy all of it in each step.
        if self.max_norm is not None:
            raise ValueError("fuse_optimizer does not work with max_norm: use sparse=True and an optimizer")

    def _warn_if_tied(self) -> None:
        """Whether the other module is trained or only reads the table cannot be told, so this is no error."""
        # A parameter does not know its modules. The search is slow, and needless if this dict alone refers to it.
        if not self.weight.requires_grad or sys.getrefcount(self._parameters["weight"]) <= 2:
            return
        for other in gc.get_objects():
            if issubclass(type(other), torch.nn.Module) and other is not self:
                if any(parameter is self.weight for parameter in vars(other).get("_parameters", {}).values()):
                    warnings.warn(
                        f"this table is tied to another {type(other).__name__}, which fuse_optimizer freezes with it: "
                        "only fused lookups train the table. Untie them, or, if that is meant, call "
                        "weight.requires_grad_(False) first",
                        stacklevel=3,
                    )
                    return

    def _grown_sums(self, table: Tensor) -> Tensor:
        """Adagrad's state so far, with zeros for rows that have been appended to the table."""
        sums, wide = getattr(self, "adagrad_sum", None), statistics_dtype(table)
        if sums is None:
            return table.new_zeros(len(table), dtype=wide)
        if sums.dim() != 1 or len(sums) > len(table):
            raise ValueError(
                f"adagrad_sum has shape {tuple(sums.shape)}, and the table {len(table)} rows: assign it the sums of "
                "the rows that were kept, or None to start anew"
            )
        sums = sums.to(table.device, wide)
        return sums if len(sums) == len(table) else torch.cat([sums, sums.new_zeros(len(table) - len(sums))])

    def fuse_optimizer(self, kind: str, lr: float | Tensor, eps: float = 1e-10) -> "EmbeddingBag":
        """From now on backward updates the rows that were looked up, in place, and the table gets no gradient.

        Call it once the module has its device and dtype. Call it again after appending rows to the table. Each
        backward takes a step, so gradients do not accumulate, and it may pass through only one lookup of the table.
        `GradScaler`, and data parallelism that replicates or shards the table, raise.

        Args:
            kind: "sgd", or "rowwise_adagrad", which keeps one sum of squares for each row in the buffer `adagrad_sum`.
            lr: Becomes the buffer `lr`, to be changed in place. A 0-d tensor on the table's device is shared.
            eps: Added to the root of Adagrad's sum.
        """
        if kind not in ("sgd", "rowwise_adagrad"):
            raise ValueError(f"kind must be 'sgd' or 'rowwise_adagrad', got {kind!r}")
        self._check_table()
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

        sums = self._grown_sums(table) if kind == "rowwise_adagrad" else None
        self._warn_if_tied()

        self._was_sharded = False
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
