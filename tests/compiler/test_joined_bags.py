"""The backends join a model's independent embedding bags into one call."""

import re

import pytest
import torch
import torch.nn.functional as F
from capture import assert_two_graph_launches
from expecttest import assert_expected_inline
from reference import assert_as_accurate
from rewriting import KEEP
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

pytestmark = pytest.mark.usefixtures("any_bag")
SHAPES = (11, 4), (7, 3), (23, 4)


def arguments(device="cpu", dtype=torch.float32, batch=5, counts=(9, 0, 14)):
    """`ends` are offsets with a last one, after which each input has ids that belong to no bag."""
    cuts = [torch.randint(count + 1, (batch,)).sort().values for count in counts]
    made = {
        "w": [torch.randn(shape).to(dtype) for shape in SHAPES],
        "ids": [torch.randint(rows, (count,)) for (rows, _), count in zip(SHAPES, counts, strict=True)],
        "starts": [F.pad(each[:-1], (1, 0)) for each in cuts],
        "ends": [F.pad(each // 2, (1, 0)) for each in cuts],
        "scales": [torch.randn(count).to(dtype) for count in counts],
        "grid": torch.randint(7, (batch, 3, 2)),
    }
    return torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), made)


def outcome(program, made, dtype=None):
    """The results, and the gradient of each floating-point argument."""
    made = torch.utils._pytree.tree_map(
        lambda t: t.to(dtype or t.dtype, copy=True).requires_grad_() if t.is_floating_point() else t.clone(), made
    )
    torch.manual_seed(1)
    results = program(**made)
    upstream = [torch.randn(result.shape).bfloat16().to(result) for result in results]
    torch.autograd.backward(
        *zip(*(pair for pair in zip(results, upstream, strict=True) if pair[0].requires_grad), strict=True)
    )
    return [*(result.detach() for result in results), *(each.grad for each in (*made["w"], *made["scales"]))]


def assert_same_meaning(program, made, compiled=None, reference=None):
    compiled, reference = compiled or torch.compile(program, backend=KEEP, fullgraph=True), reference or program
    found = zip(outcome(compiled, made), outcome(reference, made), outcome(reference, made, torch.float64), strict=True)
    for number, (ours, eager, exact) in enumerate(found):
        assert (ours is None) == (eager is None), number
        if ours is not None:
            assert (ours.dtype == eager.dtype and ours.stride() == eager.stride()) or not ours.numel(), number
            assert_as_accurate(str(number), ours, eager, exact, ours.dtype)


def sums_and_means(w, ids, starts, **_):
    return [
        F.embedding_bag(*bag, mode=mode) for *bag, mode in zip(ids, w, starts, ("sum", "mean", "mean"), strict=True)
    ]


def weighted(w, ids, starts, scales, **_):
    return [
        F.embedding_bag(*bag, mode="sum", per_sample_weights=s.sigmoid())
        for *bag, s in zip(ids, w, starts, scales, strict=True)
    ]


def shared_table_and_two_dtypes_of_ids(w, ids, starts, **_):
    return [F.embedding_bag(ids[0], w[2], starts[0]), F.embedding_bag(ids[2].int(), w[2], starts[2].int())]


def each_result_used_at_once(w, grid, **_):
    results = []
    for number, table in enumerate(w):
        pooled = F.embedding_bag(grid[:, number, : 1 + number % 2] % 5, table)
        results.append(pooled.mul_(2).view(-1).sin())
    return results


def under_a_checkpoint(**made):
    return checkpoint(lambda: sums_and_means(**made), use_reentrant=False)


JOINED = [sums_and_means, weighted, shared_table_and_two_dtypes_of_ids, each_result_used_at_once, under_a_checkpoint]


@pytest.mark.parametrize("program", JOINED, ids=lambda program: program.__name__)
def test_what_is_joined(where, graphs, program):
    assert_same_meaning(program, arguments(where))
    assert graphs.ops() == ["_joined_bags"]


SIDE_BY_SIDE = {
    "cat": (lambda a, b, x: torch.cat([x, a, b], dim=-1), True),
    "stack": (lambda a, b, x: torch.stack((a, b, x), 1).mul_(2), True),
    "in another order": (lambda a, b, x: torch.cat([b, a], 1), False),
    "apart": (lambda a, b, x: torch.cat([a, x, b], 1), False),
    "twice": (lambda a, b, x: torch.cat([a, b, a], 1), False),
    "only one": (lambda a, b, x: torch.cat([a, x], 1) + b.sum(), False),
    "with another use": (lambda a, b, x: torch.cat([a, b], 1) * b.sum(), False),
    "along the batch": (lambda a, b, x: torch.cat([a, b]), False),
    "stacked last": (lambda a, b, x: torch.stack([a, b], -1), False),
}


@pytest.mark.parametrize("name", SIDE_BY_SIDE)
def test_results_that_only_go_side_by_side_are_not_split(graphs, name):
    use, stays_whole = SIDE_BY_SIDE[name]

    def program(**made):
        return [use(bag(made, 0), bag(made, 2), made["w"][0][:5])]

    assert_same_meaning(program, arguments())
    (joined,) = (node for node in graphs.nodes() if node.target is torch.ops.fused_losses._joined_bags)
    assert (len(joined.users) == 1) == stays_whole


def test_the_kernels_in_16_bits(kernel_device, graphs):
    assert_same_meaning(sums_and_means, arguments(kernel_device, torch.bfloat16))
    assert graphs.ops() == ["_joined_bags"]


def test_ids_after_a_last_offset_reach_no_table(where, graphs):
    def program(w, ids, ends, scales, **_):
        return [
            F.embedding_bag(*bag, mode="sum", per_sample_weights=s, include_last_offset=True)
            for *bag, s in zip(ids, w, ends, scales, strict=True)
        ]

    def without_them(w, ids, ends, scales, **_):
        ids, scales = ([each[: end[-1]] for each, end in zip(part, ends, strict=True)] for part in (ids, scales))
        return program(w, ids, ends, scales)

    made = arguments(where)
    made["ids"][0][-1] = 10**6
    assert_same_meaning(program, made, reference=without_them)
    assert graphs.ops() == ["_joined_bags"]


def bag(made, number, ids=None, **options):
    return F.embedding_bag(
        made["ids"][number] if ids is None else ids, made["w"][number], made["starts"][number], **options
    )


def ids_from_a_result(**made):
    first = bag(made, 0)
    return [first, bag(made, 2, (made["ids"][2] + (first.sum() > 0)) % 23)]


def ids_changed_between(**made):
    first = bag(made, 0).sin()
    made["ids"][2].clamp_(max=3)
    return [first, bag(made, 2)]


def random_numbers_between(**made):
    first = bag(made, 0) * torch.randint(9, (), device=made["grid"].device)
    return [first, bag(made, 2, torch.randint_like(made["ids"][2], 23))]


def one_without_gradients(**made):
    with torch.no_grad():
        first = bag(made, 0)
    return [first, bag(made, 2)]


def one_is_detached(**made):
    return [bag(made, 0).detach(), bag(made, 2)]


def one_is_only_a_template(**made):
    other = bag(made, 2)
    return [bag(made, 0).type_as(other).view_as(other).to(other)]


def other_batch_sizes(**made):
    return [bag(made, 0), F.embedding_bag(made["ids"][2], made["w"][2], made["starts"][2][:3])]


def other_options(**made):
    return [bag(made, 0, padding_idx=1), bag(made, 1), bag(made, 2, mode="max")]


APART = [
    ids_from_a_result,
    ids_changed_between,
    random_numbers_between,
    one_without_gradients,
    one_is_detached,
    one_is_only_a_template,
    other_batch_sizes,
    other_options,
]


@pytest.mark.parametrize("program", APART, ids=lambda program: program.__name__)
def test_what_stays_apart(graphs, program):
    assert_same_meaning(program, arguments())
    assert set(graphs.ops()) == {"embedding_bag"} and len(graphs.ops()) > 1


class OnlyTheFirst(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first, second):
        return first + second

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


DEAD_ENDS = {
    "broadcast_tensors": lambda a, b: torch.broadcast_tensors(a, b)[0],
    "meshgrid": lambda a, b: torch.meshgrid(a[0], b[0], indexing="ij")[0].sin(),
    "atleast_3d": lambda a, b: torch.atleast_3d(a, b)[0].flatten(),
    "a checkpoint": lambda a, b: checkpoint(lambda a, b: a * b.detach(), a, b, use_reentrant=False),
    "an autograd function": OnlyTheFirst.apply,
}


@pytest.mark.parametrize("name", DEAD_ENDS)
def test_a_result_that_gets_no_gradient_leaves_its_table_and_weights_without_one(graphs, name):
    def program(**made):
        return [DEAD_ENDS[name](*(bag(made, n, mode="sum", per_sample_weights=made["scales"][n]) for n in (0, 2)))]

    made = arguments()
    assert [each is None for each in outcome(program, made)[1:]] == [False, True, True] * 2
    assert_same_meaning(program, made)
    assert graphs.ops() == ["_joined_bags"]


@pytest.mark.parametrize("join", [lambda bags: torch.cat(bags, 1), sum], ids=["side by side", "split"])
def test_a_joined_call_that_gets_no_gradient_at_all(graphs, join):
    def program(**made):
        unused = join([bag(made, n, mode="sum", per_sample_weights=made["scales"][n]) for n in (0, 2)])
        return [OnlyTheFirst.apply(made["w"][1][:5, :1].expand_as(unused), unused)]

    assert_same_meaning(program, arguments())
    assert graphs.ops() == ["_joined_bags"]


def test_two_rounds_of_bags_are_two_calls(graphs):
    def program(**made):
        first = torch.cat([bag(made, 0), bag(made, 2)], 1)
        shift = first.argmax()
        return [first, *(bag(made, number, (made["ids"][number] + shift) % 11) for number in (0, 2))]

    assert_same_meaning(program, arguments())
    assert graphs.ops() == ["_joined_bags"] * 2


@pytest.mark.parametrize("bags", [sums_and_means, weighted], ids=lambda bags: bags.__name__)
def test_one_graph_serves_other_counts_and_batch_sizes(where, graphs, bags):
    def program(**made):
        return [torch.cat(bags(**made), 1)]

    compiled = torch.compile(program, backend=KEEP, fullgraph=True, dynamic=True)
    for batch, counts in ((5, (9, 6, 14)), (8, (30, 2, 2)), (3, (4, 50, 7))):
        assert_same_meaning(program, arguments(where, batch=batch, counts=counts), compiled)
    assert graphs.ops() == ["_joined_bags"]


@pytest.mark.parametrize(
    ("name", "place", "value"), [("starts", 0, 1), ("starts", 2, -1), ("starts", 4, 10), ("ids", 0, 11)]
)
def test_bad_input_raises_and_does_not_reach_the_next_table(graphs, name, place, value):
    made = arguments()
    made["starts"][0] = torch.tensor([0, 2, 3, 5, 9])
    made[name][0][place] = value
    with pytest.raises(RuntimeError, match="offsets must start at 0" if name == "starts" else "row"):
        torch.compile(sums_and_means, backend=KEEP, fullgraph=True)(**made)


def test_explain_counts_them():
    made = arguments()
    report = tfl.explain(lambda: [*sums_and_means(**made), bag(made, 0, mode="max")])
    assert_expected_inline(
        re.sub(r".*\.py:\d+: ", "", str(report)),
        """\
3 x embedding_bag becomes embedding_bag_collection.
embedding_bag becomes embedding_bag.""",
    )


@pytest.mark.gpu
def test_the_launches_do_not_grow_with_the_tables():
    def launches(count):
        torch.compiler.reset()
        tables = [torch.randn(50, 8, device="cuda") for _ in range(count)]
        ids = [torch.randint(50, (20 + n,), device="cuda") for n in range(count)]
        offsets = [torch.arange(0, 20, 4, device="cuda") for _ in range(count)]
        bags = [*zip(ids, tables, offsets, strict=True)]
        compiled = torch.compile(lambda: torch.cat([F.embedding_bag(*bag) for bag in bags], 1), backend=KEEP)
        compiled()
        with torch.profiler.profile() as profile:
            compiled()
        return sum("LaunchKernel" in event.name for event in profile.events())

    assert 0 < launches(40) <= launches(10)


@pytest.mark.gpu
def test_a_joined_call_replays_without_a_skip():
    counters.clear()
    compiled = torch.compile(sums_and_means, backend=KEEP, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_meaning(sums_and_means, made := arguments("cuda"), compiled)
    assert_two_graph_launches(lambda: outcome(compiled, made))
