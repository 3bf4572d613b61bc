"""The description of an op's arguments, of its results or of what it saves: a `NamedTuple` with annotated fields.

A field that is itself a `NamedTuple` is a group. PyTorch takes only flat lists, so a `Spec` turns one into the other::

    Args(head=Head(input, linear_weight, linear_bias), workspace_bytes)
      <->  [input, linear_weight, linear_bias, workspace_bytes]
      <->  "Tensor input, Tensor linear_weight, Tensor? linear_bias, SymInt workspace_bytes"

This is the only code that knows at which position a value travels.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from string import ascii_lowercase
from types import NoneType
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

Group = TypeVar("Group")

Strided = Annotated[Tensor, "strided"]  # the op takes it with any strides. Any other reaches it contiguous
Mutated = Annotated[Tensor, "mutated"]  # the op writes to it
StridedMutated = Annotated[Tensor, "strided", "mutated"]

_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}


class Leaf(NamedTuple):
    """A field that is no group."""

    name: str
    kind: Any  # of a list, that of its items
    is_optional: bool
    is_list: bool
    is_strided: bool
    is_mutated: bool

    @staticmethod
    def of(name: str, hint: Any, is_optional: bool) -> "Leaf":
        marks: Sequence[str] = ()
        if is_list := get_origin(hint) is list:
            (hint,) = get_args(hint)
        if get_origin(hint) is Annotated:
            hint, *marks = get_args(hint)
        kind = str if get_origin(hint) is Literal else hint
        return Leaf(name, kind, is_optional, is_list, "strided" in marks, "mutated" in marks)


def _is_group(hint: Any) -> bool:
    return hasattr(hint, "_fields")


def _as_list(*items: Any) -> list[Any]:
    return list(items)


class Spec(Generic[Group]):
    """Flattens a group, and makes it again. An optional group is absent if its first leaf is None.

    A list is one leaf, unless its length is among the `lengths`. Then it is a group of so many leaves.
    """

    def __init__(
        self, make: Callable[..., Group], hints: Mapping[str, Any], lengths: Mapping[str, int], is_optional: bool
    ) -> None:
        self._make, self._is_optional = make, is_optional
        self._groups: list[tuple[int, Spec[Any]]] = []
        self.leaves: list[Leaf] = []
        for position, (name, hint) in enumerate(hints.items()):
            if may_be_none := NoneType in get_args(hint):
                (hint,) = set(get_args(hint)) - {NoneType}
            if _is_group(hint):
                group = Spec(hint, get_type_hints(hint, include_extras=True), lengths, may_be_none)
            elif get_origin(hint) is list and name in lengths:
                items = {f"{name}[{index}]": get_args(hint)[0] for index in range(lengths[name])}
                group = Spec(_as_list, items, lengths, is_optional=False)
            else:
                self.leaves.append(Leaf.of(name, hint, is_optional or may_be_none))
                continue
            self._groups.append((position, group))
            self.leaves += [leaf._replace(is_optional=True) if is_optional else leaf for leaf in group.leaves]
        self.names = [leaf.name for leaf in self.leaves]
        self.has_lists = any(leaf.is_list for leaf in self.leaves)
        self.tensor_positions = [position for position, leaf in enumerate(self.leaves) if leaf.kind is Tensor]

    def flatten(self, value: Any) -> list[Any]:
        if value is None:
            return [None] * len(self.leaves)
        flat = list(value)
        for position, group in reversed(self._groups):
            flat[position : position + 1] = group.flatten(flat[position])
        return flat

    def unflatten(self, flat: Sequence[Any]) -> Group:
        fields = list(flat)
        for position, group in self._groups:
            end = position + len(group.leaves)
            is_absent = group._is_optional and fields[position] is None
            fields[position:end] = [None if is_absent else group.unflatten(fields[position:end])]
        return self._make(*fields)

    def without_lists(self, value: Group) -> "Spec[Group]":
        """The spec of this one value, in which each item of a list is a leaf of its own."""
        if not self.has_lists:
            return self
        pairs = zip(self.leaves, self.flatten(value), strict=True)
        return spec_of(
            self._make, *[(leaf.name, len(items)) for leaf, items in pairs if leaf.is_list and items is not None]
        )

    def schema(self) -> str:
        """The leaves as the arguments of an op's schema."""
        assert len(set(self.names)) == len(self.names), f"two fields share a name: {self.names}"
        aliases = iter(ascii_lowercase)
        return ", ".join(
            _SCHEMA_TYPES[leaf.kind]
            + (f"({next(aliases)}!)" if leaf.is_mutated else "")
            + "[]" * leaf.is_list
            + "?" * leaf.is_optional
            + f" {leaf.name}"
            for leaf in self.leaves
        )


@cache
def spec_of(group: Any, *lengths: tuple[str, int]) -> Spec[Any]:
    return Spec(group, get_type_hints(group, include_extras=True), dict(lengths), is_optional=False)


class Results(Generic[Group]):
    """What an op returns: nothing, one tensor, or a group of tensors.

    PyTorch lets no result be None. So where the op's body gives None, its caller gets an empty tensor.
    """

    def __init__(self, hint: Any) -> None:
        self._spec = spec_of(hint) if _is_group(hint) else None
        self.has_lists = self._spec is not None and self._spec.has_lists
        if self._spec is None:
            self.schema = {Tensor: "Tensor", NoneType: "()"}[hint]
        else:
            self.schema = f"({', '.join('Tensor' + '[]' * leaf.is_list for leaf in self._spec.leaves)})"

    def pack(self, results: Group, like: Tensor) -> Any:
        if self._spec is None:
            return results
        flat = tuple([like.new_empty(0) if each is None else each for each in self._spec.flatten(results)])
        return flat if len(flat) > 1 else flat[0]  # a schema has no tuple of one

    def unpack(self, packed: Any) -> Group:
        if self._spec is None:
            return packed
        return self._spec.unflatten(packed if len(self._spec.leaves) > 1 else [packed])

    def unpack_gradients(self, gradients: Sequence[Any]) -> Group:
        """Autograd passes them as a sequence, also where there is one."""
        return gradients[0] if self._spec is None else self._spec.unflatten(gradients)
