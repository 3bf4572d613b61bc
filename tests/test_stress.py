"""Many random calls, a long training run, and recovery from errors. `make stress` runs these at full size."""

import contextlib
import copy
import random
import sys

import eight_bits
import many_tables
import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES, EVERY_SCHEDULE, OPTIONS, arguments, loss
from draws import FAMILIES, FULL, SMALL, size
from layouts import SAME_VALUES, laid_out
from reference import results
from torch._dynamo.utils import counters

import torch_fused_losses as tfl
from torch_fused_losses._runtime.launch_cache import CALLS_BEFORE_RECORDING

# A draw of options compiles its kernels, and then serves several cases.
FULL_DRAWS, FULL_CASES = 20, 12


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(FULL_DRAWS if metafunc.config.getoption("stress") else 2))


@pytest.fixture
def is_full(request):
    return request.config.getoption("stress")


def dirty_the_allocator(*_):
    """Every free block then reads as NaN, or as -1."""
    sizes = []
    for segment in torch.cuda.memory_snapshot() if torch.cuda.is_available() else ():
        if tuple(segment["segment_pool_id"]) == (0, 0) and segment["stream"] == torch.cuda.current_stream().cuda_stream:
            for free in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                is_split = (
                    segment["segment_type"] == "small" and free > 2**20
                )  # such a request would go to the other pool
                sizes += [2**20, free - 2**20] if is_split else [free]
    filled = [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in sorted(sizes, reverse=True)]
    del filled


def on_dirty_memory(function):
    def call(*given, **made):
        dirty_the_allocator()
        output = function(*given, **made)
        for field in output if isinstance(output, tuple) else [output]:
            if getattr(field, "requires_grad", False):
                field.register_hook(dirty_the_allocator)
        return output

    return call


def assert_bits_repeat(function, made):
    """Also once the call has been recorded, and is replayed."""

    def joined(**made):
        output = function(**made)
        return output if torch.is_tensor(output) else torch.cat([f.flatten() for f in output[:3] if f is not None])

    first, *others = (
        {k: v._values() if v.is_sparse else v for k, v in results(joined, made).items()}
        for _ in range(CALLS_BEFORE_RECORDING + 2)
    )
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls(request, kernel_device, is_full, family, seed):
    rng, options = random.Random(f"{family} {seed}"), {}
    limits = FULL if is_full and kernel_device == "cuda" else SMALL
    torch.manual_seed(seed)
    if family == "shard":
        options["group"] = request.getfixturevalue("kernel_rank")
    elements, make = FAMILIES[family](rng, kernel_device, rng.choice(DTYPES), limits, **options)
    layout = rng.choice([*SAME_VALUES, *[None] * len(SAME_VALUES)])
    for _ in range(FULL_CASES if is_full else 1):
        torch.cuda.empty_cache()
        function, made, check = make(size(rng, min(limits.tokens, limits.elements // elements)))
        if layout is not None:
            made = {k: laid_out(v, layout) if torch.is_tensor(v) and v.dim() else v for k, v in made.items()}
        print(layout, {k: (*v.shape, v.dtype) if torch.is_tensor(v) else v for k, v in made.items()}, file=sys.stderr)
        check(on_dirty_memory(function), made)
        if kernel_device == "cuda":
            assert_bits_repeat(on_dirty_memory(function), made)


def test_random_8_bit_calls(kernel_device, any_chunk_pays, is_full, seed):
    rng, limits = random.Random(f"fp8 {seed}"), FULL if is_full and kernel_device == "cuda" else SMALL
    torch.manual_seed(seed)
    width, hidden = size(rng, limits.width, 64), size(rng, limits.hidden, 16)
    precision, options = rng.choice(eight_bits.PRECISIONS), OPTIONS[rng.choice(eight_bits.WITH_FP8)]
    function = on_dirty_memory(eight_bits.forced(precision))
    for _ in range(FULL_CASES if is_full else 1):
        tokens = size(rng, min(limits.tokens, 4 * limits.elements // width), 32)
        chunks = {"bias": seed % 2, "workspace_bytes": max(2**20, tokens * width // rng.choice([1, 2]))}
        made = eight_bits.small(kernel_device, (tokens,), width, hidden, **options, **chunks)
        eight_bits.assert_follows_the_recipe(precision, made, 0.08, function, any_size=True)
        if kernel_device == "cuda":
            assert_bits_repeat(function, made)


@pytest.mark.parametrize("fused", [False, True], ids=["gradients", "optimizer"])
def test_random_collections(kernel_device, is_full, fused, seed):
    rng, limits = random.Random(f"collection {fused} {seed}"), FULL if is_full and kernel_device == "cuda" else SMALL
    torch.manual_seed(seed)
    widths = [size(rng, limits.hidden // 4) for _ in range(rng.choice([1, 3]))]
    tables = {f"t{n}": (size(rng, limits.tokens), rng.choice(widths)) for n in range(size(rng, limits.hidden // 30, 2))}
    features = {f"f{n}": rng.choice([*tables]) for n in range(len(tables) + 1)}
    mode = rng.choice(["sum", "sum", "mean", {name: rng.choice(["sum", "mean"]) for name in tables}])
    module = many_tables.collection(kernel_device, tables, features, mode=mode, dtype=rng.choice(DTYPES))
    options = {"weighted": mode == "sum" and rng.random() < 0.5, "ids": rng.choice([torch.int32, torch.int64])}
    rule = rng.choice([*many_tables.OPTIMIZERS]), rng.choice([0.0, 0.3])
    training = many_tables.Training(module, *rule, stochastic_rounding=rng.random() < 0.5) if fused else None
    print(tables, features, mode, options, rule, file=sys.stderr)
    for _ in range(FULL_CASES if is_full else 1):
        longest = size(rng, limits.tokens // 20, 2)
        lengths = torch.randint(longest + 1, (len(features), size(rng, limits.tokens // 4 // len(features) // longest)))
        lengths[rng.randrange(len(features))] = 0
        made = many_tables.batch(module, lengths=lengths, padding=size(rng, limits.tokens), **options)
        call = on_dirty_memory(module)
        training.assert_step(made, call) if fused else many_tables.assert_matches(module, made, call)
    if kernel_device == "cuda":
        upstream, twins = many_tables.upstream_for(module, made), [module, copy.deepcopy(module)]
        for twin in twins * (CALLS_BEFORE_RECORDING + 2):
            on_dirty_memory(twin)(**made).backward(upstream)
        found = [(twin.state_dict(), [table.grad for table in twin.parameters()]) for twin in twins]
        torch.testing.assert_close(*found, rtol=0, atol=0)


class Bigrams(torch.nn.Module):
    """A bag of two tokens predicts the next, through each kind of op."""

    def __init__(self, classes, fused):
        super().__init__()
        self.fused = fused
        self.table = torch.nn.Parameter(torch.randn(classes, 64) / 4)
        self.head = torch.nn.Parameter(torch.randn(classes, 64) / 8)

    def forward(self, context, labels):
        ops = tfl if self.fused else F
        hidden = ops.embedding_bag(context, self.table)
        hidden = hidden + ops.softmax(hidden, -1)
        small = ops.cross_entropy(hidden, labels.where(labels < 0, labels % 64))
        if self.fused:
            return small + tfl.linear_cross_entropy(hidden, self.head, labels)
        return small + F.cross_entropy(F.linear(hidden, self.head), labels)


@pytest.mark.gpu
def test_a_long_replayed_run_follows_eager_in_flat_memory(is_full):
    steps, classes = 2000 if is_full else 100, 3001

    def train(fused):
        torch.manual_seed(0)
        model, losses, memory = Bigrams(classes, fused).cuda(), torch.empty(steps, device="cuda"), set()
        optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
        forward = torch.compile(model, mode="reduce-overhead", fullgraph=True, disable=not fused)
        for step in range(steps):
            context = torch.randint(classes, (4096, 2), device="cuda")
            labels = (context[:, 0] * 7 % classes).masked_fill(torch.rand(4096, device="cuda") < step % 10 / 10, -100)
            torch.compiler.cudagraph_mark_step_begin()
            value = forward(context, labels)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[step] = value.detach()
            if step >= 10 and step % 10 == 0:
                memory.add((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
        return losses, memory

    counters.clear()
    (expected, _), (losses, memory) = train(fused=False), train(fused=True)
    print(f"losses {losses[0]:.3f} to {losses[-1]:.3f}, largest gap {(losses - expected).abs().max():.1e}, {memory}")
    assert counters["inductor"]["cudagraph_skips"] == 0 and len(memory) == 1
    assert losses[-1] < 0.9 * losses[0]
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", EVERY_SCHEDULE)
def test_a_call_works_after_each_of_its_allocations_has_failed(schedule):
    """The limit grows until the call fits, while it is first made, recorded and replayed."""
    larger = {"support": 1024} if "support" in schedule else {}  # a small one fits the allocator's leftovers
    made = arguments("cuda", torch.bfloat16, (2048,), 8192, **EVERY_SCHEDULE[schedule] | larger)
    made |= {"workspace_bytes": 2**24} if schedule == "recomputed" else {}
    total, found = torch.cuda.get_device_properties().total_memory, []
    for _ in range(CALLS_BEFORE_RECORDING + 2):
        torch.cuda.empty_cache()
        reserved, failures, ballast = torch.cuda.memory_reserved(), 0, []
        # Earlier tests may have left large blocks that a small tensor keeps from being freed.
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(2**22, dtype=torch.uint8, device="cuda"))
        while True:
            torch.cuda.set_per_process_memory_fraction((reserved + failures * 2**22) / total)
            try:
                found.append({name: value.cpu() for name, value in results(loss, made).items()})
                break
            except torch.OutOfMemoryError:
                failures += 1
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0)
        assert failures > 0
    expected = {name: value.cpu() for name, value in results(loss, made).items()}
    for each in found:
        torch.testing.assert_close(each, expected, rtol=0, atol=0)


@pytest.mark.parametrize("schedule", EVERY_SCHEDULE)
def test_a_call_works_after_a_refused_one(device, schedule):
    made = arguments(device, torch.bfloat16, (9,), **EVERY_SCHEDULE[schedule])
    expected, ids = results(loss, made), "target" if "target" in made else "index"
    for wrong in ({ids: made[ids][1:]}, {"softcap": -1.0}, {"input": made["input"].detach().long()}):
        with pytest.raises((ValueError, TypeError)):
            loss(**made | wrong)
    torch.testing.assert_close(results(loss, made), expected, rtol=0, atol=0)
