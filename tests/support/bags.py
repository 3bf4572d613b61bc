"""Arguments for `embedding_bag`, and its float64 reference: a loop, because PyTorch's op is wrong in places."""

import itertools
from collections import Counter

import torch
from reference import assert_as_accurate, results

MODES = {
    "sum": {"mode": "sum"},
    "mean": {"mode": "mean"},
    "max": {"mode": "max"},
    "weighted": {"mode": "sum", "weighted": True},
}
LENGTHS = (3, 0, 1, 20, 0, 7, 9, 0)


def arguments(device, dtype=torch.float32, lengths=LENGTHS, rows=11, width=20, weighted=False, tail=0, **options):
    """`tail` is the number of indices after the last bag, which needs `include_last_offset`."""
    bounds = torch.tensor([0, *itertools.accumulate(lengths)])
    made = {
        "input": torch.randint(rows, (sum(lengths) + tail,)).to(device),
        "weight": torch.randn(rows, width).to(device, dtype).requires_grad_(),
        "offsets": (bounds if options.get("include_last_offset") else bounds[:-1]).to(device),
    }
    if weighted:
        made["per_sample_weights"] = torch.randn(sum(lengths) + tail).to(device, dtype).requires_grad_()
    return made | options


def positions_by_bag(input, offsets, include_last_offset):
    if input.dim() == 2:
        return [range(bag * input.shape[1], (bag + 1) * input.shape[1]) for bag in range(len(input))]
    bounds = offsets.tolist() + ([] if include_last_offset else [len(input)])
    return [range(start, end) for start, end in itertools.pairwise(bounds)]


def exact_results(
    upstream, input, weight, offsets=None, mode="mean", per_sample_weights=None, include_last_offset=False,
    padding_idx=None, scale_grad_by_freq=False, sparse=False,
):  # fmt: skip
    table, upstream, ids = weight.detach().double().cpu(), upstream.double().cpu(), input.flatten().tolist()
    padding = None if padding_idx is None else padding_idx % len(table)
    bags = [[p for p in bag if ids[p] != padding] for bag in positions_by_bag(input, offsets, include_last_offset)]
    frequency = Counter(ids[p] for bag in bags for p in bag)
    factors = [1.0] * len(ids) if per_sample_weights is None else per_sample_weights.flatten().tolist()
    output, of_table, of_factors = torch.zeros_like(upstream), torch.zeros_like(table), table.new_zeros(len(ids))
    for bag, positions in enumerate(bags):
        if mode == "max" and positions:
            output[bag], winner = table[ids[positions[0]]], torch.full(table.shape[1:], ids[positions[0]])
            for p in positions[1:]:
                winner[table[ids[p]] > output[bag]] = ids[p]
                output[bag] = table[winner, range(len(winner))]
            of_table[winner, range(len(winner))] += upstream[bag]
        for p in positions if mode != "max" else ():
            factor = factors[p] / (len(positions) if mode == "mean" else 1)
            output[bag] += factor * table[ids[p]]
            of_table[ids[p]] += factor * upstream[bag] / (frequency[ids[p]] if scale_grad_by_freq else 1)
            of_factors[p] = upstream[bag] @ table[ids[p]]
    return {"output": output, "weight": of_table, "per_sample_weights": of_factors.view(input.shape)}


def upstream_for(made):
    bags = positions_by_bag(made["input"], made.get("offsets"), made.get("include_last_offset"))
    upstream = torch.randn(len(bags), made["weight"].shape[1]).to(made["weight"].detach())
    upstream[:1] = 0
    return upstream


def assert_matches(function, made, upstream=None):
    """Within a few roundings of float64, which is no more than eager's error. What should be zero must be zero."""
    upstream = upstream_for(made) if upstream is None else upstream
    ours, exact = results(function, made, upstream), exact_results(upstream, **made)
    assert ours.keys() == {"output"} | {name for name, value in made.items() if getattr(value, "requires_grad", False)}
    for name, value in ours.items():
        dtype = made["weight" if name == "output" else name].dtype
        assert value.dtype == dtype and value.is_sparse == (name == "weight" and made.get("sparse", False)), name
        value = value.double().to_dense().cpu()
        assert_as_accurate(name, value, exact[name], exact[name], dtype)
        assert not value[exact[name] == 0].any() or made.get("sparse"), name
    return ours
