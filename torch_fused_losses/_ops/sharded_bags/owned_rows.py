"""The local part of a DTensor that is sharded by table.

DTensor has no placement for a tensor that lies whole on one rank. So such a table claims to be sharded by row, and an
`OwnedRows` stands in for each rank's share. DTensor hands it every op, and all ranks then do the same:

    elementwise ops     run on `rows`, with no collective
    full_tensor, copy_  move the rows between the owner and the shares
    anything else       raises, since it would take the owner's rows for a share
"""

from collections.abc import Sequence
from functools import cache
from inspect import currentframe
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._runtime.torch_internals import start_all_to_all, start_broadcast, tensor_without_data, wait_for
from .layout import BY_ROW, rows_of

_REFUSED = (
    "a tensor sharded by table takes only elementwise ops among tensors of one owner, and this one needs {}: "
    "shard it by row, gather it with full_tensor(), or work on to_local().rows, which is empty except on its owner"
)
# PyTorch does not tag these as pointwise.
_ELEMENTWISE = frozenset(
    "clone _to_copy copy zero fill masked_fill normal uniform empty_like zeros_like ones_like full_like "
    "rand_like randn_like _fused_sgd _fused_adagrad _fused_adam _fused_adamw "
    "_amp_foreach_non_finite_check_and_unscale".split()
)
_NEW = {f"new_{kind}": getattr(torch, f"{kind}_like") for kind in ("empty", "zeros", "ones")}
_NEW["new_empty_strided"] = torch.empty_like


class Ownership(NamedTuple):
    owner: int
    rows: int  # of the whole table
    rank: int
    ranks: int
    group: str

    @property
    def shares(self) -> list[int]:
        """How many rows DTensor expects on each rank."""
        return [len(rows_of(rank, self.ranks, self.rows, BY_ROW)) for rank in range(self.ranks)]

    def matches(self, other: "Ownership") -> bool:
        """A group's name need not outlive its job, as a saved tensor does."""
        return self._replace(group=other.group) == other


class OwnedRows(Tensor):
    """It has the shape of this rank's share."""

    _rows: Tensor
    ownership: Ownership

    @staticmethod
    def __new__(cls: Any, rows: Tensor, ownership: Ownership, share: int) -> Any:
        made = tensor_without_data(cls, (share, *rows.shape[1:]), rows)
        made._rows, made.ownership = rows, ownership
        return made

    @property
    def rows(self) -> Tensor:
        """The whole table on its owner, and no rows elsewhere. A gradient passes through it, as through a share."""
        return _Unwrap.apply(self) if self.requires_grad and torch.is_grad_enabled() else self._rows

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OwnedRows(owner={self.ownership.owner}, rows={self._rows})"

    def holding(self, rows: Tensor) -> "OwnedRows":
        return OwnedRows(rows, self.ownership, self.shape[0])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, first, kwargs = op.overloadpacket.__name__, args[0], kwargs or {}
        if name == "copy_" and isinstance(first, cls) != isinstance(args[1], cls):
            return _from_shares(first, args[1]) if isinstance(first, cls) else first.copy_(_own_share(args[1]))
        if name in ("alias", "detach") or (name == "view" and args[1] == [*first.shape]):
            return first.holding(first._rows)  # a view that is made below autograd would count its changes apart
        if _is_elementwise(op):
            return _on_rows(op, args, kwargs)
        if name in _NEW:
            rows, is_alike = first._rows, args[1] == [*first.shape]
            return first.holding(_NEW[name](rows, **kwargs)) if is_alike else op(rows, *args[1:], **kwargs)
        if name == "constant_pad_nd" and args[1][:-1] == [0] * (2 * first.dim() - 1):  # a short share, for a gather
            return OwnedRows(first._rows, first.ownership, first.shape[0] + args[1][-1])
        if name == "all_gather_into_tensor" and _is_asked_for():
            return _all_shares(first)
        # Within DTensor's dispatch, and in inference mode, composite ops such as `pad` and `to` arrive whole.
        if (found := op.decompose(*args, **kwargs)) is NotImplemented:
            raise RuntimeError(_REFUSED.format(name))
        return found

    # For torch.compile.
    def __tensor_flatten__(self) -> tuple[list[str], Ownership]:
        return ["_rows"], self.ownership

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], ownership: Ownership, shape: Any, _: Any) -> "OwnedRows":
        return OwnedRows(inner["_rows"], ownership, shape[0])

    # For torch.distributed.checkpoint, which is slow to import. The owner saves and loads all the rows.
    def __create_write_items__(self, key: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

        is_owner = self.ownership.rank == self.ownership.owner
        return create_default_local_save_plan({key: self._rows} if is_owner else {}, True).items

    def __create_chunk_list__(self) -> list[Any]:
        return [item.tensor_data.chunk for item in self.__create_write_items__("", None)]

    def __get_tensor_shard__(self, _: Any) -> Tensor:
        return self._rows


torch.serialization.add_safe_globals([OwnedRows, Ownership])


@cache
def _is_elementwise(op: Any) -> bool:
    name = op.overloadpacket.__name__
    stem = name.removeprefix("_foreach_").removesuffix("_")
    # A `foreach` op has no tags of its own. Of `max`, only the comparison of two tensors is pointwise.
    single = getattr(torch.ops.aten, stem, None) if name.startswith("_foreach_") and stem != "max" else None
    forms = [op] if single is None else [getattr(single, form) for form in single.overloads()]
    return stem in _ELEMENTWISE or (stem != "equal" and any(torch.Tag.pointwise in form.tags for form in forms))


def _template_of(op: Any, operands: Sequence[Any]) -> OwnedRows | None:
    """The one of them that the result is like. A plain operand with fewer dimensions is the same for every row."""
    template = next((each for each in operands if isinstance(each, OwnedRows)), None)
    if template is not None and not all(
        each.ownership.matches(template.ownership) if isinstance(each, OwnedRows) else each.dim() < template.dim()
        for each in operands
        if isinstance(each, Tensor)
    ):
        raise RuntimeError(_REFUSED.format(op.overloadpacket.__name__))
    return template


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list):
        return [_unwrapped(each) for each in value]
    return value._rows if isinstance(value, OwnedRows) else value


def _on_rows(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An optimizer's lists may mix these tensors with others, so each place in them is an op of its own."""
    lists = [each for each in args if isinstance(each, list) and each and isinstance(each[0], Tensor)]
    places = [*zip(*lists, strict=True)] or [(*args, *kwargs.values())]
    templates = [_template_of(op, operands) for operands in places]
    found = op(*map(_unwrapped, args), **{name: _unwrapped(each) for name, each in kwargs.items()})
    if found is None:
        return None
    if "out" in kwargs or op.overloadpacket.__name__.endswith("_"):
        return kwargs.get("out", args[0])
    results = zip(templates, found if lists else [found], strict=True)
    wrapped = [rows if template is None else template.holding(rows) for template, rows in results]
    return wrapped if lists else wrapped[0]


def _owners_counts(ownership: Ownership) -> tuple[list[int], list[int]]:
    """The rows that this rank exchanges with each other as the owner, and as the holder of a share."""
    owner, _, rank, ranks, _ = ownership
    shares = ownership.shares
    return shares if rank == owner else [0] * ranks, [shares[rank] * (other == owner) for other in range(ranks)]


def _own_share(owned: OwnedRows) -> Tensor:
    as_owner, as_holder = _owners_counts(owned.ownership)
    return wait_for(start_all_to_all(owned._rows.contiguous(), as_owner, as_holder, owned.ownership.group))


def _from_shares(owned: OwnedRows, share: Tensor) -> OwnedRows:
    as_owner, as_holder = _owners_counts(owned.ownership)
    sent = share.expand(owned.shape).to(owned._rows).contiguous()
    owned._rows.copy_(wait_for(start_all_to_all(sent, as_holder, as_owner, owned.ownership.group)))
    return owned


def _is_asked_for() -> bool:
    """DTensor also gathers unasked, as for `table[0]`. A write to that would be lost, and a lone rank would hang."""
    return any(frame.f_code is DTensor.redistribute.__code__ for frame, _ in walk_stack(currentframe()))


def _all_shares(owned: OwnedRows) -> Tensor:
    padded = owned._rows.new_zeros((owned.ownership.ranks * owned.shape[0], *owned.shape[1:]))
    padded[: len(owned._rows)] = owned._rows
    return wait_for(start_broadcast(padded, owned.ownership.owner, owned.ownership.group))


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owned: OwnedRows) -> Tensor:
        ctx.ownership, ctx.share = owned.ownership, owned.shape[0]
        return owned._rows.view_as(owned._rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> OwnedRows:
        return OwnedRows(gradient, ctx.ownership, ctx.share)
