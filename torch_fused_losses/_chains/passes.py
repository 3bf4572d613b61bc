"""Serving several uses of the same logits from one pass over them.

The first use runs the pass, and has it find what the later ones are expected to need. The backends read those needs
from the graph. `fuse` knows them from the model's last few calls.

This runs on tensors for `fuse`. For the backends it runs on proxies, and so writes a graph. That is why it asks no
tensor for its shape, and calls functions in place of methods, which would keep a graph out of the compile cache.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from .._ops.common.loss import NO_ID


class Need(NamedTuple):
    statistic: str  # a field of `TokenStats`
    is_differentiable: bool


class Ops(Protocol):
    """The fused ops on the rows of one output layer. Each also returns the statistics that it found, by name."""

    classes: int
    has_cap: bool
    is_differentiable: bool
    awaits_ids: bool  # a pass that has been run for a statistic can still take on the gradient of a log-prob

    def filled(self, id: int, *per_row: int) -> Any:
        """An int64 tensor with an entry for each row."""

    def loss(self, target: Any, extras: dict[str, bool] | None, **options: Any) -> tuple[Any, dict[str, Any]]:
        """With `extras`, it is `linear_cross_entropy_with_stats`."""

    def stats(self, index: Any, extras: dict[str, bool], ids_per_row: int) -> dict[str, Any]:
        """`index` ignores `NO_ID`. With no `ids_per_row` it only says which rows count, and is not (N, K) but (N,)."""

    def logit_sums(self) -> Any:
        """Each row's. They need no pass, since logits without a cap are linear in the weight."""


@dataclass
class Found:
    """The statistics of one set of rows. One that leaves out some rows has a mask of those that it has."""

    values: dict[Need, Any] = field(default_factory=dict)
    masks: dict[Need, Any] = field(default_factory=dict)

    def has(self, need: Need) -> bool:
        serving = {need, need._replace(is_differentiable=True)}
        return any(each in self.values and each not in self.masks for each in serving)

    def __getitem__(self, need: Need) -> Any:
        differentiable = need._replace(is_differentiable=True)
        if need == differentiable or differentiable not in self.values:
            return self.values[need]
        return torch.detach(self.values[differentiable])

    def add(self, statistics: dict[str, Any], is_differentiable: bool, mask: Any) -> None:
        for name, values in statistics.items():
            need = Need(name, is_differentiable and mask is None and name != "argmax")
            if name == "log_prob" or self.has(need):
                continue
            earlier, known = self.masks.pop(need, None), mask
            values = values if need.is_differentiable else torch.detach(values)
            if earlier is not None and mask is not None:
                values, known = torch.where(earlier, self.values[need], values), torch.logical_or(earlier, mask)
            self.values[need] = values
            if known is not None:
                self.masks[need] = known


def is_cheap_on_all_tokens(needs: Collection[Need], read: int, tokens: int) -> bool:
    """For a use that reads only some. The others are ignored and cost nothing, unless a statistic has a gradient."""
    return 2 * read >= tokens or not any(need.is_differentiable for need in needs)


def reduced(losses: Any, target: Any, weight: Any, ignore_index: int, reduction: str) -> Any:
    """`losses` hold their class weights already, and are zero where they are ignored."""
    if reduction != "mean":
        return losses if reduction == "none" else torch.sum(losses)
    is_live = target != ignore_index
    counts = is_live if weight is None else is_live * weight[target * is_live]
    return torch.sum(losses) / torch.sum(counts, dtype=None if weight is None else torch.float64)


def logit_sums(input: Any, weight: Any, bias: Any, scale: Any, classes: int, dtype: torch.dtype) -> Any:
    """Not as a matmul, which autocast or TF32 would round."""
    sums = torch.sum(input * torch.sum(weight[:classes], 0, dtype=dtype), -1)
    return (sums if bias is None else sums + torch.sum(bias[:classes], dtype=dtype)) * scale


class Rows(NamedTuple):
    """The rows that one use reads: those of `ops`, or else the `tokens` among them, each at most once."""

    ops: Ops
    found: Found
    expected: Collection[Need]
    tokens: Any = None

    def loss(self, target: Any, **options: Any) -> Any:
        """For class ids, with the `weight`, `ignore_index`, `reduction` and `label_smoothing` of `cross_entropy`."""
        weight, smoothing = options["weight"], options["label_smoothing"]
        if self._shares_gradient() and not (smoothing and (weight is not None or self.ops.has_cap)):
            return self._loss_from_log_probs(target, **options)
        target, extras = self._spread(target, options["ignore_index"]), self._extras(is_differentiable=False)
        loss, statistics = self.ops.loss(target, extras, **options)
        if statistics:
            self.found.add(statistics, False, target != options["ignore_index"])
        return self._taken(loss) if options["reduction"] == "none" else loss

    def log_probs(self, index: Any, ids_per_row: int) -> Any:
        """Of (N, K) ids. None is ignored, so -100 stays an error."""
        has_all = self.tokens is None or self._shares_gradient()
        index = self._spread(index, 0 if has_all else NO_ID, ids_per_row)
        return self._taken(self._pass(index, None if has_all else index[:, 0] != NO_ID, ids_per_row)["log_prob"])

    def statistic(self, name: str) -> Any:
        """Ignored tokens have none yet, so a second pass may have to cover these, and only these."""
        need = Need(name, self.ops.is_differentiable and name != "argmax")
        if not self.found.has(need):
            index, mask = self.ops.filled(0), None
            if not need.is_differentiable and self.tokens is not None:
                index = self._spread(torch.zeros_like(self.tokens), NO_ID)
            if need in self.found.masks:
                index = torch.where(self.found.masks[need], NO_ID, index)
            if not need.is_differentiable and (self.tokens is not None or need in self.found.masks):
                mask = index != NO_ID
            self._replace(expected={*self.expected, need})._pass(index, mask, 0)
            if self.tokens is None:
                self.found.masks.pop(need, None)
        return self._taken(self.found[need])

    def log_prob_sums(self) -> Any:
        if not self.ops.has_cap:
            return self._taken(self.ops.logit_sums()) - self.ops.classes * self.statistic("lse")
        # The loss against a uniform label is minus the mean log-prob.
        target = self.ops.filled(0) if self.tokens is None else self._spread(torch.zeros_like(self.tokens), NO_ID)
        options = dict(weight=None, ignore_index=NO_ID, reduction="none", label_smoothing=1.0)
        return self._taken(self.ops.loss(target, None, **options)[0]) * -self.ops.classes

    def _missing(self, is_differentiable: bool) -> list[Need]:
        """Those that a pass of this kind could find."""
        missing = [need for need in self.expected if not self.found.has(need)]
        return [need for need in missing if is_differentiable or not need.is_differentiable]

    def _extras(self, is_differentiable: bool) -> dict[str, bool] | None:
        names = {need.statistic for need in self._missing(is_differentiable)}
        return {name: name in names for name in ("entropy", "argmax")} if names else None

    def _shares_gradient(self) -> bool:
        """Whether a statistic sends the logits a gradient too. One backward then serves both."""
        is_expected = any(need.is_differentiable for need in self._missing(True))
        return self.ops.is_differentiable and (is_expected or self.ops.awaits_ids)

    def _pass(self, index: Any, mask: Any, ids_per_row: int) -> dict[str, Any]:
        extras = self._extras(self.ops.is_differentiable and mask is None) or {}
        statistics = self.ops.stats(index, extras, ids_per_row)
        self.found.add(statistics, self.ops.is_differentiable, mask)
        return statistics

    def _loss_from_log_probs(
        self, target: Any, weight: Any, ignore_index: int, reduction: str, label_smoothing: float
    ) -> Any:
        is_live = target != ignore_index
        ids = target * is_live
        losses = -self.log_probs(ids[:, None], 1)[:, 0]
        if label_smoothing:
            losses = (1 - label_smoothing) * losses - label_smoothing / self.ops.classes * self.log_prob_sums()
        losses = torch.where(is_live, losses if weight is None else losses * weight[ids], 0)
        return reduced(losses, target, weight, ignore_index, reduction)

    def _spread(self, ids: Any, elsewhere: int, *per_row: int) -> Any:
        if self.tokens is None:
            return ids
        return torch.index_put(self.ops.filled(elsewhere, *per_row), (self.tokens,), ids)

    def _taken(self, values: Any) -> Any:
        return values if self.tokens is None else torch.index_select(values, 0, self.tokens)
