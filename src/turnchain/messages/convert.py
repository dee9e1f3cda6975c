"""Reads one message in any of the shapes people hold: pairs, OpenAI and ShareGPT dicts, and both frameworks'.

Framework objects are recognised by their fields, so neither framework is imported.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from turnchain.errors import MessageError
from turnchain.messages import canonical, marks
from turnchain.messages.blocks import Content, fields_of
from turnchain.messages.message import InvalidCall, Message, ToolCall, call_id
from turnchain.messages.receipt import Receipt

ROLE_NAMES = {
    alias: role
    for role, aliases in {
        "system": ("system", "developer", "SystemMessageChunk"),
        "user": ("user", "human", "HumanMessageChunk"),
        "assistant": ("assistant", "ai", "AIMessageChunk", "gpt", "chatgpt", "model", "chatbot"),
        "tool": ("tool", "function", "ToolMessageChunk"),
    }.items()
    for alias in aliases
}
_NO_BLOCKS = Content()


def message_fields(value: Any) -> Mapping[str, Any] | None:
    """The fields of `value` if it is shaped like one message, else None."""
    if isinstance(value, tuple | list):
        is_pair = len(value) == 2 and isinstance(value[0], str) and value[0] in ROLE_NAMES
        return {"role": value[0], "content": value[1]} if is_pair else None
    fields = getattr(value, "__dict__", None)
    if fields is not None and "additional_kwargs" in fields:
        return fields if "blocks" in fields or "content" in fields else None
    if not isinstance(value, Mapping):
        # The OpenAI client's message objects.
        return value.model_dump() if fields and "role" in fields and "tool_calls" in fields else None
    if "lc" in value and isinstance(value.get("kwargs"), Mapping):
        return value["kwargs"]  # type: ignore[no-any-return]
    if "type" in value and isinstance(value.get("data"), Mapping) and "content" in value["data"]:
        return {"type": value["type"], **value["data"]}
    if "from" in value and "value" in value and str(value["from"]) in ROLE_NAMES:
        return {"role": value["from"], "content": value["value"]}
    has_role = "role" in value or str(value.get("type")) in ROLE_NAMES
    return (
        value
        if has_role and any(key in value for key in ("content", "blocks", "tool_calls", "function_call"))
        else None
    )


def read_message(fields: Mapping[str, Any]) -> Message:
    named = fields.get("role") or fields.get("type")
    role = ROLE_NAMES.get(named) if isinstance(named, str) else None
    if role is None:
        raise MessageError(f"The role {named!r} is not one of system, user, assistant, tool.")
    extra, metadata = fields_of(fields.get("additional_kwargs")), fields_of(fields.get("response_metadata"))
    text = fields.get("blocks", fields.get("content"))
    found: dict[str, Any] = {"name": fields.get("name") or extra.get("name")}
    content = _NO_BLOCKS
    if not isinstance(text, str):
        content = Content.of(text, role)
        # A LangChain reply is cut into blocks in mid-sentence, at each citation. Any other block stands by itself.
        text = ("" if role == "assistant" and "blocks" not in fields else "\n").join(content.texts)
        found |= {"images": tuple(content.images), "attachments": tuple(content.attachments)}
    if role == "tool":
        legacy_id = call_id("function", found["name"]) if named == "function" and found["name"] else None
        found["tool_call_id"] = fields.get("tool_call_id", extra.get("tool_call_id", legacy_id))
    elif role == "assistant":
        text = text or fields.get("refusal") or extra.get("refusal") or ""
        found |= _reply_fields(fields, content, extra) | _provenance(metadata)
    if not (kept := fields.get(marks.KEY) or metadata.get(marks.KEY)):
        return Message(role, text, **found)
    message = Message(role, text, **found | marks.read(kept))
    # LlamaIndex's engines edit a reply in place, and its receipt is then no longer about it.
    is_edited = (
        "blocks" in fields and message.receipt and canonical.digest(message.to_dict()) != message.receipt.reply_sha256
    )
    return replace(message, receipt=None, inputs=()) if is_edited else message


def _reply_fields(fields: Mapping[str, Any], content: Content, extra: Mapping[str, Any]) -> dict[str, Any]:
    invalid = fields.get("invalid_tool_calls") or []
    calls = fields.get("tool_calls") or []
    # LangChain keeps each call in the provider's own form as well, the invalid ones too.
    if not calls and not invalid:
        calls = content.calls or extra.get("tool_calls") or []
    if not calls and not invalid and (legacy := fields_of(fields.get("function_call") or extra.get("function_call"))):
        calls = [{**legacy, "id": call_id("function", str(legacy.get("name")))}]
    if not calls and not invalid:
        return {}
    if not isinstance(calls, list | tuple) or not isinstance(invalid, list | tuple):
        raise MessageError("tool_calls must be a list.")
    read = [*map(_read_call, calls), *map(_read_invalid_call, invalid)]
    thinking = fields.get("reasoning_content") or extra.get("reasoning_content")
    return {
        "tool_calls": tuple(call for call in read if isinstance(call, ToolCall)),
        "invalid_calls": tuple(call for call in read if isinstance(call, InvalidCall)),
        "thinking": thinking if isinstance(thinking, str) else "".join(content.thoughts),
    }


def _provenance(metadata: Mapping[str, Any]) -> dict[str, Any]:
    if not metadata:
        return {}
    if "receipt_version" in fields_of(metadata.get("receipt")):
        receipt = Receipt.of(metadata["receipt"])
        return {"receipt": receipt, "partial": receipt.state != "complete"}
    return {"partial": metadata.get("finish_reason") == "length"}


def _read_call(value: Any) -> ToolCall | InvalidCall:
    if isinstance(value, ToolCall):
        return value
    fields = {**fields_of(value), **fields_of(fields_of(value).get("function"))}

    def first(*keys: str) -> Any:
        return next((fields[key] for key in keys if key in fields), None)

    name, id = first("name", "tool_name") or "", first("call_id", "id", "tool_call_id", "toolUseId")
    arguments = first("arguments", "args", "tool_kwargs", "input")
    try:
        return ToolCall(name, arguments, id)
    except MessageError as error:
        # Text that does not parse is what a model wrote. Anything else is a mistake in the program or the file.
        if not (name and isinstance(arguments, str)):
            raise
        return InvalidCall(name=name, text=arguments, error=str(error), id=id or call_id(name, arguments))


def _read_invalid_call(value: Any) -> InvalidCall:
    name, text, error, id = (fields_of(value).get(key) or "" for key in ("name", "args", "error", "id"))
    text = text if isinstance(text, str) else json.dumps(text, default=str)
    return InvalidCall(name=name, text=text, error=error, id=id or call_id(str(name), text))
