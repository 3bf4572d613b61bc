"""The embedding bag as a module, which can also be its own optimizer."""

from typing import Any

from torch import Tensor

from .._ops.embedding_bag.spec import STATES, FusedTable, LookupArgs, Rule
from .._ops.embedding_bag.update_ops import check_optimizer, embedding_bag_to_update
from .._runtime.checks import check_integer
from ..functional._embedding_bag import checked_bags, embedding_bag, is_trained, unnest
from ._fused_optimizer import SHARDED, UNFROZEN, FusedOptimizer, Table, check_table


class EmbeddingBag(Table, FusedOptimizer):
    """`torch.nn.EmbeddingBag` on `embedding_bag`, with the same arguments and state dict."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Dynamo would trace NumPy's numbers as tensors.
        self.padding_idx = None if self.padding_idx is None else check_integer("padding_idx", self.padding_idx)
        self.max_norm, self.norm_type = None if self.max_norm is None else float(self.max_norm), float(self.norm_type)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("_eps") is not None:  # the first release told its two optimizers apart by their state
            kind = "sgd" if state["_buffers"]["adagrad_sum"] is None else "rowwise_adagrad"
            state = state | {"_eps": None, "_rule": tuple(Rule(state["_eps"], kind))}
        super().__setstate__(state)

    def _holders(self) -> list[Table]:
        return [self]

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if self._rule is not None and is_trained(self._anchor):
            return self._look_up_to_update(input, offsets, per_sample_weights)
        sparse = self.sparse and self._rule is None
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
        check_table(self)
        if self._was_sharded:
            raise RuntimeError(SHARDED)
        if self.weight.requires_grad:
            raise RuntimeError(UNFROZEN)
        updates, lr, rule = self._optimizer()
        state, averages, *_ = [self._buffers[name] for name in STATES[rule.kind]] + [None, None]
        fused = FusedTable(self.weight, updates, state, lr, rule, averages)
        check_optimizer(fused)
        input, offsets, weights, has_end = unnest(input, offsets, weights, self.include_last_offset)
        bags = checked_bags(
            input, self.weight, offsets, self.scale_grad_by_freq, self.mode, weights, has_end, self.padding_idx
        )
        return embedding_bag_to_update(LookupArgs(fused, self._anchor, bags)).pooled.values
