"""Writing a function as source code, for the few that run in every call.

A loop over a description of the work takes several times as long as the same work written out once.
"""

from collections.abc import Callable, Sequence
from typing import Any


class Source:
    """The objects that a function refers to, and then the function."""

    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        """An expression for this very object, which the function keeps alive."""
        if value is None or type(value) in (int, bool):
            return repr(value)
        self._objects[name := f"constant{len(self._objects)}"] = value
        return name

    def define(self, name: str, parameters: str, lines: Sequence[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def {name}({parameters}):", *lines])
        exec(compile(text, f"<torch_fused_losses: {name}>", "exec"), self._objects)
        return self._objects.pop(name)  # or the function would be in a cycle with its globals


def as_tuple(expressions: Sequence[str]) -> str:
    return f"({''.join(f'{each}, ' for each in expressions)})"
