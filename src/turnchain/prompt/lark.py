"""Collects the rules of a grammar in llguidance's Lark dialect."""

import json
from collections.abc import Callable, Hashable
from typing import Any

# With whitespace fixed, keys and punctuation are forced, and the engine reads them in one step.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def resolve(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """`schema`, or the part of `root` that its $ref points to."""
    if isinstance(schema, dict) and str(schema.get("$ref", "")).startswith("#"):
        path, schema = schema["$ref"].split("/")[1:], root
        for key in path:
            schema = schema.get(key, {})
    return schema if isinstance(schema, dict) else {}


def _closed(schema: Any) -> Any:
    """Objects that list their properties get no others, as in llama.cpp: a model would only invent them."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict) or "allOf" in schema:
        return schema
    closed = dict(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(value) for name, value in schema[key].items()}
    for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf"):
        if key in schema and "properties" not in schema:
            closed[key] = _closed(schema[key])
    lists_all = isinstance(schema.get("properties"), dict) and set(schema.get("required", ())) <= set(
        schema["properties"]
    )
    if lists_all and not schema.keys() & {"anyOf", "oneOf", "$ref", "patternProperties"}:
        closed.setdefault("additionalProperties", False)
    return closed


class Rules:
    def __init__(self) -> None:
        self.lenient = False
        """Whether to pass over schema keywords that a grammar cannot enforce."""
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}

    def named(self, key: Hashable, body: Callable[[], str], options: str = "") -> str:
        """The rule for `key`. Its name exists before its body, so a rule can refer to itself."""
        if key not in self._names:
            name = self._names[key] = f"r{len(self._names)}"
            self._lines.append(f"{name}{options}: {body()}")
        return self._names[key]

    def add(self, body: str) -> str:
        return self.named(body, lambda: body)

    def json(self, schema: Any, root: dict[str, Any] | None = None) -> str:
        shared = {key: root[key] for key in ("$defs", "definitions") if root and key in root}
        whole = _closed({**shared, **(resolve(schema, root) if root else schema)})
        return self.add("%json " + json.dumps({**whole, "x-guidance": {**_LAYOUT, "lenient": self.lenient}}))

    def until(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        return self.named(("until", end), lambda: f"/(?s:.*)/ {literal(end)}", "[lazy]")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
