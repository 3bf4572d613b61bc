"""Which products a support costs, what it keeps for backward, and that it traces."""

import pytest
import torch
from capture import assert_the_host_never_waits
from cases import arguments, loss, stats
from helpers import Recorder, each_mode, traced
from reference import assert_matches, results
from torch.utils.flop_counter import FlopCounterMode

each_op = pytest.mark.parametrize("hidden", [None, 32], ids=["logits", "linear"])


def products(call):
    """Of the cases below: how many it takes over all 400 classes, and how many over the supports of 5."""
    with FlopCounterMode(display=False) as counter:
        call()
    over_all, rest = divmod(counter.get_total_flops() / (2 * 6 * 16), 400)
    return over_all, rest / 5


@each_mode
@pytest.mark.parametrize(
    ("options", "learned", "in_forward", "in_backward"),
    [
        ({}, "log_prob", (0, 1), (0, 2)),
        ({"argmax": True}, "log_prob", (1, 1), (0, 2)),
        ({"entropy": True}, "lse", (1, 1), (0, 2)),
        ({"entropy": True}, "entropy", (1, 1), (2, 0)),
    ],
    ids=["alone", "argmax", "logged entropy", "learned entropy"],
)
def test_only_entropy_and_argmax_multiply_by_the_whole_weight(compiled, options, learned, in_forward, in_backward):
    def step():
        found = stats(**made)
        return getattr(found, learned).sum(), [field.detach() for field in found if field is not None]

    made = arguments("cpu", rows=(6,), width=400, hidden=16, ids=(), support=5, **options)
    assert products(step) == in_forward
    assert products(traced(step, compiled)()[0].backward) == in_backward


def test_a_frozen_head_computes_no_gradient_for_logged_entropy():
    made = arguments("cpu", hidden=16, ids=(), support=5, entropy=True)
    made["linear_weight"].requires_grad_(False)
    with Recorder() as recorder:
        stats(**made).log_prob.sum().backward()
    given = {
        op._opname: dict(zip([a.name for a in op._schema.arguments], args, strict=True)) for op, args in recorder.calls
    }
    assert not given["_linear_token_stats"]["grad_input_in_forward"] and "_linear_cross_entropy_backward" not in given
    assert not given["_support_dots_backward"]["grad_weight"]


def test_the_logits_are_not_kept_for_backward(device):
    made, sizes = arguments(device, ids=(), support=5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
        stats(**made)
    assert max(sizes) == made["support"].numel()


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("size", [5, 64, 5000])
def test_the_host_never_waits(hidden, dtype, size):
    """PyTorch sorts rows of each of these sizes in another way."""
    options = {"ids": (2,), "support": size, "entropy": True, "temperature": "by token", "logit_scale": "learned"}
    assert_the_host_never_waits(arguments("cuda", dtype, hidden=hidden, bias=True, **options))


@each_op
def test_one_graph_serves_many_sizes_of_support(where, hidden):
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens, size in [("default", 9, 20), ("fail_on_recompile", 4, 77)]:
        with torch.compiler.set_stance(stance):
            assert_matches(compiled, arguments(where, rows=(tokens,), hidden=hidden, ids=(), support=size, argmax=True))


@pytest.mark.parametrize("name", ["token_stats", "linear_token_stats"])
def test_the_public_ops_pass_opcheck(where, name):
    made = arguments(where, torch.bfloat16, hidden=32 if "linear" in name else None, ids=(), support=5, argmax=True)
    operands = [made.pop(key) for key in ("input", "linear_weight", "index") if key in made]
    torch.library.opcheck(getattr(torch.ops.fused_losses, name).default, operands, made)


@pytest.mark.parametrize(("hidden", "strict"), [(None, True), (32, False)])
def test_an_export_serves_any_token_count(where, hidden, strict):
    class Model(torch.nn.Module):
        def forward(self, input, index, support, linear_weight=None):
            found = stats(input, index, linear_weight, support=support, argmax=True)
            return found.log_prob + found.lse * found.argmax

    def draw(tokens):
        return arguments(where, rows=(tokens,), hidden=hidden, ids=(), support=5)

    tokens, made = torch.export.Dim("tokens"), draw(9)
    shapes = {name: None if name == "linear_weight" else {0: tokens} for name in made}
    program = torch.export.export(Model(), (), made, dynamic_shapes=shapes, strict=strict)
    names = [node.target._opname for node in program.graph.nodes if "fused_losses" in str(node.target)]
    assert names == ["linear_token_stats" if hidden else "token_stats"]
    made = draw(21)
    for module in (program.module(), program.run_decompositions().module()):
        torch.testing.assert_close(results(module, made), results(Model(), made), rtol=0, atol=0)
