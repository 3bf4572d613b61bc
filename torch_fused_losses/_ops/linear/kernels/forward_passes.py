"""The forward passes that compute no gradient. Chunk loops run on the host, over every token that might be live."""

from typing import Any

from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.objective import Objective
from ...common.kernels.plans import cdiv
from ...common.kernels.splits import write_shard_stats
from ...common.loss import Loss
from ...common.spec import Forward, Partial, ShardStats, partial_fields
from ..spec import NO_DIAGNOSTICS, Diagnostics, Head, Sampled, SavedLogits, with_positive
from .diagnostics import DiagnosticPartials
from .head import CompactHead
from .logit_matmuls import logit_statistics
from .memory_plans import statistics_chunk
from .plans import Epilogue
from .saved_logits import centred_logits, save_maxima


class ChunkedForward:
    """What the forward passes share: the compacted head, and a chunk's partial statistics."""

    def __init__(
        self,
        head: Head,
        loss: Loss,
        entropy: bool,
        argmax: bool,
        sampled: Sampled | None = None,
        epilogue: Epilogue = "usual",
        count: Tensor | None = None,
        diagnostics: Diagnostics = NO_DIAGNOSTICS,
    ) -> None:
        with_exponentials, epilogue = epilogue != "usual", epilogue if loss.probabilities is None else "heavy"
        self.compact = CompactHead(head, loss, sampled, epilogue, with_target_logits=True, count=count)
        self.whole_loss = loss if sampled is None else with_positive(loss)
        self.with_entropy, self.with_argmax = entropy, argmax
        self.splits = cdiv(loss.classes, self.compact.tilings.logits.columns)
        self.fields = partial_fields(loss, entropy or argmax)
        if with_exponentials and self.fields == Partial.MAX + 1:  # they are relative to `shifts`, and need no max
            self.fields -= 1
        self.diagnostics = DiagnosticPartials(diagnostics)
        self.partial_bytes = 4 * (self.fields + self.diagnostics.fields) * self.splits

    def allocate(self, chunk: int, hidden: Tensor | None = None) -> range:
        """Returns each chunk's first position."""
        self.chunk = chunk
        self.compact.hold_at_a_time(chunk, hidden)
        self.partials = self.compact.target_logits.new_empty((self.fields, self.splits, chunk))
        self.diagnostics.allocate(self.splits, chunk)
        return range(0, self.compact.tokens, chunk)

    def allocate_within(self, workspace_bytes: int) -> range:
        return self.allocate(statistics_chunk(self.compact.sizes, self.partial_bytes, workspace_bytes))

    def release(self) -> None:
        del self.partials
        self.diagnostics.release()
        self.compact.hold_at_a_time(self.chunk)

    def objective(self, argmax: Tensor | None) -> Objective:
        compact, entropy = self.compact, self.with_entropy
        return Objective(
            self.whole_loss,
            compact.linear_weight,
            compact.tokens,
            most_splits=self.splits,
            entropy=entropy,
            argmax=argmax,
        )

    def statistics(
        self,
        first: int,
        count: Tensor,
        exponentials: Any = None,
        shifts: Tensor | None = None,
        *,
        retry_count: Tensor | None = None,
        raised_shifts: Tensor | None = None,
        saved_logits: Any = None,
    ) -> None:
        launch(
            logit_statistics,
            self.compact.one_wave(self.compact.tilings.logits),
            hidden_row=self.compact.hidden_row(first),
            **self.compact.logit_arguments,
            count=count,
            partials=self.partials,
            exponentials=exponentials,
            shifts=shifts,
            retry_count=retry_count,
            raised_shifts=raised_shifts,
            saved_logits=saved_logits,
            mean_partials=self.diagnostics.means,
            square_partials=self.diagnostics.squares,
            first=first,
            capacity=self.chunk,
            WITH_ENTROPY=self.with_entropy,
            WITH_ARGMAX=self.with_argmax,
        )

    def statistics_and_save(self, first: int, saved: SavedLogits | None) -> None:
        compact, tiling = self.compact, self.compact.tilings.logits
        out = None if saved is None else compact.output(centred_logits(saved, compact.loss.classes), tiling)
        self.statistics(first, compact.count, saved_logits=out)
        if saved is not None:
            save_maxima(compact, saved, self.partials[Partial.MAX], first)


def forward(
    head: Head,
    loss: Loss,
    entropy: bool,
    argmax: Tensor | None,
    workspace_bytes: int,
    sampled: Sampled | None = None,
    saved_logits: SavedLogits | None = None,
    diagnostics: Diagnostics = NO_DIAGNOSTICS,
) -> Forward:
    """The statistics alone: one matmul, and no logits in memory but any `saved_logits`."""
    run = ChunkedForward(head, loss, entropy, argmax is not None, sampled, diagnostics=diagnostics)
    objective = run.objective(argmax)
    for first in run.allocate_within(workspace_bytes):
        run.statistics_and_save(first, saved_logits)
        objective.add(run.partials, run.compact.target_logits, first, run.compact.order)
        run.diagnostics.merge(run.compact, run.partials, objective.forward.rows, first, is_shifted=False)
    return objective.finish()


def shard_stats(
    head: Head,
    loss: Loss,
    entropy: bool,
    argmax: bool,
    workspace_bytes: int,
    out: ShardStats,
    saved_logits: SavedLogits | None,
) -> None:
    """A shard's statistics: one matmul, which fills any `saved_logits`."""
    run = ChunkedForward(head, loss, entropy, argmax)
    compact = run.compact
    for first in run.allocate_within(workspace_bytes):
        run.statistics_and_save(first, saved_logits)
        write_shard_stats(
            run.partials,
            compact.target_logits,
            loss,
            entropy,
            argmax,
            out,
            first,
            compact.order,
            most_splits=run.splits,
        )
