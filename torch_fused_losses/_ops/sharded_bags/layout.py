"""Which rank holds which rows, and so which features it pools. Every rank works this out alike, with no collective."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

BY_ROW = -1  # in the place of an owner


class Layout(NamedTuple):
    """What one rank knows of a sharded collection.

    A rank pools the features of the tables that are sharded by row, and then those of the tables that it owns.
    """

    rank: int
    ranks: int
    capacity: int
    rows: tuple[int, ...]  # of each feature's whole table
    widths: tuple[int, ...]  # of each feature
    pooled: tuple[int, ...]  # the features that this rank pools
    first_rows: tuple[int, ...]  # for each of those, the rows of its table that this rank holds
    held_rows: tuple[int, ...]
    means: tuple[int, ...]  # and 1 if it takes a mean
    splits_means: bool  # some table that is sharded by row does
    shared_columns: int  # every rank has a partial sum of these
    columns: tuple[int, ...]  # how many each rank pools, with the shared ones
    arrivals: tuple[int, ...]  # each feature's first column among the shared ones followed by each rank's own


def choose_owners(
    shapes: Mapping[str, tuple[int, int]], features: Sequence[str], sharding: Mapping[str, str], ranks: int
) -> dict[str, int]:
    """Each table's rank, or `BY_ROW`. `features` names the table of each feature.

    Rows cost the most traffic, so by default only a table that exceeds a rank's share of the memory is split. The
    others are dealt out by their shares of the memory and of the result's columns, to even out both.
    """
    elements = {name: rows * width for name, (rows, width) in shapes.items()}
    columns = {name: width * features.count(name) for name, (_, width) in shapes.items()}
    all_elements, all_columns = sum(elements.values()), sum(columns.values())
    costs = {name: elements[name] * all_columns + columns[name] * all_elements for name in shapes}
    owners, loads = {}, [0] * ranks
    for name in sorted(shapes, key=lambda name: -costs[name]):
        if sharding.get(name, "row" if elements[name] * ranks > all_elements else "table") == "row":
            owners[name] = BY_ROW
        else:
            owners[name] = loads.index(min(loads))
            loads[owners[name]] += costs[name]
    return {name: owners[name] for name in shapes}


def rows_of(rank: int, ranks: int, rows: int, owner: int) -> range:
    """Those that a rank holds. Rows are split as DTensor's `Shard(0)` splits them, so the last ranks may have none."""
    if owner != BY_ROW:
        return range(rows if owner == rank else 0)
    each = -(-rows // ranks)
    return range(min(rank * each, rows), min((rank + 1) * each, rows))


def lay_out(features: Sequence[tuple[int, int, bool, int]], rank: int, ranks: int, capacity: int) -> Layout:
    """From each feature's table: its rows, its width, whether it takes a mean, and its owner."""
    rows, widths, means, owners = zip(*features, strict=True)
    shared, *own = ([f for f, owner in enumerate(owners) if owner == holder] for holder in (BY_ROW, *range(ranks)))
    arrivals, column = {}, 0
    for feature in (feature for part in (shared, *own) for feature in part):
        arrivals[feature], column = column, column + widths[feature]
    pooled = (*shared, *own[rank])
    held = [rows_of(rank, ranks, rows[feature], owners[feature]) for feature in pooled]
    return Layout(
        rank=rank,
        ranks=ranks,
        capacity=capacity,
        rows=rows,
        widths=widths,
        pooled=pooled,
        first_rows=tuple(each.start for each in held),
        held_rows=tuple(map(len, held)),
        means=tuple(int(means[feature]) for feature in pooled),
        splits_means=any(means[feature] for feature in shared),
        shared_columns=sum(widths[feature] for feature in shared),
        columns=tuple(sum(widths[feature] for feature in (*shared, *part)) for part in own),
        arrivals=tuple(arrivals[feature] for feature in range(len(features))),
    )
