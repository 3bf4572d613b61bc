"""A fused model under torch.compile, with any backend."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from fusing import Model, V, batch, findings, llama, loss_and_gradients, outcome, text
from patterns import FUSED
from ranks import on_ranks
from rewriting import Noting
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel

import torch_fused_losses as tfl

LOSS, STATS, REAL = "linear_cross_entropy", "linear_token_stats", None
pytestmark = pytest.mark.filterwarnings("error:this fused model")


def gemma():
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2, head_dim=8)
    config = transformers.Gemma2Config(
        vocab_size=V, **sizes, num_key_value_heads=2, final_logit_softcapping=3.0, use_cache=False
    )
    return transformers.Gemma2ForCausalLM(config)


def assert_like_unfused(compiled, plain, inputs):
    """The loss and the gradients, with no logits until they are read, and then the logits."""
    with findings() as found:
        ours = list(loss_and_gradients(compiled, inputs).values())
        logits = compiled(**inputs).logits
        assert REAL not in found
        torch.testing.assert_close(logits.sin(), plain(**inputs).logits.sin())
    torch.testing.assert_close(ours, list(loss_and_gradients(plain, inputs).values()))


@pytest.mark.parametrize("make", [lambda: llama(use_cache=False), gemma], ids=["llama", "capped"])
def test_one_graph_holds_no_logits_and_still_returns_them(make):
    plain, backend = make(), Noting()
    compiled = torch.compile(tfl.fuse(copy.deepcopy(plain)), backend=backend, fullgraph=True, dynamic=True)
    for rows in ((3, 5), (4, 7)):
        assert_like_unfused(compiled, plain, text(rows=rows))
    assert backend.graphs == [[], []]  # forward and backward


class Lean(Model):
    def forward(self, input_ids, labels):
        logits = self.head(self.body(F.one_hot(input_ids % 16, 16).float())) + self.offset
        logits *= self.scale
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


@pytest.mark.parametrize("backend", ["inductor", "fused_losses", "fused_losses_drop_logits"])
def test_each_backend(where, backend):
    plain = Lean(bias=False).to(where)
    compiled = torch.compile(tfl.fuse(copy.deepcopy(plain), always=True), backend=backend, fullgraph=True)
    with torch.profiler.profile() as profile:
        assert_like_unfused(compiled, plain, text(where))
    assert "fused_losses::_linear_cross_entropy" in {event.name for event in profile.events()}


@pytest.mark.parametrize("mixed", [False, True], ids=["float32", "autocast"])
def test_a_loss_outside_the_compiled_model(where, mixed):
    plain, (x, y), backend = Model().to(where), batch(where), Noting()
    fused = tfl.fuse(copy.deepcopy(plain), always=True)
    fused.compile(backend=backend, fullgraph=True)

    def program(m, x, y):
        with torch.autocast(where, torch.bfloat16, mixed):
            logits = m(x)
        return F.cross_entropy(logits.float().mT, y)

    with findings() as found:
        ours = outcome(program, fused, x, y)
    tolerance = 3e-2 if mixed else 1e-5
    torch.testing.assert_close(ours, outcome(program, plain, x, y), rtol=tolerance, atol=tolerance)
    assert found == [LOSS] and not any(backend.graphs)


@pytest.mark.parametrize("name", ["z-loss", "accuracy", "label smoothing", "entropy from logits", "boolean mask"])
def test_the_patterns_hold_no_logits_in_another_backends_graph(name):
    plain, (x, y), backend, program = Model(), batch("cpu"), Noting(), FUSED[name][0]
    ours = outcome(torch.compile(program, backend=backend, fullgraph=True), tfl.fuse(copy.deepcopy(plain)), x, y)
    torch.testing.assert_close(ours, outcome(program, plain, x, y))
    assert backend.graphs == [[], []]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora_on_the_head():
    adapter = peft.LoraConfig(target_modules=["q_proj", "lm_head"], lora_alpha=24, init_lora_weights=False)
    plain, backend = peft.get_peft_model(llama(use_cache=False), adapter), Noting()
    assert_like_unfused(torch.compile(tfl.fuse(copy.deepcopy(plain)), backend=backend, fullgraph=True), plain, text())
    assert not any(len(shape) == 3 for graph in backend.graphs for shape in graph)


def test_evaluation():
    plain, inputs, backend = llama(use_cache=False).eval(), text(), Noting()
    compiled = torch.compile(tfl.fuse(copy.deepcopy(plain)), backend=backend, fullgraph=True)
    with torch.no_grad(), findings() as found:
        ours, expected = compiled(**inputs), plain(**inputs)
        torch.testing.assert_close((ours.loss, ours.logits.argmax(-1)), (expected.loss, expected.logits.argmax(-1)))
    assert found == [STATS] and backend.graphs == [[]]


def test_compiled_blocks():
    plain = llama(use_cache=False)
    fused = tfl.fuse(copy.deepcopy(plain))
    for layer in fused.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    assert_like_unfused(fused, plain, text())


def test_a_compiled_loss_on_a_model_that_is_not():
    plain, (x, y) = Model(), batch("cpu")
    loss = torch.compile(
        lambda logits, y: F.cross_entropy(logits.flatten(0, 1).float(), y.flatten()), backend="aot_eager"
    )
    with findings() as found:
        ours = outcome(lambda m, x, y: loss(m(x), y), tfl.fuse(copy.deepcopy(plain)), x, y)
    torch.testing.assert_close(ours, outcome(lambda m, x, y: loss(m(x), y), plain, x, y))
    assert found == [LOSS]


def broken(m, x, y):
    logits = m(x)
    torch._dynamo.graph_break()
    return F.cross_entropy(logits.mT, y)


def changed(m, x, y):
    logits = m(x)
    logits[..., -1] = -9
    return logits


def view_before_write(m, x, y):
    logits = m(x)
    view = logits[:, :-1]
    logits /= 2
    return F.cross_entropy(view.mT, y[:, 1:]), logits


@pytest.mark.parametrize(
    "other", [torch.detach, lambda z: z[:, 1:], lambda z: z[..., 3:]], ids=["detached", "tokens", "classes"]
)
@pytest.mark.filterwarnings("ignore:this fused model")
def test_outputs_that_share_memory_still_do(other):
    model, (x, _) = tfl.fuse(Model()), batch("cpu")
    with torch.no_grad():
        logits, alias = torch.compile(lambda x: (z := model(x), other(z)), backend="aot_eager", fullgraph=True)(x)
        logits.mul_(3)
        torch.testing.assert_close(alias + 0, 3 * other(tfl.unfuse(model)(x)))


def test_detached_logits_stay_deferred():
    model, (x, y), backend = tfl.fuse(Model()), batch("cpu"), Noting()
    compiled = torch.compile(lambda x: (F.cross_entropy((z := model(x)).mT, y), z.detach()), backend=backend)
    loss, logits = compiled(x)
    assert not logits.requires_grad and not any(backend.graphs)
    torch.testing.assert_close(F.cross_entropy(logits.mT, y), loss)


def test_a_head_that_is_compiled_on_its_own_says_so():
    model, (x, _) = tfl.fuse(Model()), batch("cpu")
    model.head.compile(backend="aot_eager")
    with pytest.warns(UserWarning, match="compiled on its own"):
        model(x)


@pytest.mark.parametrize(
    "program",
    [
        broken,
        changed,
        view_before_write,
        lambda m, x, y: F.cross_entropy((z := m(x)).mT, y) + z.sin().mean(),
        lambda m, x, y: F.cross_entropy(m(x).mT, y) + m(2 * x).sin().mean(),
    ],
    ids=["a break", "a write", "a view before a write", "another use", "another call"],
)
def test_a_graph_that_must_hold_the_logits_says_so(program):
    plain, (x, y) = Model(), batch("cpu")
    with pytest.warns(UserWarning, match="computes its full logits after all"):
        ours = outcome(torch.compile(program, backend="aot_eager"), tfl.fuse(copy.deepcopy(plain)), x, y)
    torch.testing.assert_close(ours, outcome(program, plain, x, y))


def test_fusing_and_unfusing_a_model_that_has_been_compiled():
    model, (x, _) = Model(), batch("cpu")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    is_plain = [type(compiled(x)) is torch.Tensor for step in (id, tfl.fuse, tfl.unfuse) if step(model)]
    assert is_plain == [True, False, True]


def test_explain():
    compiled = torch.compile(tfl.fuse(llama(use_cache=False)), backend="fused_losses")
    assert [finding.op for finding in tfl.explain(compiled, **text()).findings if finding.pattern != "softmax"] == [
        LOSS
    ]


@on_ranks(2)
def test_ddp(group):
    plain = llama(use_cache=False, intermediate_size=20000, initializer_range=0.02)  # DDP cuts its graph in pieces
    fused, plain = (
        DistributedDataParallel(model, process_group=group, bucket_cap_mb=1)
        for model in (tfl.fuse(copy.deepcopy(plain)), plain)
    )
    torch.manual_seed(group.rank())
    assert_like_unfused(torch.compile(fused, backend="aot_eager"), plain, text())


@pytest.mark.gpu
def test_cuda_graphs():
    plain = Lean(bias=False).cuda()
    compiled = torch.compile(tfl.fuse(copy.deepcopy(plain), always=True), mode="reduce-overhead", fullgraph=True)
    counters.clear()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = text("cuda")
        ours = list(loss_and_gradients(compiled, inputs).values())
        torch.testing.assert_close(ours, list(loss_and_gradients(plain, inputs).values()))
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("written", ["adapter", "base", "sum"])
def test_returned_logits_whose_terms_are_changed_in_place(written):
    def logits_of(m, x):
        base, adapter = m(x), F.linear(x[..., :2], m.head.weight[:, :2])
        if written == "adapter":
            adapter *= 2
        elif written == "base":
            base += m.offset
        total = base + adapter
        return total.div_(2) if written == "sum" else total

    def program(logits_of):
        return lambda m, x, y: F.cross_entropy(logits_of(m, x).mT, y)

    plain, inputs = Model(), batch("cpu")
    compiled = torch.compile(logits_of, backend="aot_eager", fullgraph=True)
    with findings() as found:
        ours = outcome(program(compiled), tfl.fuse(copy.deepcopy(plain)), *inputs)
    torch.testing.assert_close(ours, outcome(program(logits_of), plain, *inputs))
    assert found == [LOSS]


def test_the_meta_device_gives_shapes():
    model, x = tfl.fuse(Model()).to("meta"), batch("cpu")[0].to("meta")
    assert torch.compile(model, backend="aot_eager", fullgraph=True)(x).shape == (*x.shape[:-1], V)
