"""Loading a sharded parameter from a state dict that `torch.save` wrote."""

from typing import Any

from torch.distributed.tensor import DTensor


def _place(tensor: DTensor) -> list[int]:
    coordinate = tensor.device_mesh.get_coordinate() or ()
    return [at for at, placement in zip(coordinate, tensor.placements, strict=False) if not placement.is_replicate()]


def refuse_foreign_shard(key: str, given: Any, current: Any) -> None:
    """A pickled mesh keeps the place of the rank that saved it, which a copy between DTensors ignores."""
    if isinstance(given, DTensor) and isinstance(current, DTensor) and given.placements == current.placements:
        if _place(given) != _place(current):
            raise RuntimeError(
                f"{key} is another rank's shard, since torch.save writes only a rank's own rows: "
                "save with torch.distributed.checkpoint, or give each rank a file of its own"
            )
