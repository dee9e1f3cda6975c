"""Mends tool calls as data sets hold them: with no ids, and with arguments that were encoded twice."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from turnchain.errors import SnapshotError
from turnchain.messages import canonical
from turnchain.messages.convert import message_fields, read_message
from turnchain.messages.message import InvalidCall, ToolCall, call_id


def mended(items: Iterable[Any]) -> list[Any]:
    """A result with no id answers the first open call of its name, or else the first open call."""
    messages: list[Any] = []
    last_reply: Any = None
    answered: set[str] = set()
    for index, item in enumerate(items):
        role = item.get("role") if isinstance(item, dict) else None
        if role == "assistant":
            last_reply, answered = (item := _with_mended_calls(item)), set()
        elif role == "tool":
            if item.get("tool_call_id") is None and "blocks" not in item:
                item = {**item, "tool_call_id": _open_call(last_reply, answered, item.get("name"), index)}
            if isinstance(item.get("content"), dict):
                item = {**item, "content": canonical.dumps(item["content"])}
            answered.add(str(item.get("tool_call_id")))
        messages.append(item)
    return messages


def _with_mended_calls(message: dict[str, Any]) -> dict[str, Any]:
    calls = decoded(message.get("tool_calls"))
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        return message
    result: list[dict[str, Any]] = []
    for number, call in enumerate(calls):
        call = {**call, **(call.get("function") or {}), "function": None}
        if isinstance(arguments := decoded(decoded(call.get("arguments"))), dict):
            call["arguments"] = arguments
        # An id follows from the name and the arguments, so two equal calls would share one.
        if call in result and not call.get("id"):
            call = {**call, "id": call_id(call, number)}
        result.append(call)
    return {**message, "tool_calls": result}


def _open_call(reply: Any, answered: set[str], name: Any, index: int) -> str:
    calls: list[ToolCall | InvalidCall] = []
    if fields := message_fields(reply):
        message = read_message(fields)
        calls += [*message.tool_calls, *message.invalid_calls]
    calls = [call for call in calls if call.id not in answered]
    if not calls:
        raise SnapshotError(f"Message {index} is a tool's result with no tool_call_id, and no call before it is open.")
    return next((call for call in calls if call.name == name), calls[0]).id


def decoded(value: Any) -> Any:
    """The JSON value in a text. Anything else stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError):
            return canonical.parse(value)
    return value
