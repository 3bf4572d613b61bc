"""A few steps of each of TRL's trainers on a tiny model, with nothing downloaded and nothing reported."""

import os
import random
import tempfile
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from fusing import V, llama

import torch_fused_losses as tfl
from torch_fused_losses._runtime.op import Op

WORDS = [f"w{number}" for number in range(V - 3)]
TIMINGS = "runtime", "per_second", "time", "mfu"


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    by_word = Tokenizer(
        models.WordLevel({word: id for id, word in enumerate(["<pad>", "<unk>", "<eos>", *WORDS])}, "<unk>")
    )
    by_word.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=by_word, pad_token="<pad>", unk_token="<unk>", eos_token="<eos>")


def examples(*columns):
    from datasets import Dataset

    draw = random.Random(0)

    def value(column, row):
        return (
            row % 2 == 0
            if column == "label"
            else "".join(f" {word}" for word in draw.sample(WORDS, draw.randint(2, 7)))
        )

    return Dataset.from_list([{column: value(column, row) for column in columns} for row in range(16)])


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def model_of(seed, **changes):
    torch.manual_seed(seed)
    return llama(**{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2} | changes)


SAMPLING = {"max_completion_length": 6, "temperature": 0.8}
ON_POLICY = {"num_generations": 2, "beta": 0.1, **SAMPLING}
# Each trainer's columns, and the settings that make it compute the most.
TRAINERS = {
    "SFT": (("prompt", "completion"), {}),
    "DPO": (("prompt", "chosen", "rejected"), {"use_weighting": True}),
    "KTO": (("prompt", "completion", "label"), {}),
    "GRPO": (("prompt",), {**ON_POLICY, "entropy_coef": 0.05}),
    "RLOO": (("prompt",), ON_POLICY),
    "Distillation": (("prompt",), {**SAMPLING, "beta": 0.5}),
}


def build(name, folder, device="cpu", change_model=lambda model: model, lora=None, **settings):
    """`lora` holds the arguments of a `LoraConfig`."""
    import peft
    import trl

    columns, own = TRAINERS[name]
    usual = dict(
        max_steps=3, per_device_train_batch_size=4, logging_steps=1, use_cpu=device == "cpu", bf16=False,
        optim="sgd", learning_rate=0.1, max_grad_norm=0,  # Adam and clipping would hide a gradient of the wrong size
        gradient_checkpointing=False, save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    config = getattr(trl, f"{name}Config")(folder, **usual | own | settings)
    model, others = model_of(0), {}
    if name in ("GRPO", "RLOO"):  # they load their reference from where the model came from
        model.save_pretrained(folder)
        model.config._name_or_path = folder
        others = {"reward_funcs": reward}
    elif name == "Distillation":
        others = {"teacher_model": change_model(model_of(1, hidden_size=24))}
    elif name != "SFT" and lora is None:
        others = {"ref_model": change_model(model_of(1))}
    return getattr(trl, f"{name}Trainer")(
        change_model(model),
        args=config,
        train_dataset=examples(*columns),
        processing_class=tokenizer(),
        peft_config=None if lora is None else peft.LoraConfig(r=2, init_lora_weights=False, **lora),
        **others,
    )


@contextmanager
def ops_that_run():
    names, run = [], Op._run

    def noting(op, *args):
        names.append(op.name)
        return run(op, *args)

    with mock.patch.object(Op, "_run", noting):
        yield names


@contextmanager
def enabled(**options):
    """TRL's own heads fail meanwhile, so none of the work can be theirs."""
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer import distillation_trainer

    tfl.compat.trl.enable(**options)
    try:
        with (
            mock.patch.object(ChunkedLogProbFunction, "apply", None),
            mock.patch.object(distillation_trainer, "ChunkedDivergenceFunction", None, create=True),
        ):
            yield
    finally:
        tfl.compat.trl.disable()


@contextmanager
def scratch():
    """A folder for a trainer, whose settings in the environment and in Accelerate do not outlive it."""
    from accelerate.state import AcceleratorState

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, CI="1"):  # TRL then sends no telemetry
        try:
            yield folder
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


class Run(NamedTuple):
    logs: list
    updates: dict  # by how much each trained parameter has changed
    ops: list


def train(trainer):
    before = {name: each.detach().clone() for name, each in trainer.model.named_parameters()}
    with ops_that_run() as ops:
        trainer.train()
    logs = [
        {name: value for name, value in entry.items() if not any(word in name for word in TIMINGS)}
        for entry in trainer.state.log_history
    ]
    updates = {name: each.detach() - before[name] for name, each in trainer.model.named_parameters()}
    return Run(logs, {name: update for name, update in updates.items() if update.any()}, ops)


def run(name, **options):
    with scratch() as folder:
        return train(build(name, folder, **options))


def assert_same(ours, theirs, tolerance=1e-4):
    assert ours.ops and not theirs.ops
    assert len(theirs.logs) > 1 and theirs.updates
    torch.testing.assert_close(ours.logs, theirs.logs, rtol=tolerance, atol=tolerance / 10)
    assert ours.updates.keys() == theirs.updates.keys()
    for name, update in theirs.updates.items():
        assert (ours.updates[name] - update).norm() <= tolerance * update.norm(), name
