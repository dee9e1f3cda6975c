"""The grammar for the values that a JSON Schema allows."""

import json
from collections.abc import Callable
from typing import Any

from turnchain.prompt import schemas
from turnchain.prompt.grammar.nodes import AnyOrder, Node, Rule, either, listed, series
from turnchain.prompt.grammar.notation import CLOSING_SPACE, COMMA, NUMBER, Notation
from turnchain.prompt.schemas import Keys, Schema

# Deeper than this a value is left free, and validated afterwards.
_DEEPEST = 32


class Values:
    """For the parts of one schema, `root`, in one notation."""

    def __init__(self, root: Schema, notation: Notation) -> None:
        self._root, self._notation = root, notation
        self._rules: dict[str, Rule] = {}
        self._depth = 0

    def value(self, schema: Any) -> Rule:
        schema = schema if self._depth < _DEEPEST else {}
        if (key := json.dumps(schema)) not in self._rules:
            # The rule exists before its body does, so a schema can refer to itself.
            rule = self._rules[key] = Rule()
            self._depth += 1
            rule.body = either(*map(self._plain_value, schemas.alternatives(schema, self._root)))
            self._depth -= 1
        return self._rules[key]

    def object(self, keys: Keys) -> Node:
        notation = self._notation

        def pair(key: str | None, schema: Any) -> Node:
            return series(notation.any_key if key is None else notation.key(key), notation.colon, self.value(schema))

        return series("{", notation.opening_space, pairs(keys, pair, COMMA), CLOSING_SPACE, "}")

    def _plain_value(self, schema: Schema) -> Node:
        if not (choices := schemas.choices(schema)):
            return either(*(self._of_type(kind, schema) for kind in schemas.declared_types(schema)))
        texts = [choice for choice in choices if isinstance(choice, str)]
        options = [self._notation.one_of(texts)] if texts else []
        options += [self._notation.constant(choice) for choice in choices if choice is None or type(choice) is bool]
        # A choice of numbers is left to validation, as a range is: held to 1 to 5, a 10 would become a 1.
        kinds = sorted(set(map(schemas.type_of, choices)) & {"number", "array", "object"})
        return either(*options, *(self._of_type(kind, {}) for kind in kinds))

    def _of_type(self, kind: str, schema: Schema) -> Node:
        match kind:
            case "string":
                return self._notation.any_text
            case "number":
                return NUMBER
            case "boolean":
                return either(self._notation.constant(True), self._notation.constant(False))
            case "null":
                return self._notation.constant(None)
            case "array":
                return series("[", self._notation.opening_space, self._items(schema), CLOSING_SPACE, "]")
        return self.object(Keys.of(schema))

    def _items(self, schema: Schema) -> Node:
        least = max(schemas.field(schema, "minItems", int), 0)
        most = max(schema["maxItems"], least) if type(schema.get("maxItems")) is int else None
        positional = schemas.field(schema, "prefixItems", list) or schemas.field(schema, "items", list)
        if positional and least == most == len(positional):
            first, *others = map(self.value, positional)
            return series(first, *(series(COMMA, item) for item in others))
        return listed(self.value({} if positional else schema.get("items", {})), COMMA, least, most)


def pairs(keys: Keys, pair: Callable[[str | None, Any], Node], separator: Node) -> Node:
    """Keys with their values, in any order. `pair` is given None for a key that is not listed."""
    required, optional = ([Rule(pair(*item)) for item in group.items()] for group in (keys.required, keys.optional))
    other = None if keys.other is None else Rule(pair(None, keys.other))
    if not required and not optional:
        return listed(other, separator) if other else ""
    return AnyOrder(tuple(required), tuple(optional), other, separator)
