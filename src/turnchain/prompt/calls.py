"""Tells a good call from one that must not be run."""

from collections.abc import Mapping
from typing import Any

from turnchain.errors import LimitError, MessageError
from turnchain.messages.message import InvalidCall, ToolCall, call_id
from turnchain.prompt import schemas
from turnchain.prompt.request import Delta
from turnchain.prompt.schemas import Schema


class CallChecker:
    """Numbers one reply's calls, and checks each against the tools that were offered."""

    def __init__(self, tools: Mapping[str, Schema], id_seed: str) -> None:
        self.tools, self._id_seed = tools, id_seed
        self.count = 0

    def checked(self, name: str, arguments: dict[str, Any] | str) -> Delta:
        # jsonschema takes a tenth of a second to import, which a plain chat need not spend.
        from turnchain.prompt.validation import problem

        try:
            call = ToolCall(name, arguments, self._next_id(name))
        except (MessageError, LimitError) as error:
            return self.invalid(name, arguments if isinstance(arguments, str) else ascii(arguments), str(error))
        if name not in self.tools:
            offered = ", ".join(self.tools) or "none"
            return self.invalid(name, call.arguments_json, f"No tool is named {name!r}. The tools are: {offered}.")
        given = _without_needless_nulls(call.arguments, self.tools[name])
        if reason := problem(given, self.tools[name]):
            return self.invalid(name, call.arguments_json, f"The arguments do not match the schema: {reason}.")
        self.count += 1
        return Delta(tool_calls=(ToolCall(name, given, call.id),))

    def invalid(self, name: str, text: str, error: str) -> Delta:
        call = InvalidCall(name=name, text=text, error=error, id=self._next_id(name))
        self.count += 1
        return Delta(invalid_calls=(call,))

    def _next_id(self, name: str) -> str:
        return call_id(self._id_seed, self.count, name)


def _without_needless_nulls(arguments: dict[str, Any], parameters: Schema) -> dict[str, Any]:
    """A null for an optional argument that cannot be null is the model's way to leave it out."""
    optional = schemas.Keys.of(schemas.resolved(parameters, parameters)).optional
    return {
        key: value
        for key, value in arguments.items()
        if value is not None or key not in optional or "null" in schemas.allowed_types(optional[key], parameters)
    }
