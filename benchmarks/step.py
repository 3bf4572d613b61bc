"""Forward and backward of Transformers' Qwen3, with each way to compute its loss."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import torch_fused_losses as tfl

from .cases import Case
from .contenders import Step
from .measure import CLOSE, judge, peak_mib, preparing, progress, race, summary

SEQUENCE = 2048
LAYERS = 28
DROP = "fused_losses_drop_logits"
LONG_CHUNKS = 32  # Liger's `chunk_mem_const` for 4096 tokens, whose logits take about our default workspace

Forward = Callable[..., Tensor]  # from a batch to its loss
_peaks: dict[str, float] = {}  # the cases share their CUDA graphs, and only the first sees one recorded


@functools.cache
def _unfused_model(hidden: int, classes: int, dtype: torch.dtype) -> Any:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes: dict[str, Any] = dict(
        vocab_size=classes, hidden_size=hidden, intermediate_size=3 * hidden, num_hidden_layers=LAYERS,
        num_attention_heads=16, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device("cuda"):
        model: Any = Qwen3ForCausalLM(Qwen3Config(**sizes))
    return model.to(dtype).train()


def _twin(model: Any) -> Any:
    """Other modules on the same parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _by_layer(model: Any) -> Any:
    """Each layer compiled on its own, and left so by a `torch.compile` around the model."""
    model = _twin(model)
    for layer in model.model.layers:
        layer.compile()
    model.model.forward = torch.compiler.disable(model.model.forward)
    return model


def _loss_of(model: Any) -> Forward:
    return lambda **batch: model(**batch).loss


def _compiled_loss(model: Any) -> Forward:
    """The best that stock `torch.compile` can do: a function that does not return the logits."""

    @torch.compile
    def loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return model.loss_function(model.lm_head(hidden), labels, model.config.vocab_size)

    return lambda input_ids, labels: loss(model.model(input_ids).last_hidden_state, labels)


def _liger(model: Any, layers: bool, head: bool = True) -> Forward:
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3
    from transformers.models.qwen3 import modeling_qwen3

    # Liger also patches the module that the other contenders use.
    with mock.patch.dict(vars(modeling_qwen3)):
        apply_liger_kernel_to_qwen3(
            rope=layers, rms_norm=layers, swiglu=layers, fused_linear_cross_entropy=head, model=model
        )
        rotary = modeling_qwen3.apply_rotary_pos_emb
    return mock.patch.object(modeling_qwen3, "apply_rotary_pos_emb", rotary)(_loss_of(model))


def _fused(precision: str, compiled: bool) -> Callable[[Any], Forward]:
    if not compiled:
        return lambda model: _loss_of(tfl.fuse(_twin(model), precision=precision))
    options: dict[str, Any] = {"fused_losses.precision": precision}
    return lambda model: _loss_of(torch.compile(_by_layer(model), backend=DROP, options=options))


CONTENDERS: dict[str, Callable[[Any], Forward]] = {
    "ours": _fused("exact", compiled=True),
    "ours-fp8_gradients": _fused("fp8_gradients", compiled=True),
    "ours-fp8": _fused("fp8", compiled=True),
    "ours-logits": lambda model: _loss_of(torch.compile(_by_layer(model), backend="fused_losses")),
    "eager": lambda model: _loss_of(_by_layer(model)),
    "compile": lambda model: _compiled_loss(_by_layer(model)),
    "compile-logits": lambda model: _loss_of(torch.compile(_by_layer(model))),
    "liger": lambda model: _liger(_by_layer(model), layers=False),
    "liger-all": lambda model: _liger(_twin(model), layers=True),
    # The whole model as one graph, which takes minutes to compile.
    "ours-replayed": lambda model: _loss_of(torch.compile(model, backend=DROP, mode="reduce-overhead", fullgraph=True)),
    "compile-replayed": lambda model: torch.compile(_loss_of(model), mode="reduce-overhead", fullgraph=True),
}

UNCOMPILED: dict[str, Callable[[Any], Forward]] = {
    "ours": _fused("exact", compiled=False),
    "ours-fp8_gradients": _fused("fp8_gradients", compiled=False),
    "ours-fp8": _fused("fp8", compiled=False),
    "eager": _loss_of,
    "liger": lambda model: _liger(_twin(model), layers=False),
    "liger-tuned": lambda model: functools.partial(UNCOMPILED["liger"](model), chunk_mem_const=LONG_CHUNKS),
    "liger-all": CONTENDERS["liger-all"],
    "liger-all-tuned": lambda model: functools.partial(UNCOMPILED["liger-all"](model), chunk_mem_const=LONG_CHUNKS),
    "ours-liger-layers": lambda model: _liger(tfl.fuse(_twin(model)), layers=True, head=False),
}
BY_USE = {"step": CONTENDERS, "uncompiled": UNCOMPILED}


@functools.cache
def _forward(name: str, use: str, model: Any) -> Forward:
    if name != "floor":
        return BY_USE[use][name](model)
    body = (_by_layer(model) if use == "step" else model).model
    return lambda input_ids, labels: body(input_ids).last_hidden_state.mean()


def make_step(name: str, case: Case) -> Step:
    """It returns the loss and the gradient of the embedding, which is also the output layer."""
    model = _unfused_model(case.hidden, case.classes, case.dtype)
    forward, parameters = _forward(name, case.use, model), list(model.parameters())
    torch.manual_seed(0)
    ids = torch.randint(case.classes, (case.tokens // SEQUENCE, SEQUENCE), device="cuda")
    labels = ids.masked_fill(torch.rand(ids.shape, device="cuda") < case.ignored, -100)

    def step() -> tuple[Tensor, ...]:
        torch.compiler.cudagraph_mark_step_begin()
        loss = forward(input_ids=ids, labels=labels)
        return loss.detach(), torch.autograd.grad(loss, parameters)[0]

    return step


def _graph_launches(step: Step) -> int:
    with torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.name == "cudaGraphLaunch" for event in profile.events() or ())


def measure(case: Case, names: Sequence[str], rounds: int) -> dict[str, Any]:
    """Errors are against the eager loss, since the model is too large for a float64 copy."""
    wanted = [tensor.double() for tensor in make_step("eager", case)()]
    steps = {"floor": make_step("floor", case)}
    results: dict[str, dict[str, Any]] = {}
    for name in (name for name in names if name in BY_USE[case.use]):
        with preparing(name, results):
            results[name] = judge(step := make_step(name, case), wanted)
            if name.endswith("replayed"):  # the peak is that of the recording, since a replay allocates nothing
                results[name]["peak_mib"] = _peaks.setdefault(name, results[name]["peak_mib"])
            steps[name] = step
    progress("timing")
    floor_mib, times = peak_mib(steps["floor"]), race(steps, rounds, close=CLOSE if case.use == "step" else ())
    for name in (name for name in steps if name.endswith("replayed")):
        results[name]["graph_launches"] = launches = _graph_launches(steps[name])
        progress(f"{name} launches {launches} CUDA graphs a step")
    return summary(case, results, times, 1.0) | {"floor_mib": floor_mib}
