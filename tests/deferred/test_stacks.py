"""A fused model under the libraries that people train with, each run for real beside the unfused model."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from architectures import verdict
from fusing import V, findings, llama, loss_and_gradients, text
from peft import LoraConfig, get_peft_model

import torch_fused_losses as tfl

LOSS, STATS, REAL = "linear_cross_entropy", "linear_token_stats", None


def own_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


def accuracy(prediction):
    ids = prediction.predictions
    return {"accuracy": ((ids if ids.ndim == 2 else ids.argmax(-1)) == prediction.label_ids).mean()}


# The training arguments, the trainer's own, and the ops that a run calls.
TRAINERS = {
    "accumulation": ({"gradient_accumulation_steps": 2}, {}, {LOSS}),
    "checkpointing": ({"gradient_checkpointing": True}, {}, {LOSS}),
    "label smoothing": ({"label_smoothing_factor": 0.1}, {}, {STATS}),
    "compute_loss_func": ({}, {"compute_loss_func": own_loss}, {LOSS}),
    "compute_metrics": ({}, {"compute_metrics": accuracy}, {LOSS, REAL}),
    "metrics of the argmax": (
        {},
        {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)},
        {LOSS, STATS},
    ),
    "bf16": ({"bf16": True}, {}, {LOSS}),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_trainer(tmp_path, where, name):
    settings, options, ops = TRAINERS[name]
    plain, rows = llama(use_cache=False), text(rows=(12, 7))
    data = [{key: values[row] for key, values in rows.items()} for row in range(12)]

    def run(model):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, per_device_train_batch_size=2, per_device_eval_batch_size=5, optim="sgd",
            learning_rate=0.1, use_cpu=where == "cpu", save_strategy="no", report_to=[], disable_tqdm=True, **settings,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, **options)
        losses = trainer.train().training_loss, trainer.evaluate()
        return losses[0], losses[1]["eval_loss"], losses[1].get("eval_accuracy", 0), model.state_dict()

    with findings() as found:
        ours = run(tfl.fuse(copy.deepcopy(plain), always=True))
    tolerance = 1e-2 if name == "bf16" else 1e-5
    torch.testing.assert_close(ours, run(plain), rtol=tolerance, atol=tolerance)
    assert set(found) == ops


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning(where):
    lightning = pytest.importorskip("lightning")

    class Training(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            return F.cross_entropy(self.model(batch["input_ids"]).logits.mT, batch["labels"])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run(model):
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = lightning.Trainer(accelerator=where, devices=1, max_epochs=1, accumulate_grad_batches=2, **quiet)
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        trainer.fit(Training(model), loader, loader)
        return model.state_dict()

    plain, batches = llama(), [text() for _ in range(4)]
    with findings() as found:
        ours = run(tfl.fuse(copy.deepcopy(plain), always=True))
    torch.testing.assert_close(ours, run(plain))
    assert set(found) == {LOSS}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("causal", name) for name in ("gpt2", "gemma2", "cohere", "granite", "mixtral", "mamba")),
        ("masked", "bert"),
        ("encoder-decoder", "bart"),
        ("encoder-decoder", "t5"),
        ("vision-language", "llava"),
    ],
)
def test_a_sample_of_the_architectures(kind, name):
    """`make architectures` tries them all."""
    assert verdict(kind, name) == ("fused", "")


ADAPTERS = {
    "on the blocks": ({"target_modules": ["q_proj"]}, LOSS),
    "on the head": ({"target_modules": ["q_proj", "lm_head"], "lora_alpha": 24, "lora_dropout": 0.3}, LOSS),
    "with a bias": ({"target_modules": ["lm_head"], "lora_bias": True}, LOSS),
    "a trained copy of the head": ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, LOSS),
    "DoRA": ({"target_modules": ["lm_head"], "use_dora": True}, REAL),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning")
@pytest.mark.parametrize("order", ["fuse first", "adapt first"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_peft(where, name, order):
    (settings, op), base, inputs = ADAPTERS[name], llama().to(where), text(where)

    def adapted(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(init_lora_weights=False, **settings))

    plain = adapted(copy.deepcopy(base))
    fused = adapted(tfl.fuse(base, always=True)) if order == "fuse first" else tfl.fuse(adapted(base), always=True)
    with findings() as found:
        torch.testing.assert_close(loss_and_gradients(fused, inputs), loss_and_gradients(plain, inputs))
    assert set(found) == {op}


def test_a_copy_keeps_a_head_that_peft_trains_whole():
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    plain = get_peft_model(llama(), LoraConfig(**settings))
    twin, inputs = copy.deepcopy(tfl.fuse(copy.deepcopy(plain))), text()
    torch.testing.assert_close(twin.state_dict(), plain.state_dict())
    with findings() as found:
        torch.testing.assert_close(loss_and_gradients(twin, inputs), loss_and_gradients(plain, inputs))
    assert found == [LOSS]


@pytest.mark.parametrize(
    ("config", "op"), [("Int8WeightOnlyConfig", LOSS), ("Int8DynamicActivationInt8WeightConfig", REAL)]
)
def test_a_frozen_quantized_head(config, op):
    """A head that also quantizes its input is no matmul of ours, and passes on no gradient."""
    quantization = pytest.importorskip("torchao.quantization")
    plain, inputs = llama(), text()
    quantization.quantize_(plain.lm_head.requires_grad_(False), getattr(quantization, config)(version=2))
    results = loss_and_gradients if op else torch.no_grad()(lambda model, inputs: model(**inputs).loss)
    expected = results(plain, inputs)
    with findings() as found:
        torch.testing.assert_close(results(tfl.fuse(plain), inputs), expected)
    assert found == [op]


@pytest.mark.parametrize("order", ["fuse first", "offload first"])
def test_accelerates_offloading(tmp_path, where, order):
    from accelerate import disk_offload

    model, inputs = llama().to(where).eval(), text(where)
    with torch.no_grad():
        expected = model(**inputs)
        steps = [lambda: tfl.fuse(model, always=True), lambda: disk_offload(model, tmp_path, torch.device(where))]
        for step in steps if order == "fuse first" else steps[::-1]:
            step()
        with findings() as found:
            output = model(**inputs)
            assert found == [LOSS] and model.lm_head.weight.is_meta
            torch.testing.assert_close((output.loss, output.logits + 0), (expected.loss, expected.logits))


def test_a_step_makes_nothing_as_large_as_the_logits():
    tokens, classes, largest = 512, 16 * V * 8, []
    model = llama()
    model.resize_token_embeddings(classes, mean_resizing=False)
    inputs = text(rows=(4, tokens // 4))
    for step in (lambda: None, lambda: tfl.fuse(model, workspace_bytes=2**20)):
        step()
        with torch.profiler.profile(profile_memory=True) as profile:
            output = model(**inputs)
            output.loss.backward()
        largest.append(max(event.self_cpu_memory_usage for event in profile.events()))
    assert largest[0] >= 4 * tokens * classes > 4 * largest[1]
