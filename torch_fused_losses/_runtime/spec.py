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

from .source import Source, as_tuple

Group = TypeVar("Group")

Strided = Annotated[Tensor, "strided"]  # the op takes it with any strides. Any other reaches it contiguous
Mutated = Annotated[Tensor, "mutated"]  # the op writes to it
StridedMutated = Annotated[Tensor, "strided", "mutated"]
AnyLength = Annotated[Tensor, "any length"]  # a vector whose length a replay may change, by the rules in `lengths.py`

_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}


class Leaf(NamedTuple):
    """A field that is no group."""

    name: str
    kind: Any  # of a list, that of its items
    is_optional: bool
    is_list: bool
    is_strided: bool
    is_mutated: bool
    has_any_length: bool

    @staticmethod
    def of(name: str, hint: Any, is_optional: bool) -> "Leaf":
        marks: Sequence[str] = ()
        if is_list := get_origin(hint) is list:
            (hint,) = get_args(hint)
        if get_origin(hint) is Annotated:
            hint, *marks = get_args(hint)
        kind = str if get_origin(hint) is Literal else hint
        return Leaf(name, kind, is_optional, is_list, "strided" in marks, "mutated" in marks, "any length" in marks)


def _is_group(hint: Any) -> bool:
    return hasattr(hint, "_fields")


class _Layout:
    """Where the leaves of a group lie among its fields."""

    def __init__(self, make: Any, hints: Mapping[str, Any], lengths: Mapping[str, int], is_optional: bool) -> None:
        self._make, self._is_optional = make, is_optional
        self._fields: list[_Layout | None] = []  # None is a leaf
        self.leaves: list[Leaf] = []
        for name, hint in hints.items():
            if may_be_none := NoneType in get_args(hint):
                (hint,) = set(get_args(hint)) - {NoneType}
            if _is_group(hint):
                group = _Layout(hint, get_type_hints(hint, include_extras=True), lengths, may_be_none)
            elif get_origin(hint) is list and name in lengths:
                items = {f"{name}[{index}]": get_args(hint)[0] for index in range(lengths[name])}
                group = _Layout(list, items, lengths, is_optional=False)
            else:
                self._fields.append(None)
                self.leaves.append(Leaf.of(name, hint, is_optional or may_be_none))
                continue
            self._fields.append(group)
            self.leaves += [leaf._replace(is_optional=True) if is_optional else leaf for leaf in group.leaves]

    def taking_apart(self, group: str, leaves: list[str]) -> list[str]:
        """Lines that read the variable `group`. They add a variable for each leaf to `leaves`."""
        fields, lines = [f"{group}_{index}" for index in range(len(self._fields))], []
        for name, field in zip(fields, self._fields, strict=True):
            if field is None:
                leaves.append(name)
            else:
                lines += field.taking_apart(name, leaves)
        return [f"{as_tuple(fields)} = {(None,) * len(fields)} if {group} is None else {group}", *lines]

    def putting_together(self, leaves: list[str], source: Source) -> str:
        """An expression for the group. It takes the variables of its own leaves off the front of `leaves`."""
        absent = f"None if {leaves[0]} is None else " if self._is_optional else ""
        fields = [leaves.pop(0) if each is None else each.putting_together(leaves, source) for each in self._fields]
        if self._make is list:
            return f"[{', '.join(fields)}]"
        # A `NamedTuple`'s own constructor is written in Python, and takes twice as long.
        return f"({absent}{source.name(tuple.__new__)}({source.name(self._make)}, {as_tuple(fields)}))"


class Spec(Generic[Group]):
    """Flattens a group, and makes it again. An optional group is absent if its first leaf is None.

    A list is one leaf, unless its length is among the `lengths`. Then it is a group of so many leaves.
    """

    flatten: Callable[[Any], list[Any]]
    unflatten: Callable[[Sequence[Any]], Group]

    def __init__(self, make: Callable[..., Group], lengths: Mapping[str, int]) -> None:
        layout = _Layout(make, get_type_hints(make, include_extras=True), lengths, is_optional=False)
        self._make, self.leaves = make, layout.leaves
        self.names = [leaf.name for leaf in self.leaves]
        self.positions = {name: position for position, name in enumerate(self.names)}
        self.list_positions = [at for at, leaf in enumerate(self.leaves) if leaf.is_list]
        self.has_lists = bool(self.list_positions)
        self.tensor_positions = [at for at, leaf in enumerate(self.leaves) if leaf.kind is Tensor and not leaf.is_list]

        source = Source()
        variables: list[str] = []
        lines = layout.taking_apart("group", variables)
        self.flatten = source.define("flatten", "group", [*lines, f"return [{', '.join(variables)}]"])
        lines = [f"{as_tuple(variables)} = flat", f"return {layout.putting_together([*variables], source)}"]
        self.unflatten = source.define("unflatten", "flat", lines)

    def without_lists(self, value: Group) -> "Spec[Group]":
        """The spec of this one value, in which each item of a list is a leaf of its own."""
        if not self.has_lists:
            return self
        flat = self.flatten(value)
        lengths = [(self.names[at], len(flat[at])) for at in self.list_positions if flat[at] is not None]
        return spec_of(self._make, *lengths)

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
    return Spec(group, dict(lengths))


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
