"""What the backend does to a function, as a report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._chains.findings import Finding
from .._deferred import report
from .._deferred.settings import is_fused
from . import _backend
from ._dynamo_internals import is_compiled


@dataclass(frozen=True)
class Explanation:
    """Print it for a line on each entry.

    Attributes:
        findings: The losses that the backend recognised, fused or not.
        graph_breaks: The `file:line` of each graph break.
    """

    findings: tuple[Finding, ...]
    graph_breaks: tuple[str, ...]

    def __str__(self) -> str:
        nothing = (
            "Found no cross_entropy, softmax or embedding_bag, and no log_softmax with nll_loss, gather or kl_div. "
            "Code that is compiled with another backend is not looked into."
        )
        breaks = (f"{place}: the graph breaks. TORCH_LOGS=graph_breaks says why." for place in self.graph_breaks)
        return "\n".join([*(map(str, self.findings) if self.findings else [nothing]), *breaks])


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call `fn(*args, **kwargs)` once through the `fused_losses` backend, and report what was fused and what was not.

    A model that `fuse` has changed is called as it is, with no compiler.
    If `fn` is already compiled with one of this package's backends, the report is on that one. Inductor does not run.
    As `torch.compiler.reset()` does, this makes every compiled function trace again on its next call.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {type(fn).__name__}")
    findings: list[Finding] = []
    if is_fused(fn) and not is_compiled(fn):
        noting = report.observer.set(findings.append)
        try:
            fn(*args, **kwargs)
        finally:
            report.observer.reset(noting)
        return Explanation(tuple(findings), ())
    breaks: list[str] = []

    def observe(found: list[Finding], graph_break: str | None) -> None:
        findings.extend(found)
        if graph_break:
            breaks.append(graph_break)

    # A graph that is already cached would not reach the backend, and one cached now would never reach Inductor.
    torch.compiler.reset()
    token = _backend.observer.set(observe)
    try:
        (fn if is_compiled(fn) else torch.compile(fn, backend=_backend.fused_losses))(*args, **kwargs)
    finally:
        _backend.observer.reset(token)
        torch.compiler.reset()
    return Explanation(tuple(findings), tuple(dict.fromkeys(breaks)))
