"""TRL's own trainers on our ops. Only `enable` needs TRL installed, and only it imports TRL."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from ..functional._head import WORKSPACE_BYTES, checked_workspace
from ._trl_heads import Heads
from ._trl_sft import announcing_sums

__all__ = ["disable", "enable"]

_LOG_PROBS, _DIVERGENCE = "_ChunkedLogProbFunction", "_chunked_divergence_loss"
# A replacement that nothing calls would leave TRL's own code running in silence.
_CALLS = {
    **{f"trl.trainer.{name}_trainer": "add_fused_lm_head" for name in ("sft", "dpo", "kto", "grpo", "rloo")},
    "trl.trainer.utils": _LOG_PROBS,
    "trl.trainer.distillation_trainer": _DIVERGENCE,
}


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    replacement: Any


_heads = Heads(WORKSPACE_BYTES)
_patches: list[_Patch] = []


def enable(*, workspace_bytes: int = WORKSPACE_BYTES) -> None:
    """Have TRL's SFT, DPO, KTO, GRPO, RLOO and distillation trainers compute their heads with our ops.

    It acts on this process, and also on trainers that are already built. A second call only sets the workspace. If the
    installed TRL differs in the functions that are replaced, it raises and changes nothing.

    Args:
        workspace_bytes: How much memory a call may take besides its gradients. Less is slower.
    """
    workspace_bytes = checked_workspace(workspace_bytes)
    if not _patches:
        _patches.extend(_checked_patches())
        for owner, name, _, replacement in _patches:
            setattr(owner, name, replacement)
    _heads.workspace_bytes = workspace_bytes


def disable() -> None:
    """Give TRL its own functions back. Without an earlier `enable`, it does nothing."""
    while _patches:
        owner, name, original, replacement = _patches.pop()
        if getattr(owner, name) is replacement:  # or another library has since put its own there
            setattr(owner, name, original)


def _checked_patches() -> list[_Patch]:
    if importlib.util.find_spec("trl") is None:
        raise ModuleNotFoundError("compat.trl.enable needs TRL: pip install 'torch-fused-losses[trl]'", name="trl")
    for module, name in _CALLS.items():
        if name not in _names_used_in(module):
            raise _refusal(f"{module} does not use {name}")
    utils, sft, distillation = (
        importlib.import_module(f"trl.trainer.{name}") for name in ("utils", "sft_trainer", "distillation_trainer")
    )
    log_probs, divergence = _member(utils, _LOG_PROBS), _member(distillation, _DIVERGENCE)
    _check_parameters(_LOG_PROBS, _parameters(_member(log_probs, "forward"))[1:], _heads.apply)
    if (results := len(_parameters(_member(log_probs, "backward"))) - 1) != Heads.RESULTS:
        raise _refusal(f"{_LOG_PROBS} has {results} results instead of {Heads.RESULTS}")
    _check_parameters(_DIVERGENCE, _parameters(divergence), _heads.divergence_loss)
    _member(utils, "maybe_gather_lm_head_ctx")
    compute_loss = sft.SFTTrainer.compute_loss
    return [
        _Patch(utils, _LOG_PROBS, log_probs, _heads),
        _Patch(distillation, _DIVERGENCE, divergence, _heads.divergence_loss),
        _Patch(sft.SFTTrainer, "compute_loss", compute_loss, announcing_sums(compute_loss)),
    ]


def _refusal(difference: str) -> RuntimeError:
    version = getattr(importlib.import_module("trl"), "__version__", "of an unknown version")
    return RuntimeError(
        f"compat.trl cannot run TRL {version}, and has changed nothing: {difference}. "
        "Install trl==1.20.0, or train without compat.trl.enable()"
    )


def _member(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _refusal(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")
    return getattr(owner, name)


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _functions_in(constant)


def _names_used_in(module: str) -> set[str]:
    """By its functions and methods. The module is not run, since some import vLLM."""
    spec: Any = importlib.util.find_spec(module)
    functions = () if spec is None else _functions_in(spec.loader.get_code(module))
    return {name for function in functions for name in function.co_names}


def _parameters(function: Callable[..., Any]) -> list[str]:
    """Each with its default, if it has one."""
    return [str(each.replace(annotation=each.empty)) for each in inspect.signature(function).parameters.values()]


def _check_parameters(name: str, theirs: list[str], replacement: Callable[..., Any]) -> None:
    if theirs != (ours := _parameters(replacement)):
        added, missing = ([each for each in a if each not in b] for a, b in ((theirs, ours), (ours, theirs)))
        changes = [f"{verb} {', '.join(names)}" for verb, names in (("takes", added), ("lacks", missing)) if names]
        raise _refusal(f"{name} {' and '.join(changes) or 'takes its arguments in another order'}")
