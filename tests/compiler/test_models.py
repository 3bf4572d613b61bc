"""Unmodified models through the backends."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ROOT, examples_of
from reference import assert_as_accurate
from rewriting import DROP, KEEP, InFloat64
from torch import nn
from torch._dynamo.utils import counters
from transformers.modeling_outputs import CausalLMOutput

import torch_fused_losses as tfl

pytestmark = pytest.mark.usefixtures("any_size")
V = 101
SMALL = dict(vocab_size=V, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2)
DECODER = SMALL | dict(num_key_value_heads=2, head_dim=16, use_cache=False, initializer_range=0.2)
NO_DROPOUT = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


class NanoGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix, self.norm = nn.Embedding(V, 32), nn.Linear(32, 96), nn.LayerNorm(32)
        self.head = nn.Linear(32, V, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, input_ids, labels):
        x = self.embedding(input_ids)
        x = x + F.scaled_dot_product_attention(*self.mix(x)[:, None].split(32, dim=-1), is_causal=True)[:, 0]
        logits = self.head(self.norm(x))
        loss = F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1))
        return CausalLMOutput(loss=loss, logits=logits)


def gpt2():
    config = transformers.GPT2Config(vocab_size=V, n_embd=32, n_layer=1, n_head=2, use_cache=False, **NO_DROPOUT)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # without it, Transformers logs a warning, which breaks the graph
    return model


MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    "qwen3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**DECODER)),
    "gemma2": lambda: transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**DECODER, final_logit_softcapping=3.0)),
    "gpt2": gpt2,
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SMALL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=V, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2, dropout_rate=0.0,
            decoder_start_token_id=0, use_cache=False,
        )
    ),
    "nanogpt": NanoGPT,
}  # fmt: skip


def batch(device, rows=(3, 9)):
    ids = torch.randint(1, V, rows)
    return {"input_ids": ids.to(device), "labels": ids.masked_fill(torch.rand(rows) < 0.3, -100).to(device)}


def loss_and_gradients(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    (loss * 1.7).backward()
    return {"loss": loss.detach()} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_trains_as_eager(model, inputs, backend=DROP, dtype=torch.float32, **options):
    device = inputs["labels"].device.type
    wide = copy.deepcopy(model).double()
    if getattr(wide, "is_gradient_checkpointing", False):
        wide.gradient_checkpointing_disable()  # backward would recompute outside the mode
    with InFloat64():
        exact = loss_and_gradients(wide, inputs)
    compiled = copy.deepcopy(model)
    compiled.compile(backend=backend, **options)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        ours, eager = loss_and_gradients(compiled, inputs), loss_and_gradients(model, inputs)
    assert ours.keys() == eager.keys()
    for name in exact:
        assert ours[name].dtype == eager[name].dtype, name
        # A key's bias changes no attention weight, so its gradient is all rounding.
        if not name.endswith("key.bias"):
            assert_as_accurate(name, ours[name], eager[name], exact[name], dtype)
    return compiled


@pytest.mark.parametrize("name", MODELS)
def test_the_output_layer_is_fused(where, graphs, name):
    inputs = batch(where)
    compiled = assert_trains_as_eager(MODELS[name]().to(where).train(), inputs, fullgraph=where == "cpu")
    assert compiled(**inputs).logits is None
    assert graphs.ops() == ["linear_cross_entropy"]
    if where == "cpu":
        options = {"reduction": "mean", "ignore_index": -100}
        options |= {"gemma2": {"softcap": 3.0}, "bert": {"linear_bias": (V,)}}.get(name, {})
        outputs = ((), (3, 9, 32)) if name == "t5" else ((),)
        assert graphs.ending() == f"linear_cross_entropy((3, 9, 32), ({V}, 32), 'reshape') {options}\nreturn {outputs}"


def test_the_default_backend_returns_the_logits(where, graphs):
    model, inputs = MODELS["gemma2"]().to(where).train(), batch(where)
    compiled = assert_trains_as_eager(model, inputs, KEEP)
    torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits)
    assert graphs.ops() == ["cross_entropy"]


def test_the_default_backend_fuses_a_function_that_returns_the_loss():
    model = MODELS["qwen3"]().train()
    (finding,) = tfl.explain(lambda **inputs: model(**inputs).loss, **batch("cpu")).findings
    assert (finding.op, finding.dropped_logits) == ("linear_cross_entropy", False)


def test_gpt2_as_it_comes_is_fused_on_the_logits(graphs):
    model = gpt2().train()
    model.loss_type = None
    compiled = assert_trains_as_eager(model, batch("cpu"))
    assert graphs.ops() == ["cross_entropy"]
    explanation = tfl.explain(compiled, **batch("cpu"))
    assert "no graph break between them" in explanation.findings[0].remedy
    assert "modeling_gpt2.py" in explanation.graph_breaks[0]


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_autocast_and_the_count_of_a_whole_batch(where, graphs, name):
    inputs = batch(where) | ({"num_items_in_batch": torch.tensor(40, device=where)} if name == "llama" else {})
    assert_trains_as_eager(MODELS[name]().to(where).train(), inputs, dtype=torch.bfloat16)
    assert graphs.ops() == ["linear_cross_entropy"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(where, graphs, reentrant):
    model = MODELS["qwen3"]().to(where).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_as_eager(model, batch(where) | {"num_items_in_batch": 40})
    assert graphs.ops() == ["linear_cross_entropy"]


@pytest.mark.parametrize("adapted", ["v_proj", "lm_head"])
def test_lora(where, graphs, adapted):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", adapted], init_lora_weights=False, task_type="CAUSAL_LM")
    assert_trains_as_eager(peft.get_peft_model(MODELS["llama"](), config).to(where).train(), batch(where))
    assert graphs.ops() == ["linear_cross_entropy"]


def test_dynamic_sizes_with_a_soft_cap(where, graphs):
    model = MODELS["gemma2"]().to(where).train()
    compiled, inputs = assert_trains_as_eager(model, batch(where), dynamic=True), batch(where, (5, 12))
    torch.testing.assert_close(loss_and_gradients(compiled, inputs), loss_and_gradients(model, inputs))
    assert graphs.ops() == ["linear_cross_entropy"]


def train(model, ids, folder, **options):
    """The loss at each step."""
    rows = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(len(row)) < i % 9, -100)} for i, row in enumerate(ids)
    ]
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, logging_steps=1, save_strategy="no", disable_tqdm=True, **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2])
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:-1]], trainer


@pytest.fixture(autouse=True)
def fresh_accelerator():
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.download
def test_distilgpt2_fine_tunes_in_trainer(graphs, tmp_path, caplog):
    name = "distilbert/distilgpt2"
    ids = transformers.AutoTokenizer.from_pretrained(name)((ROOT / "LICENSE").read_text(), return_tensors="pt")
    rows, curves = ids.input_ids[0, :128].view(4, 32), []
    options = dict(max_steps=3, gradient_accumulation_steps=2, learning_rate=2e-4, use_cpu=True)
    for backend in (None, DROP):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, n_layer=1, **NO_DROPOUT)
        if backend:
            model.compile(backend=backend)
        no_break = torch._dynamo.config.patch(ignore_logging_functions={logging.Logger.warning_once})
        with caplog.at_level("INFO", "torch_fused_losses"), no_break:
            curves.append(train(model, rows, tmp_path, **options)[0])
    assert "becomes linear_cross_entropy, and the returned logits are None" in caplog.text
    assert curves[1] == pytest.approx(curves[0], rel=1e-3)
    assert curves[0][-1] < 0.8 * curves[0][0]


def test_trainer_with_mixed_precision_evaluates_on_logits(graphs, tmp_path):
    model, rows = MODELS["llama"](), torch.randint(V, (4, 12))
    model.compile(backend=DROP)
    _, trainer = train(model, rows, tmp_path, max_steps=2, bf16=True, use_cpu=True)
    assert trainer.predict(trainer.eval_dataset).predictions.shape == (2, 12, V)
    assert graphs.ops() == ["linear_cross_entropy", "cross_entropy"]


@pytest.mark.gpu
def test_trainer_accumulates_gradients_under_cuda_graphs(tmp_path, caplog):
    stock, rows = MODELS["qwen3"]().cuda(), torch.randint(V, (8, 64))
    model = copy.deepcopy(stock)
    (recipe,) = (example for example in examples_of("docs/compiler.md") if "register_hook" in example)
    exec(recipe, {"torch": torch, "model": model})
    counters.clear()
    options = dict(max_steps=12, gradient_accumulation_steps=4, learning_rate=0.01, bf16=True)
    with caplog.at_level("INFO", "torch_fused_losses"), torch.profiler.profile() as profile:
        curve = train(model, rows, tmp_path, **options)[0]
    assert "becomes linear_cross_entropy" in caplog.text and counters["inductor"]["cudagraph_skips"] == 0
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) >= 2 * 4 * 10
    assert curve == pytest.approx(train(stock, rows, tmp_path, **options)[0], rel=0.02)
    assert curve[-1] < 0.7 * curve[0]
