"""Whatever else a program does with deferred logits, it gets the unfused results or an error that names the cause."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from fusing import Model, V, batch, compare, findings
from helpers import messages_of
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

LOSS, REAL = "linear_cross_entropy", None


def loss_of(logits, y):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


class Doubling(torch.autograd.Function):
    """Its backward is not its forward's derivative, so skipping it would show."""

    @staticmethod
    def forward(ctx, logits, how):
        return {"same": lambda: logits, "copy": logits.clone, "other": logits.sin}[how]()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient, None


def view_sees_write(m, x, y):
    logits = m(x)
    view, copied = logits[:, 1:], logits * 2
    logits[:, :, 0] = 7
    return loss_of(view, y[:, 1:]), loss_of(copied, y)


def base_sees_write(m, x, y):
    logits = m(x)
    logits[0].mul_(2)
    return loss_of(logits, y)


def write_after_loss(m, x, y):
    logits = m(x)
    loss = loss_of(logits, y)
    return loss, logits.add_(m.offset)


def hook_before(m, x, y):
    logits = m(x)
    logits.register_hook(lambda gradient: gradient * 3)
    return loss_of(logits, y)


def gradient_of_logits(m, x, y):
    logits = m(x)
    logits.retain_grad()
    loss_of(logits, y).backward()
    return logits.grad


def changed_operands(m, x, y):
    hidden, offset, mask = m.body(x).detach(), m.offset.detach().clone(), y >= 0
    logits, target = (torch.no_grad()(m.head)(hidden) + offset)[mask], y[mask]
    hidden.zero_(), offset.zero_(), mask.zero_()
    return F.cross_entropy(logits, target), logits.sin()


def read_without_gradients(m, x, y):
    logits = m(x)
    with torch.no_grad():
        peak = logits.max()
    return loss_of(logits, y), peak


def made_without_gradients(m, x, y):
    with torch.no_grad():
        logits = m(x)
    return loss_of(logits, y), logits * m.scale


def read_in_inference_mode(m, x, y):
    logits = m(x)
    with torch.inference_mode():
        logits.max()
    return loss_of(logits, y)


def unfrozen_later(m, x, y):
    m.head.requires_grad_(False)
    logits = m(x)
    m.head.requires_grad_(True)
    return loss_of(logits, y)


def frozen_later(m, x, y):
    logits = m(x)
    m.head.requires_grad_(False)
    loss = loss_of(logits, y)
    m.head.requires_grad_(True)
    return loss


def swapped_weights(m, x, y):
    logits = torch.func.functional_call(m, {"head.weight": m.head.weight.sin()}, x)
    return loss_of(logits, y)


def hooked(m, x, y, hook):
    with m.head.register_forward_hook(hook):
        return loss_of(m(x), y)


def hooked_weight(m, x, y):
    if not m.head.weight._backward_hooks:
        m.head.weight.register_hook(lambda gradient: gradient / 2)
    return loss_of(Doubling.apply(m(x), "other"), y)


def with_backward_hook(m, x, y):
    if not m.head._backward_pre_hooks:
        m.head.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 2,))
    return loss_of(m(x), y)


def sent_a_gradient(m, x, y):
    logits = m(x)
    torch.autograd.backward(logits, torch.ones(logits.shape).to(x).cumsum(-1))
    return x.grad


def checkpointed_then_read(m, x, y):
    logits = m(x)
    return checkpoint(loss_of, logits, y, use_reentrant=False), logits.sin()


def scaled_by_its_own_statistic(m, x, y):
    logits = m(x)
    return loss_of(Doubling.apply(logits / logits.logsumexp(-1).mean(), "other"), y)


def stored(logits):
    torch.save(logits.detach(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


PROGRAMS = {
    "a view sees a write": (view_sees_write, [REAL]),
    "the base sees a write": (base_sees_write, [REAL]),
    "a write after the loss": (write_after_loss, [LOSS, REAL]),
    "a hook on the logits": (hook_before, [REAL]),
    "retain_grad": (gradient_of_logits, [REAL]),
    "operands change": (changed_operands, [LOSS, REAL]),
    "read without gradients": (read_without_gradients, [REAL]),
    "made without gradients": (made_without_gradients, [LOSS, REAL]),
    "read in inference mode": (read_in_inference_mode, [REAL]),
    "unfrozen later": (unfrozen_later, [LOSS]),
    "frozen later": (frozen_later, [LOSS]),
    "functional_call": (swapped_weights, [LOSS]),
    "a hook that scales": (lambda *a: hooked(*a, lambda _, __, out: out / 2), [LOSS]),
    "a hook that reads": (lambda *a: hooked(*a, lambda _, __, out: out.sin()), [REAL]),
    "a hook on the weight": (hooked_weight, [REAL]),
    "a module's backward hook": (with_backward_hook, [REAL]),
    "autograd.backward": (sent_a_gradient, [REAL]),
    **{
        f"a custom function, {how}": (lambda m, x, y, how=how: loss_of(Doubling.apply(m(x) * m.scale, how), y), [REAL])
        for how in ("same", "copy", "other")
    },
    "a checkpoint around both": (lambda m, x, y: checkpoint(lambda x: loss_of(m(x), y), x, use_reentrant=False), None),
    "a reentrant one around both": (
        lambda m, x, y: checkpoint(lambda x: loss_of(m(x), y), x, use_reentrant=True),
        None,
    ),
    "a checkpoint around the head": (lambda m, x, y: loss_of(checkpoint(m, x, use_reentrant=False), y), None),
    "a reentrant one around the head": (lambda m, x, y: loss_of(checkpoint(m, x, use_reentrant=True), y), None),
    "a checkpoint around the loss": (checkpointed_then_read, None),
    "a reentrant one around the loss": (lambda m, x, y: checkpoint(loss_of, m(x), y, use_reentrant=True), None),
    "scaled by its own statistic": (scaled_by_its_own_statistic, ["linear_token_stats", REAL]),
    "in a list": (lambda m, x, y: torch.cat([m(x), m(x)]), [REAL, REAL]),
    "as a target": (lambda m, x, y: F.cross_entropy(m(x).mT, m(x.flip(0)).softmax(-1).mT), None),
    "as a factory": (lambda m, x, y: m(x).new_ones(3), []),
    "as a dtype": (lambda m, x, y: y.type_as(m(x)), []),
    "our own loss": (lambda m, x, y: tfl.cross_entropy(m(x), y, dim=-1), [REAL]),
    "as a list": (lambda m, x, y: x.new_tensor(m(x).tolist()), [REAL]),
    "in NumPy": (lambda m, x, y: torch.from_numpy(m(x).detach().cpu().numpy()).to(x), [REAL]),
    "iterated": (lambda m, x, y: tuple(m(x)), [REAL]),
    "stored": (lambda m, x, y: stored(m(x)), [REAL]),
    "deep-copied": (lambda m, x, y: copy.deepcopy(m(x).detach()), [REAL]),
    "as a distribution": (lambda m, x, y: torch.distributions.Categorical(logits=m(x)).entropy(), None),
    "under vmap": (lambda m, x, y: torch.func.vmap(m)(x), [REAL]),
    "as the input of vmap": (lambda m, x, y: torch.func.vmap(torch.sin)(m(x)), [REAL]),
    "no tokens": (lambda m, x, y: m(x[:0]), [REAL]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_gets_its_own_results(where, name):
    program, ops = PROGRAMS[name]
    found = compare(program, where)
    assert ops is None or found == ops


def fused(where):
    return tfl.fuse(Model().to(where), always=True)


def test_the_logits_look_like_the_real_ones(where):
    def described(logits):
        kind = logits.dtype, logits.device, logits.requires_grad, logits.is_leaf, torch.is_floating_point(logits)
        return (
            isinstance(logits, torch.Tensor),
            len(logits),
            logits.shape,
            logits.stride(),
            logits.is_contiguous(),
            kind,
        )

    def each_form(logits):
        forms = logits, logits[:, 1:], logits.mT, logits[:, 1:].half(), logits.mT * 2, logits.detach()
        return [*map(described, forms), logits.float() is logits, logits.contiguous() is logits]

    model, (x, _) = Model().to(where), batch(where)
    expected = each_form(model(x))
    with findings() as found:
        assert each_form(tfl.fuse(model, always=True)(x)) == expected
    assert found == []


@pytest.mark.filterwarnings("ignore:this fused model")
def test_logits_may_be_read_after_backward(where):
    model, (x, y) = fused(where), batch(where)
    logits, expected = model(x), F.linear(model.body(x), model.head.weight, model.head.bias)
    loss_of(logits, y).backward()
    torch.testing.assert_close(logits.detach(), expected.detach())


@pytest.mark.filterwarnings("ignore:this fused model")
@pytest.mark.parametrize("read", [torch.sin, lambda logits: logits.argmax(-1)], ids=["values", "statistic"])
@pytest.mark.parametrize("optimizer", ["foreach", "fused", "data"])
def test_logits_that_are_first_read_after_the_step_are_refused(where, optimizer, read):
    model, (x, y) = fused(where), batch(where)
    logits = model(x)
    loss_of(logits, y).backward()
    if optimizer == "data":
        model.head.weight.data[3] += 1
    else:
        torch.optim.AdamW(model.parameters(), **{optimizer: True}).step()
    with pytest.raises(RuntimeError, match="read them before the optimizer's step"):
        read(logits)


def test_messages():
    model, (x, y) = fused("cpu"), batch("cpu")

    def after_the_loss(ask):
        logits = model(x)
        ask(logits, loss_of(logits, y))

    def changed_and_passed_on():
        logits = model(x)
        logits[0] += model.offset
        Doubling.apply(logits, "other").sum().backward()

    def trained_and_passed_on():
        logits = model(x).detach()
        logits.clamp_(max=model.scale)
        Doubling.apply(logits, "other").sum().backward()

    def passed_on_and_used():
        logits = model(x)
        (Doubling.apply(logits, "other") + logits).sum().backward()

    def freed():
        other = fused("cpu")
        logits = other(x)
        other.head.weight.untyped_storage().resize_(0)
        loss_of(logits, y)

    calls = [
        lambda: after_the_loss(lambda logits, _: logits.retain_grad()),
        lambda: after_the_loss(lambda logits, _: logits[0].register_hook(print)),
        lambda: after_the_loss(lambda logits, loss: torch.autograd.grad(loss, logits)),
        lambda: after_the_loss(lambda logits, loss: torch.autograd.grad(loss, model.head.weight, create_graph=True)),
        lambda: after_the_loss(lambda logits, _: (logits.sin(), logits.float().register_hook(print))),
        changed_and_passed_on,
        trained_and_passed_on,
        passed_on_and_used,
        freed,
        lambda: after_the_loss(lambda logits, loss: (loss.backward(inputs=[logits]), logits.grad)),
        lambda: model(x).grad_fn.register_prehook(print),
        lambda: loss_of(model(x), y + V),
    ]
    with findings():
        assert_expected_inline(
            messages_of(calls, Exception),
            """\
RuntimeError: the loss was computed without these logits, so they get no gradient of their own: ask for it before the loss, with retain_grad or register_hook, or call unfuse
RuntimeError: the loss was computed without these logits, so they get no gradient of their own: ask for it before the loss, with retain_grad or register_hook, or call unfuse
RuntimeError: the loss was computed without these logits, so they get no gradient of their own: ask for it before the loss, with retain_grad or register_hook, or call unfuse
RuntimeError: torch_fused_losses has no second derivatives: call backward without create_graph=True, or use the unfused formula here
RuntimeError: the loss was computed without these logits, so they get no gradient of their own: ask for it before the loss, with retain_grad or register_hook, or call unfuse
RuntimeError: a fused model's logits were changed in place, and also passed to a custom autograd.Function: pass it logits.clone() after the change, or call unfuse
RuntimeError: a fused model's logits came to require a gradient in place, and were then passed to a custom autograd.Function: pass it logits.clone(), or call unfuse
RuntimeError: a fused model's logits get a gradient both from a custom autograd.Function and from another use: pass retain_graph=True to backward, or call unfuse
RuntimeError: these logits are first read after the output layer's weight has been freed: read them inside the module that holds the weight, or call unfuse
RuntimeError: the loss was computed without these logits, so they get no gradient of their own: ask for it before the loss, with retain_grad or register_hook, or call unfuse
RuntimeError: no gradient passes the grad_fn of a fused model's logits: hook the tensor, or call unfuse
IndexError: class id 52 is out of bounds: a target or index must be in [0, 41) or equal ignore_index (-100)""",
        )


@pytest.mark.parametrize(
    "program",
    [
        lambda m, x, y: m(x).view(7, -1),
        lambda m, x, y: m(x)[5],
        lambda m, x, y: m(x[..., 1:]),
        lambda m, x, y: F.cross_entropy(m(x), y),
    ],
)
def test_a_mistake_gets_pytorchs_own_error(program):
    with findings():
        ours, theirs = (
            messages_of([partial(program, model, *batch("cpu"))], Exception) for model in (fused("cpu"), Model())
        )
    assert ours == theirs


def test_taking_the_address_in_cpp_is_an_error_and_no_crash():
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(fused("cpu")(batch("cpu")[0]).detach())


def test_threads_may_read_the_same_logits():
    model, (x, _) = fused("cpu"), batch("cpu")
    expected = F.linear(model.body(x), model.head.weight, model.head.bias).sin()
    with ThreadPoolExecutor(3) as pool, torch.no_grad():
        for _ in range(50):
            logits = model(x)
            rows = pool.map(lambda row, logits=logits: (logits[row] * 1).sin(), range(len(x)))
            torch.testing.assert_close(torch.stack(list(rows)), expected)


def saved_bytes(loss):
    """Of the tensors that the graph holds for backward, other than through a hook."""
    nodes, storages = [loss.grad_fn], {}
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
        raw = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved")]
        for saved in tree_leaves(raw):
            if saved.unpack_hook is None and saved.data is not None:
                storages[saved.data.untyped_storage().data_ptr()] = saved.data.untyped_storage().nbytes()
    return sum(storages.values())


def test_a_checkpoint_still_drops_logits_that_had_to_be_computed():
    model, (x, _) = fused("cpu"), batch("cpu")
    with findings():
        assert saved_bytes(checkpoint(lambda x: model(x).tanh().sin().sum(), x, use_reentrant=False)) == 0


def test_many_small_losses_hold_no_gradient_of_the_weight_each():
    model, (x, y) = tfl.fuse(torch.nn.ModuleDict({"head": torch.nn.Linear(16, 4000)})), batch("cpu")
    logits = model.head(x)
    loss = sum(F.cross_entropy(logits[row], y[row]) for row in range(len(x)))
    assert saved_bytes(loss) < 1.5 * model.head.weight.nbytes


def test_the_loss_of_a_custom_function_lets_the_logits_go_after_backward():
    model, (x, _) = fused("cpu"), batch("cpu")
    logits = model(x)
    with findings():
        loss, node = Doubling.apply(logits, "other").sum(), weakref.ref(logits._node)
    loss.backward()
    del logits
    assert node() is None


def test_one_warning_names_the_line_that_needed_the_logits(recwarn):
    model, (x, _) = fused("cpu"), batch("cpu")
    with torch.no_grad():
        model(x).topk(2)
    assert not recwarn

    def step():
        model(x).topk(2)

    step(), step()
    (warning,) = recwarn
    assert (warning.filename, warning.lineno) == (__file__, step.__code__.co_firstlineno + 1)
    assert_expected_inline(
        str(warning.message),
        """this fused model computes its full logits after all: `topk` needs them. Use a pattern that fuses, or take it out of the training steps.""",
    )


@pytest.mark.parametrize("read", [False, True], ids=["deferred", "read"])
def test_nothing_waits_for_the_garbage_collector(read):
    model, (x, y) = fused("cpu"), batch("cpu")
    gc.disable()
    try:
        logits = model(x) * 2
        matmul = logits._node.chain.logits.first
        held = [weakref.ref(each) for each in (model, matmul, logits._node)]
        with findings():
            loss = loss_of(logits, y) + (logits.sin().sum() if read else 0)
        loss.backward()
        del model, matmul, logits
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.gpu
def test_logits_are_read_on_another_stream():
    def program(m, x, y):
        logits, side = m(x), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            loss = loss_of(logits, y)
        torch.cuda.current_stream().wait_stream(side)
        return loss

    assert compare(program, "cuda") == [REAL]
