"""`fuse` and `unfuse`: finding a model's output layer, and making it return deferred logits."""

import copy
import warnings
from functools import cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from ._chains.findings import Obstacle
from ._deferred import report
from ._deferred.internals import child_named, has_zero_3_replaced_linear, register_deep_copy
from ._deferred.matmul import Matmul, against_deferring
from ._deferred.settings import ATTRIBUTE, Settings, settings_of
from ._deferred.tensor import defer
from ._ops.fp8.choice import checked_precision
from ._runtime.torch_internals import is_differentiated_by_transform, is_exporting, is_observed
from .compiler._fused_models import mark_logits
from .functional._head import WORKSPACE_BYTES, checked_workspace

Model = TypeVar("Model", bound=Module)

_USUAL_NAMES = ("lm_head", "head", "output")


class _DeferringLinear(TorchFunctionMode):
    """Defers the first `F.linear` of a layer's call. The layer's hooks run as usual, so its weight is there."""

    def __init__(self, layer: Module, settings: Settings) -> None:
        super().__init__()
        self._layer, self._settings, self.has_met_linear = layer, settings, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not F.linear or self.has_met_linear or "out" in kwargs or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        self.has_met_linear = True
        return self._linear(*args, **kwargs)

    def _linear(self, input: Any, weight: Any, bias: Any = None) -> Any:
        obstacle = against_deferring(input, weight, bias, self._settings)
        if obstacle is None and (is_observed([input]) or is_differentiated_by_transform([input, weight, bias])):
            obstacle = Obstacle("a tracer, a dispatch mode or `torch.func` is watching", "Train without it", False)
        if obstacle is None:
            return defer(Matmul(self._layer, self._settings, input, weight, bias))
        logits = F.linear(input, weight, bias)
        report.not_fused(self._settings, obstacle, logits.requires_grad is True)
        return logits


def _fused_copy(layer: Module, memo: dict[int, Any]) -> Module:
    """`deepcopy` would otherwise go the way of a pickle, and unfuse it."""
    memo[id(layer)] = twin = object.__new__(type(layer))
    twin.__setstate__(copy.deepcopy(Module.__getstate__(layer), memo))
    return twin


@cache
def _deferring(kind: Any) -> Any:
    """A subclass with the same name. Unlike a patched `forward`, it is right in a copy or a replica of the layer."""

    class Deferring(kind):
        _unfused_class = kind

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(self, Deferring):  # a compiled layer still calls this after `unfuse`
                return self(*args, **kwargs)
            settings = settings_of(self)
            if settings is None or "target" in kwargs:  # a `LinearHead` then returns its loss
                return super().__call__(*args, **kwargs)
            if torch.compiler.is_compiling():
                result = super().__call__(*args, **kwargs)
                if not is_exporting():
                    mark_logits(self, result, settings.key)
                return result
            with _DeferringLinear(self, settings) as mode:
                result = super().__call__(*args, **kwargs)
            if not mode.has_met_linear:
                reason = "the output layer does not call `F.linear`, or is compiled on its own"
                obstacle = Obstacle(reason, "Keep the head in a `torch.nn.Linear`, and compile the model or its blocks")
                if has_zero_3_replaced_linear():
                    obstacle = Obstacle("DeepSpeed's ZeRO-3 has replaced `F.linear`", "Use stage 2, or `fully_shard`")
                report.not_fused(settings, obstacle, getattr(result, "requires_grad", False) is True)
            return result

        def __reduce_ex__(self, protocol: Any) -> Any:
            """A pickle holds the layer as it was, and opens without this package."""
            if type(self) is not Deferring:
                return super().__reduce_ex__(protocol)
            state = dict(super().__getstate__())
            state.pop(ATTRIBUTE, None)
            return object.__new__, (kind,), state

    register_deep_copy(Deferring, _fused_copy)
    Deferring.__name__, Deferring.__qualname__, Deferring.__module__ = kind.__name__, kind.__qualname__, kind.__module__
    return Deferring


def _find_head(model: Module, head: Module | str | None) -> Module:
    if isinstance(head, str):
        try:
            return model.get_submodule(head)
        except AttributeError as error:
            raise ValueError(f"head={head!r} names no submodule of the model: {error}") from None
    if head is not None:
        if not isinstance(head, Module):
            raise TypeError(f"head must be a module or its name, got {type(head).__name__}")
        if head not in model.modules():
            raise ValueError("head is not one of the model's modules")
        return head
    output_embeddings: Any = getattr(model, "get_output_embeddings", lambda: None)
    for found in (output_embeddings(), *(getattr(model, name, None) for name in _USUAL_NAMES)):
        if isinstance(found, Module):
            return found
    raise ValueError(
        f"{type(model).__name__} has no get_output_embeddings() and no child named lm_head, head or output: "
        "pass its output layer, as in fuse(model, head='classifier'). Fuse a model before DDP wraps it"
    )


def _output_layers(head: Module) -> list[Module]:
    """The head's last `Linear` and any others of its width, such as an adapter's. Without one, the head itself."""
    layers = [each for each in head.modules() if isinstance(each, torch.nn.Linear)]
    return [each for each in layers if each.out_features == layers[-1].out_features] or [head]


def _install(head: Module, settings: Settings) -> None:
    for layer in _output_layers(head):
        kind: Any = type(layer)
        if not hasattr(kind, "_unfused_class") and is_parametrized(layer):
            kind.__bases__ = (_deferring(*kind.__bases__),)  # a parametrization's class must stay on top
        elif not hasattr(kind, "_unfused_class"):
            layer.__class__ = _deferring(kind)
        vars(layer)[ATTRIBUTE] = settings


def _follow_replacement(parent: Module, name: str, new: Module | None) -> None:
    """Resizing the vocabulary, and adding an adapter, put another module in the head's place."""
    old = child_named(parent, name)
    if old is not None and new is not None and (settings := vars(old).get(ATTRIBUTE)):
        if any(True for _ in new.parameters()):
            _install(new, settings)


@cache
def _follow_replacements() -> None:
    register_module_module_registration_hook(_follow_replacement)


def _check_model(model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def fuse(
    model: Model,
    *,
    head: Module | str | None = None,
    workspace_bytes: int = WORKSPACE_BYTES,
    always: bool = False,
    precision: str = "exact",
) -> Model:
    """Fuse a model's output layer with whatever loss is taken of its logits, in place and with no compiler.

    The model still returns its logits. They are computed only if something other than a known loss reads them.

    Args:
        head: The output layer, or its name. By default it is `get_output_embeddings()`, or else a child named
            `lm_head`, `head` or `output`.
        workspace_bytes: How much memory a call may take besides its gradients. Less is slower.
        always: On a GPU, also fuse calls that are too small to gain.
        precision: That of `linear_cross_entropy`, and of the statistics that share its pass. Any other use of the
            logits stays exact, with one warning if it trains.
    """
    _check_model(model)
    settings = Settings(checked_workspace(workspace_bytes), always, checked_precision(precision))
    found = _find_head(model, head)
    if any(map(torch.nn.parameter.is_lazy, found.parameters())):
        raise ValueError("the output layer is lazy, and changes its class in its first call: fuse the model after that")
    if any(isinstance(each, torch.jit.ScriptModule) for each in _output_layers(found)):
        warnings.warn("the output layer is a TorchScript module, which cannot be fused", stacklevel=2)
        return model
    _follow_replacements()
    _install(found, settings)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place. A model that is not fused stays as it is."""
    _check_model(model)
    for layer in model.modules():
        vars(layer).pop(ATTRIBUTE, None)
        if "_unfused_class" in vars(type(layer)):  # FSDP may have put a class of its own on top of ours
            layer.__class__ = vars(type(layer))["_unfused_class"]
    return model
