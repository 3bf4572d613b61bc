"""Attributes that the upstream classes set in their constructors."""

from collections.abc import Callable
from typing import Any


class derived:
    """Like `property`, but a subclass or a caller may assign to it, as to the plain attribute upstream.

    Nothing is stored, so it is right also in a module that another rank or an earlier release pickled.
    """

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._getter(instance)
