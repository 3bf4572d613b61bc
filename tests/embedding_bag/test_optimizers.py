"""Each fused optimizer against PyTorch's in float64, for one table and for a collection."""

import copy
import io

import pytest
import torch
from helpers import each_mode, traced
from many_tables import OPTIMIZERS, Training, batch, collection, holders, look_up, upstream_for

import torch_fused_losses as tfl

each_kind = pytest.mark.parametrize("kind", OPTIMIZERS)
each_module = pytest.mark.parametrize("many", [False, True], ids=["one table", "collection"])


def module_of(many, device, mode="sum", **options):
    if many:
        return collection(device, mode=mode, **options)
    return tfl.nn.EmbeddingBag(30, 20, mode=mode, device=device, **options)


def train(module, made, upstream):
    look_up(module, **made).backward(upstream)
    return module.state_dict()


@each_module
@each_kind
@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_steps_with_mixed_widths(device, many, kind, decay):
    module = module_of(many, device, "mean" if decay else "sum")
    Training(module, kind, decay).assert_steps(size=3, weighted=not decay, padding=3 * many)


@each_module
@each_kind
def test_steps_in_float64(where, many, kind):
    Training(module_of(many, where, dtype=torch.float64), kind, 0.1).assert_steps(6)


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_steps_of_16_bit_tables_of_one_width(device, kind, dtype):
    module = collection(device, {"a": (9, 12), "b": (20, 12)}, dtype=dtype)
    Training(module, kind, 0.1, stochastic_rounding=dtype == torch.float16).assert_steps(2, ids=torch.int32)


@pytest.mark.parametrize("kind", ["rowwise_adagrad", "adam"])
def test_a_hot_row_takes_one_step_across_blocks(device, kind):
    module = collection(device, {"a": (2, 6), "b": (1, 33)})
    Training(module, kind, 0.5).assert_steps(1, lengths=[[70, 30], [1, 60]], padding=200)


@each_module
@each_mode
def test_traced_steps(where, many, compiled):
    module = module_of(many, where)
    Training(module, "adam", 0.1).assert_steps(call=traced(module, compiled), lengths=[[2, 3]] * (4 if many else 1))


def test_adam_counts_a_step_without_ids_as_pytorch_does(device):
    training = Training(collection(device), "adam")
    for lengths in ([[1], [2], [0], [1]], [[0]] * 4, [[2]] * 4):
        training.assert_step(batch(training.module, lengths=lengths))
    assert training.module.step == 3


@pytest.mark.parametrize("kind", ["sgd", "adam"])
def test_rows_that_win_no_maximum_decay_and_padding_does_not(device, kind):
    table = torch.arange(1.0, 6.0, device=device)[:, None]
    module = tfl.nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="max", padding_idx=0)
    module.fuse_optimizer(kind, 0.5, weight_decay=1.0)(torch.tensor([[0, 1, 2, 3]], device=device)).sum().backward()
    assert module.weight[:, 0].tolist() == pytest.approx([1, 1, 1.5, 1.5, 5])


@pytest.mark.parametrize(("kind", "eps"), [("adagrad", 1e-10), ("rowwise_adagrad", 1e-10), ("adam", 1e-8)])
def test_the_default_eps_and_betas_are_pytorchs(device, kind, eps):
    module = tfl.nn.EmbeddingBag.from_pretrained(torch.zeros(1, 1, device=device), freeze=False)
    stock = torch.nn.EmbeddingBag.from_pretrained(torch.zeros(1, 1).double(), freeze=False, sparse=True)
    optimizer = (torch.optim.SparseAdam if kind == "adam" else torch.optim.Adagrad)([stock.weight], lr=1.0)
    module.fuse_optimizer(kind, 1.0)
    for gradient in (eps, 30 * eps, -5 * eps):
        for each in (module, stock):
            (each(torch.zeros(1, 1, dtype=torch.int64, device=each.weight.device)) * gradient).backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
        optimizer.zero_grad()
        assert module.weight.item() == pytest.approx(stock.weight.item(), rel=2e-6)


def _after_small_steps(device, dtype, start, change, steps=1, seed=0, stochastic_rounding=True):
    """Two equal tables of 4096 elements, each of which gets the same `change` in each step."""
    module = collection(device, {"a": (32, 128), "b": (32, 128)}, dtype=dtype)
    for table in module.parameters():
        table.detach().fill_(start)
    module.fuse_optimizer("sgd", abs(change), stochastic_rounding=stochastic_rounding, seed=seed)
    for _ in range(steps):
        output = module(torch.arange(64, device=device) % 32, torch.full((2, 1), 32, device=device))
        output.backward(torch.full_like(output, -1 if change > 0 else 1))
    return torch.stack([holder.weight for holder in holders(module).values()]).double().cpu()


@pytest.mark.parametrize(
    ("dtype", "start", "neighbour", "share"),
    [
        (torch.bfloat16, 1.0, 1 + 2**-7, 0.1),
        (torch.bfloat16, -1.0, -1 + 2**-8, 0.7),
        (torch.float16, 1.0, 1 - 2**-11, 0.25),
        (torch.float16, 0.0, -(2**-24), 0.25),  # a subnormal
    ],
    ids=str,
)
def test_stochastic_rounding_goes_to_a_neighbour_without_bias(device, dtype, start, neighbour, share):
    tables = _after_small_steps(device, dtype, start, share * (neighbour - start))
    assert set(tables.unique().tolist()) == {start, neighbour}
    moved = (tables == neighbour).double()
    assert moved.mean().item() == pytest.approx(share, abs=0.02)  # four standard deviations
    for dim in range(3):  # tables, rows and columns draw their own numbers
        assert (moved * moved.roll(1, dim)).mean().item() == pytest.approx(share**2, abs=0.03)


def test_small_steps_add_up_only_with_stochastic_rounding(where):
    nearest, random = (_after_small_steps(where, torch.bfloat16, 1.0, 1e-3, 50, 0, each) for each in (False, True))
    assert nearest.eq(1).all() and random.mean().item() == pytest.approx(1.05, abs=1e-3)
    assert random.std() < 0.025, "the steps drew the same numbers"


def test_a_seed_repeats_on_the_kernels_and_on_the_fallback(request):
    def rounded(device, seed):
        return _after_small_steps(device, torch.bfloat16, 1.0, 2**-9, 2, seed)

    expected, other = rounded("cpu", 2**40 + 1), rounded("cpu", 1)
    assert torch.equal(rounded(request.getfixturevalue("kernel_device"), 2**40 + 1), expected)
    assert not torch.equal(other, expected)


def test_stochastic_rounding_keeps_what_is_exact_or_not_finite(device):
    table = torch.tensor([[0.0, -0.5, 65504, torch.inf, -torch.inf, torch.nan]], device=device).half()
    module = tfl.nn.EmbeddingBag.from_pretrained(table.clone(), freeze=False)
    module.fuse_optimizer("sgd", 1.0, stochastic_rounding=True)(table.new_zeros(1, 1).long()).backward(
        table.new_zeros(1, 6)
    )
    torch.testing.assert_close(module.weight, table, rtol=0, atol=0, equal_nan=True)


@each_module
@each_kind
def test_training_resumes_from_a_state_dict_bit_for_bit(where, many, kind):
    module, resumed = (
        module_of(many, where, dtype=torch.bfloat16).fuse_optimizer(kind, 0.01, stochastic_rounding=True)
        for _ in range(2)
    )
    made, stored = batch(module), io.BytesIO()
    upstream = upstream_for(module, made)
    torch.save(train(module, made, upstream), stored)
    stored.seek(0)
    resumed.load_state_dict(torch.load(stored))
    torch.testing.assert_close(train(resumed, made, upstream), train(module, made, upstream), rtol=0, atol=0)


@each_module
def test_fusing_again_keeps_the_state_of_the_same_kind_alone(many):
    module = module_of(many, "cpu").fuse_optimizer("adam", 0.1)
    made = batch(module)
    state = copy.deepcopy(train(module, made, upstream_for(module, made)))
    torch.testing.assert_close(module.fuse_optimizer("adam", 0.2).state_dict(), state, rtol=0, atol=0)
    fresh = module_of(many, "cpu")
    for kind in ("adagrad", "sgd", "adam"):
        found = module.fuse_optimizer(kind, 0.1).state_dict()
        assert found.keys() == copy.deepcopy(fresh).fuse_optimizer(kind, 0.1).state_dict().keys()
        assert not any(value.any() for name, value in found.items() if not name.endswith("weight"))


@each_module
def test_a_grown_table_keeps_its_rows_moments(device, many):
    module = module_of(many, device).fuse_optimizer("adam", 0.1)
    made, holder = batch(module, size=2), [*holders(module).values()][-1]
    train(module, made, upstream_for(module, made))
    before = holder.exp_avg.clone()
    holder.weight = torch.nn.Parameter(holder.weight.repeat(2, 1), requires_grad=False)
    with pytest.raises(RuntimeError, match=r"exp_avg_sq has shape .* call fuse_optimizer again"):
        look_up(module, **made)
    module.fuse_optimizer("adam", 0.1)
    assert torch.equal(holder.exp_avg, torch.cat([before, 0 * before])) and module.step == 1


def after_a_step(many, where, kind):
    """Its gradients are so small that their squares would be zero in float16."""
    module = module_of(many, where).fuse_optimizer(kind, 0.1)
    made = batch(module)
    upstream = 1e-5 * upstream_for(module, made)
    train(module, made, upstream)
    return module, made, upstream


def assert_same_buffers(module, twin):
    torch.testing.assert_close(dict(module.named_buffers()), dict(twin.named_buffers()), rtol=0, atol=0)


@each_module
@each_kind
def test_a_cast_rounds_the_tables_and_not_the_optimizer(where, many, kind):
    module, made, upstream = after_a_step(many, where, kind)
    twin = copy.deepcopy(module)
    torch.nn.ModuleList([module]).half()
    assert_same_buffers(module, twin)
    assert_same_buffers(module.double().cpu().to(where, torch.bfloat16), twin)
    for holder in holders(twin).values():
        holder.weight.data = holder.weight.half().bfloat16()
    torch.testing.assert_close(*(train(each, made, upstream.bfloat16()) for each in (module, twin)), rtol=0, atol=0)


@each_module
def test_to_empty_keeps_the_optimizer_and_the_meta_device_resets_it(where, many):
    module, *_ = after_a_step(many, where, "adam")
    twin = copy.deepcopy(module)
    assert_same_buffers(module.to_empty(device=where), twin)
    module.to("meta").to_empty(device=where).fuse_optimizer("adam", 0.1)
    assert_same_buffers(module, module_of(many, where).fuse_optimizer("adam", 0.1))


@each_module
def test_unfreezing_resumes_the_updates(where, many):
    module, made, upstream = after_a_step(many, where, "adam")
    twin = copy.deepcopy(module)
    assert not look_up(module.requires_grad_(False), **made).requires_grad
    torch.testing.assert_close(train(module.requires_grad_(), made, upstream), train(twin, made, upstream))
    assert module.step == 2
