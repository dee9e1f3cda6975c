"""Keeps an adapter's Model in step with its fields, which callers assign to and copy with changes."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from turnchain.model.model import Model


class Rebuilt:
    def __init__(self, fields: Any, model: Model) -> None:
        self._fields, self.model = deepcopy(fields), model

    def following(self, fields: Any, make: Callable[[], Model]) -> "Rebuilt":
        """This one while `fields` are as they were, or else a new one. The weights stay shared."""
        return self if fields == self._fields else Rebuilt(fields, make())
