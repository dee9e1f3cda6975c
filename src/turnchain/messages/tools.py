"""Reads tool definitions and output schemas into plain JSON."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from turnchain.errors import SettingError

_NAME = re.compile(r"[\w.-]{1,128}")


def read_schema(schema: Any) -> dict[str, Any]:
    """The JSON Schema of a Pydantic class, or a copy of a schema that is already a dict."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise SettingError(f"A schema is a JSON Schema dict or a Pydantic class, not {type(schema).__name__}.")
    try:
        return dict(json.loads(json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()))
    except (TypeError, ValueError, RecursionError) as error:
        raise SettingError(f"A schema must be plain JSON: {error}.") from error


def read_tools(tools: Iterable[Any] | None) -> list[dict[str, Any]]:
    """Tools in OpenAI's shape, from that shape, its inner function dict, or Pydantic classes."""
    functions: dict[str, dict[str, Any]] = {}
    for tool in tools or ():
        if not isinstance(tool, Mapping) and not hasattr(tool, "model_json_schema"):
            raise SettingError(f"A tool is an OpenAI-style dict or a Pydantic class, not {type(tool).__name__}.")
        fields = read_schema(tool)
        fields = fields.get("function", fields)
        if "name" not in fields:
            fields = {
                "name": fields.pop("title", ""),
                "description": fields.pop("description", ""),
                "parameters": fields,
            }
        name = fields["name"]
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in functions:
            raise SettingError(f"Tool name {name!r} must be unique and hold only letters, digits, '_', '.' and '-'.")
        parameters = read_schema(fields.get("parameters") or fields.get("input_schema") or {})
        parameters.setdefault("type", "object")
        parameters.setdefault("properties", {})
        functions[name] = {"name": name, "description": fields.get("description") or "", "parameters": parameters}
    return [{"type": "function", "function": function} for function in functions.values()]
