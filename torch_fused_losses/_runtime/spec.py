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


class Spec(Generic[Group]):
    """Flattens a group, and makes it again. An optional group is absent if its first leaf is None.

    A list is one leaf, unless its length is among the `lengths`. Then each of its items is one.

    Every call of an op does both several times, and walking the groups would add a fifth to its time on the host. So
    each is written out as one expression, as `dataclasses` does for its methods::

        flatten = lambda value: [value[0][0], value[0][1], value[0][2], value[1]]
        unflatten = lambda flat: Args(Head(flat[0], flat[1], flat[2]), flat[3])
    """

    def __init__(self, group: Any, lengths: Mapping[str, int]) -> None:
        self._group, self._lengths = group, lengths
        self._classes: dict[str, Any] = {}  # by the names that the expressions give them
        self.leaves: list[Leaf] = []
        flattened, unflattened = self._add("", group, "value", is_optional=False)
        self.flatten: Callable[[Group], list[Any]] = eval(f"lambda value: [{flattened}]", {})
        self.unflatten: Callable[[Sequence[Any]], Group] = eval(f"lambda flat: {unflattened}", self._classes)
        self.names = [leaf.name for leaf in self.leaves]
        self.has_lists = any(leaf.is_list for leaf in self.leaves)
        self.tensor_positions = [position for position, leaf in enumerate(self.leaves) if leaf.kind is Tensor]

    def _add(self, name: str, hint: Any, path: str, is_optional: bool) -> tuple[str, str]:
        """Add the leaves of the field at `path`. Returns the source that lists them, and that which makes the field."""
        if may_be_none := NoneType in get_args(hint):
            (hint,) = set(get_args(hint)) - {NoneType}
        first, is_optional = len(self.leaves), is_optional or may_be_none
        if _is_group(hint):
            fields, maker = get_type_hints(hint, include_extras=True), f"{hint.__name__}_{len(self._classes)}"
            self._classes[maker], template = hint, maker + "({})"
        elif get_origin(hint) is list and name in self._lengths:
            (item,) = get_args(hint)
            fields, template = {f"{name}[{index}]": item for index in range(self._lengths[name])}, "[{}]"
        else:
            self.leaves.append(Leaf.of(name, hint, is_optional))
            return f"{path}, ", f"flat[{first}]"
        parts = [self._add(*field, f"{path}[{index}]", is_optional) for index, field in enumerate(fields.items())]
        listed, made = "".join(each for each, _ in parts), template.format(", ".join(each for _, each in parts))
        if not (may_be_none and parts):
            return listed, made
        absent = [None] * (len(self.leaves) - first)
        return f"*({absent} if {path} is None else [{listed}]), ", f"(None if flat[{first}] is None else {made})"

    def without_lists(self, value: Group) -> "Spec[Group]":
        """The spec of this one value, in which each item of a list is a leaf of its own."""
        if not self.has_lists:
            return self
        pairs = zip(self.leaves, self.flatten(value), strict=True)
        return spec_of(
            self._group, *[(leaf.name, len(items)) for leaf, items in pairs if leaf.is_list and items is not None]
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
