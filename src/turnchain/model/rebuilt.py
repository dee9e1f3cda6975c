"""Keeps an adapter's model in step with its fields, which callers assign to and copy with changes."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Rebuilt(Generic[T]):
    def __init__(self, fields: Any, model: T) -> None:
        self._fields, self.model = deepcopy(fields), model

    def following(self, fields: Any, make: Callable[[], T]) -> "Rebuilt[T]":
        """This one while `fields` are as they were, or else a new one. The weights stay shared."""
        return self if fields == self._fields else Rebuilt(fields, make())
