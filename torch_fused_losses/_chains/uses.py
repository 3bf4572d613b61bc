"""The ways to end a chain, in terms of its `Rows`. A new pattern here serves both `fuse` and the backends."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .forms import Form, Kind
from .passes import Rows

LOSSES = {"cross_entropy": Form(Kind.LOGITS), "nll_loss": Form(Kind.LOG_PROBS)}  # what each must be given
REDUCTIONS = ("logsumexp", "argmax", "sum", "mean")  # of a row to a number


class Reduction(NamedTuple):
    pattern: str
    statistics: tuple[str, ...]  # that it reads
    compute: Callable[[Rows], Any]


def _statistic(pattern: str, name: str) -> Reduction:
    return Reduction(pattern, (name,), lambda rows: rows.statistic(name))


_SUMS = {
    Kind.PROBS_TIMES_LOG_PROBS: Reduction("entropy", ("entropy",), lambda rows: -rows.statistic("entropy")),
    Kind.PROBS_TIMES_LOGITS: Reduction(
        "entropy", ("entropy", "lse"), lambda rows: -rows.statistic("entropy") + rows.statistic("lse")
    ),
    Kind.LOG_PROBS: Reduction("log_softmax + sum", ("lse",), Rows.log_prob_sums),
}


def reduction_of(name: str, form: Form) -> Reduction | None:
    if name == "logsumexp":
        return _statistic(name, "lse") if form.is_logits else None
    if name == "argmax":
        keeps_order = form.kind in (Kind.LOGITS, Kind.LOG_PROBS, Kind.PROBS) and form.factor > 0
        return _statistic(name, name) if keeps_order else None
    if (total := _SUMS.get(form.kind)) is None:
        return None
    return total._replace(
        compute=lambda rows: total.compute(rows) * (form.factor / rows.ops.classes if name == "mean" else form.factor)
    )


def loss_pattern(name: str) -> str:
    return name if name == "cross_entropy" else "log_softmax + nll_loss"


def gather_pattern(form: Form) -> str | None:
    return {Kind.LOGITS: "gather", Kind.LOG_PROBS: "log_softmax + gather"}.get(form.kind)


def gathered(rows: Rows, form: Form, index: Any, ids_per_row: int) -> Any:
    """A logit is its log-prob plus the log-sum-exp, which a program that takes that off again cancels exactly."""
    log_probs = rows.log_probs(index, ids_per_row)
    return log_probs + rows.statistic("lse")[:, None] if form.is_logits else log_probs * form.factor
