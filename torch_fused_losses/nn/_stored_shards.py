"""Loading a sharded parameter from a state dict that `torch.save` wrote."""

from typing import Any

from torch.distributed.tensor import DTensor


def refuse_foreign_shard(key: str, given: Any, current: Any) -> None:
    """A pickled mesh keeps the place of the rank that saved it, which a copy between DTensors ignores."""
    if not isinstance(given, DTensor) or not isinstance(current, DTensor):
        return
    theirs, ours = (tensor.device_mesh.get_coordinate() or () for tensor in (given, current))
    # Even a replica is split by the saver's place, unless it stays a replica.
    stays_whole = (
        a.is_replicate() and b.is_replicate() for a, b in zip(given.placements, current.placements, strict=False)
    )
    if any(saved_at != here and not whole for saved_at, here, whole in zip(theirs, ours, stays_whole, strict=False)):
        raise RuntimeError(
            f"{key} is another rank's shard, since torch.save writes only a rank's own rows: "
            "save with torch.distributed.checkpoint, or give each rank a file of its own"
        )
