"""Which pass serves a use of deferred logits, and the ops that run it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._chains.passes import Need, Rows, is_cheap_on_all_tokens, logit_sums, reduced
from .._ops.common.dtypes import statistics_dtype
from .._ops.common.loss import NO_ID
from .._ops.fp8.choice import stay_exact
from .._runtime.training_internals import saved_tensor_hooks
from ..functional import linear_cross_entropy, linear_cross_entropy_with_stats, linear_token_stats
from ..functional._token_stats import TokenStats
from . import report
from .chain import Chain, Logits, Passes
from .open_pass import OpenPass
from .settings import LaterUse


def _by_name(stats: TokenStats) -> dict[str, Tensor]:
    return {name: values for name, values in stats._asdict().items() if values is not None}


def _token_stats(**arguments: Any) -> dict[str, Tensor]:
    return _by_name(linear_token_stats(**arguments, ignore_index=NO_ID))


class _Ops:
    def __init__(self, logits: Logits, passes: Passes, pattern: str) -> None:
        self._logits, self._passes, self._pattern = logits, passes, pattern
        self._precision = logits.first.settings.precision
        self.classes, self.has_cap = logits.classes, logits.scaling.softcap is not None
        self.is_differentiable = torch.is_grad_enabled() and logits.requires_grad
        # A checkpoint's repeat must save what its first run saved, so nothing there may depend on other uses.
        self._may_stay_open = self.is_differentiable and saved_tensor_hooks() is None
        self.awaits_ids = self._may_stay_open and passes.open is not None and passes.open.is_open

    def filled(self, id: int, *per_row: int) -> Tensor:
        return torch.full((self._logits.rows, *per_row), id, device=self._logits.first.hidden.device)

    def loss(self, target: Tensor, extras: dict[str, Any] | None, **options: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """A program may take many small losses, and each would hold a gradient of the weight until backward.

        Per-token losses hold none. Nor do the kernels for a few 16-bit tokens.
        """
        hidden, statistics = self._logits.first.hidden, {}
        is_small = len(target) < hidden.shape[-1] and not (hidden.is_cuda and hidden.itemsize == 2)
        by_token = is_small and self.is_differentiable and not target.is_floating_point()
        options["precision"] = self._precision
        given = options | {"reduction": "none"} if by_token else options
        with self._logits.arguments() as head:
            if extras is None:
                loss = linear_cross_entropy(**head, target=target, **given)
            else:
                loss, stats = linear_cross_entropy_with_stats(**head, target=target, **extras, **given)
                statistics = _by_name(stats)
        self._logits.watch(loss)
        report.fused(self._pattern, "linear_cross_entropy")
        if by_token:
            loss = reduced(loss, target, options["weight"], options["ignore_index"], options["reduction"])
        return loss, statistics

    def stats(self, index: Tensor, extras: dict[str, bool], ids_per_row: int) -> dict[str, Tensor]:
        if self.is_differentiable:
            stay_exact(self._precision, "linear_token_stats has no 8-bit form")
        with self._logits.arguments() as head:
            if self.awaits_ids and ids_per_row == 1 and self._passes.open is not None:
                statistics = {"log_prob": self._passes.open.close(index)}
            elif self._may_stay_open and not ids_per_row and self._passes.open is None:
                self._passes.open = OpenPass(_token_stats, head | extras, index[:, None])
                statistics = self._passes.open.statistics
            else:
                statistics = _token_stats(**head, index=index, **extras)
        for values in statistics.values():
            self._logits.watch(values)
        report.fused(self._pattern, "linear_token_stats")
        return statistics

    def logit_sums(self) -> Tensor:
        with self._logits.arguments() as head:
            input, weight, bias = head["input"], head["linear_weight"], head["linear_bias"]
            sums = logit_sums(input, weight, bias, head["logit_scale"], self.classes, statistics_dtype(input))
        self._logits.watch(sums)
        return sums


def _expected(logits: Logits, needs: set[Need]) -> frozenset[LaterUse]:
    """It also notes the `needs` of this use."""
    uses, matmul = logits.uses, logits.first
    if uses.first is None:
        uses.first, uses.expected = logits.passes, matmul.settings.expect(matmul.conditions.grad_mode, uses.later)
    else:
        uses.later |= {LaterUse(need, logits.passes is not uses.first) for need in needs}
    return uses.expected if saved_tensor_hooks() is None else frozenset()


@contextmanager
def rows_of(chain: Chain, pattern: str, statistics: tuple[str, ...] = (), shares_rows: bool = True) -> Iterator[Rows]:
    """For a use that reads these `statistics`. With `shares_rows`, a pass over all tokens may serve it.

    FSDP gathers once for the use, even if it needs no pass. The passes depend on token counts, which differ by rank.
    """
    with chain.logits.gathered():
        yield _choose_rows(chain, pattern, statistics, shares_rows)


def _choose_rows(chain: Chain, pattern: str, statistics: tuple[str, ...], shares_rows: bool) -> Rows:
    logits, whole = chain.logits, chain.logits.uses.whole
    is_differentiable = torch.is_grad_enabled() and logits.requires_grad
    own = {Need(name, is_differentiable) for name in statistics}
    expected = _expected(logits, own)
    needs = own | {use.need for use in expected}
    if logits.tokens is None:
        return Rows(_Ops(logits, whole, pattern), whole.found, needs)
    is_wanted = whole.found.values or any(use.has_other_tokens for use in expected)
    may_widen = shares_rows and logits.are_distinct and not logits.passes.found.values
    if is_wanted and may_widen and is_cheap_on_all_tokens(needs, logits.rows, logits.whole().rows):
        return Rows(_Ops(logits.whole(), whole, pattern), whole.found, needs, logits.tokens)
    is_later = logits.passes is not logits.uses.first
    needs = own | {use.need for use in expected if use.has_other_tokens == is_later}
    return Rows(_Ops(logits, logits.passes, pattern), logits.passes.found, needs)
