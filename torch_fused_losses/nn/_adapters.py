"""Keeping `target` away from adapters, which take whatever a `LinearHead` returns for logits.

A module cannot see who calls it, and some adapters never call the layer that they wrap. So the check is a hook on the
adapter. It is copied and pickled with the adapter, and is gone once the adapter is unloaded.
"""

import inspect
from typing import Any

from torch.nn import Module

# PEFT's tuners keep the layer that they wrap as `base_layer`. Its wrapper for trainable tokens keeps such a tuner as
# `token_adapter`, and passes it no keywords. That for `modules_to_save` only chooses a copy, so it gives the loss.
_WRAPPED = ("base_layer", "token_adapter")

ADAPTED = (
    "an adapter wraps this LinearHead and would return logits in place of the loss: take the logits with head(x) and "
    "pass them to cross_entropy, or adapt the weight with torch.nn.utils.parametrize"
)


def _refuse_target(adapter: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if kwargs.get("target") is not None:
        raise RuntimeError(ADAPTED)


def is_guarded(module: Module | None) -> bool:
    return _refuse_target in getattr(module, "_forward_pre_hooks", {}).values()


def guard_if_adapter(parent: Module, name: str) -> None:
    """`parent` is taking a head, or an adapter of one, as its child `name`."""
    # A module that names `target` knows what to do with it.
    if name in _WRAPPED and not is_guarded(parent) and "target" not in inspect.signature(parent.forward).parameters:
        parent.register_forward_pre_hook(_refuse_target, with_kwargs=True)
