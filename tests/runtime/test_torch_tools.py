"""What PyTorch's tools make of the ops: the FLOP counter, the profiler, checkpoints, `torch.func` and exports."""

import weakref

import pytest
import reference
import torch
from cases import arguments, loss, stats
from expecttest import assert_expected_inline
from helpers import any_alive, each_mode, traced
from programs import PROGRAMS, floats_of
from reference import results
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_fused_losses as tfl
from torch_fused_losses._runtime.launch_cache import CALLS_BEFORE_RECORDING

REFUSAL = "has no forward-mode derivatives, and torch.func cannot differentiate it"


def flops(function, made):
    with FlopCounterMode(display=False) as counter:
        output = function(**made)
        if output.requires_grad:
            output.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": torch.bfloat16, "hidden": 128}, {"reduction": "none"}, {"ids": ()}, {"ids": (3,), "entropy": True}],
    ids=str,
)
def test_the_linear_ops_count_the_flops_of_the_unfused_program(device, options):
    made = arguments(device, rows=(6,), width=40, **{"hidden": 16} | options)
    assert flops(loss, made) == flops(reference.loss, made) == 23040 * made["input"].shape[1] // 16
    with torch.no_grad():
        assert flops(loss, made) == flops(reference.loss, made)


def test_the_flops_of_a_frozen_head_a_shard_and_the_sampled_softmax(kernel_device, kernel_rank):
    made = arguments(kernel_device, rows=(6,), width=40, hidden=16)
    assert flops(loss, made | {"linear_weight": made["linear_weight"].detach()}) == 15360
    assert flops(loss, made | {"group": kernel_rank}) == 23040
    function, formula, draw = PROGRAMS["sampled"]
    for options in ({}, {"reduction": "none"}):
        assert flops(function, draw(kernel_device) | options) == flops(formula, draw(kernel_device)) > 0


def test_a_profile_names_the_ops_in_every_call(device):
    def names():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for name in ("logits", "gradients in forward", "bag", "softmax"):
                function, _, draw = PROGRAMS[name]
                results(function, draw(device))
        return "\n".join(event.name[14:] for event in profile.events() if event.name.startswith("fused_losses::"))

    (found,) = {names() for _ in range(CALLS_BEFORE_RECORDING + 2)}
    assert_expected_inline(
        found,
        """\
_cross_entropy
_cross_entropy_backward
_linear_cross_entropy
_rescale_
_embedding_bag
_embedding_bag_backward
_softmax
_softmax_backward""",
    )


def of_first_float(name, device):
    function, _, draw = PROGRAMS[name]
    made = {key: value.detach() if torch.is_tensor(value) else value for key, value in draw(device).items()}
    first = floats_of(made)[0]
    return lambda value: function(**made | {first: value}), made[first]


@each_mode
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_tangent_is_never_dropped(where, name, compiled):
    function, primal = of_first_float(name, where)

    def with_jvp(primal):
        return torch.func.jvp(function, (primal,), (torch.ones_like(primal),))

    def with_dual(primal):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(primal, torch.ones_like(primal)))).tangent

    for program in (with_jvp, with_dual):
        with pytest.raises(RuntimeError, match=REFUSAL):
            (torch.compile(program, backend="aot_eager") if compiled else program)(primal)


@each_mode
def test_the_tangent_of_a_direct_call_a_shard_and_a_table_with_an_optimizer(where, one_rank, compiled):
    weight, target = torch.tensor([[1.0], [-1.0]], device=where), torch.tensor([0], device=where)
    table = tfl.nn.EmbeddingBag(2, 1, mode="sum", device=where).fuse_optimizer("sgd", 0.1)
    for function in (
        lambda hidden: torch.ops.fused_losses.linear_cross_entropy(hidden, weight, target),
        lambda hidden: tfl.linear_cross_entropy(hidden, weight, target, group=one_rank),
        lambda hidden: table(target[None], per_sample_weights=hidden),
    ):
        jvp = torch.compile(torch.func.jvp, backend="aot_eager") if compiled else torch.func.jvp
        with pytest.raises(RuntimeError, match=REFUSAL):
            jvp(function, (weight[:1] * 0,), (weight[:1],))


def test_an_op_without_a_tangent_runs_beside_forward_mode(device):
    made = arguments(device)
    with forward_ad.dual_level():
        torch.testing.assert_close(loss(**made), reference.loss(**made))


@each_mode
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
def test_torch_func_is_refused_by_name(where, transform, compiled):
    function, primal = of_first_float("gradients in forward", where)
    with pytest.raises(RuntimeError, match=REFUSAL):
        (torch.compile(transform(function), backend="aot_eager") if compiled else transform(function))(primal)


@each_mode
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_checkpoint_frees_the_operands_and_so_does_backward(where, name, compiled):
    function, _, draw = PROGRAMS[name]
    made, call, storages = draw(where), traced(function, compiled), []

    def of_copies():
        copies = {key: value.clone() for key, value in made.items() if torch.is_tensor(value)}
        storages.extend(weakref.ref(each.untyped_storage()) for each in copies.values())
        return call(**made | copies)

    value = checkpoint(of_copies, use_reentrant=False)
    assert not any_alive(storages)
    value = of_copies()
    value.sum().backward()
    assert not any_alive(storages)


def test_vmap_loops_over_the_batch(device):
    def batched(function):
        return lambda input, target, **rest: torch.vmap(lambda x, y: function(input=x, target=y, **rest))(input, target)

    made = arguments(device, rows=(3, 5), ignored=0)
    torch.testing.assert_close(results(batched(loss), made), results(batched(reference.loss), made))


@pytest.mark.parametrize("hidden", [None, 8])
@pytest.mark.parametrize("ids", [(), (3,)], ids=str)
def test_backward_of_a_decomposed_export(where, hidden, ids):
    class Model(torch.nn.Module):
        def forward(self, **made):
            return stats(**made).log_prob

    made = arguments(where, hidden=hidden, ids=ids)
    decomposed = torch.export.export(Model(), (), made).run_decompositions().module()
    torch.testing.assert_close(results(decomposed, made), results(Model(), made))
