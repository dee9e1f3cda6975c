"""What a JSON Schema says about the shape of a value. Many schemas are sloppy, so what is unclear says nothing."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_STEPS = 16


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def referred(reference: Any, root: Schema) -> Any:
    """The part of `root` that a $ref points to, or None. Nothing outside `root` is ever opened."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        parts = dict(zip(map(str, range(len(found))), found, strict=True)) if isinstance(found, list) else found
        found = parts.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(parts, dict) else None
    return found


def resolved(schema: Any, root: Schema) -> Schema:
    """`schema` with its $ref and allOf merged into it."""
    merged: Schema = {}
    waiting = [schema]
    # The bound ends a reference that leads back to itself.
    for _ in range(_MOST_STEPS):
        if not waiting:
            return merged
        if isinstance(part := waiting.pop(0), dict):
            waiting += [referred(part["$ref"], root)] if "$ref" in part else []
            waiting += field(part, "allOf", list)
            both = {
                "properties": field(merged, "properties", dict) | field(part, "properties", dict),
                "required": field(merged, "required", list) + field(part, "required", list),
            }
            merged = {**part, **merged, **{key: value for key, value in both.items() if value}}
    return {} if waiting else merged


def field(schema: Schema, key: str, kind: type) -> Any:
    """The value under `key` if it is a `kind`, or else an empty one."""
    return schema[key] if type(schema.get(key)) is kind else kind()


def options(schema: Schema) -> list[Any]:
    """The alternatives of a schema that has no properties of its own."""
    return [] if "properties" in schema else field(schema, "anyOf", list) or field(schema, "oneOf", list)


def declared_types(schema: Schema) -> list[str]:
    """The types that `schema` itself allows, with integers among the numbers."""
    named = schema.get("type") or ("object" if "properties" in schema else "array" if "items" in schema else None)
    kinds = ["number" if kind == "integer" else kind for kind in (named if isinstance(named, list) else [named])]
    if not all(kind in TYPES for kind in kinds):
        return list(TYPES)
    return [kind for kind in TYPES if kind in kinds or (kind == "null" and schema.get("nullable") is True)]


def choices(schema: Schema) -> list[Any]:
    """The values of a const or an enum. One of another type, such as an item's on its array, is a mistake."""
    values = [schema["const"]] if "const" in schema else field(schema, "enum", list)
    return [value for value in values if type_of(value) in declared_types(schema)]


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas, none with options of its own, of which a value must match one."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_STEPS**2):
        if not waiting:
            return found
        if nested := options(one := resolved(waiting.pop(0), root)):
            waiting += nested
        else:
            found.append(one)
    return [{}]


def allowed_types(schema: Any, root: Schema) -> set[str]:
    return {
        kind for one in alternatives(schema, root) for kind in list(map(type_of, choices(one))) or declared_types(one)
    }


@dataclass(frozen=True)
class Keys:
    """The keys of an object, with their values' schemas."""

    required: Schema
    optional: Schema
    other: Any
    """The schema for keys that are not listed, or None if there may be none."""

    @classmethod
    def of(cls, schema: Schema, *, open_if_empty: bool = True) -> Keys:
        """An object that lists its properties gets no others unless it says so: a model would only invent them."""
        listed = {name: value for name, value in field(schema, "properties", dict).items() if value is not False}
        required = {name: listed.get(name, {}) for name in field(schema, "required", list) if isinstance(name, str)}
        other = schema.get("additionalProperties", open_if_empty and not listed)
        if schema.keys() & {"patternProperties", "then", "else", "dependentSchemas"} or _options_add_keys(schema):
            other = True
        optional = {name: value for name, value in listed.items() if name not in required}
        return cls(required, optional, None if other is False else other)

    def schema_for(self, key: str) -> Any:
        return self.required.get(key, self.optional.get(key, self.other))


def _options_add_keys(schema: Schema) -> bool:
    parts = field(schema, "anyOf", list) + field(schema, "oneOf", list)
    return any(isinstance(part, dict) and part.keys() & {"properties", "$ref"} for part in parts)


def argument_keys(parameters: Schema) -> Keys:
    """A tool's arguments. Models write null for an optional one that they mean to leave out, so that is allowed."""
    schema = resolved(parameters, parameters)
    keys = Keys.of(schema, open_if_empty=False)
    optional = {name: {"anyOf": [value, {"type": "null"}]} for name, value in keys.optional.items()}
    return Keys(keys.required, optional, keys.other)
