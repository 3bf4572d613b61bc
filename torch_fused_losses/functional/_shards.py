"""From `group`, `vocab_start` and `vocab_size` to this rank's shard."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch.nn.functional as F
from torch import Tensor
from torch.distributed import GroupMember, ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from .._ops.common.dtypes import statistics_dtype
from .._ops.common.loss import Loss
from .._ops.vocab_parallel.shards import Shard, local_smoothing
from .._runtime.checks import check_integer
from ._rows import reshape_rows

Group: TypeAlias = ProcessGroup | DeviceMesh

_OUTSIDE = "this process is not a member of group: call the loss only on the group's ranks"


def process_group(group: Group) -> ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group must be a 1-D mesh, got {group.ndim} dimensions; pass one, such as mesh['tp']")
        if group.get_coordinate() is None:
            raise ValueError(_OUTSIDE)
        return group.get_group()
    if is_outside(group):
        raise ValueError(_OUTSIDE)
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group must be a process group or a 1-D device mesh, got {type(group).__name__}")
    return group


def is_outside(group: object) -> bool:
    """`new_group` gives this number to the processes that it leaves out."""
    return isinstance(group, int) and group == GroupMember.NON_GROUP_MEMBER


def group_size(group: Group | None) -> int:
    return 1 if group is None else process_group(group).size()


def group_options(group: Group | None) -> dict[str, Any]:
    """A group as ops take it. Ranks share a compile cache, so the rank must be an argument and not be looked up."""
    if group is None:
        return {}
    group = process_group(group)
    return {"group_name": group.group_name, "group_rank": group.rank(), "group_size": group.size()}


def take_shard(options: dict[str, Any], width: int) -> tuple[Shard | None, int]:
    """Remove the sharding options. Returns the shard that has `width` columns, and the columns of all shards."""
    name, start = options.pop("group_name", None), options.pop("vocab_start", None)
    rank, ranks = options.pop("group_rank", 0), options.pop("group_size", 1)
    if name is None:
        if start is not None:
            raise ValueError("vocab_start places a shard among those of a group: pass group too, or leave it out")
        return None, width
    if not 0 <= rank < ranks:
        raise ValueError(f"group_rank must be one of the group's {ranks} ranks, got {rank}")
    # A model's vocabulary does not change, so these may be constants of a graph.
    width, size = int(width), options.get("vocab_size")
    if size is not None:
        size = options["vocab_size"] = int(check_integer("vocab_size", size))
    if start is None:
        start, columns = rank * width, ranks * width
        if size is not None and size > columns:
            raise ValueError(
                f"vocab_size is {size}, but {ranks} shards like this one have only {columns} columns; "
                "if the shards differ in size, pass vocab_start"
            )
    elif size is None:
        raise ValueError("vocab_start needs vocab_size, the number of classes on all ranks together")
    else:
        start, columns = int(check_integer("vocab_start", start)), size
        if not 0 <= start <= size:
            raise ValueError(f"vocab_start must be between 0 and vocab_size ({size}), got {start}")
    end = columns if size is None else size
    return Shard(name, rank, ranks, start, max(0, min(width, end - start))), columns


def local_probabilities(
    target: Tensor, dim: int, width: int, shard: Shard | None, classes: Sequence[int | None]
) -> Tensor:
    """This rank's columns of a target, if it holds probabilities of one of these numbers of `classes`."""
    if shard is None or not target.is_floating_point() or not -target.dim() <= dim < target.dim():
        return target
    if target.shape[dim] == width or target.shape[dim] not in classes:
        return target
    if target.requires_grad:
        raise ValueError(
            "a probability target that requires a gradient must be sharded like the logits: "
            f"pass this rank's {width} columns"
        )
    mine = target.movedim(dim, -1)[..., shard.start : shard.start + shard.classes]
    return F.pad(mine, (0, width - shard.classes)).movedim(-1, dim)


def flat_loss(loss: Loss, tokens: int, shard: Shard) -> Loss:
    """The request as `sharded` takes it."""
    loss = reshape_rows(loss, (tokens,)).contiguous()
    if loss.probabilities is None or loss.label_smoothing == 0 or shard.classes in (0, loss.classes):
        return loss
    # A pass weighs the probabilities by one less its own smoothing, which is only the shard's part of the whole.
    factor = (1 - loss.label_smoothing) / (1 - local_smoothing(loss, shard))
    return loss._replace(target=loss.target.to(statistics_dtype(loss.target)) * factor)
