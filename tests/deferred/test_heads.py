"""`fuse` and `unfuse`: which layer they take, and that the model is otherwise what it was."""

import copy
import io
import pickle
import pickletools
import warnings

import pytest
import torch
import torch.nn.functional as F
from capture import host_never_waits
from expecttest import assert_expected_inline
from fusing import D, Model, V, batch, compare, findings, llama, loss_and_gradients, text
from helpers import messages_of
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, parametrize
from torch.utils.flop_counter import FlopCounterMode

import torch_fused_losses as tfl

LOSS, REAL = "linear_cross_entropy", None


def program(m, x, y):
    return F.cross_entropy(m(x).mT, y)


def assert_trains_alike(fused, plain, ops=(LOSS,)):
    inputs = text()
    with findings() as found:
        torch.testing.assert_close(loss_and_gradients(fused, inputs), loss_and_gradients(plain, inputs))
    assert found == list(ops)


@pytest.mark.parametrize("name", ["lm_head", "head", "output", "by name", "by module", "a block"])
def test_the_head_is_found(name):
    layer = nn.Linear(D, V)
    model, x = nn.Sequential(), torch.randn(4, D)
    model.add_module("first", nn.Linear(D, D))
    model.add_module(
        name if " " not in name else "last", nn.Sequential(nn.Linear(D, D), layer) if name == "a block" else layer
    )
    head = {"by name": "last", "by module": layer, "a block": "last"}.get(name)
    assert tfl.fuse(model, head=head) is model
    with findings() as found:
        F.cross_entropy(model(x), torch.zeros(4, dtype=torch.int64))
    assert found == [LOSS]


def test_bad_arguments_change_nothing():
    model = nn.Sequential(nn.Linear(2, 3))
    calls = [
        lambda: tfl.fuse(print),
        lambda: tfl.unfuse(None),
        lambda: tfl.fuse(model),
        lambda: tfl.fuse(model, head="classifier"),
        lambda: tfl.fuse(model, head=nn.Linear(2, 3)),
        lambda: tfl.fuse(model, head=model[0].weight),
        lambda: tfl.fuse(nn.Sequential(nn.LazyLinear(3)), head="0"),
        lambda: tfl.fuse(model, head="0", workspace_bytes=0),
    ]
    assert_expected_inline(
        messages_of(calls, (TypeError, ValueError)),
        """\
TypeError: model must be a torch.nn.Module, got builtin_function_or_method
TypeError: model must be a torch.nn.Module, got NoneType
ValueError: Sequential has no get_output_embeddings() and no child named lm_head, head or output: pass its output layer, as in fuse(model, head='classifier'). Fuse a model before DDP wraps it
ValueError: head='classifier' names no submodule of the model: Sequential has no attribute `classifier`
ValueError: head is not one of the model's modules
TypeError: head must be a module or its name, got Parameter
ValueError: the output layer is lazy, and changes its class in its first call: fuse the model after that
ValueError: workspace_bytes must be positive, got 0""",
    )
    assert type(model[0]) is nn.Linear


def test_unfuse_leaves_no_trace():
    model = llama()
    before = set(vars(model.lm_head))
    assert tfl.unfuse(tfl.fuse(tfl.fuse(model))) is model
    assert type(model.lm_head) is nn.Linear and set(vars(model.lm_head)) == before
    assert type(model(**text()).logits) is torch.Tensor


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_state_dicts_and_checkpoints(tmp_path, tied):
    plain = llama(tie_word_embeddings=tied)
    fused = tfl.fuse(copy.deepcopy(plain))
    assert repr(fused) == repr(plain)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_trains_alike(fused, plain)
    fused.save_pretrained(tmp_path)
    assert_trains_alike(type(plain).from_pretrained(tmp_path).train(), plain, ops=[])


def test_a_deep_copy_is_fused_and_has_weights_of_its_own():
    plain = llama(tie_word_embeddings=True)
    fused = tfl.fuse(copy.deepcopy(plain))
    twin = copy.deepcopy(fused)
    fused.lm_head.weight.detach().zero_()
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    assert_trains_alike(twin, plain)


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, torch.compile])
def test_a_deep_copy_keeps_a_wrapper_around_the_head(wrap):
    model = tfl.fuse(Model())
    model.head = wrap(model.head)
    assert [*map(type, copy.deepcopy(model).modules())] == [*map(type, model.modules())]


def test_a_backward_hook_on_the_head_is_named_as_the_cause():
    model, (x, y) = tfl.fuse(Model()), batch("cpu")
    model.head.register_full_backward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="passed through a module's backward hook"):
        program(model, x, y)


def test_a_pickle_holds_the_unfused_model():
    model = tfl.fuse(Model())
    assert not any("fused" in str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(model)))
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert type(loaded.head) is nn.Linear and torch.equal(loaded.head.weight, model.head.weight)


def test_a_resized_or_replaced_head_stays_fused():
    plain = llama()
    fused = tfl.fuse(copy.deepcopy(plain))
    for change in (lambda m: m.resize_token_embeddings(V + 7), lambda m: m.set_output_embeddings(nn.Linear(D, V + 7))):
        for model in (plain, fused):
            torch.manual_seed(0)
            change(model)
        assert_trains_alike(fused, plain)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 5}, {"num_beams": 2}], ids=str)
def test_generate(where, options, recwarn):
    plain, ids = llama().to(where).eval(), text(where)["input_ids"]
    generated = []
    for model in (plain, tfl.fuse(copy.deepcopy(plain))):
        torch.manual_seed(0)
        generated.append(model.generate(ids, max_new_tokens=6, **options))
    assert torch.equal(*generated) and not any("fused" in str(each.message) for each in recwarn)


class CastingLinear(nn.Linear):
    def forward(self, input):
        return F.linear(input, self.weight.type_as(input) / 2)


class Projection(nn.Module):
    def __init__(self, by_matmul):
        super().__init__()
        self.table, self.by_matmul = nn.Parameter(torch.randn(V, D)), by_matmul

    def forward(self, input):
        return input @ self.table.T if self.by_matmul else F.linear(input, self.table)


@pytest.mark.parametrize(
    ("head", "op"),
    [
        (lambda: CastingLinear(D, V, bias=False), LOSS),
        (lambda: tfl.nn.LinearHead(D, V), LOSS),
        (lambda: parametrizations.weight_norm(nn.Linear(D, V)), LOSS),
        (lambda: Projection(by_matmul=False), LOSS),
        (lambda: Projection(by_matmul=True), REAL),
    ],
)
def test_other_kinds_of_head(where, head, op):
    model = Model()
    model.head = head()
    assert compare(program, where, model=model) == [op]


@pytest.mark.parametrize("fuse_first", [False, True])
def test_a_parametrized_head_is_copied_and_restored(fuse_first):
    model, (x, y) = Model(), batch("cpu")
    expected, steps = program(model, x, y), [tfl.fuse, lambda model: parametrizations.weight_norm(model.head)]
    for step in steps if fuse_first else steps[::-1]:
        step(model)
    with findings() as found:
        torch.testing.assert_close(program(copy.deepcopy(model), x, y), expected)
        parametrize.remove_parametrizations(model.head, "weight")
        torch.testing.assert_close(program(model, x, y), expected)
    assert found == [LOSS, LOSS]


def test_a_head_that_is_compiled_on_its_own_runs_after_unfuse():
    model, x = tfl.fuse(nn.ModuleDict({"head": tfl.nn.LinearHead(D, V)})), torch.randn(4, D)
    compiled = torch.compile(model.head, backend="eager")
    with torch.no_grad():
        compiled(x)
    torch.testing.assert_close(tfl.unfuse(model).head(x), compiled(x))


def test_a_head_that_is_taken_out_is_not_followed():
    model = tfl.fuse(Model())
    model.head = nn.Identity()
    assert type(model.head) is nn.Identity


def test_a_linear_head_still_takes_a_target():
    model, (x, y) = Model(), batch("cpu")
    model.head = tfl.nn.LinearHead(D, V)
    expected = model.head(x, target=y)
    with findings() as found:
        assert torch.equal(tfl.fuse(model).head(x, target=y), expected) and found == []


def test_a_weight_that_zero_3_manages_is_left_alone_with_a_warning():
    model, (x, _) = tfl.fuse(Model()), batch("cpu")
    model.head.weight.ds_id = 0
    with pytest.warns(UserWarning, match="ZeRO-3 takes the weight away"):
        assert type(model(x)) is torch.Tensor


def test_tracers_see_the_unfused_model():
    plain, (x, _) = Model(), batch("cpu")
    fused = tfl.fuse(copy.deepcopy(plain))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = [torch.fx.symbolic_trace(fused), torch.export.export(fused, (x,)).module()]
        traced += [torch.jit.trace(fused, x)] if hasattr(torch.jit, "trace") else []
    torch.testing.assert_close([each(x) for each in traced], [plain(x)] * len(traced))
    with forward_ad.dual_level():
        tangents = [forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent for model in (fused, plain)]
    torch.testing.assert_close(*tangents)
    with FlopCounterMode(display=False) as counter:
        fused(x)
    assert counter.get_total_flops() == 2 * x.numel() * (D + V)


def test_explain():
    model, inputs = tfl.fuse(llama()), text()
    (finding,) = tfl.explain(model, **inputs).findings
    assert (finding.pattern, finding.op, finding.reason) == ("cross_entropy", LOSS, None)
    assert "loss_utils.py" in finding.location
    model.loss_function = lambda logits, **_: logits.square().mean()
    (finding,) = tfl.explain(model, **inputs).findings
    assert finding.location.startswith(__file__)
    assert_expected_inline(
        str(finding).partition(" ")[2],
        """the output layer is left alone: `square` needs them. Use a pattern that fuses, or take it out of the training steps.""",
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "always", "op"), [(4, False, REAL), (4, True, LOSS), (4096, False, LOSS)])
def test_a_gpu_leaves_small_calls_alone_and_says_nothing(recwarn, tokens, always, op):
    model = tfl.fuse(nn.ModuleDict({"head": nn.Linear(D, 32000, device="cuda")}), always=always)
    x, y = torch.randn(tokens, D, device="cuda"), torch.zeros(tokens, dtype=torch.int64, device="cuda")
    F.cross_entropy(model.head(x), y).backward()
    assert not recwarn
    with findings() as found:
        F.cross_entropy(model.head(x), y)
    assert found == [op]


@pytest.mark.gpu
def test_the_host_never_waits():
    model, (x, y) = tfl.fuse(Model().cuda(), always=True), batch("cuda")
    program(model, x, y).backward()
    with host_never_waits():
        program(model, x, y).backward()
