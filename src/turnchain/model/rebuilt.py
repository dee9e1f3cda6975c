"""Keeps an adapter's model in step with its fields, which callers assign to and copy with changes."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any


class Rebuilt[T]:
    def __init__(self, fields: Any, model: T) -> None:
        self._fields, self.model = _copied(fields), model

    def following(self, fields: Any, make: Callable[[], T]) -> Rebuilt[T]:
        """This one while `fields` are as they were, or else a new one. The weights stay shared."""
        return self if fields == self._fields else Rebuilt(fields, make())


def _copied(value: Any) -> Any:
    """A deep copy that keeps functions, since the copy of a method is not equal to it."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return value if callable(value) else deepcopy(value)
