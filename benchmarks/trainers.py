"""The loss and backward of one step of TRL's real trainers on a random Qwen3, with and without `compat.trl`.

Generation and the optimizer, which are the same in both, are left out. Layers are checkpointed, as TRL's default is.
"""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import torch_fused_losses as tfl

from .contenders import Step
from .measure import judge, peak_mib, progress, race, summary

CONTENDERS = ("ours", "trl")


@dataclass(frozen=True)
class TrainerCase:
    """By default the student has Qwen3-0.6B's shape, and the teacher Qwen3-1.7B's."""

    trainer: str
    sequences: int = 8
    prompt: int = 256
    completion: int = 1792
    hidden: int = 1024
    teacher_hidden: int = 2048
    classes: int = 151936
    layers: int = 28
    dtype: torch.dtype = torch.bfloat16
    baseline: str = "trl"

    @property
    def title(self) -> str:
        return f"TRL's {self.trainer}Trainer, {self.sequences}x({self.prompt}+{self.completion}) tokens"


SUITES = {"trl": [TrainerCase("GRPO"), TrainerCase("Distillation")]}


def _model(case: TrainerCase, hidden: int, device: str) -> Any:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes: dict[str, Any] = dict(
        vocab_size=case.classes, hidden_size=hidden, intermediate_size=3 * hidden, num_hidden_layers=case.layers,
        num_attention_heads=16, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    with torch.device(device):
        model: Any = Qwen3ForCausalLM(Qwen3Config(**sizes))
    return model.to(case.dtype)


def _trainer(case: TrainerCase, device: str) -> Any:
    """Its tokenizer and its data are only there to be built with."""
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    arguments: dict[str, Any] = {
        "model": _model(case, case.hidden, device),
        "train_dataset": Dataset.from_list([{"prompt": ""}] * case.sequences),
        "processing_class": PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"),
    }
    settings = dict(per_device_train_batch_size=case.sequences, max_completion_length=case.completion, report_to="none")
    if case.trainer == "GRPO":
        arguments["reward_funcs"] = lambda completions, **_: [0.0] * len(completions)
        settings["num_generations"] = case.sequences
    else:
        arguments["teacher_model"] = _model(case, case.teacher_hidden, device)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, CI="1"):  # TRL then sends no telemetry
        config = getattr(trl, f"{case.trainer}Config")
        args = config(folder, bf16=case.dtype == torch.bfloat16, use_cpu=device == "cpu", **settings)
        trainer = getattr(trl, f"{case.trainer}Trainer")(args=args, **arguments)
    trainer.current_gradient_accumulation_steps = 1  # as the training loop sets it
    trainer.model.train().gradient_checkpointing_enable({"use_reentrant": False})
    return trainer


def _batch(case: TrainerCase, device: str) -> dict[str, Tensor]:
    """As the trainers prepare it from what they have generated."""
    batch = {"advantages": torch.randn(case.sequences)}
    for part, length in (("prompt", case.prompt), ("completion", case.completion)):
        batch[f"{part}_ids"] = torch.randint(2, case.classes, (case.sequences, length))
        batch[f"{part}_mask"] = torch.ones(case.sequences, length, dtype=torch.int64)
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    return {name: value.to(device) for name, value in batch.items()}


def make_steps(case: TrainerCase, device: str = "cuda") -> dict[str, Step]:
    """Each returns the loss and the gradient of the embedding, which is also the head. The floor has no head."""
    torch.manual_seed(0)
    trainer, batch = _trainer(case, device), _batch(case, device)
    model, parameters = trainer.model, list(trainer.model.parameters())
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)

    def differentiated(loss: Tensor) -> tuple[Tensor, ...]:
        return loss.detach(), torch.autograd.grad(loss, parameters)[0]

    def floor() -> tuple[Tensor, ...]:
        with torch.no_grad():
            for teacher in getattr(trainer, "teacher_models", {}).values():
                teacher.model(ids)
        return differentiated(model.model(ids).last_hidden_state.mean())

    def step(is_ours: bool) -> tuple[Tensor, ...]:
        (tfl.compat.trl.enable if is_ours else tfl.compat.trl.disable)()
        return differentiated(trainer.compute_loss(model, batch))

    return {"floor": floor, "ours": lambda: step(True), "trl": lambda: step(False)}


def measure(case: TrainerCase, names: Sequence[str], rounds: int) -> dict[str, Any]:
    """Errors are against TRL's own results, since the models are too large for float64 copies."""
    torch.cuda.empty_cache()
    steps = make_steps(case)
    try:
        wanted = [tensor.double() for tensor in steps["trl"]()]
        results: dict[str, dict[str, Any]] = {}
        for name in (name for name in CONTENDERS if name in names):
            progress(f"preparing {name}")
            results[name] = judge(steps[name], wanted)
        progress("timing")
        times = race({name: steps[name] for name in ("floor", *results)}, rounds, close=())
    finally:
        tfl.compat.trl.disable()
    return summary(case, results, times, 1.0) | {"floor_mib": peak_mib(steps["floor"])}
